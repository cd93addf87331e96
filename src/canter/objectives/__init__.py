"""Losses, and the updaters of their target networks. The estimators are in `value`."""

from canter.objectives.a2c import A2CLoss, ReinforceLoss
from canter.objectives.base import ValueEstimators
from canter.objectives.cql import CQLLoss
from canter.objectives.ddpg import DDPGLoss
from canter.objectives.dqn import DiscreteCQLLoss, DQNLoss
from canter.objectives.grpo import grpo_sums
from canter.objectives.iql import IQLLoss
from canter.objectives.ppo import ClipPPOLoss, KLPENPPOLoss
from canter.objectives.redq import REDQLoss
from canter.objectives.sac import DiscreteSACLoss, SACLoss
from canter.objectives.td3 import TD3Loss
from canter.objectives.updaters import HardUpdate, SoftUpdate

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteSACLoss",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "TD3Loss",
    "ValueEstimators",
    "grpo_sums",
]
