"""The transforms that count along an episode, and the primer."""

import pytest
import torch

from canter.core.errors import UsageError
from canter.core.specs import Unbounded
from canter.envs import (
    Compose,
    InitTracker,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
)
from tests.envs.transforms.scenes import fixed_policy, run
from tests.toy_envs import Counter, values

ACT = fixed_policy([0.0])


@pytest.mark.parametrize("outer", [None, InitTracker])
def test_each_row_counts_its_own_episode(outer):
    env = SerialEnv(
        2, [lambda n=n: TransformedEnv(Counter(n), Compose(StepCounter(), RewardSum())) for n in (2, 3)]
    )
    data = run(TransformedEnv(env, outer()) if outer else env, ACT, 6)
    for key in ("step_count", "episode_reward"):
        assert values(data, ("next", key)) == [[1, 2, 1, 2, 1, 2], [1, 2, 3, 1, 2, 3]]
    if outer:
        assert (data["is_init"] == (data["step_count"] == 0)).all()
        assert not data["next", "is_init"].any()


def test_a_step_limit_truncates_and_keeps_the_last_observation():
    data = run(TransformedEnv(Counter([2, 9]), StepCounter(2)), ACT, 3)
    assert values(data, ("next", "truncated")) == [[False, True, False]] * 2
    assert values(data, ("next", "terminated")) == [[False, True, False], [False] * 3]
    assert values(data, ("next", "observation")) == [[2, 3, 2]] * 2


def test_sums_of_other_keys():
    env = TransformedEnv(Counter(2), RewardSum(["observation", "reward"], ["seen", ("log", "return")]))
    data = run(env, ACT, 3)["next"]
    assert (values(data, "seen"), values(data, ("log", "return"))) == ([2, 5, 2], [1, 2, 1])


def test_a_primer_carries_what_the_policy_writes_until_the_episode_ends():
    def policy(data):
        return ACT(data).set(("next", "memory"), data["memory"] + 1)

    data = run(TransformedEnv(Counter([2, 3]), TensorDictPrimer(memory=Unbounded(1))), policy, 4)
    assert values(data, "memory") == [[0, 1, 0, 1], [0, 1, 2, 0]]


def test_a_step_without_the_count_and_a_bad_limit_are_refused():
    env = TransformedEnv(Counter(), StepCounter())
    with pytest.raises(UsageError, match="from the previous step"):
        env.step(env.reset().exclude("step_count").set("action", torch.zeros(1)))
    with pytest.raises(UsageError, match="at least 1"):
        StepCounter(0)
