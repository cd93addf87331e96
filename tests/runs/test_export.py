import pickle
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.cli import main
from canter.core.errors import UsageError
from canter.runs.reports.export import export
from tests.toy_datasets import minari, random_steps, stacked  # noqa: F401
from tests.toy_tasks import Forbidden, Match, Recall, make_torso

ROWS, STEPS = 7, 3
RUNNER = """
import pickle, sys

def open_file(path):
    if path.endswith(".onnx"):
        import onnxruntime
        session = onnxruntime.InferenceSession(path)
        names = [port.name for port in session.get_outputs()]
        assert {port.shape[0] for port in session.get_inputs() + session.get_outputs()} == {"batch"}
        return lambda inputs, expected: [session.run(names, inputs)[names.index(name)] for name in expected]
    import torch
    program = torch.export.load(path)

    def call(inputs, expected):
        assert list(inputs) == list(program.graph_signature.user_inputs)
        outputs = program.module()(*map(torch.from_numpy, inputs.values()))
        return [each.detach().numpy() for each in (outputs if isinstance(outputs, tuple) else [outputs])]
    return call

answers = {}
for path, (steps, outputs) in pickle.load(sys.stdin.buffer).items():
    call, carried, answers[path] = open_file(path), {}, []
    for inputs in steps:
        alone = call({name: value[:1] for name, value in (inputs | carried).items()}, outputs)
        results = call(inputs | carried, outputs)
        if "recurrent_state" in inputs:
            carried = {"recurrent_state": results[-1]}
        answers[path].append((alone, results))
assert "canter" not in sys.modules
pickle.dump(answers, sys.stdout.buffer)
"""


class OddNames(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(Match("vector", "box"))
        one = spaces.Box(0, 1, (3,))
        self.observation_space = spaces.Dict({"a b": one, "a_b": one, "class": one, "2d": one})
        self.action_space = spaces.Box(100, 300, (), np.float64)

    def reset(self, **options):
        return dict.fromkeys(self.observation_space, self.env.reset(**options)[0]), {}

    def step(self, action):
        return self.reset()[0], 0.0, True, False, {}


CASES = {
    "offsets": ("ppo", lambda: Match("tuple", "discrete"), {}),
    "bounds": ("ppo", lambda: Match("badly scaled", "box"), {}),
    "memory": ("ppo", Recall, {"recurrent": True}),
    "mask beside": ("ppo", Forbidden, {}),
    "mask inside": ("dqn", lambda: Forbidden("observation"), {"dueling": True}),
    "dicts": ("a2c", lambda: Match("dict", "dict"), {}),
    "odd names": ("ppo", OddNames, {}),
    "image": ("dqn", lambda: Match("image", "multi"), {}),
    "image and vector": ("ppo", lambda: Match("image and vector"), {}),
    "own torso": ("ppo", lambda: Match("discrete"), {"network": make_torso}),
    "discrete sac": ("sac", Match, {}),
    **{
        name: (name, lambda: Match("vector", "box"), {})
        for name in ("ddpg", "td3", "sac", "redq", "cql", "iql")
    },
}


def leaves(value):
    if not isinstance(value, dict | tuple):
        return [np.asarray(value)]
    return [
        leaf for member in (value.values() if isinstance(value, dict) else value) for leaf in leaves(member)
    ]


def untrained(train, algorithm, make, settings):
    """An agent with real statistics, and weights large enough that its actions vary and reach their bounds."""
    if algorithm in ("cql", "iql"):
        agent = train(algorithm, random_steps(make(), 9, f"{algorithm}-v0"), updates=1)
    else:
        size = {"frames": 16, "num_envs": 2, "rollout_steps": 8, "eval_episodes": 1, "backend": "torch"}
        size |= {} if algorithm in ("ppo", "a2c") else {"warmup_frames": 16}
        agent = train(algorithm, make, hidden=(16,), threads=1, **size | settings)
    for weight in agent.policy.actor.head.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return agent


@pytest.mark.parametrize(
    ("suffix", "cases"),
    [
        ("pt2", ["offsets", "bounds"]),
        pytest.param("pt2", list(CASES), marks=pytest.mark.slow),
        pytest.param("onnx", list(CASES), marks=pytest.mark.slow),
    ],
)
def test_a_process_without_canter_gives_the_agents_actions(train, tmp_path, suffix, cases):
    for module in ("onnx", "onnxscript", "onnxruntime") if suffix == "onnx" else ():
        pytest.importorskip(module)
    questions, expected = {}, {}
    for case in cases:
        algorithm, make, settings = CASES[case]
        agent, env, path = (
            untrained(train, algorithm, make, settings),
            make(),
            str(tmp_path / f"{case}.{suffix}"),
        )
        inputs, outputs = export(agent, path)
        questions[path], expected[path] = ([], [port.name for port in outputs]), []
        for step in range(STEPS):
            starts = [env.reset(seed=step * ROWS + row) for row in range(ROWS)]
            observation = stacked(env.observation_space, [start[0] for start in starts])
            masks = [np.array([info["action_mask"] for _, info in starts], bool)] if starts[0][1] else []
            memory = [np.zeros((ROWS, *inputs[-1].shape), np.float32)] if "recurrent" in settings else []
            given = zip(inputs, leaves(observation) + masks + memory, strict=True)
            questions[path][0].append({port.name: value for port, value in given})
            expected[path].append(leaves(agent.act(observation, mask=masks[0] if masks else None)))

    done = subprocess.run([sys.executable, "-c", RUNNER], input=pickle.dumps(questions), capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    for path, answers in pickle.loads(done.stdout).items():
        for actions, (alone, together) in zip(expected[path], answers, strict=True):
            for index, action in enumerate(actions):
                np.testing.assert_allclose(together[index], action, 1e-4, 1e-5, err_msg=path, strict=True)
                np.testing.assert_allclose(alone[index], action[:1], 1e-4, 1e-5, err_msg=path)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["pt2", "onnx"])
def test_the_command_prints_the_ports_and_nothing_else(train, tmp_path, suffix):
    if suffix == "onnx":
        pytest.importorskip("onnxscript")
    agent, path = untrained(train, *CASES["memory"]), tmp_path / "new" / f"policy.{suffix}"
    done = subprocess.run(
        [sys.executable, "-m", "canter", "export", agent.run, path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[1:] == [
        "  input  observation: float32 [batch, 2]",
        "  input  recurrent_state: float32 [batch, 1, 64]",
        "  output action: int64 [batch]",
        "  output next_recurrent_state: float32 [batch, 1, 64]",
    ]
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.slow
def test_a_torso_that_cannot_be_exported_is_the_users_to_mend(train, tmp_path, capfd):
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    agent = untrained(train, "ppo", Match, {"network": Branching()})
    with pytest.raises(UsageError, match="cannot export your torso"):
        export(agent, tmp_path / "policy.pt2")
    assert not (tmp_path / "policy.pt2").exists()
    assert capfd.readouterr() == ("", "")


def test_mistakes_are_named_before_the_run_is_read(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "onnx", None)
    for file, message in (("policy.pt", ".onnx or .pt2"), ("policy.onnx", "'onnx' extra")):
        assert main(["export", "no such run", str(tmp_path / file)]) == 2
        assert message in capsys.readouterr().err
