"""A user's subclass, or a whole algorithm of their own, gets all that ours do."""

import ast
import importlib
import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import canter
from canter import algorithms
from canter.cli import main
from canter.runs.folder import RunFolder
from canter.training import Actor, Algorithm, CategoricalHead, EnvSettings, setting
from examples.auxiliary_ppo import AuxiliaryPPO
from examples.pqn import PQN
from tests.algorithms.building import built
from tests.test_public_surface import PACKAGES
from tests.toy_datasets import minari, random_steps  # noqa: F401
from tests.toy_tasks import Forbidden, Match, play
from tests.toy_teams import Counters

ROOT = Path(__file__).parents[2]
BRIEF = {"frames": 256, "num_envs": 4, "rollout_steps": 16, "hidden": (8,), "eval_episodes": 1}
OURS = sorted((ROOT / "src/canter/algorithms").glob("[a-z]*.py"))
REPLAY = {"frames": 24, "warmup_frames": 16, "batch_size": 8}
SMALLEST = {
    **dict.fromkeys(("PPO", "A2C", "Reinforce"), ("CartPole-v1", BRIEF)),
    **dict.fromkeys(("DDPG", "TD3", "SAC", "REDQ", "Stride"), ("Pendulum-v1", REPLAY)),
    **dict.fromkeys(("IQL", "CQL"), (None, {"frames": 4})),
    "DQN": ("CartPole-v1", REPLAY),
    "MAPPO": (Counters, BRIEF),
    "AlphaZero": ("tic_tac_toe", {"frames": 16, "num_envs": 4, "rollout_steps": 4, "simulations": 2}),
}


def same_weights(one, other):
    ours, theirs = one.policy.state_dict(), other.policy.state_dict()
    return all(torch.equal(ours[name], theirs[name]) for name in ours)


def last_row(agent):
    return RunFolder(agent.run).read_metrics()[-1]


@pytest.mark.parametrize(
    "file", [*OURS, ROOT / "examples/auxiliary_ppo.py", ROOT / "examples/pqn.py"], ids=lambda file: file.stem
)
def test_an_algorithm_is_one_short_file_of_public_names(file):
    text = file.read_text("utf-8")
    assert len(text.splitlines()) <= {"auxiliary_ppo": 20, "pqn": 120}.get(file.stem, 150)
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("canter"):
            assert node.module in PACKAGES
            names = {alias.name for alias in node.names if f"{node.module}.{alias.name}" not in PACKAGES}
            assert names <= set(importlib.import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr != "__init__":
            assert ast.unparse(node.value) == "self"
    if file in OURS:
        assert getattr(algorithms, algorithms._BUILT_IN[file.stem][0]).__bases__ == (Algorithm,)


class WithPenalty(nn.Module):
    def __init__(self, loss, actor):
        super().__init__()
        self.loss, self.actor = loss, actor

    def forward(self, batch):
        penalty = sum(weight.square().sum() for weight in self.actor.parameters())
        return dict(self.loss(batch).items()) | {"loss_penalty": 10 * penalty}


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "torch") for name in SMALLEST),
        *(pytest.param(name, "fused", marks=[pytest.mark.slow] * (name != "PPO")) for name in SMALLEST),
        *(pytest.param(name, "compile", marks=pytest.mark.slow) for name in ("PPO", "SAC")),
    ],
)
@pytest.mark.filterwarnings("error:.*(capture|eager)")
def test_a_loss_that_is_overridden_is_trained_on_and_logged(name, backend, train, request):
    class Penalized(getattr(algorithms, name)):
        def make_loss(self):
            return WithPenalty(super().make_loss(), self.actor)

    env, settings = SMALLEST[name]
    if env is None:
        request.getfixturevalue("minari")
        env = random_steps(Match("vector", "box"), 20)
    settings = settings | {
        "backend": backend,
        "hidden": (8,),
        "eval_episodes": 1,
        "preset": False,
        "threads": 1,
    }
    plain, penalized = (train(kind, env, **settings) for kind in (name.lower(), Penalized))
    sizes = [
        sum(weight.square().sum() for weight in agent.policy.parameters()) for agent in (plain, penalized)
    ]
    assert sizes[1] < sizes[0]
    assert any(key.startswith("loss_penalty") and value > 0 for key, value in last_row(penalized).items())
    assert same_weights(canter.load(penalized.run), penalized)


def test_the_modules_that_a_loss_closes_over_are_trained_and_resumed(train):
    settings = BRIEF | {"aux_coeff": 1.0, "backend": "torch", "lr": 0.01}
    whole = train(AuxiliaryPPO, "CartPole-v1", **settings)
    part = train(AuxiliaryPPO, "CartPole-v1", callback=lambda row: row["frames"] < 128, **settings)
    saved = [RunFolder(agent.run).load_checkpoint()["algorithm"]["networks"] for agent in (whole, part)]
    (name,) = (name for name in saved[0] if name.startswith("loss") and name.endswith("weight"))
    assert not torch.equal(saved[0][name], saved[1][name])
    assert same_weights(canter.resume(part.run, progress=False), whole)
    assert last_row(part)["loss_aux"] == last_row(whole)["loss_aux"]


def test_a_subclass_has_the_presets_and_starts_from_a_run_of_its_base(train):
    first = train("ppo", "Pendulum-v1", backend="torch", **BRIEF)
    second = train(AuxiliaryPPO, "Pendulum-v1", backend="torch", init_from=first.run, lr=1e-12, **BRIEF)
    assert second.config.settings.gamma == first.config.settings.gamma != algorithms.PPOSettings.gamma
    torch.testing.assert_close(second.policy.actor.state_dict(), first.policy.actor.state_dict())


@pytest.mark.filterwarnings("error:.*(capture|eager)")
def test_a_new_algorithm_learns_resumes_and_exports_from_the_command_line(tmp_path, capsys):
    flags = "tests.toy_tasks:Forbidden --frames 4096 --num-envs 8 --hidden 16 --lmbda 0.5 --lr 0.01 --json"
    whole, part = tmp_path / "whole", tmp_path / "part"
    assert main(f"train examples.pqn:PQN {flags} --out {whole}".split()) == 0
    assert json.loads(capsys.readouterr().out)["backend"] == "fused"
    agent = canter.load(whole)
    assert agent.config.settings.lmbda == 0.5
    assert play(agent, Forbidden()) > 2.5

    stop = {"callback": lambda row: row["frames"] < 1024, "progress": False}
    canter.train(PQN, "tests.toy_tasks:Forbidden", config=whole / "config.toml", out=part, **stop)
    for command in (f"resume {part}", f"eval {part} --episodes 2", f"export {part} {tmp_path}/policy.pt2"):
        assert main(command.split()) == 0
    assert same_weights(canter.load(part), agent)
    assert main(["list", "examples.pqn:PQN"]) == 0
    assert "--lmbda 0.65" in capsys.readouterr().out


@pytest.mark.slow
def test_the_examples_solve_cartpole_and_their_runs_open_in_a_new_process(tmp_path):
    pytest.importorskip("matplotlib")
    for name in ("examples.pqn:PQN", "examples.auxiliary_ppo:AuxiliaryPPO"):
        # About one seed in ten ends lower, and a CPU's rounding decides which.
        agents = [
            canter.train(name, "CartPole-v1", seed=seed, out=tmp_path / f"{name[-3:]}{seed}", progress=False)
            for seed in range(9)
        ]
        assert statistics.median(agent.summary["return"] for agent in agents) >= 475
        run = agents[0].run
        command = [sys.executable, "-m", "canter", "plot", run, "--out", run / "curve.png"]
        subprocess.run(command, cwd=ROOT, check=True)


class ByHand(Algorithm):
    """It uses no part but the actor, and keeps state of every kind."""

    @dataclass(frozen=True, kw_only=True)
    class Settings(EnvSettings):
        scales: tuple[float, ...] = setting((1.0,), "of the noise", above=0)

    def __init__(self, settings, experience):
        super().__init__(settings, experience)
        self.actor = self.make_actor(settings, experience.interface)
        self.bias = nn.Parameter(torch.zeros(()))
        self.optimizers = {"all": torch.optim.RMSprop([*self.actor.parameters(), self.bias])}
        self.rng, self.seen, self.counts = np.random.default_rng(0), np.zeros(1), [0]
        experience.follow(self.actor, 4)

    @classmethod
    def make_actor(cls, settings, interface):
        return Actor(settings, interface, CategoricalHead())

    def advance(self):
        observation = torch.tensor(self.experience.collect()["observation"])
        self.seen += observation.sum().item()
        self.counts[0] += 1
        self.drift = getattr(self, "drift", 0.0) + self.rng.normal() * self.settings.scales[-1]
        loss = (
            (self.actor.head(observation) + self.bias - self.drift - self.seen[0] / self.counts[0])
            .square()
            .mean()
        )
        self.optimizers["all"].zero_grad()
        loss.backward()
        self.optimizers["all"].step()
        return {"loss": loss.detach()}


def test_whatever_an_algorithm_holds_is_saved(train):
    settings = {"frames": 32, "scales": "0.5 0.25", "eval_episodes": 1}
    whole = train(ByHand, "CartPole-v1", **settings)
    part = train(ByHand, "CartPole-v1", callback=lambda row: row["frames"] < 16, **settings)
    assert same_weights(canter.resume(part.run, progress=False), whole)


def test_a_run_of_a_class_that_cannot_be_imported_says_so(train):
    config = train(ByHand, "CartPole-v1", frames=4, eval_episodes=1).run / "config.toml"
    config.write_text(config.read_text().replace(":ByHand", ":f.<locals>.Gone"))
    with pytest.raises(canter.UsageError, match="Move the class into a module"):
        canter.load(config.parent)


def ppo_with(**members):
    return type("Mine", (algorithms.PPO,), members)


def settings_with(decorate=True, **annotations):
    kind = type(
        "Own", (algorithms.PPOSettings,), {"__annotations__": annotations} | dict.fromkeys(annotations, 1)
    )
    return dataclass(frozen=True, kw_only=True)(kind) if decorate else kind


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ("json:loads", "subclass of canter.training.Algorithm"),
        ("nowhere:Mine", "no module 'nowhere'"),
        (Algorithm, "needs a method advance"),
        (ppo_with(Settings=dict), "subclass of canter.training.EnvSettings"),
        (ppo_with(Settings=settings_with(False, width=int)), "Put @dataclass"),
        (ppo_with(Settings=settings_with(out=int)), "--out is canter's own"),
        (ppo_with(Settings=settings_with(widths=list[int])), "cannot be a list"),
        (ppo_with(make_loss=lambda self: None), "must return a module or a function"),
        (ppo_with(make_loss=lambda self: lambda batch: batch["advantage"].mean()), "returns named terms"),
        (ppo_with(make_loss=lambda self: lambda batch: {"loss": batch["advantage"]}), "each one number"),
        (ppo_with(advance=lambda self: {}), "must take a batch"),
    ],
)
def test_mistakes_are_named(algorithm, message, train):
    with pytest.raises(canter.UsageError, match=message):
        train(algorithm, "CartPole-v1", backend="torch", **BRIEF)


@pytest.mark.parametrize("recurrent", [False, True])
def test_minibatches_have_one_shape_and_hold_each_step_once(recurrent):
    with built("ppo", "CartPole-v1", num_envs=5, rollout_steps=4, recurrent=recurrent) as ppo:
        batch = ppo.advantages(ppo.experience.collect()) | {"number": np.arange(20).reshape(5, 4)}
        parts = list(canter.training.minibatches(ppo.experience, batch, 7, sequence_length=3))
    assert {part["number"].shape for part in parts} == {(4, 2) if recurrent else (7,)}
    assert sorted(np.concatenate([part["number"][part["collector", "mask"]] for part in parts])) == [
        *range(20)
    ]
    for part in parts:
        real = part["collector", "mask"]
        raw = batch["advantage"].ravel()[part["number"][real]]
        np.testing.assert_allclose(
            part["advantage"][real][:, 0], (raw - raw.mean()) / raw.std(ddof=1), atol=1e-5
        )
