"""What a callback does to an env while it trains, in a form that a checkpoint holds."""

import inspect
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from canter.core import snapshot
from canter.core.errors import UsageError, suggest
from canter.envs.adapters.stacks import all_layers

_MISSING = object()


class Refusal(NamedTuple):
    """A change returns this and does not raise, since an error in a worker would stop all workers."""

    message: str


class Change(NamedTuple):
    """Sets an attribute, or calls a method, on the outermost layer of an env that has it."""

    name: str
    is_call: bool
    frozen: list[Any]  # The value, or the positional and the keyword arguments.

    @classmethod
    def of(cls, name: str, is_call: bool, value: Any) -> Self:
        if not isinstance(name, str):
            raise UsageError(f"Name the env's attribute or method as text, not as {name!r}.")
        try:
            return cls(name, is_call, snapshot.freeze(value))
        except snapshot.OpaqueStateError as error:
            raise UsageError(
                f"A checkpoint could not hold what {name} is given. {error} "
                "Give numbers, text, arrays and tensors, in lists, tuples and dicts."
            ) from None

    def __call__(self, env: Any) -> Any:
        stack = all_layers(env)
        owners = [each for each in stack if inspect.getattr_static(each, self.name, _MISSING) is not _MISSING]
        if not owners:
            hint = suggest(self.name, (name for each in stack for name in dir(each)), likeness=0.7)
            return Refusal(f"{type(stack[-1]).__name__} has no {self.name!r}.{hint}")
        value = snapshot.thaw(self.frozen)  # A copy for each env.
        try:
            if self.is_call:
                return getattr(owners[0], self.name)(*value[0], **value[1])
            return setattr(owners[0], self.name, value)
        except Exception as error:
            return Refusal(f"{type(owners[0]).__name__}.{self.name} raised {type(error).__name__}: {error}")


class Backlog:
    """The changes that a new env has missed. The last of them fell at these `times` in its running episode.

    `draws` has the state of the env's generator before each change that drew from it, by the change's number.
    """

    def __init__(
        self, env: Any, changes: Sequence[Change], times: Sequence[int], draws: Mapping[int, Any]
    ) -> None:
        self._env, self._draws = env, draws
        self._due = deque(
            enumerate(zip([-1] * (len(changes) - len(times)) + list(times), changes, strict=True))
        )

    def catch_up(self, time: float) -> None:
        """To just before that step of the episode, where −1 is its reset."""
        while self._due and self._due[0][1][0] <= time:
            number, (_, change) = self._due.popleft()
            if number in self._draws:
                self._env.unwrapped.np_random.bit_generator.state = self._draws[number]
            change(self._env)
