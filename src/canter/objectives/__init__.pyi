from .a2c import A2CLoss, ReinforceLoss
from .base import LossModule, ValueEstimators
from .cql import CQLLoss
from .crossq import CrossQLoss
from .ddpg import DDPGLoss
from .dqn import DiscreteCQLLoss, DQNLoss
from .grpo import grpo_sums
from .iql import DiscreteIQLLoss, IQLLoss
from .ppo import ClipPPOLoss, KLPENPPOLoss, PPOLoss
from .redq import REDQLoss
from .sac import DiscreteSACLoss, SACLoss
from .stride import DiscreteStrideLoss, StrideLoss
from .td3 import TD3Loss
from .tqc import TQCLoss
from .updaters import HardUpdate, SoftUpdate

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
    "DiscreteStrideLoss",
    "HardUpdate",
    "IQLLoss",
    "KLPENPPOLoss",
    "LossModule",
    "PPOLoss",
    "REDQLoss",
    "ReinforceLoss",
    "SACLoss",
    "SoftUpdate",
    "StrideLoss",
    "TD3Loss",
    "TQCLoss",
    "ValueEstimators",
    "grpo_sums",
]
