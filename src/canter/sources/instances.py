"""Makes the user's envs, some of which can be open only once, and some of which change the working directory."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.envs import EnvBase
from canter.sources.user_code import users_code
from canter.sources.wrappers import Wrapper, wrapper_name, wrapping


class Maker:
    """Makes and wraps an env as a plain script would: with autograd on, and in the folder in which it was named."""

    def __init__(
        self, make: Callable[..., Any], arguments: Mapping[str, Any], wrappers: Sequence[Wrapper] = ()
    ) -> None:
        self._wrappers = [(wrapper_name(each), wrapping(each)) for each in wrappers]
        self._make, self._arguments, self._folder = make, dict(arguments), os.getcwd()

    def __call__(self, **further: Any) -> Any:
        with contextlib.suppress(OSError):  # Another machine may lack it.
            os.chdir(self._folder)
        with torch.enable_grad():
            env = self._make(**self._arguments | further)
            for name, wrap in self._wrappers:
                if isinstance(env, EnvBase):
                    raise UsageError("--wrappers are for Gymnasium's envs. Give this canter env a transform.")
                with users_code(f"The wrapper {name}"):
                    env = wrap(env)
                if not hasattr(env, "step"):
                    raise UsageError(f"The wrapper {name} must return an env, not {env!r:.60}.")
            return env


def same_directory() -> contextlib.AbstractContextManager[None]:
    """After the block, the working directory is what it was before, wherever an env has gone."""
    return contextlib.chdir(os.curdir)


def as_many_as_possible(make_batch: Callable[[int], EnvBase], rows: int) -> EnvBase:
    """That many envs, or one if the maker has only one or the simulator allows only one."""
    try:
        return make_batch(rows)
    except UsageError:
        if rows == 1:
            raise
    return make_batch(1)


def require_room_to_evaluate(make_batch: Callable[[int], Any], training: Any, settings: Any) -> None:
    """Evaluations in mid-run need a second env beside the `training` one, which is closed if there can be none."""
    evaluates = settings.eval_every or settings.stop_at is not None
    if not evaluates or settings.workers or settings.ray or getattr(training, "num_workers", 1) > 1:
        return
    try:
        with private_streams(), same_directory():
            second = make_batch(1)
        if {*map(id, second._simulators())} & {*map(id, training._simulators())}:
            raise UsageError("The env maker returned the same env twice.")
    except UsageError as error:
        training.close()
        raise UsageError(
            f"--eval-every and --stop-at need a second env while the first trains. {error} "
            "Leave them out, or give the training env a process of its own with --workers 1."
        ) from error
    second.close()
