"""What a kernel may take and return, as plain Python checks it. The machine code goes by the same bounds."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.core.errors import EnvOutputError, UsageError

LARGEST = float(np.finfo(np.float32).max)


class Form(NamedTuple):
    """A space as flat bounds. Those of floats are only what a network can take, as under Gymnasium."""

    space: Any
    low: np.ndarray
    high: np.ndarray
    start: np.ndarray  # What canter counts from.
    is_whole: bool

    @classmethod
    def of(cls, env: Any, name: str) -> "Form":
        space = getattr(env, f"{name}_space", None)
        low: Any
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            low = start = space.start
            high = start + (space.n if isinstance(space, spaces.Discrete) else space.nvec) - 1
        elif isinstance(space, spaces.Box) and space.dtype.kind == "f":
            low, high, start = -LARGEST, LARGEST, 0
        elif isinstance(space, spaces.Box | spaces.MultiBinary):
            low, high, start = getattr(space, "low", 0), getattr(space, "high", 1), 0
        else:
            raise UsageError(
                f"{type(env).__name__}.{name}_space is {space}. A KernelEnv needs a Box, Discrete, MultiDiscrete "
                "or MultiBinary there: join the parts of a Dict or Tuple into one."
            )
        flat = (
            np.broadcast_to(each, space.shape or ()).astype(np.float64).ravel() for each in (low, high, start)
        )
        return cls(space, *flat, space.dtype.kind != "f")  # type: ignore[call-arg, arg-type]

    def observation(self, value: Any, kernel: Callable[..., Any]) -> Any:
        if (numbers := self._numbers(value)) is None:
            raise EnvOutputError(
                f"{place_of(kernel)} gave the observation {value!r}, which is not finite or does not fit {self.space}."
            )
        return (
            numbers.astype(self.space.dtype)[()]
            if isinstance(self.space, spaces.Discrete)
            else numbers.astype(self.space.dtype)
        )

    def action(self, value: Any) -> Any:
        """In 64 bits, so that arithmetic on it is the same in Python and compiled."""
        if (numbers := self._numbers(value)) is None:
            raise UsageError(f"The env takes {self.space}, but got the action {value!r}.")
        numbers = numbers.astype(np.int64) if self.is_whole else numbers
        return numbers if self.space.shape else numbers.item()

    def _numbers(self, value: Any) -> np.ndarray | None:
        try:
            numbers = flat_numbers(value)
        except (TypeError, ValueError):
            return None
        is_misshapen = isinstance(value, np.ndarray) and value.ndim > 1 and value.shape != self.space.shape
        if is_misshapen or len(numbers) != len(self.low):
            return None
        fits = (self.low <= numbers) & (numbers <= self.high)
        if not (fits & (numbers == np.floor(numbers)) if self.is_whole else fits).all():
            return None
        return numbers.reshape(self.space.shape)


def flat_numbers(value: Any) -> np.ndarray:
    try:
        return np.array(value, np.float64).ravel()
    except ValueError:  # Parts of several sizes.
        if not isinstance(value, tuple):
            raise
        return np.concatenate([flat_numbers(part) for part in value])


def step_parts(result: Any, kernel: Callable[..., Any]) -> tuple[Any, float, bool, bool]:
    if not isinstance(result, tuple) or len(result) not in (3, 4):
        raise EnvOutputError(
            f"{place_of(kernel)} must return (observation, reward, terminated), not {result!r}."
        )
    observation, reward, *flags = result
    if not all(isinstance(each, int | float | np.number | np.bool_) for each in (reward, *flags)):
        raise EnvOutputError(
            f"{place_of(kernel)} gave {result[1:]!r}: the reward and each flag must be one number."
        )
    if not math.fabs(reward) <= LARGEST:
        raise EnvOutputError(f"{place_of(kernel)} gave the reward {reward}, which is not finite.")
    return observation, float(reward), bool(flags[0]), len(flags) > 1 and bool(flags[1])


def place_of(function: Any) -> str:
    return f"{function.__qualname__} ({function.__code__.co_filename}:{function.__code__.co_firstlineno})"
