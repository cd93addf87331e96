"""Transforms, for envs and for stored data."""

from canter.envs.base import EnvBase
from canter.envs.transforms.actions import ActionDiscretizer, ActionMask, FrameSkipTransform
from canter.envs.transforms.base import ArrayTransform, Transform
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.entries import CatTensors, DoubleToFloat, RenameTransform
from canter.envs.transforms.env import TransformedEnv
from canter.envs.transforms.episodes import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.frames import CatFrames
from canter.envs.transforms.pixels import GrayScale, Resize, ToTensorImage
from canter.envs.transforms.recurrent import TensorDictPrimer, with_policy_state
from canter.envs.transforms.scaling import ObservationNorm, RewardClipping, RewardScaling
from canter.envs.transforms.vecnorm import VecNorm

EnvBase._transformed_kind, EnvBase._with_policy_state = TransformedEnv, with_policy_state

__all__ = [
    "ActionDiscretizer",
    "ActionMask",
    "ArrayTransform",
    "CatFrames",
    "CatTensors",
    "Compose",
    "DoubleToFloat",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "ObservationNorm",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "VecNorm",
]
