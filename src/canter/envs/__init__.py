"""Envs, their adapters and their transforms."""

from tensordict.nn import InteractionType as ExplorationType
from tensordict.nn import set_interaction_type as set_exploration_type

from canter.envs import transforms
from canter.envs.adapters.atari import make_atari
from canter.envs.adapters.dm_control import DMControlEnv, make_dm_control
from canter.envs.adapters.gym_env import GymEnv, GymWrapper
from canter.envs.adapters.petting_zoo import PettingZooWrapper
from canter.envs.array_env import ArrayEnv
from canter.envs.bandit import DatasetBanditEnv
from canter.envs.base import EnvBase
from canter.envs.batched import EnvCreator, SerialEnv
from canter.envs.check import check_env_specs
from canter.envs.kernel.env import KernelEnv
from canter.envs.mdp import step_mdp
from canter.envs.parallel import ParallelEnv
from canter.envs.transforms import *  # noqa: F403

__all__ = [
    "ArrayEnv",
    "DMControlEnv",
    "DatasetBanditEnv",
    "EnvBase",
    "EnvCreator",
    "ExplorationType",
    "GymEnv",
    "GymWrapper",
    "KernelEnv",
    "ParallelEnv",
    "PettingZooWrapper",
    "SerialEnv",
    "check_env_specs",
    "make_atari",
    "make_dm_control",
    "set_exploration_type",
    "step_mdp",
]
__all__ += transforms.__all__
