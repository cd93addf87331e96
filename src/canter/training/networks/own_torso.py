"""The user's own network, on the usual features or on the observation as it is."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.core.spaces import Path, assemble, walk_space
from canter.training.spaces.interface import Interface


class AsObserved(nn.Module):
    """Puts the features of an interface that is `by_key` back into the env's dicts and tuples, shapes and values."""

    def __init__(self, interface: Interface) -> None:
        super().__init__()
        self._space, keys = interface.padding.space, list(interface.features.entries)
        starts = interface.observation_starts
        self._leaves: dict[Path, tuple[int, Any]] = {}
        for path, leaf in walk_space(self._space):
            self._leaves[path] = (index := keys.index(interface.observation_codec.key_at(path))), leaf.shape
            if (start := starts.get(keys[index])) is not None:
                self.register_buffer(f"start_{index}", start, persistent=False)

    def forward(self, *entries: Tensor) -> Any:
        def value_at(path: Path) -> Tensor:
            index, shape = self._leaves[path]
            value, start = entries[index], getattr(self, f"start_{index}", None)
            value = value if start is None else value + start
            return value if value.ndim == 1 + len(shape) else value[:, 0]

        return assemble(self._space, (), value_at)


def users_module(network: Callable[..., Any], interface: Interface) -> nn.Module:
    """A copy of a module. A maker is called with nothing, with the env's space, or with its input's size."""
    if isinstance(network, nn.Module):
        return copy.deepcopy(network).cpu().float()
    try:
        parameters = list(inspect.signature(network).parameters.values())
    except ValueError:  # A built-in.
        parameters = []
    required = [
        each for each in parameters if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    sizes = [shape[0] if len(shape) == 1 else shape for shape in interface.features.shapes.values()]
    wants_space = interface.by_key or (required and "space" in required[0].name)
    arguments = [interface.observation_space] if wants_space else sizes
    if len(required) > len(arguments):
        raise UsageError(
            f"--network is called with no argument or with {arguments}, but it needs {len(required)}."
        )
    try:
        module = network(*arguments[: len(required)])
    except Exception as error:
        given = arguments[: len(required)] or "no argument"
        raise UsageError(f"--network, called with {given}, raised {type(error).__name__}: {error}") from error
    if not isinstance(module, nn.Module):
        raise UsageError(f"--network must make a torch.nn.Module, but it returned a {type(module).__name__}.")
    return module
