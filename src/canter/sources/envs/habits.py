"""What a run must know of an env beyond its spaces: its time limit, its running statistics and its age."""

import inspect
import warnings
from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from canter.core.errors import UsageError
from canter.envs import GymWrapper, SerialEnv, TransformedEnv, VecNorm
from canter.envs.adapters.gym_list import OLD_GYM
from canter.envs.adapters.stacks import all_layers, layers
from canter.envs.adapters.tensor_env import OnHost

_LIMITS = ("_max_episode_steps", "max_episode_steps", "max_steps", "max_cycles")


def parts_of(env: Any) -> list[Any]:
    """The env's wrappers and transforms and the env itself; of a batch, those of its first env."""
    if isinstance(env, TransformedEnv):
        return [*env.transform.modules(), *parts_of(env.base_env)]
    if isinstance(env, SerialEnv):
        return parts_of(env._envs[0])
    if isinstance(env, GymWrapper):
        return parts_of(env._env)
    stack = all_layers(env) if isinstance(env, OnHost) else layers(env)
    singles = getattr(stack[-1], "envs", None) if isinstance(env, VectorEnv) else None
    return stack + (layers(singles[0]) if singles else [])


def time_limit(env: Any) -> int:
    """The most steps that any part of the env says an episode has, or 0."""
    parts = parts_of(env)
    limits = [vars(part).get(name, getattr(type(part), name, None)) for part in parts for name in _LIMITS]
    if isinstance(base := parts[-1], gymnasium.vector.AsyncVectorEnv):
        limits += [base.get_attr(name)[0] for name in _LIMITS if all(base.call("has_wrapper_attr", name))]
    limits.append(getattr(getattr(parts[-1], "spec", None), "max_episode_steps", None))
    return max((limit for limit in limits if isinstance(limit, int)), default=0)


def normalizes_itself(env: Any) -> bool:
    """Whether it standardises its observations by statistics that each new env gathers anew. Both kinds are named."""
    found = False
    for part in parts_of(env):
        learns = isinstance(part, VecNorm) and part.training and not part.frozen
        if not (learns or getattr(part, "_update_running_mean", False)):
            continue
        of_rewards = hasattr(part, "return_rms")
        effect = (
            "returns are reported in its changing units" if of_rewards else "the agent is saved without them"
        )
        warnings.warn(
            f"{type(part).__name__} keeps running statistics inside the env, so {effect}. Leave it out: "
            f"--normalize-{'rewards' if of_rewards else 'observations'} does the same, and is saved with the run.",
            stacklevel=2,
        )
        found |= not of_rewards
    return found


def refuse_old_gym(env: Any) -> None:
    if any(base.__module__.startswith("gym.") for base in type(env).__mro__):
        raise UsageError(f"{type(env).__name__} is an env of the old Gym, not of Gymnasium. {OLD_GYM}")
    for layer in layers(env) if isinstance(env, gymnasium.Env) else ():
        try:
            inspect.signature(layer.reset).bind_partial(seed=0)
        except TypeError:
            raise UsageError(
                f"{type(layer).__name__}.reset takes no seed. Write reset(self, *, seed=None, options=None), "
                f"which returns (observation, info). {OLD_GYM}"
            ) from None
