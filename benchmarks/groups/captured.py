"""Whole updates under `canter.capture`: the loss, backward, clipping, torch's own Adam and the targets."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import canter
from benchmarks.groups.losses import OFF_POLICY, ON_POLICY, ROWS, make_batch, make_loss
from benchmarks.harness import Group, Workload, part, torch_threads

SMALL = (64, 64)


def update_of(
    loss: Callable[..., Tensor], weights: list[Any], targets: Any = None, compiles: bool = False
) -> Any:
    """With `compiles`, the loss is one graph and all that follows backward is another: torch's fastest form."""
    optimizer = torch.optim.Adam(weights, 3e-4)

    def step() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        if targets:
            targets.step()

    loss, step = (torch.compile(loss, fullgraph=True), torch.compile(step)) if compiles else (loss, step)

    def update(*batch: Any) -> Tensor:
        total = loss(*batch)
        optimizer.zero_grad()
        total.backward()
        step()
        return total.detach()

    return update


def loss_update(name: str, side: str, is_small: bool) -> tuple[Callable[..., Tensor], Any]:
    library = "torchrl" if side == "torchrl" else "canter"
    torch.manual_seed(0)
    loss = make_loss(library, name, "cpu", SMALL) if is_small else make_loss(library, name, "cpu")
    batch = make_batch(name, (ROWS,)) if is_small else make_batch(name)
    targets = part(library, "objectives").SoftUpdate(loss, tau=0.005) if name in OFF_POLICY else None
    loss(batch)  # It writes its priorities, so that every later call sees the same keys.

    def total(batch: Any) -> Any:
        return sum(term for key, term in loss(batch).items() if key.startswith("loss"))

    weights = [weight for weight in loss.parameters() if weight.requires_grad]
    return update_of(total, weights, targets, compiles=side == "torch.compile"), batch


def warmed(side: str, update: Any, *batch: Any) -> Callable[[], object]:
    """Capture records its first calls, and then a few at growing gaps. Those later ones are timed with the rest."""
    update = canter.capture(update, strict=True) if side == "canter" else update
    for _ in range(4):
        update(*batch)
    return lambda: update(*batch)


def of_loss(name: str, is_small: bool, quick: bool = True) -> Workload:
    def setup(side: str) -> Iterator[Callable[[], object]]:
        if side == "torch.compile":
            torch.compiler.reset()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield warmed(side, *loss_update(name, side, is_small))

    size = "64 × 64" if is_small else "3 × 128"
    return Workload(
        f"{name.removesuffix('Loss')}, {size}{', beside compiled' * (not quick)}", setup, quick=quick
    )


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + self.block(x)


def residual_critic() -> tuple[Any, ...]:
    net = nn.Sequential(nn.Linear(12, 64), Residual(64), Residual(64), nn.LayerNorm(64), nn.Linear(64, 1))
    return net, lambda x, y: functional.mse_loss(net(x), y), torch.randn(ROWS, 12), torch.randn(ROWS, 1)


def quantile_loss(count: int = 32) -> tuple[Any, ...]:
    """Quantile regression with Huber's loss (Dabney et al., 2018)."""
    net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 4 * count))
    levels, rows = (torch.arange(count) + 0.5) / count, torch.arange(ROWS)

    def loss(x: Tensor, action: Tensor, reward: Tensor, following: Tensor) -> Tensor:
        with torch.no_grad():
            later = net(following).view(ROWS, 4, count)
            target = reward + 0.99 * later[rows, later.mean(-1).argmax(-1)]
        error = target[:, :, None] - net(x).view(ROWS, 4, count)[rows, action][:, None]
        huber = torch.where(error.abs() < 1, 0.5 * error.square(), error.abs() - 0.5)
        return ((levels - (error < 0).float()).abs() * huber).sum(-1).mean()

    return (
        net,
        loss,
        torch.randn(ROWS, 8),
        torch.randint(4, (ROWS,)),
        torch.randn(ROWS, 1),
        torch.randn(ROWS, 8),
    )


def recurrent_net(sequences: int = 8) -> tuple[Any, ...]:
    """Its sequences have as many steps between them as the other updates have rows."""
    net = nn.ModuleList([nn.GRU(8, 64), nn.Linear(64, 1)])
    batch = torch.randn(16, sequences, 8), torch.randn(16, sequences, 1)
    return net, lambda x, y: functional.mse_loss(net[1](net[0](x)[0]), y), *batch


def convolutional_net() -> tuple[Any, ...]:
    """The network of Mnih et al. (2015)."""
    layers = (
        nn.Conv2d(4, 32, 8, 4),
        nn.ReLU(),
        nn.Conv2d(32, 64, 4, 2),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3),
        nn.ReLU(),
    )
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, 4))
    return net, lambda x, y: functional.mse_loss(net(x), y), torch.rand(32, 4, 84, 84), torch.randn(32, 4)


def wide_net() -> tuple[Any, ...]:
    net = nn.Sequential(nn.Linear(8, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 4))
    return net, lambda x, y: functional.mse_loss(net(x), y), torch.randn(256, 8), torch.randn(256, 4)


def of_own(name: str, build: Callable[[], Any], target: float | None = None) -> Workload:
    def setup(side: str) -> Iterator[Callable[[], object]]:
        torch.manual_seed(0)
        net, loss, *batch = build()
        yield warmed(side, update_of(loss, list(net.parameters())), *batch)

    return Workload(name, setup, target=target)


def first_call() -> float:
    update, batch = loss_update("SACLoss", "canter", is_small=True)
    with torch_threads(1):
        start = time.perf_counter()
        canter.capture(update, strict=True)(batch)
    return time.perf_counter() - start


NAMES = (*OFF_POLICY, *ON_POLICY)
OWN = [
    of_own("a residual layer-norm critic", residual_critic),
    of_own("a quantile loss", quantile_loss),
    of_own("a GRU over 16 steps", recurrent_net),
    of_own("the same on 32 sequences", lambda: recurrent_net(32)),
]
LARGE = [of_own("a convolutional net", convolutional_net, 1), of_own("a 1024 × 1024 MLP", wide_net, 1)]
TIMING: dict[str, Any] = {"turn_seconds": 0.25, "threads": 1}
GROUPS = [
    Group("captured losses, 64 × 64", 8, [of_loss(name, True) for name in NAMES], **TIMING),
    Group(
        "captured losses, 64 × 64, beside torch.compile",
        2.5,
        [of_loss(name, True, quick=False) for name in NAMES],
        "torch.compile",
        **TIMING,
    ),
    Group("captured losses, 3 × 128", 3, [of_loss(name, False) for name in NAMES], **TIMING | {"threads": 2}),
    Group("captured updates of a user's", 4, OWN, "eager", **TIMING),
    Group("captured large networks", 1, LARGE, "eager", **TIMING),
    Group("captured large networks, two threads", 1, LARGE, "eager", **TIMING | {"threads": 2}),
]
