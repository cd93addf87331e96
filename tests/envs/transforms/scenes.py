"""A deterministic env with every sort of entry, built on canter's classes or on TorchRL's."""

import importlib

import pytest
import torch
from tensordict import TensorDict


def parts(library):
    """The `envs` module and the spec classes of one library."""
    if library == "canter":
        return importlib.import_module("canter.envs"), importlib.import_module("canter.core.specs")
    return pytest.importorskip("torchrl.envs"), pytest.importorskip("torchrl.data")


def scene(length=3, library="canter", action_dtype=torch.float32):
    """What it gives depends on `length`, on the steps taken, on the episodes played and on the action."""
    envs, specs = parts(library)

    class Scene(envs.EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec = specs.Composite(
                observation=specs.Bounded(-1, 1, (3,)),
                precise=specs.Unbounded((2,), dtype=torch.float64),
                level=specs.Bounded(0, 99, (1,), dtype=torch.int64),
                scalar=specs.Unbounded(()),
                pixels=specs.Bounded(0, 255, (9, 7, 3), dtype=torch.uint8),
                action_mask=specs.Binary(4, dtype=torch.bool),
                arm=specs.Composite(angle=specs.Unbounded((2,))),
            )
            self.action_spec = specs.Bounded(
                torch.tensor([-2, 0]), torch.tensor([2, 1]), (2,), dtype=action_dtype
            )
            self.reward_spec = specs.Unbounded((1,))
            self.time = self.episodes = 0

        def _observe(self, push):
            phase = self.time + 0.3 * length + 0.7 * self.episodes + push
            wave = torch.sin(phase * torch.arange(1.0, 190))
            return TensorDict(
                observation=wave[:3],
                precise=wave[3:5].double() / 3,
                level=torch.tensor([self.time]),
                scalar=wave[5],
                pixels=(wave * 200 + 128).clamp(0, 255).byte().reshape(9, 7, 3),
                action_mask=torch.arange(4) != self.time % 4,
                arm={"angle": wave[6:8]},
            )

        def _reset(self, tensordict):
            self.time, self.episodes = 0, self.episodes + 1
            return self._observe(0)

        def _step(self, tensordict):
            assert tensordict["action"].dtype is action_dtype
            self.time += 1
            outcome = self._observe(tensordict["action"].sum().item())
            done = torch.tensor([self.time >= length])
            flags = {"done": done, "terminated": done, "truncated": torch.tensor([False])}
            return outcome.update({"reward": 3 * outcome["observation"][:1], **flags})

        def _set_seed(self, seed):
            pass

    env = Scene()
    if library != "canter":
        flag = specs.Categorical(2, (1,), dtype=torch.bool)
        env.done_spec = specs.Composite(done=flag, terminated=flag.clone(), truncated=flag.clone())
    return env


def fixed_policy(action=(0.5, 0.25), key="action"):
    action = torch.as_tensor(action)
    return lambda td: td.set(key, action.expand(*td.shape, *action.shape).clone())


def run(env, policy=None, steps=8):
    return env.rollout(steps, policy or fixed_policy(), break_when_any_done=False)


def assert_specs_hold(env, data):
    """The specs list exactly the entries that the env gives, and those lie inside them."""
    first = [env.observation_spec, env.full_action_spec, env.done_spec]
    then = [env.observation_spec, env.full_reward_spec, env.done_spec]
    for entries, groups in ((data.exclude("next"), first), (data["next"], then)):
        specs = {key: spec for group in groups for key, spec in group.leaves().items()}
        assert set(specs) == set(entries.keys(True, True))
        for key, spec in specs.items():
            steps = entries[key].movedim(data.ndim - 1, 0)
            assert steps.shape[1:] == spec.shape, key
            assert spec._violation(steps) is None, key
