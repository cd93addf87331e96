"""`Algorithm`, and the parts that canter's own algorithms are made of."""

from canter.core.errors import UsageError
from canter.core.options import setting
from canter.training.advantages import Advantages
from canter.training.algorithm import Algorithm
from canter.training.experience.dataset import Dataset
from canter.training.experience.envs import Envs
from canter.training.experience.prompts import Prompts
from canter.training.experience.self_play import SelfPlay
from canter.training.experience.team import Team
from canter.training.learner import Learner
from canter.training.loss import Loss
from canter.training.networks.actor import Actor
from canter.training.networks.board import BoardPolicy
from canter.training.networks.critics import Critic, Critics
from canter.training.networks.heads import CategoricalHead, GaussianHead, QValueHead, SquashedHead, TanhHead
from canter.training.networks.parts import policy_head
from canter.training.replay import Replay
from canter.training.rows import minibatches
from canter.training.settings.base import EnvSettings, RunSettings
from canter.training.settings.off_policy import OfflineSettings, OffPolicySettings, SoftSettings
from canter.training.settings.on_policy import ClipSettings, OnPolicySettings

__all__ = [
    "Actor",
    "Advantages",
    "Algorithm",
    "BoardPolicy",
    "CategoricalHead",
    "ClipSettings",
    "Critic",
    "Critics",
    "Dataset",
    "EnvSettings",
    "Envs",
    "GaussianHead",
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
    "UsageError",
    "minibatches",
    "policy_head",
    "setting",
]
