from .advantages import Advantages
from .algorithm import Algorithm, UsageError
from .experience.dataset import Dataset
from .experience.envs import Envs
from .experience.prompts import Prompts
from .experience.self_play import SelfPlay
from .experience.team import Team
from .learner import Learner
from .loss import Loss
from .networks.actor import Actor
from .networks.board import BoardPolicy
from .networks.critics import Critic, Critics
from .networks.heads import CategoricalHead, GaussianHead, QValueHead, SquashedHead, TanhHead
from .networks.lasting import BinnedQHead, LastingSquashedHead
from .networks.norms import UnitNorms
from .networks.parts import policy_head
from .replay import Replay
from .rows import minibatches
from .settings.base import EnvSettings, RunSettings, setting
from .settings.off_policy import OfflineSettings, OffPolicySettings, SoftSettings
from .settings.on_policy import ClipSettings, OnPolicySettings

__all__ = [
    "Actor",
    "Advantages",
    "Algorithm",
    "BinnedQHead",
    "BoardPolicy",
    "CategoricalHead",
    "ClipSettings",
    "Critic",
    "Critics",
    "Dataset",
    "EnvSettings",
    "Envs",
    "GaussianHead",
    "LastingSquashedHead",
    "Learner",
    "Loss",
    "OffPolicySettings",
    "OfflineSettings",
    "OnPolicySettings",
    "Prompts",
    "QValueHead",
    "Replay",
    "RunSettings",
    "SelfPlay",
    "SoftSettings",
    "SquashedHead",
    "TanhHead",
    "Team",
    "UnitNorms",
    "UsageError",
    "minibatches",
    "policy_head",
    "setting",
]
