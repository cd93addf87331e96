"""Every storage with every sampler, held to a plain Python model through writes, updates and reloads."""

import copy
import math
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from canter import data
from canter.core.errors import UsageError
from tests.data.steps import SAMPLERS, STORAGES, assert_same, assert_same_state, steps

ALPHA, BETA, EPS = 0.5, 0.7, 0.01
KINDS = [*STORAGES, "two dimensions", "frames once", "torch arrays"]


class TorchArrays(data.LazyTensorStorage):
    """The path that a GPU takes, on the CPU."""

    def _is_host(self):
        return False


class Machine(RuleBasedStateMachine):
    kind = sampler = None

    @initialize(
        length=st.integers(1, 12), lanes=st.integers(1, 3), slice_len=st.integers(1, 3), flag=st.booleans()
    )
    def start(self, length, lanes, slice_len, flag):
        self.ndim = 2 if self.kind in ("two dimensions", "frames once") else 1
        self.lanes = lanes if self.ndim == 2 else 1
        self.length, self.slice_len, self.strict = length, slice_len, flag
        self.buffer = self.build()
        self.count = 0
        self.forget()

    def build(self):
        size = self.length * self.lanes
        storage = {
            **STORAGES,
            "two dimensions": lambda size: data.LazyMemmapStorage(size, ndim=2),
            "frames once": lambda size: data.LazyTensorStorage(size, ndim=2, store_once={"observation": 1}),
            "torch arrays": TorchArrays,
        }[self.kind](size)
        slices = {"num_slices": 30} if self.length % 2 else {"slice_len": self.slice_len}
        slices["strict_length"] = self.strict
        sampler = {
            **SAMPLERS,
            "prioritized": lambda size: data.PrioritizedSampler(size, ALPHA, BETA, EPS),
            "slices": lambda size: data.SliceSampler(**slices),
            "prioritized slices": lambda size: data.PrioritizedSliceSampler(size, ALPHA, BETA, EPS, **slices),
        }[self.sampler](size)
        return data.TensorDictReplayBuffer(storage=storage, sampler=sampler)

    def forget(self):
        self.history = [[] for _ in range(self.lanes)]  # For each env, every step ever written.
        self.largest, self.unseen = 1.0, set()

    def held(self):
        return [step for lane in self.history for step in lane[-self.length :]]

    def slices(self):
        """The slices that may be drawn, as tuples of numbers."""
        found = set()
        for lane in self.history:
            episodes = [[]]
            for step in lane[-self.length :]:
                episodes[-1].append(step["number"])
                if step["done"]:
                    episodes.append([])
            for episode in episodes:
                for start in range(len(episode)):
                    cut = tuple(episode[start : start + self.slice_len])
                    may_be_short = not self.strict and (start == 0 or self.sampler == "prioritized slices")
                    if len(cut) == self.slice_len or may_be_short:
                        found.add(cut)
        return found

    @rule(count=st.integers(0, 15), seed=st.integers(0, 99), with_priority=st.booleans())
    def write(self, count, seed, with_priority):
        random, size = np.random.default_rng(seed), len(self.held())
        numbers = self.count + np.arange(self.lanes * count).reshape(self.lanes, count)
        done, priorities = random.random(numbers.shape) < 0.25, random.integers(0, 9, numbers.shape) / 2
        batch = steps(numbers, done)
        with_priority &= "prioritized" in self.sampler
        if with_priority:
            batch["td_error"] = torch.tensor(priorities)
        batch = batch if self.ndim == 2 else batch[0]
        index = self.buffer.add(batch[..., 0]) if count == 1 else self.buffer.extend(batch)
        expected = []
        for time in range(count):
            for env, lane in enumerate(self.history):
                place = [len(lane) % self.length, env] if self.ndim == 2 else len(lane) % self.length
                priority = priorities[env, time] if with_priority else self.largest
                lane.append({"number": numbers[env, time], "done": done[env, time], "priority": priority})
                lane[-1]["index"] = place
                expected.append(place)
        assert ([index] if isinstance(index, int) else index.tolist()) == expected
        if with_priority and count:
            self.largest = max(self.largest, priorities.max())
        self.count += numbers.size
        if len(self.held()) != size:
            self.unseen = set()
        self.check_contents()

    def check_contents(self):
        assert len(self.buffer) == len(self.held())
        if self.held():
            held = sorted(self.held(), key=lambda step: np.atleast_1d(step["index"])[::-1].tolist())
            expected = steps([step["number"] for step in held], [step["done"] for step in held])
            assert_same(self.buffer[:].exclude("index", "td_error").reshape(-1), expected)

    @precondition(lambda self: self.held())
    @rule(fault=st.sampled_from(["priority", "shape", "key"]))
    def refused_write(self, fault):
        batch = steps(np.arange(2 * self.lanes).reshape(self.lanes, 2))
        if fault == "priority" and "prioritized" in self.sampler:
            batch["td_error"] = torch.tensor([1.0, math.nan]).expand(self.lanes, 2)
        elif isinstance(self.buffer.storage, data.ListStorage):
            return
        elif fault == "shape":
            batch["next", "reward"] = torch.zeros(self.lanes, 2, 3)
        else:
            del batch["next", "truncated"]
        before = self.buffer.state_dict()
        with pytest.raises(UsageError):
            self.buffer.extend(batch if self.ndim == 2 else batch[0])
        assert_same_state(self.buffer.state_dict(), before)

    @precondition(lambda self: self.held() and "prioritized" in self.sampler)
    @rule(changes=st.lists(st.tuples(st.integers(0, 99), st.floats(0, 20)), min_size=1, max_size=5))
    def update(self, changes):
        held, priorities = self.held(), [priority for _, priority in changes]
        chosen = [held[pick % len(held)] for pick, _ in changes]
        self.buffer.update_priority(torch.tensor([step["index"] for step in chosen]), np.array(priorities))
        for step, priority in zip(chosen, priorities, strict=True):
            step["priority"], self.largest = priority, max(self.largest, priority)
        self.sample(2)

    @precondition(lambda self: self.held())
    @rule(count=st.integers(1, 6))
    def sample(self, count):
        held = {step["number"]: step for step in self.held()}
        if "slices" in self.sampler:
            count = 30 * self.slice_len
            if not self.slices():
                with pytest.raises(UsageError, match="No episode"):
                    self.buffer.sample(count)
                return
        batch = self.buffer.sample(count)
        numbers = batch["number"].tolist()
        assert batch["index"].flatten().tolist() == np.ravel([held[n]["index"] for n in numbers]).tolist()
        assert batch["next", "observation"][:, 0].tolist() == [number + 0.5 for number in numbers]
        firsts = numbers
        if "slices" in self.sampler:
            cuts = np.split(numbers, batch["next", "truncated"][:, 0].nonzero()[:-1, 0] + 1)
            assert len(cuts) == 30
            assert set(map(tuple, cuts)) <= self.slices()
            firsts = [cut[0] for cut in cuts for _ in cut]
        elif self.sampler == "without replacement":
            self.unseen = self.unseen or {str(step["index"]) for step in held.values()}
            assert len(numbers) == min(count, len(self.unseen))
            for number in numbers:
                self.unseen.remove(str(held[number]["index"]))
        if "prioritized" in self.sampler:
            least = min(step["priority"] for step in held.values()) + EPS
            weights = [((held[first]["priority"] + EPS) / least) ** (-ALPHA * BETA) for first in firsts]
            assert batch["priority_weight"].tolist() == pytest.approx(weights, rel=1e-5)

    @precondition(lambda self: self.held() and self.sampler != "without replacement")
    @rule()
    def sample_evenly(self):
        """With evenly spread numbers in place of random ones, the counts are the probabilities."""
        if "slices" in self.sampler and not (self.slices() and self.buffer.sampler.slice_len):
            return
        masses = {step["number"]: (step["priority"] + EPS) ** ALPHA for step in self.held()}
        draws, length = 2000, self.slice_len if "slices" in self.sampler else 1
        spread = [(np.arange(draws) + 0.5) / draws, np.arange(draws) * 0.6180339887 % 1]
        with mock.patch.object(self.buffer._stream, "uniform", side_effect=spread):
            batch = self.buffer.sample_flat(draws * length)
        numbers = np.asarray(batch["number"])
        if "slices" in self.sampler:
            numbers = numbers[np.roll(np.asarray(batch["next", "truncated"])[:, 0], 1)]
            masses = {cut[0]: masses[cut[0]] for cut in self.slices()}
        assert set(numbers) == set(masses)
        if self.sampler != "slices":
            for number, mass in masses.items():
                assert abs((numbers == number).sum() - draws * mass / sum(masses.values())) <= 1.001

    @rule(way=st.sampled_from(["dump", "state_dict", "copy", "over old rows"]))
    def reload(self, way):
        old, self.buffer = self.buffer, self.build()
        if way == "over old rows":
            self.buffer.extend(steps(np.arange(-9, 0)))
        if way == "dump":
            with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):
                old.dumps(folder)
                self.buffer.loads(folder)
        elif way == "copy":
            self.buffer = copy.deepcopy(old)
        else:
            self.buffer.load_state_dict(old.state_dict())
        self.check_contents()
        if self.held() and ("slices" not in self.sampler or self.slices()):
            assert_same(
                copy.deepcopy(self.buffer).sample(30 * self.slice_len), old.sample(30 * self.slice_len)
            )

    @precondition(lambda self: self.count % 5 == 4)
    @rule()
    def empty(self):
        self.buffer.empty()
        self.forget()
        self.check_contents()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("examples", [3, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_follows_its_model(kind, sampler, examples):
    machine = type("Machine", (Machine,), {"kind": kind, "sampler": sampler})
    limits = settings(max_examples=examples, stateful_step_count=25, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=limits)
