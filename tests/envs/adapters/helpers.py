import io

import torch

from tests.toy_envs import assert_same


def replaying(data, keys=("action",)):
    """A policy that takes the actions of `data`, in order."""
    steps = iter(data.unbind(-1))
    return lambda tensordict: tensordict.update(next(steps).select(*keys))


def assert_equals_torchrl(ours, theirs, steps):
    ours.set_seed(3)
    theirs.set_seed(3)
    data = ours.rollout(steps, break_when_any_done=False)
    assert ours.observation_spec.is_in(data["next"])
    assert ours.full_action_spec.is_in(data)
    assert_same(data, theirs.rollout(steps, replaying(data, ours.action_keys), break_when_any_done=False))
    return data


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def assert_resumes_exactly(make, before, after):
    """An env that loads a state saved after `before` steps takes the same `after` steps."""
    env, other = make(), make()
    env.set_seed(1)
    state = env.rollout(before, break_when_any_done=False)[..., -1]["next"].clone()
    other.set_seed(2)
    other.rollout(3)
    assert other.load_state_dict(through_a_file(env.state_dict()))
    assert other.load_state_dict(through_a_file(other.state_dict()))
    arguments = {"auto_reset": False, "break_when_any_done": False, "tensordict": state}
    assert_same(other.rollout(after, **arguments), env.rollout(after, **arguments))
