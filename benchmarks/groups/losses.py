"""Losses beside TorchRL's: 8 observations, 4 actions and networks of 3 × 128."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from benchmarks.harness import Group, Workload, devices, part

OBSERVATIONS, ACTIONS, ROWS, STEPS = 8, 4, 128, 10
OFF_POLICY = ("DQNLoss", "DDPGLoss", "TD3Loss", "SACLoss", "REDQLoss", "CQLLoss", "IQLLoss")
ON_POLICY = ("A2CLoss", "ClipPPOLoss", "ReinforceLoss")


def make_loss(library: str, name: str, device: str, cells: Sequence[int] = (128,) * 3) -> nn.Module:
    modules, data = part(library, "modules"), part(library, "data")
    loss_class = getattr(part(library, "objectives"), name)
    spec = data.Bounded(-1, 1, (ACTIONS,), device=device)

    def mlp(inputs: int, outputs: int) -> nn.Module:
        return modules.MLP(inputs, outputs, num_cells=list(cells))

    if name == "DQNLoss":
        network = modules.QValueActor(mlp(OBSERVATIONS, ACTIONS), action_space="one_hot")
        return loss_class(network, action_space="one_hot")
    q = modules.ValueOperator(mlp(OBSERVATIONS + ACTIONS, 1), in_keys=["observation", "action"])
    if name in ("DDPGLoss", "TD3Loss"):
        actor = modules.Actor(mlp(OBSERVATIONS, ACTIONS))
        return loss_class(actor, q) if name == "DDPGLoss" else loss_class(actor, q, action_spec=spec)
    value = modules.ValueOperator(mlp(OBSERVATIONS, 1))
    network = nn.Sequential(mlp(OBSERVATIONS, 2 * ACTIONS), NormalParamExtractor())
    actor = modules.ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=modules.TanhNormal,
    )
    if name in ON_POLICY:
        return loss_class(actor, value)
    return loss_class(actor, q, value) if name == "IQLLoss" else loss_class(actor, q, action_spec=spec)


def make_batch(name: str, shape: tuple[int, ...] = ()) -> TensorDict:
    shape = shape or ((ROWS, STEPS) if name in ON_POLICY else (ROWS,))
    action, done = torch.rand(*shape, ACTIONS) * 2 - 1, torch.rand(*shape, 1) < 0.1
    following = {"observation": torch.randn(*shape, OBSERVATIONS), "reward": torch.randn(*shape, 1)}
    entries = {
        "observation": torch.randn(*shape, OBSERVATIONS),
        "action": nn.functional.one_hot(action.argmax(-1), ACTIONS) if name == "DQNLoss" else action,
        "next": {**following, "done": done, "terminated": done.clone()},
    }
    if name in ON_POLICY:  # As in training, advantages are estimated before the loss is called.
        entries |= {key: torch.randn(*shape, 1) for key in ("advantage", "value_target")}
        entries["action_log_prob"] = torch.randn(shape) * 0.1 - 3
    return TensorDict(entries, shape)


# A loss's row with a backward pass comes right after its forward row, and reuses that compilation.
@functools.lru_cache(maxsize=2)
def prepare(
    library: str, name: str, mode: str | None, device: str
) -> tuple[Any, list[nn.Parameter], TensorDict]:
    torch.manual_seed(0)
    loss, batch = make_loss(library, name, device).to(device), make_batch(name).apply(lambda t: t.to(device))
    loss(batch)  # TorchRL's SAC and REDQ compile only after a first call has set their target entropy.
    weights = list(loss.parameters())
    return loss if mode is None else torch.compile(loss, fullgraph=True, mode=mode), weights, batch


def workload(name: str, backward: bool, mode: str | None, device: str) -> Workload:
    def setup(library: str) -> Iterator[Callable[[], object]]:
        def forward_and_backward() -> None:
            for weight in weights:
                weight.grad = None
            sum(term for key, term in loss(batch).items() if key.startswith("loss")).backward()

        limit = torch._dynamo.config.patch(recompile_limit=64) if mode else contextlib.nullcontext()
        with warnings.catch_warnings(), limit:
            warnings.simplefilter("ignore")  # TorchRL warns that no updater moves its targets.
            loss, weights, batch = prepare(library, name, mode, device)
            yield forward_and_backward if backward else lambda: loss(batch)

    passes = "with backward" if backward else "forward"
    return Workload(f"{name.removesuffix('Loss')}, {mode or 'eager'}, {passes}", setup, quick=mode is None)


def workloads(device: str, *modes: str | None) -> list[Workload]:
    names = (*OFF_POLICY, *ON_POLICY)
    return [
        workload(name, backward, mode, device)
        for name in names
        for mode in modes
        for backward in (False, True)
    ]


GROUPS = [Group("losses, eager", 1.4, workloads(device, None), device=device) for device in devices()]
