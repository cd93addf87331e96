"""Stores the runs that `test_stored_runs.py` opens. It is for a new format's fixtures only.

The fixtures of a released format stand for what users have on disk, so they are never written anew. Once a
release brings a new format, run `python -m tests.runs.store_runs tests/runs/fixtures/format-N` with its code.
In a folder that exists, it only adds the runs that are missing, such as those of a new algorithm.

Each run NAME is interrupted, and NAME.json holds what the code that wrote it answered. `inputs/` is the
working directory of all runs: it has the datasets, the prompts and the start model.
"""

import contextlib
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import canter

# Without importance weights: they are scaled by the smallest priority, which does depend on the draws.
_ONE_LARGE_ROUND = {"batch_size": 8192, "log_every": 1}
_ONE_LARGE_ROUND |= {"priority_beta": 0.0, "priority_beta_schedule": "constant"}

_EVERY_RUN = {"preset": False, "threads": 1, "device": "cpu", "lr": 0.01, "lr_schedule": "linear"}
_EVERY_RUN |= {"frames": 128, "log_every": 32, "eval_every": 64, "eval_episodes": 1}
_STOP = 96  # After the one evaluation, so that the best policy is not the last.
_NORMALIZED = {"hidden": [8], "normalize_observations": True, "normalize_rewards": True}
_ON_POLICY = _NORMALIZED | {"num_envs": 2, "rollout_steps": 8}
# The targets lag far behind, and the buffer has wrapped around.
_REPLAY = _NORMALIZED | {"num_envs": 2, "batch_size": 8, "warmup_frames": 32, "buffer_size": 80, "tau": 0.01}
_PRIORITIZED = _REPLAY | {"prioritized": True, "n_step": 3}
_OFFLINE = _NORMALIZED | {"batch_size": 8, "tau": 0.01}
_SELF_PLAY = {"num_envs": 4, "rollout_steps": 8, "workers": 0, "simulations": 4, "buffer_size": 80}
_SELF_PLAY |= {"batch_size": 16, "reuse": 4, "lr": 0.1}
_LANGUAGE = {"model": "model", "reward": "tests.tiny_models:first_word", "held_out": 0.25}
_LANGUAGE |= {"prompts_per_batch": 4, "group_size": 8, "max_new_tokens": 3, "lr": 0.03}
_MULTI = {"env_args": {"observe": "dict", "act": "multi"}}

# A name begins with the algorithm. Then come the env, the backend and the settings.
RUNS = {
    "ppo-recurrent": (
        "Pendulum-v1",
        "torch",
        _ON_POLICY
        | {"recurrent": True, "memory_size": 4, "sequence_length": 4, "minibatch_size": 8, "epochs": 2},
    ),
    "ppo-multi-discrete": (
        "tests.toy_tasks:Match",
        "auto",
        _ON_POLICY | _MULTI | {"minibatch_size": 8, "epochs": 2},
    ),
    "a2c": ("CartPole-v1", "fused", _ON_POLICY),
    "reinforce": ("Pendulum-v1", "torch", _ON_POLICY),
    "dqn-torch": ("CartPole-v1", "torch", _REPLAY | {"tau": 1, "target_every": 40}),
    "ddpg": ("Pendulum-v1", "fused", _REPLAY),
    "td3": ("Pendulum-v1", "torch", _PRIORITIZED),
    "sac": ("Pendulum-v1", "fused", _PRIORITIZED),
    "sac-torch": ("Pendulum-v1", "torch", _REPLAY),
    "sac-discrete": ("CartPole-v1", "fused", _REPLAY),
    "redq": (
        "Pendulum-v1",
        "fused",
        _REPLAY | {"num_critics": 3, "target_critics": 3, "policy_delay": 2, "updates_per_frame": 1},
    ),
    "stride": ("Pendulum-v1", "fused", _REPLAY | {"bins": 11}),
    "stride-discrete": ("CartPole-v1", "torch", _REPLAY | {"bins": 11}),
    "bc": (
        "minari:stored/pendulum-v0",
        "torch",
        {"hidden": [8], "normalize_observations": True, "batch_size": 8},
    ),
    "iql": ("minari:stored/pendulum-v0", "torch", _OFFLINE),
    "cql": (
        "minari:stored/pendulum-v0",
        "torch",
        _OFFLINE | {"num_random": 2, "lagrange_thresh": 5, "cloning_updates": 16},
    ),
    "cql-discrete": ("minari:stored/cartpole-v0", "torch", _OFFLINE),
    "alphazero": ("tic_tac_toe", "fused", _SELF_PLAY | {"hidden": [8]}),
    "alphazero-conv": (
        "tic_tac_toe",
        "torch",
        _SELF_PLAY | {"hidden": [2], "architecture": "conv", "rule": "puct"},
    ),
    "mappo": ("tests.toy_teams:Cues", "fused", _ON_POLICY | {"minibatch_size": 16, "epochs": 2}),
    "grpo": ("prompts.jsonl", "torch", _LANGUAGE),
}


def answers(agent, questions):
    """An action, a move or a completion for each question in turn, as a recurrent agent needs them."""
    if agent.config.algorithm == "grpo":
        return agent.generate(questions)
    if agent.config.algorithm == "alphazero":
        return [
            {
                "move": agent.move(moves, simulations=8),
                "prior": plain(agent.analyze(moves, simulations=1).prior[0]),
            }
            for moves in questions
        ]
    agent.reset()
    return [plain(agent.act(observation)) for observation in questions]


def next_update(run):
    """Resume for one round, on batches so large that it hardly matters which steps and noise are drawn.

    Gives how the policy's weights moved, and the critic's loss.
    """
    config = run / "config.toml"
    text = config.read_text("utf-8")
    for name, value in _ONE_LARGE_ROUND.items():
        text = re.sub(rf"(?m)^{name} = .*$", f"{name} = {json.dumps(value)}", text)
    config.write_text(text, "utf-8")
    before = _weights(canter.load(run))
    moved = _weights(canter.resume(run, callback=lambda row: False, progress=False)) - before
    row = metrics(run)[-1]
    loss = next(row[name] for name in ("loss_qvalue", "loss_value", "loss") if name in row)
    return {"moved": plain(moved), "loss": plain(loss)}


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text("utf-8").splitlines()]


def plain(value):
    """As JSON holds it."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    array = np.asarray(value)
    return (array.astype(float).round(6) if array.dtype.kind == "f" else array).tolist()


def _weights(agent):
    return torch.nn.utils.parameters_to_vector(agent.policy.parameters()).detach().numpy()


def _questions(algorithm, env, settings):
    from tests.toy_tasks import Match
    from tests.toy_teams import Cues

    if algorithm == "grpo":
        return ["say a", "say b", "say c", "say d", "a b", "d", "c c say", "b say d a"]
    if algorithm == "alphazero":
        return [[], [4], [0], [4, 0], [1, 2], [8, 4, 2], [3, 5, 7], [0, 1, 5, 6]]
    if algorithm == "mappo":
        team = Cues()
        team.reset(seed=0)
        return [{agent: plain(team.observe(agent)) for agent in team.possible_agents} for _ in range(12)]
    if env.endswith("Match"):
        match = Match(**settings["env_args"])
        return [plain(match.reset(seed=seed)[0]) for seed in range(12)]
    size = 3 if "pendulum" in env.lower() else 4
    return np.random.default_rng(0).normal(0, 0.4, (24, size)).round(2).tolist()


def _write_inputs(scratch):
    import transformers

    from tests.tiny_models import END, WORDS, save_model

    for name, env, episodes in (("pendulum", "Pendulum-v1", 1), ("cartpole", "CartPole-v1", 2)):
        agent = canter.train("a2c", env, out=scratch / name, frames=1, hidden=[8], progress=False)
        canter.evaluate(agent, episodes=episodes, record=f"stored/{name}-v0")

    save_model(Path("model"))  # For its tokenizer. The weights are replaced by far fewer.
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "n_positions": 8, "initializer_range": 0.5}
    config = transformers.GPT2Config(vocab_size=len(WORDS), bos_token_id=END, eos_token_id=END, **sizes)
    torch.manual_seed(0)
    transformers.GPT2LMHeadModel(config).save_pretrained("model")
    lines = [{"prompt": f"{start}say {word}", "answer": word} for start in ("", "say ") for word in "abcd"]
    Path("prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines), "utf-8")


def _interrupted(name, scratch):
    """A run and its answers, by the first seed whose answers vary, and tell the best policy from the last."""
    algorithm, (env, backend, settings) = name.partition("-")[0], RUNS[name]
    questions = _questions(algorithm, env, settings)
    for seed in range(50):
        run = canter.train(
            algorithm,
            env,
            out=scratch / f"{name}-{seed}",
            callback=lambda row: row["frames"] < _STOP,
            progress=False,
            **_EVERY_RUN | settings | {"backend": backend, "seed": seed},
        ).run
        last, best = (answers(canter.load(run, best=best), questions) for best in (False, True))
        if last != best and all(len(set(map(str, each))) > 1 for each in (last, best)):
            return run, {
                "stopped_at": _STOP,
                "observations": questions,
                "actions": last,
                "best_actions": best,
            }
    raise SystemExit(f"No seed of {name} gives answers that tell policies apart. Change its settings.")


def _store(name, folder, scratch):
    run, expected = _interrupted(name, scratch)
    (run / ".lock").unlink(missing_ok=True)
    for older in sorted((run / "checkpoint").iterdir())[:-1]:
        older.unlink()
    config = run / "config.toml"  # It names GRPO's start model by its absolute path.
    config.write_text(config.read_text("utf-8").replace(f"{Path.cwd()}{os.sep}", ""), "utf-8")
    shutil.copytree(run, folder / name)

    summary = canter.resume(run, progress=False).summary
    expected |= {"frames": summary["frames"], "updates": summary["updates"]}
    # A batch larger than the buffer is refused once a checkpoint knows its settings.
    if "batch_size" in RUNS[name][2] and not name.startswith(("stride", "bc")):
        expected["next_update"] = next_update(shutil.copytree(folder / name, scratch / name))
    lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in expected.items())
    (folder / f"{name}.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")


def main(folder):
    inputs = folder / "inputs"
    is_new = not inputs.exists()
    inputs.mkdir(parents=True, exist_ok=True)
    os.environ["MINARI_DATASETS_PATH"] = str(inputs / "datasets")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(inputs):
        if is_new:
            _write_inputs(Path(scratch))
        for name in (name for name in RUNS if not (folder / name).exists()):
            _store(name, folder, Path(scratch))
            print(f"Stored {name}.", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
