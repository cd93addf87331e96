"""Calls the user's callback with each row of metrics, and with the live run if it asks for that."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from canter.core.errors import UsageError
from canter.core.process_streams import lent_streams
from canter.core.ranks import Ranks
from canter.envs.adapters.changes import Change, Refusal
from canter.envs.adapters.infos import finite_number
from canter.runs.agents.base import Agent

Callback = Callable[..., object]


class LiveRun:
    """What a callback with a parameter named `run` gets. Changes reach every training env, and survive `resume`."""

    def __init__(self, experience: Any, make_agent: Callable[[], Agent]) -> None:
        self._experience, self._make_agent = experience, make_agent
        self._agent: Agent | None = None

    @property
    def agent(self) -> Agent:
        """A copy of the agent as it is at this row."""
        if self._agent is None or self._agent._frames != self._experience.frames:
            self._agent = self._make_agent()
        return self._agent

    def set_env_attr(self, name: str, value: Any) -> None:
        """Set an attribute that each env, or one of its wrappers, already has."""
        self._change(Change.of(name, False, value))

    def call_env(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each env, and return the results. Those of Ray actors do not come back."""
        return self._change(Change.of(method, True, (args, kwargs)))

    def _change(self, change: Change) -> list[Any]:
        results = self._experience._change_envs(change)
        for refusal in (result for result in results if isinstance(result, Refusal)):
            raise UsageError(refusal.message)
        return results


class Answer(NamedTuple):
    stops: bool
    added: dict[str, float]  # To the row.
    changes: list[Change]


class Steering:
    """The first rank alone calls the callback. The others then change their envs likewise."""

    def __init__(self, callback: Callback | None, run: LiveRun, ranks: Ranks) -> None:
        self._call, self._run, self._ranks = _with_run(callback, run), run, ranks
        self._unsaved: set[Any] = set()

    def ask(self, row: dict[str, Any]) -> Answer:
        answer = self._ranks.led(self._answer, row)
        for change in answer.changes if self._ranks.rank else ():
            self._run._experience._change_envs(change)
        return answer

    def _answer(self, row: dict[str, Any]) -> Answer:
        changes, shown = self._run._experience._changes, dict(row)
        earlier = len(changes)
        try:
            with lent_streams():  # Also without a callback, so that another thread can load a run.
                returned = self._call(shown)
        except StopIteration:
            returned = False
        added = {name: finite_number(value) for name, value in shown.items() if name not in row}
        saved = {name: value for name, value in added.items() if value is not None and isinstance(name, str)}
        if unsaved := added.keys() - saved.keys() - self._unsaved:
            self._unsaved |= unsaved
            message = (
                f"The callback added {', '.join(map(repr, unsaved))} to a row. Only finite numbers are saved."
            )
            warnings.warn(message, stacklevel=2)
        return Answer(returned is not None and not returned, saved, changes[earlier:])


def check_callback(callback: Any) -> None:
    if not (callback is None or callable(callback)):
        raise UsageError(f"callback= takes one function, which gets each row of metrics, not {callback!r}.")


def _with_run(callback: Callback | None, run: LiveRun) -> Callable[[dict[str, Any]], object]:
    if callback is None:
        return lambda row: None
    try:
        parameters = inspect.signature(callback).parameters
    except (TypeError, ValueError):
        return callback
    # A lone parameter is the row whatever its name, and one that is bound already is the caller's own.
    own = parameters.get("run")
    if own is None or len(parameters) == 1 or not (own.default is None or own.default is own.empty):
        return callback
    if next(iter(parameters)) == "run":
        return lambda row: callback(run, row)
    return lambda row: callback(row, run) if own.kind is own.POSITIONAL_ONLY else callback(row, run=run)
