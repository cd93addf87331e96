"""A space is honoured exactly, or refused; nothing is dropped in silence."""

import functools

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import canter
from canter.core.errors import UsageError
from canter.sources.envs.naming import env_source
from tests.runs.test_drawn_spaces import run_file
from tests.runs.test_training import resume, stop_at_frame, weights
from tests.runs.test_users_envs import TINY
from tests.toy_tasks import play

REPLAY = {"frames": 48, "warmup_frames": 16, "batch_size": 8, "hidden": 8, "eval_episodes": 1}
UNIT, TWO = spaces.Box(0, 1, (1,)), spaces.Discrete(2)


class Sampler(gymnasium.Env):
    """Shows what `show` draws, by default samples of its space, and keeps its actions in `taken`."""

    def __init__(self, observed=UNIT, acted=TWO, show=None, taken=None):
        self.observation_space, self.action_space = observed, acted
        self.show, self.taken = show, [] if taken is None else taken

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shown(), {}

    def step(self, action):
        assert action in self.action_space
        self.taken.append(action)
        self.time += 1
        return self.shown(), 0.0, self.time == 3, False, {}

    def shown(self):
        if self.show:
            return self.show(self.np_random)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()


def sampler(*arguments, **options):
    return functools.partial(Sampler, *arguments, **options)


def reading(*arguments, **options):
    (line,) = env_source(sampler(*arguments, **options), {}).reading()
    return line


class Slots(gymnasium.Env):
    """Three choices among eight, of which about half are legal. It raises for any other."""

    action_space = spaces.MultiDiscrete([8, 8, 8])

    def __init__(self, form):
        self.form, self.observation_space = form, UNIT
        if form == "observation":
            self.observation_space = spaces.Dict(time=UNIT, action_mask=spaces.MultiBinary(24))
        if form == "method":
            self.action_masks = lambda: self.legal.ravel().tolist()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = self.np_random.permuted(np.tile(np.arange(8) < 4, (3, 1)), axis=1)
        shown, flags = np.zeros(1, np.float32), self.legal.astype(np.int8)
        if self.form == "observation":
            return {"time": shown, "action_mask": flags.ravel()}, {}
        masks = {"flat": flags.ravel(), "tuple": tuple(flags), "short": flags[0]}
        return shown, {"action_mask": masks[self.form]} if self.form in masks else {}

    def step(self, action):
        assert self.legal[range(3), action].all()
        shown, info = self.reset()
        return shown, float(action.sum()), True, False, info


@pytest.mark.parametrize(
    ("algorithm", "form"),
    [("ppo", "method"), ("a2c", "observation"), ("reinforce", "flat"), ("ppo", "tuple"), ("dqn", "flat")],
)
def test_no_masked_choice_is_taken(train, algorithm, form):
    agent = train(algorithm, Slots, **REPLAY if algorithm == "dqn" else TINY, env_args={"form": form})
    if form != "method":
        assert play(agent, Slots(form), 10, deterministic=False) > 0


def test_a_mask_of_the_wrong_length_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match=r"shape \[8\].*needs 24 flags.*--no-action-mask"):
        train("ppo", Slots, **TINY, env_args={"form": "short"})
    assert not list(tmp_path.iterdir())


class Late(Sampler):
    def step(self, action):
        *outcome, info = super().step(action)
        return *outcome, {"action_mask": np.int8([1, 0])} if self.time == 2 else info


def test_a_mask_that_only_some_steps_give_is_not_dropped_in_silence():
    with pytest.warns(UserWarning, match="action_mask is not used.*reset"):
        env_source(Late, {})


class Strict(gymnasium.Wrapper):
    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action]
        return super().step(action)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode))
@pytest.mark.parametrize("kind", ["sync", pytest.param("async", marks=pytest.mark.slow)])
def test_a_vector_envs_masks_are_used(train, kind, mode):
    def make():
        options = {"wrappers": [Strict], "vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 5}
        return gymnasium.make_vec("Taxi-v4", 2, kind, **options)

    assert train("a2c", make, **TINY).summary["return"] == -5  # No penalty for a wrong pick-up.


@pytest.mark.parametrize("algorithm", ["ppo", "sac"])
@pytest.mark.parametrize(
    ("space", "below", "above"),
    [
        (spaces.Box(-0.1, 0.3, (2,), np.float64), -0.05, 0.25),
        (spaces.Box(0, 5e6, (2,)), 1e6, 4e6),
    ],
)
def test_actions_explore_their_range_and_stay_inside(train, algorithm, space, below, above):
    agent = train(
        algorithm, sampler(acted=space, taken=(taken := [])), **REPLAY if algorithm == "sac" else TINY
    )
    # The first hundred are the random steps with which a run tries its env.
    for actions in (np.array(taken[100:]), agent.act(np.zeros((200, 1)), deterministic=False)):
        assert actions.min() < below < above < actions.max()
        assert all(action in space for action in actions)


@pytest.mark.parametrize(("low", "high"), [(20, np.inf), (-np.inf, -20)])
def test_a_lone_bound_is_explored_from(train, low, high):
    agent = train("a2c", sampler(acted=spaces.Box(low, high, (1,))), **TINY)
    actions = np.abs(agent.act(np.zeros((200, 1)), deterministic=False))
    assert actions.min() == 20
    assert np.median(actions) > 30


def codes(rng):
    return rng.integers(0, 11, (8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    ("observed", "show", "said"),
    [
        (spaces.Box(0, 255, (3, 16, 16, 3), np.uint8), None, "9x16x16 image, divided by 255"),
        (spaces.Box(0, 1, (3, 3, 16, 16)), None, "9x16x16 image, divided by 1"),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), None, "3x8x8 image, divided by 255"),
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), codes, "3x8x8 grid of codes, divided by 10"),
        (spaces.Dict(a=UNIT, b=spaces.Discrete(4)), None, "a, b as a vector of 5 (4 of them one-hot)"),
        (spaces.Sequence(spaces.Box(0, 1, (2,))), None, "entities of 2 numbers"),
    ],
)
def test_the_reading_of_an_observation_is_said(observed, show, said):
    assert said in reading(observed, show=show)


def test_a_run_says_how_it_read_the_spaces_and_keeps_to_that(train, capsys):
    space = spaces.Box(0, 255, (2, 8, 8, 3), np.uint8)
    env = sampler(space, show=lambda rng: np.stack([codes(rng), codes(rng)]))
    run = train("a2c", env, **TINY, progress=True).run
    assert "observes observation as a 6x8x8 grid of codes, divided by 10; acts by a choice among 2." in (
        capsys.readouterr().err
    )
    torso = canter.load(run).policy.actor.torso
    (first, *_) = (layer for layer in torso.modules() if isinstance(layer, nn.Conv2d))
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].max().item()))
    seen = []
    torso(torch.full((1, 6, 8, 8), 10, dtype=torch.uint8))
    assert seen == pytest.approx([1])


@pytest.mark.parametrize(
    ("spaces_given", "message"),
    [
        ({"observed": spaces.Discrete(10**11)}, "100,000,000,000 options.*MultiDiscrete"),
        ({"acted": spaces.Discrete(10**11)}, "100,000,000,000 options.*MultiDiscrete"),
        ({"acted": spaces.Box(0, 10**9, (1,), np.int64)}, "Box of floats"),
        ({"observed": spaces.Text(5)}, "Text.*FlattenObservation"),
        ({"observed": spaces.Graph(UNIT, None)}, "Graph"),
        ({"observed": spaces.OneOf([UNIT, TWO])}, "OneOf"),
        ({"acted": spaces.Sequence(TWO)}, "Sequence"),
        ({"observed": spaces.Sequence(spaces.Sequence(TWO))}, "Sequence"),
        ({"observed": spaces.Dict()}, "no observation"),
    ],
)
def test_a_space_that_cannot_be_honoured_is_refused_before_anything_is_written(
    train, tmp_path, spaces_given, message
):
    with pytest.raises(UsageError, match=message):
        train("ppo", sampler(**spaces_given), **TINY)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    "env", ["PongNoFrameskip-v4", "ale_py:ALE/Pong-v5", "gym:ALE/Pong-v5", "ALE/Pong", "Pong-v4"]
)
def test_atari_is_preprocessed_under_every_spelling(env):
    pytest.importorskip("ale_py")
    interface = env_source(env, {}).interface
    assert (interface.atari, interface.observation_space.shape) == (True, (4, 84, 84))


@pytest.mark.parametrize(
    "changed",
    [
        {"acted": spaces.Box(-10, 10, (1,))},
        {"acted": spaces.Box(-1, 1.00001, (1,))},
        {"acted": spaces.Box(-1, 1, (1,), np.float64)},
        {"observed": spaces.Box(0, 2, (1,))},
        {"observed": spaces.Dict(observation=UNIT)},
    ],
)
def test_a_run_does_not_go_on_in_other_spaces(train, changed):
    own = {"acted": spaces.Box(-1, 1, (1,))}
    run = train("a2c", sampler(**own), **TINY, callback=stop_at_frame(16)).run
    before = weights(run)
    with pytest.raises(UsageError, match=r"env has changed.*--init-from"):
        resume(run, env=sampler(**own | changed))
    assert weights(run) == before


ENTITY = spaces.Dict(place=spaces.Box(-1, 1, (2,)), kind=spaces.Discrete(3, start=1))
SCENE = spaces.Dict(own=UNIT, others=spaces.Sequence(ENTITY))


@pytest.mark.filterwarnings("ignore:.*Sampler.taken")
def test_neither_the_order_nor_the_number_of_entities_matters(train):
    env = sampler(SCENE, spaces.Box(-np.inf, np.inf, (2,)))
    run = train("a2c", env, **TINY, callback=stop_at_frame(16)).run
    resume(run, env=env)
    agent = canter.load(run)
    ENTITY.seed(0)
    others = [ENTITY.sample() for _ in range(1000)]

    def act(chosen):
        return agent.act({"own": np.float32([0.5]), "others": tuple(chosen)})

    np.testing.assert_allclose(act(others[:5]), act(others[4::-1]), rtol=1e-4)
    np.testing.assert_allclose(act(others), act(others[::-1]), rtol=1e-4)
    assert len({act(others[:count]).tobytes() for count in (0, 1, 5, 1000)}) == 4


class Weighted(nn.Module):
    def forward(self, observation):
        others = observation["others"]
        weights = others["present"] * others["entities"]["kind"]
        return (others["entities"]["place"] * weights[..., None]).sum(1)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("network", [None, Weighted])
def test_an_exported_file_takes_any_number_of_entities(train, tmp_path, network, suffix):
    agent = train("a2c", sampler(SCENE, spaces.Box(-99, 99, (1,))), **TINY, network=network)
    inputs, _ = canter.export(agent, path := tmp_path / f"policy{suffix}")
    ENTITY.seed(0)
    for count, room in ((0, 1), (1, 1), (2, 5), (300, 300)):
        others = [ENTITY.sample() for _ in range(room)]
        given = {f"others_entities_{key}": [each[key] for each in others] for key in ENTITY}
        given |= {"own": [0.5], "others_present": np.arange(room) < count}
        (action,) = run_file(path, [np.array([given[port.name]], port.dtype) for port in inputs])
        expected = agent.act({"own": [0.5], "others": tuple(others[:count])})
        np.testing.assert_allclose(action[0], expected, atol=1e-4)


def test_more_entities_than_there_is_room_for_are_never_dropped(train):
    env = sampler(spaces.Sequence(UNIT, stack=True), show=lambda rng: np.zeros((4, 1), np.float32))
    with pytest.raises(UsageError, match=r"4 entities.*room for 3.*--max-entities"):
        train("a2c", env, **TINY, max_entities=3)
    with pytest.raises(UsageError, match="observes none"):
        train("a2c", Sampler, **TINY, max_entities=3)


class Crowd(gymnasium.Env):
    """One step: say whether any of up to nine numbers is above 0.9. Always saying no gives 0.6."""

    observation_space, action_space = spaces.Sequence(UNIT), TWO

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.crowd = self.np_random.random((self.np_random.integers(1, 10), 1), np.float32)
        return tuple(self.crowd), {}

    def step(self, action):
        return tuple(self.crowd), float(action == (self.crowd.max() > 0.9)), True, False, {}


@pytest.mark.slow
def test_a_task_on_entities_is_learned(train):
    assert train("ppo", Crowd, frames=20_000, rollout_steps=32, eval_episodes=300).summary["return"] > 0.9


class ByKey(nn.Module):
    seen = None

    def __init__(self, space):
        super().__init__()
        self.words = nn.Embedding(space["word"].n + 5, 4)

    def forward(self, observation):
        ByKey.seen = observation
        return torch.cat([self.words(observation["word"]), observation["arm"]["angles"].flatten(1)], 1)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_network_may_take_a_dict_by_key_and_as_it_is(train, algorithm):
    space = spaces.Dict(
        word=spaces.Discrete(7, start=5),
        arm=spaces.Dict(angles=spaces.Box(100, 200, (2, 3))),
        camera=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    )
    settings = (REPLAY if algorithm == "dqn" else TINY) | {"network": ByKey}
    run = train(algorithm, sampler(space), **settings).run
    canter.load(run, network=ByKey).act(observation := space.sample())
    expected = torch.utils._pytree.tree_map(lambda value: torch.as_tensor(value)[None], observation)
    torch.testing.assert_close(ByKey.seen, expected)
