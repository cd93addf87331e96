import contextlib
import functools
import json

import numpy as np
import pytest
import torch
from gymnasium import spaces

import canter
from canter.core.errors import UsageError
from canter.sources.petting_zoo_ids import registered_id
from canter.sources.teams import open_source
from tests.algorithms import building
from tests.toy_teams import Counters, Cues

BRIEF = {"num_envs": 2, "rollout_steps": 7, "epochs": 2, "hidden": [8], "eval_episodes": 3}
RAW = {"normalize_observations": False, "normalize_rewards": False}


@pytest.fixture
def built():
    with contextlib.ExitStack() as stack:
        yield lambda env, **given: stack.enter_context(building.built("mappo", env, **given))


def weights(agent):
    return agent.policy.state_dict()


class WithState(Counters):
    state_space = spaces.Box(0, 99, (1,))

    def state(self):
        return np.float32([10 * self.time])


@pytest.mark.parametrize(
    ("kind", "critic"), [(Counters, "independent"), (Counters, "central"), (WithState, "central")]
)
def test_advantages_are_those_of_each_agents_own_life(kind, critic, built):
    # Each agent's first time, its last, and whether it is then bootstrapped.
    lives = {"a_0": (0, 4, True), "a_1": (0, 2, False), "a_2": (0, 1, True), "a_3": (2, 4, True)}
    env = functools.partial(kind, lives, {"a_1": (2, "terminated"), "a_2": (1, "truncated")}, {"a_3": 2})
    mappo = built(env, critic=critic, num_envs=2, rollout_steps=7, gamma=0.5, gae_lambda=0.8, **RAW)

    def value(slot, time, following):
        present = [
            first <= time < last or (following and time == last and goes_on)
            for first, last, goes_on in lives.values()
        ]
        seen = [[time + 1, time + 1, *np.eye(4)[other]] for other in range(4)]
        view = [10 * time] if kind is WithState else (np.array(seen) * np.c_[present]).ravel()
        inputs = [*seen[slot], *([*view, *present] if critic == "central" else [])]
        return mappo.critics[0](torch.tensor(np.float32(inputs))).item()

    expected, carried = {}, {}
    for step in reversed(range(7)):
        time = step % 4
        for slot, (first, last, goes_on) in enumerate(lives.values()):
            if first <= time < last:
                following = value(slot, time + 1, True) * (time + 1 < last or goes_on)
                later = carried.get(slot, 0) * (time + 1 < last)
                expected[step, slot] = carried[slot] = (
                    1 + 0.5 * following - value(slot, time, False) + 0.4 * later
                )
    batch = mappo.advantages[0](*mappo.experience.collect())
    assert batch["advantage"].swapaxes(1, 2)[batch["collector", "mask"].swapaxes(1, 2)][
        :, 0
    ] == pytest.approx([expected[key] for key in sorted(expected)] * 2, abs=1e-4)


def test_a_state_with_no_fixed_shape_is_passed_over(built):
    class WithText(WithState):
        state_space = spaces.Text(9)

    assert built(WithText, **BRIEF).experience.view_size == built(Counters, **BRIEF).experience.view_size


def test_an_endless_episode_is_cut_off_in_evaluation(train, monkeypatch):
    agent = train("mappo", Counters, frames=14, **BRIEF)
    monkeypatch.setattr("canter.sources.envs.evaluation.LONGEST_EPISODE", 3)
    with pytest.warns(UserWarning, match="13 of 13 episodes were cut off"):
        assert canter.evaluate(agent, episodes=13)["eval_return/red"] == 3


def test_absent_agents_reach_no_normaliser(built):
    env = functools.partial(Counters, ends={"red_1": (2, "terminated")}, joins={"blue": 3})
    mappo = built(env, num_envs=1, rollout_steps=4, gamma=0.5)
    mappo.advance()
    moments = mappo.experience._moments
    assert moments["observation/red"].mean[0] == pytest.approx(np.mean([1, 2, 3, 4, 1, 2]))
    assert moments["reward/red"].mean == pytest.approx(np.mean([1, 1.5, 1.75, 1.875, 1, 1.5]))
    assert (moments["observation/blue"].count, moments["reward/blue"].mean) == (1, 1)
    figures = {"episodes": 1, "length": 4, "return": 7 / 3, "return/red": 3, "return/blue": 1}
    assert mappo.experience._drain_figures() == pytest.approx(figures)


def test_a_group_that_has_not_yet_acted_is_not_updated(built):
    mappo = built(functools.partial(Counters, joins={"blue": 3}), rollout_steps=2, num_envs=1)
    figures = mappo.advance()
    assert "entropy/red" in figures
    assert "entropy/blue" not in figures


def test_the_fused_update_is_autograds(built):
    fused, eager = (built(Cues, backend=backend, minibatch_size=8, **BRIEF) for backend in ("fused", "torch"))
    figures = [mappo.advance() for mappo in (fused, eager)]
    assert figures[0] == pytest.approx(figures[1], abs=1e-4)
    torch.testing.assert_close(fused._weights(), eager._weights(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"critic": "independent", "share_params": False}, marks=pytest.mark.slow)]
)
def test_unlike_groups_learn_and_act(train, options):
    run = train("mappo", Cues, frames=2048, num_envs=4, gamma=0.5, lr=5e-3, minibatch_size=64, **options).run
    agent, env, rewards = canter.load(run), Cues(), {}
    for seed in range(10):
        observations, _ = env.reset(seed)
        while env.agents:
            actions = agent.act({name: observations[name] for name in env.agents})
            observations, earned, *_ = env.step(actions)
            for name in actions:
                rewards.setdefault(name, []).append(earned[name])
    assert all(np.mean(rewards[name]) > 0.85 for name in env.possible_agents)
    result = canter.evaluate(run, env=Cues, episodes=12)
    assert (result["episodes"], result["eval_return/pilot"]) == (12, pytest.approx(4, abs=0.6))


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("tests.toy_teams:Cues", {}),
        pytest.param(
            "pettingzoo:simple_spread",
            {"workers": 1, "preset": False, "backend": "fused"},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(train, env, options):
    whole = train("mappo", env, frames=56, **BRIEF, **options)
    half = train("mappo", env, frames=56, callback=lambda row: row["frames"] < 28, **BRIEF, **options)
    resumed = canter.resume(half.run, progress=False)
    assert (half.summary["frames"], resumed.summary["return"]) == (28, whole.summary["return"])
    torch.testing.assert_close(weights(resumed), weights(whole), atol=0, rtol=0)


def test_a_mask_in_the_info_is_kept_to_and_asked_for(train):
    agent = train(
        "mappo", "tests.toy_teams:Counters", env_args={"mask": "info", "choice": True}, frames=14, **BRIEF
    )
    assert agent.act({"red_1": 1, "blue": 1}, mask={"red_1": [0, 0, 1], "blue": [0, 1, 0]}) == {
        "red_1": 2,
        "blue": 1,
    }
    with pytest.warns(UserWarning, match="mask="):
        agent.act({"blue": 1})
    for observations, message in [
        ({"green": 1}, "no agent 'green'"),
        ({"blue": 9}, "For 'blue'"),
        (({}, {}), "dicts"),
    ]:
        with pytest.raises(UsageError, match=message):
            agent.act(observations)
    with pytest.raises(UsageError, match="The agent plays red_0, red_1"):
        canter.evaluate(agent, env=Cues)
    with pytest.raises(UsageError, match="do not fit"):
        train("mappo", Cues, init_from=agent.run, **BRIEF)


def test_images_get_convolutions(train):
    class Pictures(Counters):
        def observation_space(self, agent):
            return spaces.Box(0, 255, (8, 8, 3), np.uint8)

        def observe(self, agent):
            return np.full((8, 8, 3), self.time, np.uint8)

    agent = train("mappo", Pictures, frames=14, **BRIEF)
    assert agent.summary["return"] == 4
    assert canter.load(agent.run).act({"blue": np.zeros((8, 8, 3), np.uint8)})["blue"] in range(3)
    with pytest.raises(UsageError, match="--critic independent"):
        train("mappo", Pictures, critic="central")


@pytest.mark.parametrize("spoiled", [0, 1])
def test_what_is_not_finite_is_named(train, spoiled):
    class Spoiled(Counters):
        def step(self, actions):
            result = super().step(actions)
            result[spoiled]["blue"] *= np.nan
            return result

    with pytest.raises(UsageError, match=r"'blue' .*not finite"):
        train("mappo", Spoiled, **BRIEF)


def test_ids_are_read_as_users_guess_them():
    newest = registered_id("simple_spread")
    name = newest.removeprefix("mpe/").replace("-", "_")
    assert {registered_id(given) for given in (newest, name, f"mpe2/{name}", f"mpe2.{name}")} == {newest}
    assert registered_id("pettingzoo.sisl.pursuit").startswith("sisl/pursuit-v")
    with pytest.warns(UserWarning, match=f"{newest} is used"):
        assert registered_id("mpe2.simple_spread_v2") == newest
    for given, message in [
        ("simple_sprad", "Did you mean"),
        ("chess", "take turns"),
        ("simple_spread_v99", "Upgrade"),
    ]:
        with pytest.raises(UsageError, match=message):
            registered_id(given)
    with pytest.raises(UsageError, match="use ppo"):
        open_source("CartPole-v1", {})


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("seed", range(3))
def test_it_beats_the_random_policy_on_simple_spread(train, seed):
    agent = train("mappo", "pettingzoo:simple_spread", seed=seed)
    first = json.loads((agent.run / "metrics.jsonl").read_text().splitlines()[0])
    assert first["return"] < -23  # The random policy gets about -27.
    assert canter.evaluate(agent, episodes=200, seed=100)["return"] > -20
