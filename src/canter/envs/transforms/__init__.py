"""Transforms, for envs and for stored data."""

from canter.envs.transforms.base import Transform
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.env import TransformedEnv
from canter.envs.transforms.episodes import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.recurrent import TensorDictPrimer
from canter.envs.transforms.vecnorm import VecNorm

__all__ = [
    "Compose",
    "InitTracker",
    "RewardSum",
    "StepCounter",
    "TensorDictPrimer",
    "Transform",
    "TransformedEnv",
    "VecNorm",
]
