"""A `KernelEnv`, compiled, is held to its own code as plain Python. Each env here costs a compilation."""

import copy
import dataclasses
import inspect
import math
import pickle
import random

import gymnasium
import numba
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from canter.core.errors import EnvOutputError, UsageError
from canter.envs import KernelEnv, check_env_specs
from canter.envs.kernel.batch import KernelBatch
from canter.envs.twins import CartPole
from tests.toy_envs import assert_same

MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))


doubled = numba.vectorize(lambda x: 2 * x)


def distance(a, b):
    return abs(a[0] - b[0]) + abs(a[1] - b[1])


@dataclasses.dataclass
class Prices:
    bump: float = 0.25


class Walk(KernelEnv):
    max_episode_steps = 12

    def __init__(self, size=4):
        self.observation_space = spaces.Box(-9, 99, (3 + size,))
        self.action_space = spaces.Discrete(4, start=1)
        self.size, self.prices, self.total, self.goal = size, Prices(), 0, None

    def reset(self):
        self.place, self.total = (0, 0), 0
        self.goal = (self.np_random.integers(1, self.size), self.np_random.integers(self.size))
        self.visits = np.zeros((self.size, self.size))
        return self.observe()

    def step(self, action):
        down, right = MOVES[action - 1]
        self.place = (self.inside(self.place[0] + down), self.inside(self.place[1] + right))
        self.visits[self.place] += self.np_random.choice((1, 2), p=(0.9, 0.1)) + self.np_random.choice(2) / 8
        self.total += np.clip(self.np_random.normal(), -0.5, 0.5) * self.prices.bump
        return self.observe(), self.total - self.gap, self.gap == 0

    def action_masks(self):
        return self.place[1] < self.size - 1, True, self.place[1] > 0, self.place[0] > 0

    def observe(self):
        return *self.place, self.gap, self.visits[0]

    def inside(self, index, low=0):
        return min(max(index, low), self.size - 1)

    @property
    def gap(self):
        return distance(self.place, self.goal)


class HastyWalk(Walk):
    def step(self, action):
        observation, reward, terminated = super().step(action)
        return observation, reward - 1, terminated, self.visits.max() > 2


def in_python(batch, row):
    return batch._layout.in_python(batch._rows[row], batch._env)


def test_every_row_steps_as_plain_python_does_and_is_saved_whole():
    batch = HastyWalk().batched(3)
    check_env_specs(batch, seed=0)
    batch.set_seed(1)
    singles, steps = [in_python(batch, row) for row in range(3)], batch.rollout(60, break_when_any_done=False)
    for env, row in zip(singles, steps, strict=True):
        observation, _ = env.reset()
        for step in row:
            np.testing.assert_allclose(step["observation"], observation)
            assert step["action_mask"].tolist() == list(env.action_masks())
            assert step["action_mask"][step["action"]]
            observation, reward, terminated, truncated, _ = env.step(step["action"].item() + 1)
            np.testing.assert_allclose(step["next", "observation"], observation)
            assert step["next", "reward"].item() == pytest.approx(reward, abs=1e-5)
            assert (step["next", "terminated"], step["next", "truncated"]) == (terminated, truncated)
            observation = env.reset()[0] if terminated or truncated else observation
    assert steps["next", "terminated"].any()
    assert steps["next", "truncated"].any()
    assert not torch.equal(steps[0]["next", "reward"], steps[1]["next", "reward"])
    twin = pickle.loads(pickle.dumps(batch))
    assert_same(*(each.rollout(30, break_when_any_done=False) for each in (twin, batch)))


@pytest.mark.filterwarnings("ignore:.*render modes")
def test_it_is_a_gymnasium_env():
    check_env(env := HastyWalk())
    assert env.reset(seed=3)[0].tolist() == env.reset(seed=3)[0].tolist()
    assert gymnasium.vector.SyncVectorEnv([CartPole] * 2).reset(seed=0)[0].shape == (2, 4)
    with pytest.raises(UsageError, match="takes no options"):
        env.reset(options={"size": 2})
    with pytest.raises(UsageError, match="takes Discrete"):
        env.step(0)


class Trap(KernelEnv):
    """It goes wrong, in the way that `fault` names, only long after any trial."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-1, 1, (2,))

    def __init__(self, fault=0):
        self.fault, self.count, self.before, self.cells, self.after = fault, 0, 7, np.zeros(3), 7

    def reset(self):
        return self.before + self.after

    def step(self, action):
        self.count += 1
        fault = self.fault * (self.count == 300)
        far = 3 + self.np_random.integers(2)
        if fault == 1:
            self.cells[far] = 1  # write
        if fault == 2:
            return self.cells[-far - 1], 0.0, False  # read
        if fault == 3:
            self.cells[np.array([0, far])] = 1  # fancy
        if fault == 4:
            raise KeyError("the user's own")  # own
        if fault == 5:
            return 1.0, 1 / (self.count - 300), False  # division
        if fault == 6:
            self.cells = np.zeros(far + 1)
        return (
            math.nan if fault == 7 else float(self.before + self.after),
            math.inf if fault == 8 else 0.0,
            False,
        )


def line_with(text, kind):
    lines, first = inspect.getsourcelines(kind)
    return first + next(number for number, line in enumerate(lines) if text in line)


@pytest.mark.parametrize(
    ("fault", "kind", "mark"),
    [
        (1, IndexError, "write"),
        (2, IndexError, "read"),
        (3, IndexError, "fancy"),
        (4, KeyError, "own"),
        (5, ZeroDivisionError, "division"),
    ],
)
def test_a_late_fault_raises_pythons_own_error_at_the_users_line(fault, kind, mark):
    batch = KernelBatch([Trap(), Trap(fault), Trap()])
    with pytest.raises(kind) as caught:
        batch.rollout(400)
    assert caught.traceback[-1].lineno + 1 == line_with(f"# {mark}", Trap)
    assert batch._rows["count"][:3].tolist() == [300, 299, 299]
    assert (batch._rows[["before", "after"]][:3].tolist(), batch._rows["cells"].any()) == (
        [(7, 7)] * 3,
        False,
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [(6, "Trap.cells has become"), (7, r"Trap.step \(.*observation nan"), (8, r"Trap.step \(.*reward inf")],
)
def test_a_late_value_that_does_not_fit_is_named(fault, message):
    with pytest.raises((UsageError, EnvOutputError), match=message):
        Trap(fault).batched(2).rollout(400)


def test_an_action_outside_the_space_is_refused():
    for env, action in (
        (CartPole(), [2]),
        (CartPole(), [[1, 0]]),
        (CartPole(), [0.5]),
        (Trap(), [[0, math.nan]]),
    ):
        batch = env.batched(1)
        with pytest.raises(UsageError, match="takes"):
            batch.step(batch.reset().set("action", torch.tensor(action)))


class Plain(KernelEnv):
    observation_space, action_space = spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])

    def __init__(self):
        self.count, self.cells, self.kept, self.log = 0, np.zeros(2), np.zeros(2), []

    def reset(self):
        return -1

    def step(self, action):
        self.act()
        return action[1] - 1, 0, False


class GlobalDraw(Plain):
    def act(self):
        self.count = np.random.randint(3)  # here


class PythonDraw(Plain):
    def act(self):
        self.count = random.randrange(3)  # here


class Appends(Plain):
    def act(self):
        self.log.append(1)  # here


class Unchecked(Plain):
    def act(self):
        self.cells.flat[self.count] = 1  # here


class HandsOn(Plain):
    def act(self):
        id(self)  # here


class Misspelt(Plain):
    def act(self):
        if self.count:
            self.count = self.cont  # here


class WritesOut(Plain):
    def act(self):
        np.add(self.kept, 1, self.cells)  # here


class Vectorizes(Plain):
    def act(self):
        if self.count:
            self.count = doubled(self.count)  # here


class Rounds(Plain):
    def act(self):
        if self.count:
            self.count /= 2  # here


class Untyped(Plain):
    def act(self):
        self.count = len(np.histogram2d(self.cells, self.cells))  # here


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (GlobalDraw, "self.np_random"),
        (PythonDraw, "self.np_random"),
        (Appends, "list"),
        (Unchecked, "cannot be checked"),
        (HandsOn, "hands on `self`"),
        (Misspelt, "does not exist"),
        (WritesOut, "to write into"),
        (Vectorizes, "plain function"),
        (Rounds, "holds int64, and is given float64"),
        (Untyped, "histogram2d"),
    ],
)
def test_what_cannot_be_compiled_is_refused_with_its_line(kind, message):
    with pytest.raises(UsageError, match=message) as caught:
        kind().batched(2)
    assert f"{__file__}:{line_with('# here', kind)}" in str(caught.value)


class Shares(Plain):
    def act(self):
        self.kept = self.cells
        self.cells += 1


class Overflows(Plain):
    def act(self):
        self.cells[0] = (self.count + 2**62) * 4


def test_two_names_for_an_array_that_changes_are_refused():
    with pytest.raises(UsageError, match=r"cells and \.kept are one array"):
        Shares().batched(1)


@pytest.mark.slow
def test_code_that_gives_other_numbers_when_compiled_is_refused():
    with pytest.raises(UsageError, match=r"attribute cells .* plain Python"):
        Overflows().batched(1)


class Idioms(KernelEnv):
    """Python that numba takes differently, long after any trial. From `fault` 1 on it is a mistake."""

    observation_space, action_space = spaces.Box(-1e3, 1e3, (11,)), spaces.Box(-1, 1, (4,))

    def __init__(self, fault=0):
        self.fault, self.count, self.walls, self.bytes = (
            fault,
            0,
            np.zeros((2, 2), bool),
            np.zeros(1, np.uint8),
        )
        self.a, self.b = np.arange(4, dtype=np.float32), np.ones(4, np.float32)

    def reset(self):
        return self.a, self.b, self.walls[0], 0

    def step(self, action):
        self.count += 1
        fault, old, reward = self.fault * (self.count == 130), self.a, 0.0
        if self.count > 120:
            self.a = self.a + np.float32(1)
            reward = (self.a - old).sum() + self.a @ action + np.linalg.norm(self.bytes + 2)
            self.a = old if self.count % 3 else self.a
            self.a, self.b = self.b, self.a
            self.b[1:] -= self.b[:-1] / 4
            self.walls[0, self.np_random.integers(2)] ^= True
        if fault == 1:
            self.a += self.b[:2]
        if fault != 2:
            bonus = 2 ** (125 - self.count) if self.count > 120 else 0
        if fault == 3:
            self.bytes = self.bytes.astype(np.int64) - 1
        return (self.a, self.b, self.walls[0], bonus), reward, False


@pytest.mark.slow
def test_idioms_mean_what_they_do_in_python():
    batch = Idioms().batched(1)
    env, steps = in_python(batch, 0), batch.rollout(140)[0]
    for step in steps:
        observation, reward, *_ = env.step(step["action"].numpy())
        np.testing.assert_allclose(step["next", "observation"], observation, rtol=1e-5)
        assert step["next", "reward"].item() == pytest.approx(reward, abs=1e-4)
    for fault, kind in (1, ValueError), (2, UnboundLocalError), (3, UsageError):
        with pytest.raises(kind, match=r"broadcast|bonus|bytes has become"):
            Idioms(fault).batched(1).rollout(140)


STRIDE = 1


class Strides(Plain):
    def act(self):
        self.count += STRIDE


@pytest.mark.slow
def test_the_cache_notices_a_changed_constant_and_survives_damage(monkeypatch, tmp_path):
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path))
    for stride in 1, 5, 5:
        monkeypatch.setitem(globals(), "STRIDE", stride)
        steps = (batch := Strides().batched(2)).rollout(3)
        assert batch._rows["count"][0] == 3 * stride
        assert torch.equal(steps["next", "observation"], steps["action"][..., 1])
        for file in tmp_path.rglob("*.nb?") if stride == 5 else ():
            file.write_bytes(b"damaged")


def test_mistakes_in_the_class_are_named():
    with pytest.raises(UsageError, match=r"reset\(self\)"):

        class Seeded(KernelEnv):
            def reset(self, *, seed=None, options=None): ...

    env = copy.copy(Trap())
    env.observation_space = spaces.Dict(a=spaces.Discrete(2))
    with pytest.raises(UsageError, match="needs a Box"):
        env.batched(1)
    large = Trap()
    large.cells = np.zeros(10**6)
    with pytest.raises(UsageError, match="global array"):
        large.batched(1)
