"""Takes whatever a user's env maker returns as a canter env with an `Interface`."""

import functools
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.masks import MASK
from canter.core.spaces import SpaceCodec
from canter.core.specs import Bounded, Categorical, Composite, MultiCategorical, OneHot
from canter.envs import EnvBase, GymWrapper
from canter.envs.adapters.tensor_env import OnHost, device_of
from canter.sources.envs.habits import refuse_old_gym
from canter.sources.envs.masking import (
    WithMask,
    WithMasks,
    has_mask_inside,
    is_plain_mask,
    mask_place,
    require_fitting_mask,
)
from canter.sources.reader import Reader
from canter.sources.user_code import is_game, is_team_env, wrong_family
from canter.training.spaces.interface import Interface

_BOOKKEEPING = ("step_count", "episode_reward", "is_init")


def interface_of(made: Any, use_mask: bool, reader: Reader) -> Interface:
    """The env's spaces and, with `use_mask`, its mask if it has one. Finding that may reset and step the env."""
    refuse_old_gym(made)
    if isinstance(made, EnvBase):
        interface = _interface_of_specs(made)
        if use_mask and (own_mask := made._mask_keys.get(made.action_keys[0])):
            return replace(interface, mask_key=own_mask)
    elif isinstance(made, gymnasium.Env | VectorEnv):
        interface = Interface(*_spaces_of(made))
    elif is_team_env(made):
        raise wrong_family("This is a PettingZoo env of several agents", "mappo")
    elif is_game(made):
        raise wrong_family("This is a board game", "alphazero")
    else:
        raise UsageError(
            f"The env maker must return a Gymnasium env or a canter env, not {type(made).__name__}."
        )
    observed, acted = interface.observation_space, interface.action_space
    interface.observation_codec, interface.action_codec  # noqa: B018  They refuse spaces that do not fit.
    if not use_mask:
        return interface
    if has_mask_inside(observed, acted):
        if reader.overlooks_mask(is_plain_mask(observed, acted)):
            return interface
        require_fitting_mask(observed, acted)
    else:
        if isinstance(made, EnvBase) or not (place := mask_place(made, acted)):
            return interface
        is_plain = isinstance(made, gymnasium.Env) and isinstance(acted, spaces.Discrete)
        if reader.overlooks_mask(is_plain and place != "elsewhere"):
            return interface
    return replace(interface, mask_key=MASK)


def adopt(made: Any, interface: Interface, exact_rewards: bool = False) -> EnvBase:
    """`made` as a canter env that gives the keys of `interface`."""
    if isinstance(made, EnvBase):
        return made
    made = on_host(made)
    if not isinstance(made, gymnasium.Env | VectorEnv):
        raise UsageError(f"The env maker returned a Gymnasium env at first, and now a {type(made).__name__}.")
    if (acted := _spaces_of(made)[1]) != interface.action_space:
        raise UsageError(
            f"The env maker's envs must all act alike, but take {interface.action_space} and {acted}."
        )
    if isinstance(made, gymnasium.Env):
        wrap = _ExactRewards if exact_rewards else GymWrapper
        return wrap(_fitted(made, interface), categorical_action_encoding=True)
    if type(made) is SyncVectorEnv and (interface.sequences or interface.mask_beside):
        made = SyncVectorEnv([functools.partial(_fitted, single, interface) for single in made.envs])
    elif interface.sequences:
        raise UsageError("A vector env cannot batch a Sequence space. Have the maker return a single env.")
    elif interface.mask_beside:
        made = WithMasks(made)
    return GymWrapper(made, categorical_action_encoding=True)


def on_host(made: Any) -> Any:
    return made if device_of(made) is None else OnHost(made)


def _fitted(env: gymnasium.Env, interface: Interface) -> gymnasium.Env:
    if interface.sequences:
        env = gymnasium.wrappers.TransformObservation(env, interface.padding, interface.padding.space)
    return WithMask(env) if interface.mask_beside else env


def _spaces_of(env: Any) -> tuple[spaces.Space, spaces.Space]:
    prefix = "single_" * (isinstance(env, VectorEnv) and hasattr(env, "single_action_space"))
    names = f"{prefix}observation_space", f"{prefix}action_space"
    for name in names:
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise UsageError(f"{type(env).__name__} needs an {name} from gymnasium.spaces.")
    return getattr(env, names[0]), getattr(env, names[1])


class _ExactRewards(GymWrapper):
    _reward_dtype = np.float64


def _interface_of_specs(env: EnvBase) -> Interface:
    if env.reward_keys != ["reward"] or env.reward_spec.shape != (*env.batch_size, 1):
        raise UsageError(
            f"canter train needs one number under 'reward', but the env has {env.full_reward_spec}."
        )
    first_row = (0,) * len(env.batch_size)
    observations, actions = (
        (spec[first_row] if first_row else spec).clone()
        for spec in (env.observation_spec, env.full_action_spec)
    )
    if not len(actions):
        raise UsageError(f"{type(env).__name__} has no action_spec: set one in its __init__.")
    for key in (key for key in _BOOKKEEPING if key in observations):
        del observations[key]
    first_action, *other_actions = actions.leaves().values()
    one_hot = isinstance(first_action, OneHot) and first_action.ndim == 1 and not other_actions
    if one_hot:
        actions[env.action_key] = Categorical(first_action.shape[0])
    elif any(
        isinstance(spec, OneHot) or "OneHot" in type(spec).__name__ for spec in actions.leaves().values()
    ):
        raise UsageError("canter train takes several choices as indices: give them Categorical specs.")
    return Interface(_space(observations, "observation"), _space(actions, "action"), one_hot_action=one_hot)


def _space(spec: Any, name: str | None = None) -> spaces.Space:
    """The space whose `SpaceCodec` under `name` has the keys of `spec`."""
    if isinstance(spec, Composite):
        members = OrderedDict((key, _space(member)) for key, member in spec.items())
        lone = next(iter(members.values())) if name and len(members) == 1 else None
        if (
            name
            and lone
            and not isinstance(lone, spaces.Dict)
            and SpaceCodec(lone, name, True).keys == spec.keys()
        ):
            return lone
        return spaces.Dict(members)  # type: ignore[arg-type]
    if isinstance(spec, MultiCategorical):
        return spaces.MultiDiscrete(spec.nvec.cpu().numpy())
    if isinstance(spec, Categorical):
        return spaces.MultiDiscrete(np.full(spec.shape, spec.n)) if spec.shape else spaces.Discrete(spec.n)
    if hasattr(spec, "n") or hasattr(spec, "nvec"):  # Bits, or one-hots.
        return spaces.MultiBinary(list(spec.shape))
    dtype: Any = arrays.numpy_dtype(spec.dtype)
    if isinstance(spec, Bounded) or dtype.kind != "f":
        low, high = (bound.cpu().numpy() for bound in spec.space)
        return spaces.Box(low, high, dtype=dtype)
    return spaces.Box(-np.inf, np.inf, tuple(spec.shape), dtype)
