"""Runs on a fake Ray, and ranks that are threads. `test_real_scaling.py` has the real ones."""

import copy
import functools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import canter
from canter.collectors.actors import ActorReplacedWarning
from canter.collectors.remote import POLICY_VERSION
from canter.collectors.team import Member
from canter.core.errors import UsageError
from canter.core.moments import RunningMoments
from canter.core.process_streams import lent_streams
from canter.core.ranks import Ranks
from canter.objectives.value.functional import vtrace_advantage_estimate
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import RunFolder
from canter.runs.scaling import made_algorithm, own_settings
from canter.sources.envs.opening import open_source
from canter.training import Advantages
from examples import ray_collector
from tests.algorithms.building import built
from tests.algorithms.test_stride import Treadmill, longest_returns
from tests.fake_ray import clusters  # noqa: F401
from tests.scaling_checks import REPLAYED, UPDATES, check_replayed_update, check_update

pytestmark = pytest.mark.usefixtures("clusters")
BRIEF = {"frames": 256, "num_envs": 4, "rollout_steps": 16, "hidden": (8,), "eval_episodes": 1}


@given(st.integers(0, 1000), st.sampled_from([0.0, 0.7, 1.0]))
def test_vtrace_is_the_sum_in_the_paper(seed, lmbda):
    rng, gamma, steps = np.random.default_rng(seed), 0.9, 7
    log_ratio, value, next_value, reward = rng.normal(size=(4, 1, steps, 1))
    terminated, truncated = rng.random((2, 1, steps, 1)) < 0.15
    done = terminated | truncated
    next_value[:, :-1] = np.where(done[:, :-1], next_value[:, :-1], value[:, 1:])
    arrays = (value, next_value, reward, done, terminated)
    estimator = Advantages.__new__(Advantages)
    estimator._gae, estimator._log_probs = (
        types.SimpleNamespace(gamma=gamma, lmbda=lmbda),
        lambda _: log_ratio[..., 0],
    )
    batch = {("next", "reward"): reward, ("next", "done"): done, ("next", "terminated"): terminated}
    found = estimator._corrected(batch | {"action_log_prob": np.zeros((1, steps))}, value, next_value)
    advantage, target = found["advantage"], found["value_target"]

    rho = np.minimum(1, np.exp(log_ratio)).ravel()
    errors = rho * (reward + gamma * next_value * ~terminated - value).ravel()
    for start in range(steps):
        expected, trace = value[0, start, 0], 1.0
        for step in range(start, steps):
            expected += trace * errors[step]
            trace *= gamma * lmbda * rho[step] * ~done[0, step, 0]
        assert target[0, start, 0] == pytest.approx(expected)
    if lmbda == 1:
        np.testing.assert_allclose(
            advantage, vtrace_advantage_estimate(gamma, log_ratio, 0 * value, *arrays)[0]
        )


@given(st.lists(st.integers(0, 30), min_size=3, max_size=3), st.sampled_from([0.0, 1e6]))
def test_moments_that_grew_apart_merge_into_those_of_all_rows(counts, offset):
    rng, merged = np.random.default_rng(counts), RunningMoments([2])
    common, *own = [rng.normal(offset + count, 1, (count, 2)) for count in counts]
    merged.update(common)
    before = merged.packed()
    for rows in own:
        apart = RunningMoments([2])
        apart.unpack(before)
        apart.update(rows)
        merged.absorb(apart.since(before))
    assert merged.count == sum(counts)
    if merged.count:
        rows = np.concatenate([common, *own])
        np.testing.assert_allclose(merged.mean, rows.mean(0))
        np.testing.assert_allclose(merged.deviation(0), rows.std(0), rtol=1e-6)


@pytest.mark.parametrize(("name", "env", "options"), UPDATES)
def test_a_batch_is_corrected_only_as_far_as_it_is_stale(name, env, options):
    with built(
        name, env, **BRIEF | options | {"workers": 2, "ray": "local", "normalize_observations": False}
    ) as learner:
        traced, untraced = (Advantages(learner.critic, 0.99, lmbda) for lmbda in (0.9, 0))
        batch = learner.experience.collect()
        fresh, stale = (
            traced(batch),
            untraced(batch | {"action_log_prob": batch["action_log_prob"] + np.log(2)}),
        )
        del batch[POLICY_VERSION]
        for key, expected in traced(batch).items():
            np.testing.assert_allclose(fresh[key], expected, atol=1e-4)
        one_step = untraced(batch)
        np.testing.assert_allclose(stale["advantage"], one_step["advantage"] / 2, atol=1e-4)
        np.testing.assert_allclose(stale["action_log_prob"], one_step["action_log_prob"], atol=1e-5)


def test_ppo_learns_from_stale_batches_and_a_replaced_actor(train, request):
    def kill_an_actor(row):
        cluster = request.getfixturevalue("clusters")[0]
        cluster.actors[0].is_dead |= row["frames"] == 5 * 2048

    with pytest.warns(ActorReplacedWarning):
        agent = train(
            "ppo", "CartPole-v1", ray="local", frames=61_440, eval_episodes=2, callback=kill_an_actor
        )
    rows = RunFolder(agent.run).read_metrics()
    assert agent.summary["return"] > 150
    assert [row["frames"] for row in rows] == list(range(2048, 61_441, 2048))
    assert rows[-1]["actors_replaced"] == 1
    assert np.mean([row["policy_lag"] for row in rows]) > 0.5
    assert 61_440 - 24 * 500 <= sum(row.get("episodes", 0) * row.get("length", 0) for row in rows) <= 61_440
    assert RunFolder(agent.run).load_checkpoint()["algorithm"]["normalizers"]["reward"]["count"] == 61_440


def test_the_example_weighs_a_stale_step_once(monkeypatch):
    drifts = []

    class Spy(ray_collector.ClipPPOLoss):
        def forward(self, steps):
            terms = super().forward(steps)
            drifts.append(abs(terms["kl_approx"].item()))
            return terms

    monkeypatch.setattr(ray_collector, "ClipPPOLoss", Spy)
    ray_collector.main(frames=3072)
    assert max(drifts[::24]) < 1e-6 < max(drifts)  # The ratio is 1 in the first of each batch's updates.


def test_a_ray_run_resumes_with_new_seeds_and_also_without_ray(train, monkeypatch):
    seeds, set_seed = [], Member.set_seed
    monkeypatch.setattr(
        Member, "set_seed", lambda self, seed, *more: seeds.append(seed) or set_seed(self, seed, *more)
    )
    agent = train("a2c", "CartPole-v1", ray="local", **BRIEF | {"workers": 3})
    assert (agent.config.settings.num_envs, agent.summary["frames"]) == (6, 288)
    assert canter.resume(agent.run, frames=384, progress=False).summary["frames"] == 384
    assert len({*seeds[:3], *seeds[-3:]}) == 6
    RunFolder(agent.run).write_config(agent.config.changed(ray=None, workers=0))
    assert canter.resume(agent.run, frames=480, progress=False).summary["updates"] == 5


class ThreadRanks(Ranks):
    """Threads share torch's random generator, so they take turns: a race would make each run another."""

    def __init__(self, rank, board, turns):
        super().__init__(rank, len(board))
        self._board, self._turns = board, turns

    def run(self, function, *arguments):
        self._await_turn()
        try:
            function(self, *arguments)
        finally:
            self._give_turn()

    def gather(self, value):
        self._board[self.rank] = copy.deepcopy(value)
        self._let_the_others_catch_up()
        values = list(self._board)
        self._let_the_others_catch_up()
        return values

    def _let_the_others_catch_up(self):
        with lent_streams():
            self._give_turn()
            self._await_turn()

    def _give_turn(self):
        self._turns[(self.rank + 1) % self.size].release()

    def _await_turn(self):
        assert self._turns[self.rank].acquire(timeout=200), "another rank failed or hangs"

    def led(self, function, *arguments):
        return self.gather(None if self.rank else function(*arguments))[0]

    def _add_up(self, tensor):
        tensor.copy_(functools.reduce(torch.add, self.gather(tensor)))


def on_two_ranks(function, *arguments):
    board, turns = [None, None], [threading.Semaphore(1), threading.Semaphore(0)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda rank: ThreadRanks(rank, board, turns).run(function, *arguments), range(2)))


@pytest.mark.parametrize("case", UPDATES[:3], ids=str)
def test_two_ranks_make_the_update_of_one_process_on_the_joined_batch(case):
    on_two_ranks(check_update, *case)


@pytest.mark.parametrize("name", REPLAYED)
def test_two_ranks_make_the_update_of_one_process_on_the_joined_samples(name, tmp_path):
    on_two_ranks(check_replayed_update, name, tmp_path)


def test_a_termination_on_one_rank_keeps_strides_returns_long_on_all():
    def check(ranks):
        settings = {"frames": 40, "warmup_frames": 20, "num_envs": 2, "n_step_updates": 4, "hidden": (8,)}
        settings = algorithm_class("stride").Settings(
            **settings, normalize_rewards=True, backend="torch", device="cpu", threads=1
        )
        source = open_source(lambda: Treadmill(falls=ranks.rank == 1), vars(settings))
        with made_algorithm("stride", own_settings(settings, ranks), source, ranks) as stride:
            assert longest_returns(stride, 40) == [3] * 20
            ranks.any = lambda flag: pytest.fail("ranks that know of a termination still exchange it")
            assert longest_returns(stride, 44) == [3] * 4

    on_two_ranks(check)


@pytest.mark.parametrize(
    ("algorithm", "options", "message"),
    [("mappo", {}, "mappo cannot train under torchrun"), ("ppo", {"ray": "local"}, "one learner")],
)
def test_what_cannot_be_data_parallel_is_refused_under_torchrun(
    algorithm, options, message, train, monkeypatch
):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UsageError, match=message):
        train(algorithm, "CartPole-v1", **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"num_envs": 3}, "evenly"), ({"backend": "compile"}, "--backend"), ({"device": "cuda:0"}, "--device")],
)
def test_settings_that_ranks_cannot_share_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        own_settings(algorithm_class("ppo").Settings(**{"device": "cpu"} | options), Ranks(1, 2))


def test_ray_is_refused_where_it_would_not_be_used(train):
    with pytest.raises(UsageError, match="iql cannot train with --ray"):
        train("iql", "steps.csv", ray="local")
    with pytest.raises(UsageError, match="--ray takes"):
        train("ppo", "CartPole-v1", ray="")
