"""Whatever `make_loss` returns, as one kind of module."""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.objectives.base import LossModule


class Loss(nn.Module):
    """Takes a module or a function from a batch to named terms, of which those named "loss..." are minimised.

    The modules that a function closes over become part of it, so they are trained and saved too.

    Attributes:
        base: the loss of `canter.objectives` that it is or wraps, which owns any targets and α; or None.
    """

    def __init__(self, loss: Any, device: Any = None) -> None:
        super().__init__()
        if not callable(loss):
            raise UsageError(f"make_loss must return a module or a function of a batch, not {loss!r}.")
        held = nn.ModuleList(_modules_in(loss, set()))
        self.base: Any = next((module for module in held.modules() if isinstance(module, LossModule)), None)
        self._held, vars(self)["_function"] = held.to(device), loss

    def forward(self, batch: Any) -> dict[str, Tensor]:
        """The terms, as a new dict."""
        terms = vars(self)["_function"](batch)
        if not hasattr(terms, "items"):
            raise UsageError(
                f'A loss returns named terms, such as {{"loss": value}}, not a {type(terms).__name__}.'
            )
        return dict(terms.items())


def _modules_in(thing: Any, seen: set[int]) -> list[nn.Module]:
    if id(thing) in seen:
        return []
    seen.add(id(thing))
    if isinstance(thing, nn.Module | nn.Parameter):
        return [thing if isinstance(thing, nn.Module) else nn.ParameterList([thing])]
    inner = list(thing) if isinstance(thing, list | tuple) else [getattr(thing, "__self__", None)]
    if isinstance(thing, functools.partial):
        inner = [thing.func, *thing.args, *thing.keywords.values()]
    elif inspect.isfunction(thing):
        inner = [*inspect.getclosurevars(thing).nonlocals.values(), *(thing.__defaults__ or ())]
    return [module for each in inner for module in _modules_in(each, seen)]
