"""`--wrappers` and `--frame-stack`."""

import functools

import gymnasium
import numpy as np
import pytest
import torch

import canter
from canter import UsageError
from canter.cli import main
from tests.algorithms.building import built
from tests.runs.applied import CORRIDOR, REPLAY, TINY, assert_same_run, rows_of, until
from tests.toy_applied import Bonus, Corridor, Echo

BONUS, LIMIT = "tests.toy_applied:Bonus", "gymnasium.wrappers:TimeLimit"


def test_they_wrap_innermost_first_in_training_evaluation_and_after_resuming(tmp_path):
    words = [f"{BONUS}(amount=2, label='a, b)')", "--wrappers", f"{BONUS}(0,", "times=10)", f"{LIMIT}(3)"]
    flags = ["--frames", "64", "--num-envs", "2", "--backend", "torch", "--out", str(tmp_path / "run")]
    assert main(["train", "a2c", "CartPole-v1", "--wrappers", *words, *flags]) == 0
    agent = canter.resume(tmp_path / "run", frames=128, progress=False)
    assert {row["return"] for row in rows_of(agent.run)} == {90}
    assert canter.evaluate(agent.run, episodes=2)["return"] == 90
    assert canter.evaluate(agent.run, episodes=2, wrappers=[f"{LIMIT}(3)"])["return"] == 3


def test_a_callable_is_named_if_it_can_be_and_else_needed_again(train):
    named = train("a2c", CORRIDOR, **TINY, wrappers=[functools.partial(Bonus, amount=100)])
    assert named.config.settings.wrappers == (f"{BONUS}(amount=100)",)
    assert canter.evaluate(named.run, episodes=1)["return"] >= 100

    wrappers = [lambda env: Bonus(env, 100), f"{LIMIT}(1)"]
    agent = train("a2c", CORRIDOR, **TINY, wrappers=wrappers, callback=until(64))
    for call in (canter.resume, canter.evaluate):
        with pytest.raises(UsageError, match="Pass them all again, as wrappers="):
            call(agent.run)
    with pytest.raises(UsageError, match="Pass the same ones"):
        canter.resume(agent.run, wrappers=[wrappers[0], f"{LIMIT}(2)"])
    assert canter.evaluate(agent, episodes=1, seed=1)["return"] == 100
    assert canter.resume(agent.run, wrappers=wrappers, progress=False).summary["return"] == 100


@pytest.mark.parametrize(
    ("wrapper", "message"),
    [
        (f"{BONUS}(amount=__import__('os').mkdir('made'))", "must be literals"),
        (f"{BONUS}(1)(2)", "must be literals"),
        (f"{BONUS}(**{{'amount': 1}})", "must be literals"),
        (f"{BONUS}(amount=1", "must be literals"),
        (f"{BONUS}(size=1)", r"The wrapper .*Bonus\(size=1\) raised TypeError"),
        ("gymnasium.wrappers.ClipAction", "such as gymnasium.wrappers:ClipAction"),
        ("gymnasium.wrappers:TimeLimt", "Did you mean TimeLimit"),
        (lambda env: None, "must return an env"),
        (3, "wrappers= takes names"),
    ],
)
def test_a_bad_wrapper_is_refused(train, tmp_path, monkeypatch, wrapper, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        train("a2c", Corridor, wrappers=[wrapper])
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("line", ['wrappers = ["shutil:rmtree(1)"]', 'eval_env = "os:makedirs"'])
def test_a_strangers_config_calls_nothing_through_them(train, line):
    config = train("a2c", CORRIDOR, **TINY | {"frames": 32}).run / "config.toml"
    kept = [each for each in config.read_text().splitlines() if not each.startswith(f"{line.split()[0]} =")]
    config.write_text("\n".join([line, *kept]))
    with pytest.raises(UsageError, match="CANTER_TRUST"):
        canter.evaluate(config.parent)


def test_stacks_hold_the_last_frames_of_one_episode():
    settings = {"num_envs": 2, "rollout_steps": 30, "normalize_observations": False, "frame_stack": 3}
    with built("a2c", Echo, **settings) as a2c:
        batch = a2c.experience.collect()
    for seen, following, done in zip(
        *map(batch.get, ["observation", ("next", "observation"), ("next", "done")]), strict=True
    ):
        stack = None
        for now, then, ended in zip(seen.tolist(), following.tolist(), done, strict=True):
            assert now == (stack or [now[-1]] * 3)
            assert then[:2] == now[1:]
            stack = None if ended else then


def test_a_stack_gives_memory_and_act_and_the_policy_stack_by_themselves(train):
    agent = train(
        "ppo", Echo, frames=4096, frame_stack=3, num_envs=4, lr=0.01, eval_episodes=5, backend="torch"
    )
    assert agent.summary["return"] == 10
    agent, env = canter.load(agent.run), Echo()
    for seed in range(2):
        (observation, _), state, total, over = env.reset(seed=seed), torch.zeros(1, 1, 3), 0, False
        agent.reset()
        while not over:
            chances, action = agent.probabilities(observation), agent.act(observation)
            by_module, state = agent.policy(torch.from_numpy(observation)[None], state)
            assert action == by_module.item() == chances.argmax()
            observation, reward, _, over, _ = env.step(action)
            total += reward
        assert total == 10


class Screen(gymnasium.ObservationWrapper):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)

    def observation(self, observation):
        return np.full((8, 8, 3), 100 + 10 * observation[0], np.uint8)


@pytest.mark.parametrize(("env", "wrappers"), [("CartPole-v1", []), (CORRIDOR, [Screen])])
def test_a_stacked_run_resumes_exactly(train, env, wrappers):
    settings = REPLAY | {"frame_stack": 2, "wrappers": wrappers}
    part = train("dqn", env, **settings, callback=until(48))
    assert_same_run(canter.resume(part.run, progress=False).run, train("dqn", env, **settings).run)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
@pytest.mark.parametrize("wrappers", [[], [Screen]])
def test_an_export_stacks_by_itself(train, tmp_path, suffix, wrappers):
    runtime = pytest.importorskip("onnxruntime")
    agent = train("a2c", Corridor, **TINY, lr=0.05, frame_stack=3, wrappers=wrappers)
    (seen, memory), _ = canter.export(agent, file := tmp_path / f"policy{suffix}")
    program = runtime.InferenceSession(file) if suffix == ".onnx" else torch.export.load(file).module()
    state, rng = np.zeros((5, *memory.shape), np.float32), np.random.default_rng(0)
    for _ in range(6):
        batch = rng.integers(90, size=(5, *seen.shape)).astype(seen.dtype)
        if suffix == ".onnx":
            action, state = program.run(None, {seen.name: batch, memory.name: state})
        else:
            action, state = (
                each.numpy() for each in program(torch.from_numpy(batch), torch.from_numpy(state))
            )
        assert action.tolist() == agent.act(batch).tolist()
        np.testing.assert_array_equal(state, agent._carried["recurrent_state"])


def test_a_stack_is_refused_where_it_has_no_place(train):
    with pytest.raises(UsageError, match="--recurrent remembers already"):
        train("ppo", Echo, frame_stack=2, recurrent=True)
