"""Atari games with the usual preprocessing, on ALE's own vector env."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from canter.core.errors import UsageError, import_extra, suggest
from canter.core.threads import usable_cores
from canter.envs.adapters.gym_env import GymWrapper, is_atari_id
from canter.envs.base import EnvBase

_FROM_THE_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def make_atari(
    env_id: str,
    num_envs: int,
    *,
    training: bool,
    episodic_life: bool = False,
    reward_clipping: bool = False,
    **kwargs: Any,
) -> EnvBase:
    """`num_envs` games that observe uint8 `[4, 84, 84]` under `observation`, with categorical actions.

    A step is four frames, of which the last two are max-pooled. A game starts with up to 30 no-ops and FIRE.
    Sticky actions are the id's. Further keywords go to `ale_py.AtariVectorEnv`.

    Args:
        training: without it, the next two are off, so that an episode is a whole game and its return the score.
        episodic_life: losing a life terminates the episode, and the next one goes on with the same game.
        reward_clipping: clip rewards to ±1.
    """
    ale_py = import_extra("ale_py", "atari")
    if not is_atari_id(env_id):
        games = filter(is_atari_id, list(gymnasium.registry))
        raise UsageError(f"There is no Atari game {env_id!r}.{suggest(env_id, games)}")
    if num_envs < 1:
        raise UsageError(f"num_envs must be at least 1: got {num_envs}.")
    if "life_loss_info" in kwargs:
        raise TypeError("make_atari takes no life_loss_info: use episodic_life.")
    registered = gymnasium.spec(env_id).kwargs
    settings = {name: registered[name] for name in _FROM_THE_ID if name in registered} | kwargs
    settings.setdefault("num_threads", min(num_envs, usable_cores()))  # ALE would count the host's cores.
    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)  # No banner for each game.
    shared = dict(VectorEnv.metadata)
    env = ale_py.AtariVectorEnv(
        num_envs=num_envs,
        autoreset_mode=AutoresetMode.SAME_STEP,  # Games then restart inside ALE's threads.
        reward_clipping=reward_clipping and training,
        **settings,
    )
    env.metadata = dict(env.metadata)  # ALE has written its mode into the dict that all vector envs share.
    VectorEnv.metadata.clear()
    VectorEnv.metadata.update(shared)
    return GymWrapper(_EpisodicLife(env) if episodic_life and training else env, True)


class _EpisodicLife(VectorWrapper):
    """ALE's own option restarts the game at each lost life, so that later lives are never played."""

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._lives = info["lives"].copy()
        return observation, info

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(actions)
        lost = (info["lives"] < self._lives) & ~(terminated | truncated)
        self._lives = info["lives"].copy()
        if lost.any():
            last = np.array(info.get("final_obs", observation))
            last[lost] = observation[lost]
            info = {**info, "final_obs": last}
        return observation, reward, terminated | lost, truncated, info
