"""Users' policies as flat policies: the one boundary where the rollout loop builds a TensorDict."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from tensordict import TensorDictBase

from canter.core.arrays import like
from canter.core.errors import UsageError
from canter.core.record import FlatPolicy, Key, Record, as_key, to_array
from canter.core.specs import Composite, TensorSpec


class Host(Protocol):
    """What a policy needs of the env in which it acts."""

    batch_size: torch.Size

    @property
    def observation_keys(self) -> list[Key]: ...
    @property
    def action_keys(self) -> list[Key]: ...
    def _pack_record(self, record: Record) -> TensorDictBase: ...
    def _unpack_record(self, data: TensorDictBase) -> Record: ...
    def _random_policy(self, specs: Mapping[Key, TensorSpec] | None = None) -> FlatPolicy: ...


class RandomPolicy:
    """Draws actions from `action_spec`. In a rollout or a collector, the env's seed fixes them.

    Args:
        action_spec: the spec of one action, or a `Composite` of several.
        action_key: where the one action is written.
    """

    def __init__(self, action_spec: TensorSpec | Composite, action_key: Key = "action") -> None:
        self.action_spec = action_spec
        self.action_key = as_key(action_key)

    def _specs(self) -> dict[Key, TensorSpec]:
        spec = self.action_spec
        return spec.leaves() if isinstance(spec, Composite) else {self.action_key: spec}

    def __call__(self, tensordict: TensorDictBase) -> TensorDictBase:
        for key, spec in self._specs().items():
            has_batch = spec.shape[: tensordict.ndim] == tensordict.batch_size
            tensordict.set(key, spec.rand(None if has_batch else tensordict.batch_size))
        return tensordict


class RandomActions:
    """The flat random policy. `specs` have the env's batch shape; `masks` names each action's mask, if any."""

    _BLOCK_VALUES = 2**16

    def __init__(
        self,
        specs: Mapping[Key, TensorSpec],
        batch_size: Sequence[int],
        rng: np.random.Generator,
        masks: Mapping[Key, Key],
    ) -> None:
        self._specs, self._batch_dims, self._rng, self._masks = specs, len(batch_size), rng, masks
        self._longest_block = max(1, self._BLOCK_VALUES // max(spec.shape.numel() for spec in specs.values()))
        self._block_steps = 64
        self._blocks: list[tuple[Key, Any]] = []
        self._steps_left = 0

    def __call__(self, record: Record) -> Record:
        if not self._steps_left:
            self._draw_block()
        step = self._steps_left = self._steps_left - 1
        actions = {}
        for key, block in self._blocks:
            actions[key] = block[step]
        for key, mask_key in self._masks.items():
            if mask_key not in record:
                raise UsageError(f"A legal random action needs the mask {mask_key!r}: pass the current step.")
            actions[key] = like(self._draw_legal(like(record[mask_key], actions[key]), key), actions[key])
        return actions

    def _draw_block(self) -> None:
        # A draw costs the same for one step as for hundreds.
        steps = self._steps_left = self._block_steps = min(4 * self._block_steps, self._longest_block)
        self._blocks = [
            (
                key,
                to_array(
                    spec._rand_from(self._rng, steps).reshape(steps, -1, *spec.shape[self._batch_dims :])
                ),
            )
            for key, spec in self._specs.items()
        ]

    def _draw_legal(self, mask: Any, key: Key) -> torch.Tensor:
        spec, legal = self._specs[key], torch.as_tensor(mask).cpu().bool().numpy()
        if not legal.any(-1).all():
            raise UsageError(
                f"The mask {self._masks[key]!r} allows no action. Allow one, or end the episode."
            )
        choice = np.where(legal, self._rng.random(legal.shape), -1).argmax(-1)
        if spec._value_dims:
            choice = choice[..., None] == np.arange(legal.shape[-1])
        return torch.from_numpy(choice).to(spec.dtype).reshape(-1, *spec.shape[self._batch_dims :])


def as_flat_policy(
    policy: Callable[..., Any] | None, env: Host, device: torch.device | None = None
) -> FlatPolicy:
    """`policy` on the flat records of `env`, with its inputs moved to `device`. None acts at random."""
    if policy is None:
        return env._random_policy()
    if type(policy) is RandomPolicy:
        return env._random_policy(policy._specs())
    if not callable(policy):
        raise TypeError(f"A policy is a module or another callable, not a {type(policy).__name__}.")
    call, action_keys = on_tensordicts(policy, env), env.action_keys

    def act(record: Record) -> Record:
        data = env._pack_record({key: array for key, array in record.items() if key not in action_keys})
        return env._unpack_record(call(data if device is None else data.to(device)))

    return act


def on_tensordicts(policy: Any, env: Host) -> Callable[[TensorDictBase], TensorDictBase]:
    """`policy` as a function that returns a TensorDict with the actions of `env`."""
    call, action_keys = _on_tensors(policy, env) if takes_tensors(policy) else policy, env.action_keys

    def act(data: TensorDictBase) -> TensorDictBase:
        result = call(data)
        if result is not None and not isinstance(result, TensorDictBase):
            raise TypeError(
                f"The policy was given a TensorDict and returned a {type(result).__name__}. Write the action into "
                "the TensorDict and return that, or wrap the function in tensordict.nn.TensorDictModule."
            )
        acted = data if result is None else result
        for key in action_keys:
            if acted.get(key, None) is None:
                held = list(acted.keys(True, True))
                raise UsageError(f"The policy wrote no {key!r}: its result holds {held}. Check its out_keys.")
        return acted

    return act


def takes_tensors(policy: Any) -> bool:
    """Whether `policy` is a plain module from observation to action, and not one on TensorDicts."""
    if not isinstance(policy, torch.nn.Module) or hasattr(policy, "in_keys"):
        return False
    first = next(iter(_inputs(policy).values()), None)
    return first is None or not (first.name in ("td", "tensordict") or "TensorDict" in str(first.annotation))


def _inputs(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(getattr(module, "_orig_mod", module).forward).parameters


def _on_tensors(module: Any, env: Host) -> Callable[[TensorDictBase], TensorDictBase]:
    available, action_keys = env.observation_keys, env.action_keys
    required = [name for name, parameter in _inputs(module).items() if parameter.default is parameter.empty]
    in_keys: Sequence[Key]
    if required and all(name in available for name in required):
        in_keys = required
    elif usual := [key for key in ("observation", "pixels") if key in available]:
        in_keys = usual[:1]
    elif len(available) == 1:
        in_keys = available
    else:
        raise UsageError(
            f"It is unclear which of {available} this plain module takes. "
            "Wrap it in tensordict.nn.TensorDictModule with in_keys and out_keys."
        )

    def call(data: TensorDictBase) -> TensorDictBase:
        outputs = module(*(data.get(key) for key in in_keys))
        if isinstance(outputs, TensorDictBase):
            return data.update(outputs)
        for key, action in zip(
            action_keys, outputs if isinstance(outputs, tuple) else (outputs,), strict=True
        ):
            data.set(key, action)
        return data

    return call
