"""Transforms, for envs and for stored data."""

from canter.envs.base import EnvBase
from canter.envs.transforms.actions import ActionDiscretizer, ActionMask, FrameSkipTransform
from canter.envs.transforms.base import Transform
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.entries import CatTensors, DoubleToFloat, ExcludeTransform, RenameTransform
from canter.envs.transforms.env import TransformedEnv
from canter.envs.transforms.episodes import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.frames import CatFrames
from canter.envs.transforms.games import EndOfLifeTransform, NoopResetEnv
from canter.envs.transforms.limits import ClipTransform, SignTransform
from canter.envs.transforms.on_arrays import ArrayTransform
from canter.envs.transforms.pixels import GrayScale, Resize, ToTensorImage
from canter.envs.transforms.recurrent import TensorDictPrimer, with_policy_state
from canter.envs.transforms.scaling import ObservationNorm, RewardClipping, RewardScaling
from canter.envs.transforms.shapes import BatchSizeTransform, UnsqueezeTransform
from canter.envs.transforms.vecnorm import VecNorm

EnvBase._transformed_kind, EnvBase._with_policy_state = TransformedEnv, with_policy_state

__all__ = [
    "ActionDiscretizer",
    "ActionMask",
    "ArrayTransform",
    "BatchSizeTransform",
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NoopResetEnv",
    "ObservationNorm",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SignTransform",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
]
