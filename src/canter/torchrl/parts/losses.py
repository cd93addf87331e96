"""canter's losses as TorchRL shows them, and the helpers that go with those."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from canter import objectives
from canter.core.errors import UsageError
from canter.objectives.shapes import ShapeError
from canter.objectives.statistics import checked_distance, distance
from canter.objectives.updaters import TargetUpdater as TargetNetUpdater
from canter.torchrl.parts.loss_base import LossModule

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "CrossQLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteIQLLoss",
    "DiscreteSACLoss",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "TD3Loss",
    "TQCLoss",
    "TargetNetUpdater",
    "distance_loss",
    "group_optimizers",
]

_COEFFICIENTS = ("entropy_coeff", "critic_coeff")


class A2CLoss(LossModule, objectives.A2CLoss):
    _scheduled = _COEFFICIENTS


class PPOLoss(LossModule, objectives.PPOLoss):
    _scheduled: ClassVar[Any] = _COEFFICIENTS


class ClipPPOLoss(PPOLoss, objectives.ClipPPOLoss):
    _scheduled = (*_COEFFICIENTS, "clip_epsilon")


class KLPENPPOLoss(PPOLoss, objectives.KLPENPPOLoss):
    pass


class CQLLoss(LossModule, objectives.CQLLoss):
    pass


class CrossQLoss(LossModule, objectives.CrossQLoss):
    pass


class DDPGLoss(LossModule, objectives.DDPGLoss):
    pass


class DQNLoss(LossModule, objectives.DQNLoss):
    pass


class DiscreteCQLLoss(LossModule, objectives.DiscreteCQLLoss):
    pass


class DiscreteIQLLoss(LossModule, objectives.DiscreteIQLLoss):
    pass


class DiscreteSACLoss(LossModule, objectives.DiscreteSACLoss):
    pass


class IQLLoss(LossModule, objectives.IQLLoss):
    pass


class REDQLoss(LossModule, objectives.REDQLoss):
    pass


class ReinforceLoss(LossModule, objectives.ReinforceLoss):
    pass


class SACLoss(LossModule, objectives.SACLoss):
    pass


class TD3Loss(LossModule, objectives.TD3Loss):
    pass


class TQCLoss(LossModule, objectives.TQCLoss):
    pass


def distance_loss(v1: Tensor, v2: Tensor, loss_function: str, strict_shape: bool = True) -> Tensor:
    """The "l1", "l2" or "smooth_l1" distance of each element."""
    if strict_shape and v1.shape != v2.shape:
        raise ShapeError(f"The shapes {list(v1.shape)} and {list(v2.shape)} differ, and would broadcast.")
    return distance(checked_distance(loss_function), v1 - v2)


def group_optimizers(*optimizers: torch.optim.Optimizer | None) -> torch.optim.Optimizer:
    """One optimiser with the groups of weights, the settings and the state of several of one kind."""
    given = [optimizer for optimizer in optimizers if optimizer is not None]
    if len(kinds := {type(optimizer) for optimizer in given}) != 1:
        raise UsageError(
            f"The optimisers must be of one kind: got {sorted(kind.__name__ for kind in kinds)}."
        )
    kind: Any = kinds.pop()
    groups = [dict(group) for optimizer in given for group in optimizer.param_groups]
    if kind in (torch.optim.Adam, torch.optim.AdamW) and all(map(_can_fuse, groups)):
        groups = [group | {"fused": True} for group in groups]  # The same step, several times as fast.
    grouped = kind(groups)
    for optimizer in given:
        grouped.state.update(optimizer.state)
    return grouped


def _can_fuse(group: dict[str, Any]) -> bool:
    is_left_to_torch = group["foreach"] is None and group["fused"] is None and not group["differentiable"]
    trained = (weight for weight in group["params"] if weight.requires_grad)
    return is_left_to_torch and all(w.is_cpu and w.is_floating_point() and w.is_contiguous() for w in trained)
