"""The transforms of a buffer: forwards on what is read, and backwards on what is written."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensor_collection

from canter.core.errors import UsageError
from canter.core.record import Record, to_tensor
from canter.data import objects
from canter.data.batch import BARE_KEY
from canter.data.multi_step import MultiStep
from canter.envs.transforms import CatFrames


class Pipeline:
    """Each step is a callable. One with an `inv` method, such as an env's transform, works on TensorDicts."""

    def __init__(self) -> None:
        self.steps: list[tuple[Any, bool]] = []  # A transform, and whether its directions are swapped.

    def append(self, transform: Callable[[Any], Any], invert: bool) -> None:
        if not callable(transform):
            raise TypeError(f"A transform must be callable, and a {type(transform).__name__} is not.")
        self.steps.append((transform, invert))

    def keep_steps_apart(self, data: Any, of_slices: Record | None, in_order: bool) -> None:
        """Let no transform join rows that merely were drawn one after the other. Slices get their flags."""
        if not isinstance(data, TensorDictBase) or data.ndim != 1:
            return
        if (joiner := self._joiner_of_steps()) is None:
            return
        if of_slices is not None:
            data.update(
                {key: to_tensor(flags) for key, flags in of_slices.items() if key != "priority_weight"}
            )
        elif not in_order:
            raise UsageError(
                f"As a transform, {type(joiner).__name__} would join steps that were drawn apart. Sample them "
                "with a SliceSampler" + ", or pass it as multi_step=" * isinstance(joiner, MultiStep) + "."
            )

    def _joiner_of_steps(self) -> torch.nn.Module | None:
        """A transform that, on reading, takes neighbouring rows for consecutive steps."""
        for transform, inverted in self.steps:
            if isinstance(transform, torch.nn.Module) and not inverted:
                for module in transform.modules():  # Found anew, since a `Compose` can be added to.
                    if isinstance(module, MultiStep | CatFrames):
                        return module
        return None

    def read(self, data: Any, first: int = 0) -> Any:
        for transform, inverted in self.steps[first:]:
            data = _apply(transform, data, backwards=inverted)
        return data

    def write(self, data: Any) -> Any:
        for transform, inverted in reversed(self.steps):
            if inverted or hasattr(transform, "inv"):
                # New containers, so that the caller's keep their entries.
                data = data.copy() if is_tensor_collection(data) else copy.copy(data)
                data = _apply(transform, data, backwards=not inverted)
        return data

    def state(self) -> list[Any]:
        return [objects.encode(dict(module.state_dict())) for module in self._modules()]

    @contextlib.contextmanager
    def restored(self, state: list[Any], allow_pickle: bool) -> Iterator[None]:
        """Load `state`, and undo that if it or the block fails."""
        modules = self._modules()
        if len(state) != len(modules):
            raise UsageError(
                f"The saved buffer had {len(state)} transforms that are modules, but this one has {len(modules)}. "
                "Build the buffer as the saved one was built."
            )
        before = [copy.deepcopy(module.state_dict()) for module in modules]
        try:
            for module, node in zip(modules, state, strict=True):
                module.load_state_dict(objects.decode(node, allow_pickle))
            yield
        except Exception:
            for module, own in zip(modules, before, strict=True):
                module.load_state_dict(own)
            raise

    def _modules(self) -> list[torch.nn.Module]:
        return [transform for transform, _ in self.steps if isinstance(transform, torch.nn.Module)]


def _apply(transform: Any, data: Any, backwards: bool) -> Any:
    if not hasattr(transform, "inv"):
        result = data if backwards else transform(data)
        if result is None:
            raise UsageError(f"The transform {transform!r} returned None. It must return the data.")
        return result
    call = transform.inv if backwards else transform
    if isinstance(data, torch.Tensor):
        return call(TensorDict({BARE_KEY: data}))[BARE_KEY]
    if isinstance(data, dict):
        result = call(TensorDict(data))
        return result.to_dict() if isinstance(result, TensorDictBase) else result
    return call(data)
