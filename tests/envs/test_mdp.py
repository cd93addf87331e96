import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import LazyStackedTensorDict, TensorDict

from canter.envs import step_mdp
from tests.modules.oracle import torchrl
from tests.toy_envs import Counter, assert_same

SETTINGS = list(itertools.product((True, False), repeat=4))
NAMES = ["observation", "other", "action", "reward", "done", "terminated"]
KEYS = [*NAMES, *((*group, name) for group in (["a"], ["a", "b"], ["c"]) for name in NAMES)]
NAMED = {
    "flat": {},
    "nested": {f"{name}_keys": ("a", name) for name in ("reward", "done", "action")},
    "lists": {f"{name}_keys": [name, ("a", "b", name)] for name in ("reward", "done", "action")},
}


def make_step(before=KEYS, after=KEYS[::2]):
    step = TensorDict({key: torch.rand(2, 1) for key in before}, [2], names=["envs"])
    return step.set("next", TensorDict({key: torch.rand(2, 1) for key in after}, [2]))


@pytest.mark.parametrize("keys", NAMED)
@pytest.mark.parametrize("settings", SETTINGS)
def test_equals_torchrl(settings, keys):
    for step in (make_step(), make_step(KEYS[::2], KEYS[1::2]), make_step(KEYS, KEYS)):
        ours, theirs = (
            function(step, None, *settings, **NAMED[keys])
            for function in (step_mdp, torchrl("envs").step_mdp)
        )
        assert_same(ours, theirs)
        assert ours.names == theirs.names


@given(
    st.sets(st.sampled_from(KEYS)),
    st.sets(st.sampled_from(KEYS)),
    st.sampled_from(SETTINGS),
    st.sampled_from(list(NAMED)),
)
def test_any_keys_follow_the_definition(before, after, settings, keys):
    step, (keep_other, *excluded) = make_step(before, after), settings
    named = [NAMED[keys].get(f"{name}_keys", name) for name in ("reward", "done", "action")]
    named = [key if isinstance(key, list) else [key] for key in named]
    expected = {key: step[key] for key in before if keep_other or key in named[2]}
    expected |= {key: step["next", key] for key in after}
    dropped = [key for exclude, group in zip(excluded, named, strict=True) if exclude for key in group]
    result = step_mdp(step, None, *settings, **NAMED[keys])
    assert_same(result, TensorDict(expected, [2]).exclude(*dropped))


def test_updates_a_given_tensordict_as_torchrl_does():
    step, target = make_step(), make_step(["action", "mine", ("a", "mine")]).exclude("next")
    expected = torchrl("envs").step_mdp(step, target.clone())
    assert step_mdp(step, target) is target
    assert_same(target, expected)


@pytest.mark.parametrize("settings", SETTINGS)
def test_writing_to_the_result_leaves_the_step_alone(settings):
    step = make_step([*KEYS, ("d", "x")], [*KEYS, ("e", "x")]).lock_()
    saved, result = step.clone(), step_mdp(step, None, *settings)
    assert result["observation"] is step["next", "observation"]
    for group in (("a",), ("a", "b"), ("d",), ("e",)):
        result[(*group, "new")] = torch.zeros(2)
    assert_same(step, saved)


def test_groups_keep_their_batch_size_and_text_is_carried():
    step = make_step(["other"], ["observation"])
    step["next", "agents"] = TensorDict(observation=torch.zeros(2, 3, 1), batch_size=[2, 3])
    step["goal"], step["next", "hint"] = "north", "left"
    result = step_mdp(step)
    assert result["agents"].batch_size == (2, 3)
    assert (result["goal"], result["hint"]) == ("north", "left")


def test_members_of_a_lazy_stack_may_differ():
    members = [TensorDict({"other": 5, ("next", "observation"): torch.ones(size)}) for size in (1, 3)]
    result = step_mdp(LazyStackedTensorDict(*members))
    assert [member["observation"].numel() for member in result.unbind(0)] == [1, 3]
    assert result["other"].tolist() == [5, 5]


def test_steps_an_env_and_needs_next():
    env = Counter(5)
    assert step_mdp(env.rand_step(step_mdp(env.rand_step(env.reset()))))["observation"].item() == 3
    with pytest.raises(KeyError, match=r"env\.step"):
        step_mdp(env.reset())
