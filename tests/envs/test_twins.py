import gymnasium
import numpy as np
import pytest

from canter.envs.twins import TWINS, Pendulum

# Wide enough to reach every wall, clip and goal.
STATE_RANGES = {
    "CartPole-v1": ([-2.5, -3, -0.22, -3], [2.5, 3, 0.22, 3]),
    "Pendulum-v1": ([-10, -8], [10, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12, -28], [np.pi, np.pi, 12, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}


@pytest.mark.parametrize("env_id", TWINS)
def test_each_step_equals_gymnasiums_from_the_same_state(env_id):
    rows, rng = 1500, np.random.default_rng(0)
    twin, original = TWINS[env_id]().batched(rows), gymnasium.make(env_id).unwrapped
    state = twin._rows["state"][:rows]
    states = rng.uniform(*STATE_RANGES[env_id], state.shape)
    actions = twin.action_spec._rand_from(rng).numpy()
    actions = actions * 2 if actions.dtype.kind == "f" else actions  # Beyond the bounds too.
    state[:] = states
    outcome = twin._step_rows({"action": actions})
    for row in range(rows):
        original.reset()
        original.state = states[row].copy()
        observation, reward, terminated, _, _ = original.step(actions[row])
        np.testing.assert_allclose(outcome["observation"][row], observation, rtol=1e-6, atol=1e-6)
        np.testing.assert_allclose(state[row], original.state, rtol=1e-6, atol=1e-6)
        assert outcome["reward"][row, 0] == pytest.approx(reward, rel=1e-6)
        assert outcome["terminated"][row, 0] == terminated
    assert outcome["terminated"].any() or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", TWINS)
def test_spaces_start_and_time_limit_are_gymnasiums(env_id):
    twin, original = TWINS[env_id](), gymnasium.make(env_id)
    assert (twin.observation_space, twin.action_space) == (original.observation_space, original.action_space)
    assert twin.max_episode_steps == original.spec.max_episode_steps
    np.testing.assert_allclose(twin.reset(seed=3)[0], original.reset(seed=3)[0], atol=1e-6)


def test_the_time_limit_truncates_without_terminating():
    data = Pendulum().batched(2).rollout(450, break_when_any_done=False)
    assert data["next", "truncated"][0, :, 0].nonzero().ravel().tolist() == [199, 399]
    assert not data["next", "terminated"].any()
