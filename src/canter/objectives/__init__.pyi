from .a2c import A2CLoss, ReinforceLoss
from .base import ValueEstimators
from .cql import CQLLoss
from .ddpg import DDPGLoss
from .dqn import DiscreteCQLLoss, DQNLoss
from .grpo import grpo_sums
from .iql import IQLLoss
from .ppo import ClipPPOLoss, KLPENPPOLoss
from .redq import REDQLoss
from .sac import DiscreteSACLoss, SACLoss
from .stride import DiscreteStrideLoss, StrideLoss
from .td3 import TD3Loss
from .updaters import HardUpdate, SoftUpdate

__all__ = [
    "A2CLoss",
    "CQLLoss",
    "ClipPPOLoss",
    "DDPGLoss",
    "DQNLoss",
    "DiscreteCQLLoss",
    "DiscreteSACLoss",
    "DiscreteStrideLoss",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "StrideLoss",
    "TD3Loss",
    "ValueEstimators",
    "grpo_sums",
]
