import io
import os
import signal
import time

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from canter.core.errors import EnvOutputError, UsageError
from canter.core.pool import WorkerError, channel
from canter.core.specs import Binary, Categorical, Composite, Unbounded
from canter.envs import ActionMask, ArrayEnv, GymEnv, ParallelEnv, RewardSum, SerialEnv, StepCounter
from canter.envs import parallel as parallel_module
from tests.processes import all_end, ctrl_c_after, footprint, named_blocks
from tests.toy_envs import ArrayCounter, Counter, assert_same, values


class Maze(ArrayEnv):
    """Two rows with nested keys and an action mask. An illegal action is rewarded with -1."""

    def __init__(self, length):
        observed = Composite(
            {("sensors", "noise"): Unbounded(2), "action_mask": Binary(3, dtype=torch.bool)},
        )
        super().__init__(2, observation_spec=observed, action_spec=Categorical(3), max_steps=length)
        self.legal = np.ones((2, 3), bool)

    def observe(self):
        self.legal = np.arange(3) != self.rng.integers(3, size=(2, 1))
        return {("sensors", "noise"): self.rng.random((2, 2)), "action_mask": self.legal}

    def reset_arrays(self, mask):
        kept = self.legal
        observation = self.observe()
        self.legal[~mask] = kept[~mask]
        return observation

    def step_arrays(self, action):
        reward = np.where(self.legal[[0, 1], action], action, -1)
        return self.observe(), reward, self.rng.random(2) < 0.2


def mazes(kind, **options):
    def make(length):
        env = Maze(length).append_transform(StepCounter())
        return env.append_transform(RewardSum()).append_transform(ActionMask())

    return kind(3, make, create_env_kwargs=[{"length": length} for length in (2, 3, 4)], **options)


@pytest.fixture(scope="module")
def parallel():
    with mazes(ParallelEnv, num_processes=2) as env:
        yield env


def seeded_rollout(env, seed=0, policy=None):
    env.set_seed(seed)
    return env.rollout(20, policy, break_when_any_done=False)


def test_parallel_equals_serial(parallel):
    serial = mazes(SerialEnv)
    assert parallel.batch_size == (3, 2)
    assert (parallel.observation_spec, parallel.action_spec) == (serial.observation_spec, serial.action_spec)
    assert parallel.set_seed(3) == serial.set_seed(3)
    data = seeded_rollout(parallel)
    assert_same(data, seeded_rollout(serial))
    assert data["next", "reward"].min() == 0
    assert len(data["sensors", "noise"][..., 0, 0].unique()) == 6
    assert not torch.equal(data["action"], seeded_rollout(parallel, 1)["action"])


@pytest.mark.parametrize("longest", [4, 7, 256])
def test_stretches_of_random_steps_equal_serial(parallel, monkeypatch, longest):
    serial, signals, signal_worker = mazes(SerialEnv), [], parallel._pool.signal
    monkeypatch.setattr(parallel_module, "_LONGEST_STRETCH", longest)
    monkeypatch.setattr(parallel._pool, "signal", lambda *request: signals.append(signal_worker(*request)))
    results = []
    for env in (parallel, serial):
        monkeypatch.setattr(env, "_mask_keys", {})  # Random actions now depend on no observation.
        first = seeded_rollout(env)
        start = first[..., -1]["next"].set("memo", torch.ones(3, 2, 5, dtype=torch.bfloat16))
        second = env.rollout(9, auto_reset=False, tensordict=start, break_when_any_done=False)
        results.append([first, second, env.rollout(2, break_when_any_done=False)])
    for ours, theirs in zip(*results, strict=True):
        assert_same(ours, theirs)
    assert len(signals) <= 2 * (7 + 29 // longest)  # Not one for each step.


def test_a_partial_reset_keeps_the_other_rows(parallel):
    def partly_reset(env):
        env.set_seed(0)
        step = env.rand_step(env.reset())["next"].exclude("reward")
        return env.reset(step.set("_reset", torch.tensor([[0, 0], [0, 0], [0, 1]]).bool()[..., None]))

    data = partly_reset(parallel)
    assert values(data, "step_count") == [[1, 1], [1, 1], [1, 0]]
    assert_same(data, partly_reset(mazes(SerialEnv)))


def test_records_of_ever_new_layouts_cross(parallel):
    serial = mazes(SerialEnv)
    for width in (1, 2, 3, 4, 5, 6, 1):

        def policy(data, width=width):
            data["memo"] = torch.ones(3, 2, width, dtype=torch.bfloat16)
            return data.set("action", data["action_mask"].long().argmax(-1))

        assert_same(seeded_rollout(parallel, policy=policy), seeded_rollout(serial, policy=policy))
    assert not named_blocks()


def test_nothing_is_pickled_on_a_step_or_a_reset(parallel, monkeypatch):
    expected = seeded_rollout(parallel)
    parallel.set_seed(0)
    monkeypatch.setattr(channel, "Pickled", None)
    assert_same(parallel.rollout(20, break_when_any_done=False), expected)


def test_what_was_handed_out_is_not_overwritten(parallel):
    step = parallel.rand_step(parallel.reset())
    kept = step.clone()
    seeded_rollout(parallel)
    assert_same(step, kept)


def test_a_saved_state_goes_on_exactly(parallel):
    parallel.set_seed(0)
    start = parallel.reset()
    torch.save(parallel.state_dict(), file := io.BytesIO())
    expected = parallel.rollout(9, auto_reset=False, tensordict=start, break_when_any_done=False)
    assert parallel.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    again = parallel.rollout(9, auto_reset=False, tensordict=start, break_when_any_done=False)
    assert_same(again, expected)
    with pytest.raises(UsageError, match="3 envs in 2 processes"):
        parallel.load_state_dict(mazes(SerialEnv).state_dict())


@pytest.mark.parametrize("processes", [0, 3])
def test_the_number_of_processes_is_checked(processes):
    with pytest.raises(UsageError, match="2 envs need 1 to 2 processes"):
        ParallelEnv(2, Counter, num_processes=processes)


class Misshapen(Counter):
    def _step(self, tensordict):
        outcome = super()._step(tensordict)
        return outcome.set("observation", torch.zeros(2)) if tensordict["action"] == 99 else outcome


def test_step_counts_restart_for_each_env_and_a_bad_output_is_a_usage_error():
    makers = [lambda length=length: Misshapen(length).append_transform(StepCounter()) for length in (2, 3)]
    inner = ParallelEnv(2, makers, num_processes=1)
    for env in (inner, inner.append_transform(RewardSum())):
        data = env.rollout(6, break_when_any_done=False)
        assert values(data, ("next", "step_count")) == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    with pytest.raises(EnvOutputError, match=r"^In worker 0: Misshapen._step gave 'observation'"):
        inner.step(inner.reset().set("action", torch.full((2, 1), 99.0)))
    assert all_end(inner._pool.pids, 0)


@pytest.mark.slow
def test_four_workers_differ_and_equal_a_rebuild_and_the_serial_env():
    def first_steps(kind, **options):
        with kind(4, lambda: GymEnv("CartPole-v1"), **options) as env:
            env.set_seed(0)
            return env.rollout(60, break_when_any_done=False)

    data = first_steps(ParallelEnv)
    assert len(data["observation"][:, 0].unique(dim=0)) == 4
    assert_same(data, first_steps(ParallelEnv, num_processes=3))
    assert_same(data, first_steps(SerialEnv))


class StillbornOrSlow(Counter):
    def _reset(self, tensordict):
        self.pause = tensordict["pause"].item() if tensordict is not None and "pause" in tensordict else 0
        return super()._reset(tensordict).set("done", torch.tensor([not self.pause]))

    def _step(self, tensordict):
        time.sleep(self.pause)
        return super()._step(tensordict)


@pytest.mark.slow
def test_a_stretch_keeps_odd_flags_survives_an_interrupt_and_times_out_by_the_step():
    def paused(env, seconds):
        start = TensorDict(pause=torch.full((2, 1), seconds), batch_size=[2])
        return env.rollout(30, tensordict=start, break_when_any_done=False)

    makers = [lambda length=length: StillbornOrSlow(length) for length in (30, 45)]
    with ParallelEnv(2, makers, timeout=2) as env:
        with pytest.raises(KeyboardInterrupt), ctrl_c_after(0.3):
            paused(env, 0.1)
        assert paused(env, 0.1).batch_size == (2, 30)  # In all it takes longer than the timeout.
        for each in (env, serial := SerialEnv(2, makers)):
            each.set_seed(0)
        assert_same(*(each.rollout(100, break_when_any_done=False) for each in (env, serial)))
        with pytest.raises(WorkerError, match="is stuck"):
            paused(env, 1000.0)


class GloballyRandom(Counter):
    def _reset(self, tensordict, offset=0):
        return TensorDict(observation=torch.rand(1) + np.random.rand() + offset)


@pytest.mark.slow
def test_global_streams_differ_between_workers_follow_the_seed_and_are_saved():
    with ParallelEnv(2, GloballyRandom) as env:
        assert len(env.reset()["observation"].unique()) == 2
        env.set_seed(0)
        first, state, second = env.reset(), env.state_dict(), env.reset()
        env.set_seed(0)
        torch.testing.assert_close(env.reset(offset=5)["observation"], first["observation"] + 5)
        env.reset()
        env.load_state_dict(state)
        assert_same(env.reset(), second)


@pytest.mark.slow
def test_a_killed_worker_is_named_and_nothing_is_left():
    env = ParallelEnv(2, Counter)
    env.rollout(2)
    os.kill(env._pool.pids[1], signal.SIGTERM)
    with pytest.raises(WorkerError, match="Worker 1 died with exit code"):
        env.rollout(10**6, break_when_any_done=False)
    assert all_end(env._pool.pids, 0)
    assert not named_blocks()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_memory_and_descriptors_are_flat_over_a_million_steps():
    with ParallelEnv(2, lambda: ArrayCounter((50, 70) * 25)) as env:
        footprints = []
        for rollouts in (5, 100):
            for index in range(rollouts):  # Stretches at once, and a round trip for each step.
                env.rollout(100, env.rand_action if index % 2 else None, break_when_any_done=False)
            footprints.append(footprint(env._pool.pids))
    (memory_before, descriptors_before), (memory, descriptors) = footprints
    assert descriptors == descriptors_before
    assert np.subtract(memory, memory_before).max() < 5
