"""Gymnasium's ids in their several spellings."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium.envs.registration import find_highest_version, get_env_id, parse_env_id

from canter.core.errors import import_extra
from canter.envs.adapters.gym_env import is_atari_id


def newest(env_id: str) -> str:
    """The id without its module, and with the highest registered version if it names none."""
    env_id = env_id.rpartition(":")[2]
    try:
        namespace, name, version = parse_env_id(env_id)
    except gymnasium.error.Error:
        return env_id
    return (
        env_id if version is not None else get_env_id(namespace, name, find_highest_version(namespace, name))
    )


def shows_atari_screens(env_id: str, env_args: Mapping[str, Any]) -> bool:
    """Whether it names a game that ALE's vector env can preprocess with these arguments."""
    bare = env_id.removeprefix("ale_py:")
    if ":" in bare or not (is_atari_id(bare) or is_atari_id(bare := newest(bare))):
        return False
    if gymnasium.spec(bare).kwargs.get("obs_type") == "ram":
        return False
    return (
        env_args.keys() <= inspect.signature(import_extra("ale_py", "atari").AtariVectorEnv).parameters.keys()
    )
