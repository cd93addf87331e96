"""Takes whatever a user's env maker returns as a canter env with an `Interface`."""

from collections import OrderedDict
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.specs import Bounded, Categorical, Composite, MultiCategorical, OneHot
from canter.envs import EnvBase, GymWrapper
from canter.envs.adapters.spaces import SpaceCodec, is_rgb
from canter.sources.user_code import is_game, is_team_env, wrong_family
from canter.training.spaces.interface import Interface

_MASK = "action_mask"
_BOOKKEEPING = ("step_count", "episode_reward", "is_init")


def adopt(made: Any, use_mask: bool, exact_rewards: bool = False) -> tuple[EnvBase, Interface]:
    """The env and its interface. With `use_mask`, a mask of legal actions is used where the env has one."""
    wrap = _ExactRewards if exact_rewards and isinstance(made, gymnasium.Env) else GymWrapper
    if isinstance(made, gymnasium.Env):
        observation_space, action_space = _spaces_of(made, "")
        if use_mask and _has_mask_beside(made):
            env = wrap(_MaskInObservation(made), categorical_action_encoding=True)
            return env, Interface(observation_space, action_space, _MASK)
    elif isinstance(made, gymnasium.vector.VectorEnv):
        observation_space, action_space = _spaces_of(made, "single_" * hasattr(made, "single_action_space"))
    elif isinstance(made, EnvBase):
        return made, _interface_of_specs(made, use_mask)
    elif is_team_env(made):
        raise wrong_family("This is a PettingZoo env of several agents", "mappo")
    elif is_game(made):
        raise wrong_family("This is a board game", "alphazero")
    else:
        raise UsageError(
            f"The env maker must return a Gymnasium env or a canter env, not {type(made).__name__}."
        )
    masked = use_mask and has_mask_inside(observation_space, action_space)
    env = wrap(made, categorical_action_encoding=True)
    return env, Interface(observation_space, action_space, _MASK if masked else None)


def _spaces_of(env: Any, prefix: str) -> list[spaces.Space]:
    names = [f"{prefix}observation_space", f"{prefix}action_space"]
    for name in names:
        if not isinstance(getattr(env, name, None), spaces.Space):
            raise UsageError(f"{type(env).__name__} needs an {name} from gymnasium.spaces.")
    return [getattr(env, name) for name in names]


def has_mask_inside(observation_space: spaces.Space, action_space: spaces.Space) -> bool:
    if not (isinstance(observation_space, spaces.Dict) and isinstance(action_space, spaces.Discrete)):
        return False
    return _MASK in observation_space.spaces and observation_space[_MASK].shape == (action_space.n,)


def _has_mask_beside(env: gymnasium.Env) -> bool:
    if not isinstance(env.action_space, spaces.Discrete) or has_mask_inside(
        env.observation_space, env.action_space
    ):
        return False
    if env.has_wrapper_attr("action_masks"):
        return True
    result = env.reset()
    return isinstance(result, tuple) and isinstance(result[-1], dict) and _MASK in result[-1]


class _ExactRewards(GymWrapper):
    _reward_dtype = np.float64


class _MaskInObservation(gymnasium.Wrapper):
    """Moves the mask of `env.action_masks()` or of `info["action_mask"]` beside the observation's own keys."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        own = env.observation_space
        self._name = None if isinstance(own, spaces.Dict) else "pixels" if is_rgb(own) else "observation"
        self._mask_method = (
            env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None
        )
        self._all_legal = np.ones(env.action_space.n, np.int8)
        self.observation_space = spaces.Dict(self._joined(own, spaces.MultiBinary(int(env.action_space.n))))

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        return self._joined(observation, self._mask(info)), info

    def step(self, action: Any) -> Any:
        observation, *rest, info = self.env.step(action)
        return self._joined(observation, self._mask(info)), *rest, info

    def _mask(self, info: dict[str, Any]) -> Any:
        return self._mask_method() if self._mask_method else info.get(_MASK, self._all_legal)

    def _joined(self, observation: Any, mask: Any) -> dict[str, Any]:
        return {**(observation if self._name is None else {self._name: observation}), _MASK: mask}


def _interface_of_specs(env: EnvBase, use_mask: bool) -> Interface:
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
    observation_space, action_space = _space(observations, "observation"), _space(actions, "action")
    mask_key = env._mask_keys.get(env.action_keys[0]) or (
        has_mask_inside(observation_space, action_space) and _MASK
    )
    return Interface(observation_space, action_space, (mask_key or None) if use_mask else None, one_hot)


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
