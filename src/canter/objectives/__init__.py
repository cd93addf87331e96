"""Losses, and the updaters of their target networks. The estimators are in `value`."""

from canter.objectives.a2c import A2CLoss, ReinforceLoss
from canter.objectives.base import ValueEstimators
from canter.objectives.ppo import ClipPPOLoss, KLPENPPOLoss

__all__ = ["A2CLoss", "ClipPPOLoss", "KLPENPPOLoss", "ReinforceLoss", "ValueEstimators"]
