"""An env seen through transforms."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np

from canter.core import snapshot
from canter.core.errors import UsageError
from canter.core.record import Key, Record
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform
from canter.envs.transforms.compose import Compose, as_transform
from canter.envs.transforms.on_arrays import ArrayTransform, EpisodeTransform

_BASE_ATTRIBUTES = frozenset(vars(Transform()))


class _View(EnvBase):
    """Starts out with the batch size, device and specs of another env, where it also looks up what it lacks."""

    def __init__(self, inner: EnvBase) -> None:
        super().__init__(device=inner.device, batch_size=inner.batch_size)
        self._inner = inner
        self._resemble(inner)

    def _resemble(self, env: EnvBase) -> None:
        if self.batch_size != env.batch_size:
            self.batch_size, self._specs = env.batch_size, dict(env._specs)
        self._array_device, self._mask_keys = env._array_device, dict(env._mask_keys)
        # The entries that transforms read back at the following step, and the names of those transforms.
        self._carried: dict[Key, str] = dict(env._carried) if isinstance(env, _View) else {}
        self._copy_specs(env)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        return self._inner.set_seed(seed, static_seed)

    def _hand_to(self, token: object) -> bool:
        return self._inner._hand_to(token)

    def _simulators(self) -> list[Any]:
        return self._inner._simulators()

    def _visit(self, method: str, *arguments: Any) -> list[Any]:
        return self._inner._visit(method, *arguments)

    def _action_generator(self) -> np.random.Generator:
        return self._inner._action_generator()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_inner" not in vars(self):
            raise AttributeError(name)
        return getattr(self._inner, name)


class _Stage(_View):
    """An env with one transform applied: the `parent` of the next transform."""

    def __init__(self, inner: EnvBase, transform: Transform) -> None:
        super().__init__(inner)
        self._transform = transform
        transform._attach(inner)
        transform._fit_to(self)
        self._check_needed_entries(transform)
        self._carried |= dict.fromkeys(transform._carried_keys(), type(transform).__name__)

    def _check_needed_entries(self, transform: Transform) -> None:
        overwritten = [] if isinstance(transform, EpisodeTransform) else transform.out_keys
        for key, reader in (dict.fromkeys(self._mask_keys.values(), "ActionMask") | self._carried).items():
            if (key in overwritten and key in self._carried) or key not in self.observation_spec:
                raise UsageError(
                    f"{type(transform).__name__} would overwrite or remove {key!r}, which {reader} needs "
                    "at the following step. Keep it, and write the result under another key."
                )

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._transform._reset_rows(self._inner, mask, given, **options)

    def _step_rows(self, record: Record) -> Record:
        return self._transform._step_rows(self._inner, record)


class TransformedEnv(_View):
    """`base_env` seen through `transform`. Attributes that it lacks are looked up on `base_env`.

    With `auto_unwrap`, the transforms of a `base_env` that has some join `transform` in one chain.
    """

    _stage_kind: ClassVar[type[_Stage]] = _Stage

    def __init__(
        self, base_env: EnvBase, transform: Callable[..., Any] | None = None, *, auto_unwrap: bool = True
    ) -> None:
        if not isinstance(base_env, EnvBase):
            raise TypeError(f"Expected a canter env, not {type(base_env).__name__}: wrap it in GymWrapper.")
        transform = Compose() if transform is None else as_transform(transform)
        if auto_unwrap and type(base_env) in (TransformedEnv, self._transformed_kind):
            inner: Any = base_env
            chains = [part if isinstance(part, Compose) else [part] for part in (inner.transform, transform)]
            base_env, transform = inner.base_env, Compose(*chains[0], *chains[1])
        super().__init__(base_env)
        self._transform = transform
        self._build_stages()

    @property
    def transform(self) -> Any:
        """The transform, or the `Compose` of them. Assigning to it updates the specs."""
        return self._transform

    @transform.setter
    def transform(self, transform: Callable[..., Any]) -> None:
        before, self._transform = self._transform, as_transform(transform)
        try:
            self._build_stages()
        except Exception:
            self._transform = before
            self._build_stages()
            raise

    @property
    def base_env(self) -> EnvBase:
        """The env without the transforms."""
        return self._inner

    def append_transform(self, transform: Callable[..., Any]) -> Self:
        """Add `transform` at the end of the chain, and return this env."""
        return self.insert_transform(len(self._chain()), transform)

    def insert_transform(self, index: int, transform: Callable[..., Any]) -> Self:
        """Add `transform` before position `index` of the chain, and return this env."""
        self._chain().insert(index, transform)
        return self

    def _chain(self) -> Compose:
        if not isinstance(self.transform, Compose):
            self.transform = Compose(self.transform)
        return self.transform

    def _build_stages(self) -> None:
        parts: list[Transform] = []
        self._top = self._stack(self._inner, self.transform, parts)
        for part in parts:  # Only now, so that a chain that does not fit leaves its transforms free.
            part._owner = self
        self._users_transforms = [part for part in parts if not isinstance(part, ArrayTransform | Compose)]
        self._resemble(self._top)

    def _stack(self, env: EnvBase, transform: Transform, seen: list[Transform]) -> EnvBase:
        if transform in seen or (transform._owner or self).base_env is not self.base_env:
            raise UsageError(
                f"This {type(transform).__name__} is already in use. Pass a new one, or its clone()."
            )
        seen.append(transform)
        if isinstance(transform, Compose):
            transform.parent = env
            for part in transform:
                env = self._stack(env, part, seen)
        else:
            env = self._stage_kind(env, transform)
        return env

    def _reset_rows(self, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return self._top._reset_rows(mask, given, **options)

    def _step_rows(self, record: Record) -> Record:
        return self._top._step_rows(record)

    def train(self, mode: bool = True) -> Self:
        """Set the transforms' training mode, in which a `VecNorm` updates its statistics."""
        self.transform.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def _save_state(self) -> dict[str, Any]:
        # As for an env, what a user's transform keeps in plain attributes is saved without being asked for.
        own = [
            snapshot.freeze_attributes(
                {name: vars(part)[name] for name in vars(part) if name not in _BASE_ATTRIBUTES}
            )
            for part in self._users_transforms
        ]
        return {
            "attributes": [attributes for attributes, _ in own],
            "complete": not any(opaque for _, opaque in own),
            "base_env": self._inner.state_dict(),
            "transform": copy.deepcopy(dict(self.transform.state_dict())),
        }

    def _load_state(self, state: Mapping[str, Any]) -> bool:
        if len(state["attributes"]) != len(self._users_transforms):
            raise UsageError("The state is that of an env with other transforms. Build this one as that was.")
        self.transform.load_state_dict(state["transform"])
        for part, attributes in zip(self._users_transforms, state["attributes"], strict=True):
            for name, frozen in attributes.items():
                setattr(part, name, snapshot.thaw(frozen, vars(part).get(name)))
        return self._inner.load_state_dict(state["base_env"]) and state["complete"]

    def close(self) -> None:
        self._inner.close()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._build_stages()  # Copied transforms belong to no env.

    def __repr__(self) -> str:
        return f"TransformedEnv({self._inner!r}, {self.transform!r})"
