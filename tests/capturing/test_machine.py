"""The machine code: its bounds, its CPUs, its threads and its cache."""

import itertools
import multiprocessing
import os
import platform
import random
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional

import canter
from canter.capturing.lowering.products import Tile, tile_for
from canter.capturing.running import machine, program
from tests.capturing.guarded import at_a_pages_edge
from tests.capturing.twins import assert_same, run_twins

INDEXING = {
    "index": lambda x, i: x[i],
    "gather": lambda x, i: x.gather(0, i[:, None]),
    "index_select": lambda x, i: x.index_select(0, i),
    "embedding": lambda x, i: functional.embedding(i, x),
    "scatter": lambda x, i: x.scatter_(0, i[:, None], 1.0),
    "index_put": lambda x, i: x.index_put_((i,), x[:3] * 2),
    "index_add": lambda x, i: x.index_add_(0, i, x[:3] * 2),
    "one_hot": lambda x, i: functional.one_hot(i, 4),
    "cross_entropy": lambda x, i: functional.cross_entropy(x[:3], i),
    "a result that is never used": lambda x, i: (x[i], None)[1],
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_torchs_error_and_stops_the_update(name):
    before, after = torch.zeros(1), torch.zeros(1)

    def function(x, index):
        before.add_(1)
        result = INDEXING[name](x, index)
        after.add_(1)
        return result

    captured, x = canter.capture(function, strict=True), at_a_pages_edge(torch.ones(4, 4))
    for _ in range(4):
        captured(x, torch.tensor([0, 3, 1]))
    for bad in 4, -5, 2**40, -(2**63):
        with pytest.raises((IndexError, RuntimeError)) as eager:
            INDEXING[name](torch.ones(4, 4), torch.tensor([0, bad, 1]))
        with pytest.raises(eager.type, match=r"out of bounds.*size 4, at .*test_machine\.py"):
            captured(x, torch.tensor([0, bad, 1]))
    assert (before.item(), after.item()) == (8, 4)


def test_a_distributions_check_and_a_division_by_zero_raise_on_a_replay():
    captured = canter.capture(
        lambda a, b: (torch.distributions.Normal(0.0, a, validate_args=True).entropy(), -(2**63) // b),
        strict=True,
    )
    for divisor in 1, 2, 3, -1, -1:
        captured(torch.ones(2), torch.tensor(divisor))
    with pytest.raises(ValueError, match="check of the values failed"):
        captured(-torch.ones(2), torch.tensor(1))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        captured(torch.ones(2), torch.tensor(0))


def test_an_argument_whose_memory_was_freed_is_not_read():
    captured, x = canter.capture(lambda x: x.sum(), strict=True), torch.ones(4096)
    for _ in range(5):
        captured(x)
    x.untyped_storage().resize_(0)
    with pytest.raises((canter.UsageError, RuntimeError), match="memory"):
        captured(x)


def products(seeds):
    for seed in seeds:
        rng = random.Random(seed)
        rows, depth, columns = (rng.choice([1, 2, 3, 7, 8, 16, 20, 33, 64, 130, 300]) for _ in range(3))
        batch = rng.choice([(), (), (3,)])

        def matrix(*shape):
            is_turned = rng.random() < 0.5  # noqa: B023
            whole = at_a_pages_edge(torch.randint(-3, 4, (*batch, *shape[:: -1 if is_turned else 1])).float())  # noqa: B023
            return whole.mT if is_turned else whole

        args = matrix(rng.choice([1, rows]), columns), matrix(rows, depth), matrix(depth, columns)
        function = torch.baddbmm if batch else torch.addmm
        assert_same(canter.capture(function, strict=True)(*args), function(*args), rtol=0, atol=0)


def test_products_of_any_size_and_layout_are_exact_on_whole_numbers():
    products(range(40))


def wide_update(wrap):
    net = nn.Sequential(
        nn.Linear(20, 128), nn.LayerNorm(128), nn.Tanh(), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 5)
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.5)

    @wrap
    def update(x, y):
        optimizer.zero_grad()
        functional.cross_entropy(net(x), y).backward()
        optimizer.step()

    return update, lambda _: (update(torch.randn(400, 20), torch.randint(5, (400,))), net.state_dict())


OTHERS = {
    "AVX-512": (
        machine.Cpu("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f"),
        "zmm",
        Tile(16, 6, 4),
    ),
    "AVX2": (machine.Cpu("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"), "ymm", Tile(8, 6, 2)),
    "NEON": (machine.Cpu("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), "fmla\tv", Tile(4, 6, 4)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_each_cpus_tile_is_right_here_and_compiles_for_that_cpu(name, monkeypatch):
    cpu, register, tile = OTHERS[name]
    texts, addresses = set(), machine.addresses
    assert tile_for(cpu.triple, cpu.features) == tile
    monkeypatch.setattr(program, "tile_for", lambda *_: tile)
    monkeypatch.setattr(
        machine, "addresses", lambda given, *rest: texts.update(given) or addresses(given, *rest)
    )
    run_twins(wide_update, 1)
    assemblies = {text: machine.compiled(text, cpu, assembly=True) for text in texts}
    widest = max((text for text in texts if "udiv" in text), key=len)
    assert register in assemblies[widest]
    products(range(100, 108))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_code_for_a_cpu_without_avx_runs(monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: machine.Cpu("x86_64-unknown-linux-gnu", "x86-64", "+sse2"))
    run_twins(wide_update, 1)


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def weights_after_training(calls=30):
    torch.manual_seed(0)
    update, call = wide_update(canter.capture)
    return [call(i) for i in range(calls)][-1][1], update


def test_any_number_of_threads_gives_the_same_bits_and_then_sleeps(threads):
    alone, _ = weights_after_training()
    for count in 2, 5:
        threads(count)
        weights, update = weights_after_training()
        assert f"on {count} threads" in update.explain()
        assert_same(weights, alone, rtol=0, atol=0)
    helpers = {thread.native_id for thread in threading.enumerate() if thread.name == "canter.capture"}

    def busy_time():
        return sum(
            each.user_time + each.system_time for each in psutil.Process().threads() if each.id in helpers
        )

    deadline = time.monotonic() + 30
    while (before := busy_time(), time.sleep(0.3), busy_time())[2] != before:
        assert time.monotonic() < deadline, "the helpers go on spinning"
    assert len(helpers) >= 4


def test_a_bad_index_on_a_helper_thread_raises(threads):
    threads(2)
    captured, x = canter.capture(lambda x, i: x[i].exp().tanh(), strict=True), torch.randn(9)
    for _ in range(4):
        captured(x, torch.zeros(400_000, dtype=torch.int64))
    for place in 0, 250_000, 399_999:
        with pytest.raises(IndexError):
            captured(x, torch.zeros(400_000, dtype=torch.int64).index_fill_(0, torch.tensor(place), 9))


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_starts_helpers_of_its_own(threads):
    threads(2)
    captured, x = canter.capture(lambda x: x.tanh().exp()[7], strict=True), torch.ones(1_000_000)
    expected = [captured(x) for _ in range(5)][-1]
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(int(captured(x) != expected)))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def test_a_damaged_or_unwritable_cache_costs_time_alone(tmp_path, monkeypatch):
    compiled, compilations = machine.compiled, []
    monkeypatch.setattr(
        machine, "compiled", lambda *args, **options: compilations.append(1) or compiled(*args, **options)
    )

    def compilations_of_a_new_process(folder):
        monkeypatch.setenv("CANTER_CACHE", str(folder))
        monkeypatch.setattr(machine, "_loader", machine._Loader)
        compilations.clear()
        x = torch.randn(3, 5)
        assert_same(canter.capture(lambda x: x.softmax(1), strict=True)(x), x.softmax(1))
        return len(compilations)

    canter.capture(torch.neg)(torch.ones(1))  # The runtime is loaded once.
    count = compilations_of_a_new_process(tmp_path)
    files = sorted((tmp_path / "kernels").iterdir())
    assert count == len(files) >= 3
    assert compilations_of_a_new_process(tmp_path) == 0
    damages = itertools.cycle(
        [lambda data: data[:-9] + bytes(8) + b"x", lambda data: data[:100], lambda _: files[0].read_bytes()]
    )
    for file, damage in zip(files[::-1], damages, strict=False):
        file.write_bytes(damage(file.read_bytes()) if file != files[0] else b"")
    assert compilations_of_a_new_process(tmp_path) == count
    assert compilations_of_a_new_process(tmp_path) == 0
    assert compilations_of_a_new_process(files[0]) == count  # A file, where a folder should be.


def test_the_cache_is_the_users_own_and_tells_cpus_apart(monkeypatch, tmp_path):
    monkeypatch.delenv("CANTER_CACHE", raising=False)
    monkeypatch.chdir(tmp_path)
    assert machine.cache_folder().is_absolute()
    assert tmp_path not in machine.cache_folder().parents
    assert (
        len(
            {
                machine._Loader(machine.host()._replace(features=each)).stamp
                for each in ("", machine.host().features + ",")
            }
        )
        == 2
    )


@pytest.mark.slow
def test_a_process_with_helper_threads_ends_cleanly():
    code = "import canter, torch; torch.set_num_threads(3); f = canter.capture(lambda x: x.tanh()); "
    code += "[f(torch.ones(10**6)) for _ in range(9)]"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
