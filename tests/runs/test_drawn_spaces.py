"""Whatever the spaces, every action reaches the env inside its space, and every observation arrives unchanged."""

import copy

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.core.spaces import assemble, pick, walk_space
from canter.training import Envs

SHAPES = [(), (1,), (3,), (2, 2), (1, 2, 1)]
FLOATS, WHOLE = (
    ["float16", "float32", "float64"],
    ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"],
)
BOUNDS = [
    (-1, 1),
    (-0.1, 0.3),
    (1e-3, 2e-3),
    (100, 300),
    (0.7, 0.7),
    (20, np.inf),
    (-np.inf, -3),
    (-np.inf, np.inf),
]
OBSERVED, ACTED = ["b", "a", "in", "x y", "0", "é", "self", "pixels"], ["z", "y", "x-y", "1"]
ROLLOUT = {"frames": 12, "rollout_steps": 6, "minibatch_size": 6, "epochs": 1}
REPLAY = {"frames": 12, "warmup_frames": 6, "batch_size": 4}


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, options):
        return options[self.rng.integers(len(options))]

    def space(self, kinds, names, depth=2):
        if depth == 0 or self.rng.random() < 0.4:
            return getattr(self, self.one_of(kinds))()
        members = [self.space(kinds, names, depth - 1) for _ in range(self.rng.integers(1, 3))]
        names = self.rng.permutation(names).tolist()
        return self.one_of([spaces.Tuple(members), spaces.Dict(list(zip(names, members, strict=False)))])

    def floats(self, bounds=BOUNDS):
        shape, dtype = self.one_of(SHAPES), self.one_of(FLOATS)
        low, high = np.moveaxis(np.array(bounds, dtype)[self.rng.integers(len(bounds), size=shape)], -1, 0)
        return spaces.Box(np.array(low), np.array(high), shape, dtype)

    def bounded(self):
        return self.floats(BOUNDS[:5])

    def offsets(self, shape):
        dtype = self.one_of(WHOLE)
        return self.rng.integers(0 if dtype.startswith("u") else -100, 100, shape), dtype

    def integers(self):
        low, dtype = self.offsets(shape := self.one_of(SHAPES[:3]))
        return spaces.Box(
            np.array(low, dtype), np.array(low + self.rng.integers(3, size=shape), dtype), shape, dtype
        )

    def discrete(self):
        start, dtype = self.offsets(())
        return spaces.Discrete(int(self.rng.integers(1, 5)), start=int(start), dtype=dtype)

    def multi_discrete(self):
        start, dtype = self.offsets(shape := self.one_of(SHAPES[1:]))
        return spaces.MultiDiscrete(self.rng.integers(1, 4, shape), dtype, start=start)

    def bits(self):
        return spaces.MultiBinary(self.one_of([1, 3, [2, 2]]))


CHOICES = ["integers", "discrete", "multi_discrete", "bits"]


class Drawn(gymnasium.Env):
    """Keeps the observation before each step."""

    def __init__(self, observed, acted):
        self.observation_space, self.action_space, self.seen = copy.deepcopy(observed), acted, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        assert action in self.action_space
        self.seen.append(self.shown)
        self.shown = self.observation_space.sample()
        return self.shown, 0.0, len(self.seen) % 4 == 0, False, {}


def leaves(space, value):
    return [np.asarray(pick(value, path)) for path, _ in walk_space(space)]


def flattened(space, observations):
    """By Gymnasium's own rule, a leaf at a time so that none is rounded to another's dtype."""
    parts = [
        [spaces.flatten(widened(leaf), pick(each, path)) for path, leaf in walk_space(space)]
        for each in observations
    ]
    return np.array([np.concatenate(row, dtype=np.float32) for row in parts])


def widened(leaf):
    is_choice = isinstance(leaf, spaces.MultiDiscrete)
    return spaces.MultiDiscrete(leaf.nvec.astype(int), start=leaf.start.astype(int)) if is_choice else leaf


def run_file(path, inputs):
    if path.suffix == ".pt2":
        results = torch.export.load(path).module()(*map(torch.from_numpy, inputs))
        return [each.detach().numpy() for each in (results if isinstance(results, tuple) else [results])]
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return session.run(None, dict(zip([port.name for port in session.get_inputs()], inputs, strict=True)))


def case(seed):
    marks = [pytest.mark.slow] * (seed > 3)
    suffix = None if 0 < seed <= 3 else ".onnx" if seed % 3 == 1 else ".pt2"
    return pytest.param(seed, suffix, marks=marks)


@pytest.mark.parametrize(("seed", "suffix"), [case(seed) for seed in range(48)])
def test_drawn_spaces_are_honoured_in_training_in_act_and_in_the_exported_file(
    train, tmp_path, monkeypatch, seed, suffix
):
    draw = Draw(seed)
    algorithm, kinds, depth, settings = [
        ("ppo", [*CHOICES, "floats", "floats"], 2, ROLLOUT),
        ("ppo", [*CHOICES, "floats"], 2, ROLLOUT),
        ("dqn", CHOICES, 1, REPLAY),
        ("sac", ["bounded"], 2, REPLAY),
        ("stride", ["bounded"], 2, REPLAY),
        ("stride", CHOICES, 0, REPLAY),
    ][seed % 4 if seed < 40 else 4 + seed % 2]
    observed, acted = draw.space([*CHOICES, "floats", "floats"], OBSERVED), draw.space(kinds, ACTED, depth)
    envs, collected, count = [], [], Envs._counted
    monkeypatch.setattr(
        Envs,
        "_counted",
        lambda self, batch: collected.extend(batch["observation"][0].copy()) or count(self, batch),
    )

    def make():
        envs.append(Drawn(observed, acted))
        return envs[-1]

    plain = {"num_envs": 1, "hidden": 8, "eval_episodes": 1, "normalize_observations": False}
    agent = canter.load(train(algorithm, make, **plain | settings).run)
    shown = envs[1].seen  # The first env only showed its spaces.
    np.testing.assert_array_equal(collected, flattened(observed, shown))

    # Weights that are large enough to reach the bounds, and small enough for each input to count.
    first, *_, last = agent.policy.actor.head
    torch.nn.init.normal_(last.weight)
    first.weight.data /= 1 + torch.from_numpy(np.abs(collected).max(0))
    read = []
    hook = first.register_forward_pre_hook(lambda _, inputs: read.extend(inputs[0].numpy()))
    actions = [agent.act(each) for each in shown]
    hook.remove()
    np.testing.assert_array_equal(read, collected)
    assert all(
        action in acted for action in actions + [agent.act(each, deterministic=False) for each in shown]
    )

    if suffix:
        canter.export(agent, path := tmp_path / f"policy{suffix}")
        columns = zip(*(leaves(observed, each) for each in shown), strict=True)
        inputs = [
            np.array(each, leaf.dtype) for each, (_, leaf) in zip(columns, walk_space(observed), strict=True)
        ]
        outputs = dict(zip((path for path, _ in walk_space(acted)), run_file(path, inputs), strict=True))
        for row, action in enumerate(actions):
            exported = assemble(acted, (), lambda path, row=row: outputs[path][row, ...])
            assert exported in acted
            for ours, theirs in zip(leaves(acted, action), leaves(acted, exported), strict=True):
                np.testing.assert_allclose(theirs, ours, rtol=2e-3 * (ours.dtype.kind == "f"), atol=1e-5)
