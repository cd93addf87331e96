"""What TorchRL's envs have and do beyond canter's."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from tensordict import TensorDict, TensorDictBase

from canter import envs
from canter.core.errors import UsageError
from canter.core.policy import on_tensordicts
from canter.core.record import Key, as_key, key_parts
from canter.core.specs.base import Device
from canter.torchrl.parts.keywords import Keywords, remaining
from canter.torchrl.parts.specs import Composite

_FIXED_IN_ROLLOUT = {"break_when_all_done": False, "out": None, "actions": None, "set_state": False}


class _SpecView(Composite):
    """Holds some of an env's specs, and gives the env those that are put in their place. Its copies do not."""

    _assign: Callable[[Any], None] | None = None

    def __setitem__(self, key: Any, spec: Any) -> None:
        name, *inner = key_parts(as_key(key))
        super().__setitem__(key, spec)
        if self._assign and not inner:
            self._assign({name: self[name]})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_assign": None}


def _spec_groups(*names: str) -> Any:
    """A `Composite` that holds the env's specs `names`."""

    def read(env: Any) -> Composite:
        view = _SpecView(
            {name: getattr(env, name) for name in names}, shape=env.batch_size, device=env.device
        )
        view._assign = functools.partial(write, env)
        return view

    def write(env: Any, groups: Composite) -> None:
        for name, group in groups.items():
            if name not in names:
                raise UsageError(f"This spec holds {' and '.join(names)}, and not {name!r}.")
            setattr(env, str(name), group)

    return property(read, write)


def check_env_specs(
    env: envs.EnvBase,
    return_contiguous: bool | None = None,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
    break_when_any_done: Any = None,
) -> None:
    """canter's check, which always goes on past an episode's end."""
    envs.check_env_specs(env, check_dtype=check_dtype, seed=seed, tensordict=tensordict)


class EnvBase(Keywords, envs.EnvBase):
    """Writes a reset into the TensorDict that it is given. Without `batch_locked`, it takes any batch size."""

    _no_effect: ClassVar[Any] = ("run_type_checks", "spec_locked")
    _fixed: ClassVar[Any] = {"allow_done_after_reset": False}
    _group_kind = Composite

    batch_locked = True
    is_closed = False
    training = True
    input_spec = _spec_groups("full_state_spec", "full_action_spec")
    output_spec = _spec_groups("full_observation_spec", "full_done_spec", "full_reward_spec")
    specs = _spec_groups("output_spec", "input_spec")
    input_spec_unbatched = property(
        lambda env: env.input_spec[(0,) * env.ndim] if env.ndim else env.input_spec
    )
    output_spec_unbatched = property(
        lambda env: env.output_spec[(0,) * env.ndim] if env.ndim else env.output_spec
    )
    check_env_specs = check_env_specs

    @property
    def ndim(self) -> int:
        return len(self.batch_size)

    batch_dims = ndim
    shape = property(lambda env: env.batch_size)

    @property
    def state_keys(self) -> list[Key]:
        return list(self.full_state_spec.leaves())

    def numel(self) -> int:
        return self.batch_size.numel()

    def any_done(self, tensordict: TensorDictBase) -> torch.Tensor:
        """Whether `tensordict`, such as the `next` of a step, calls for a reset."""
        return tensordict["done"].any()

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`tensordict`, with a new episode in each row that is done."""
        if not self.any_done(tensordict):
            return tensordict
        return self.reset(tensordict.set("_reset", tensordict["done"].clone()))

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        return envs.step_mdp(
            next_tensordict, reward_keys=self.reward_keys, done_keys=self.done_keys, exclude_action=False
        )

    def add_truncated_keys(self) -> Self:
        """Every env has them already."""
        return self

    def close(self, *, raise_if_closed: bool = True) -> None:
        super().close()
        self.is_closed = True

    def apply(self, function: Callable[[Any], object]) -> Self:
        """Call `function` on each transform and each env."""
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def to(self, device: Device) -> Self:
        if device is not None and torch.device(device) != (self.device or torch.device("cpu")):
            raise UsageError(f"canter moves no env. Make it with device={str(device)!r}.")
        return self

    def _resized(self, batch_size: torch.Size) -> "EnvBase":
        """This env, which keeps no state, as a batch of that size."""
        return _Resized(self, batch_size)

    def _fitting(self, data: TensorDictBase | None) -> "EnvBase":
        if data is None or data.ndim <= self.ndim or self.batch_locked:
            return self
        return self._resized(data.batch_size)

    def _reset_marked(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        fresh = envs.EnvBase._reset_marked(self._fitting(tensordict), tensordict, **kwargs)
        if tensordict is None:
            return fresh
        if tensordict.ndim < fresh.ndim:
            tensordict.batch_size = fresh.batch_size
        return tensordict.exclude("_reset", inplace=True).update(fresh)

    def _step_into(self, tensordict: TensorDictBase) -> TensorDictBase:
        return envs.EnvBase._step_into(self._fitting(tensordict), tensordict)

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return envs.EnvBase.rand_action(self._fitting(tensordict), tensordict)

    def step_and_maybe_reset(self, tensordict: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        return envs.EnvBase.step_and_maybe_reset(self._fitting(tensordict), tensordict)

    def rollout(
        self,
        max_steps: int,
        policy: Callable[..., Any] | None = None,
        callback: Callable[[envs.EnvBase, TensorDictBase], object] | None = None,
        *,
        auto_reset: bool = True,
        break_when_any_done: bool | None = None,
        tensordict: TensorDictBase | None = None,
        auto_cast_to_device: bool = False,
        set_truncated: bool = False,
        storing_device: Device = None,
        **others: Any,
    ) -> Any:
        others = remaining("rollout", others, ("return_contiguous", "trust_policy"), _FIXED_IN_ROLLOUT)
        env, stops = self._fitting(tensordict), break_when_any_done is not False
        if auto_cast_to_device and (device := _device_of(policy)) not in (
            None,
            self.device or torch.device("cpu"),
        ):
            env = env._with_policy_state(policy)  # type: ignore[assignment]
            policy = _moving_to(device, on_tensordicts(policy, env))
        if self.batch_locked or others or not torch.is_grad_enabled() or _device_of(policy) is None:
            options: Any = {"auto_reset": auto_reset, "break_when_any_done": stops, "tensordict": tensordict}
            steps = envs.EnvBase.rollout(env, max_steps, policy, callback, **options, **others)
        else:
            start = None if tensordict is None else tensordict.copy()
            start = env.reset(start) if auto_reset or start is None else start
            steps = _differentiable_rollout(
                env, max_steps, on_tensordicts(policy, env), callback, start, stops
            )
        for flag in ("done", "truncated") if set_truncated else ():
            steps["next", flag][..., -1, :] = True
        return steps if storing_device is None else steps.to(storing_device)


class _Resized(EnvBase):
    """Has the methods of an env that keeps no state, and its specs for a larger batch."""

    def __init__(self, env: EnvBase, batch_size: torch.Size) -> None:
        super().__init__(device=env.device, batch_size=batch_size)
        self._env = env
        for kind, spec in env._specs.items():
            setattr(self, f"full_{kind}_spec", spec.expand(batch_size))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: Any) -> TensorDictBase:
        return self._env._reset(self._pack_record({}) if tensordict is None else tensordict, **kwargs)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._env._step(tensordict)

    def _set_seed(self, seed: int) -> Any:
        return self._env._set_seed(seed)

    def _action_generator(self) -> Any:
        return self._env._action_generator()


def _device_of(policy: Any) -> torch.device | None:
    weights = policy.parameters() if isinstance(policy, torch.nn.Module) else ()
    return next((weight.device for weight in weights), None)


def _moving_to(device: Any, act: Callable[[TensorDictBase], TensorDictBase]) -> Callable[..., Any]:
    return lambda step: act(step.to(device))


def _differentiable_rollout(
    env: envs.EnvBase, count: int, act: Callable[..., Any], callback: Any, state: TensorDictBase, stops: bool
) -> TensorDictBase:
    """canter's own loop writes into arrays, which lets no gradient through."""
    steps: list[TensorDictBase] = []
    while len(steps) < count and not (stops and steps and steps[-1]["next", "done"].any()):
        if callback and steps:
            callback(env, state)
        step, state = env.step_and_maybe_reset(act(state))
        steps.append(step)
    return TensorDict.stack(steps, state.ndim).refine_names(..., "time")
