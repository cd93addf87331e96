"""The Python objects that a run is given in place of names. It cannot store them, so it needs them again."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from canter.core.errors import UsageError
from canter.runs.config import RunConfig
from canter.runs.objects import fingerprint
from canter.sources.base import PYTHON_CALLABLE, PYTHON_OBJECT
from canter.sources.wrappers import wrapper_name


@dataclasses.dataclass(frozen=True)
class Given:
    """None stands for what the run's config names."""

    env: Any = None
    network: Any = None
    reward: Any = None
    wrappers: Any = None
    eval_env: Any = None

    @classmethod
    def taken_from(cls, env: Any, network: Any, settings: Mapping[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The objects among `train`'s arguments, and its `settings` with what a config says in their place."""
        names, reward, eval_env = dict(settings), settings.get("reward"), settings.get("eval_env")
        if network is not None:
            if not (isinstance(network, str) or callable(network)):
                raise UsageError(
                    f"network= takes a module, a callable or a module:callable name, not {network!r}."
                )
            names["network"] = network if isinstance(network, str) else PYTHON_OBJECT
        if callable(eval_env):
            names["eval_env"] = PYTHON_CALLABLE
        elif not isinstance(eval_env, str | None):
            raise UsageError(f"eval_env= takes a name, or a function that makes an env, not {eval_env!r}.")
        wrappers = _listed(settings.get("wrappers") or ())
        if has_objects := not all(isinstance(each, str) for each in wrappers):
            names["wrappers"] = [*map(wrapper_name, wrappers)]
        reward, eval_env = (each if callable(each) else None for each in (reward, eval_env))
        return cls(env, network, reward, wrappers if has_objects else None, eval_env), names

    def over(self, earlier: "Given") -> "Given":
        return dataclasses.replace(
            earlier, **{name: each for name, each in vars(self).items() if each is not None}
        )

    def in_place(self, algorithm: str, settings: Any) -> dict[str, Any]:
        """The `settings` by name as a source is opened with them: with the objects in place of their names."""
        values = dict(vars(settings))
        if self.reward is not None:
            if "reward" not in values:
                raise UsageError(f"reward= is for grpo, and this run was trained by {algorithm}.")
            if not (isinstance(self.reward, str) or callable(self.reward)):
                raise UsageError(f"reward= takes a callable or a module:callable name, not {self.reward!r}.")
            values["reward"] = self.reward
        if self.wrappers is not None:
            if "wrappers" not in values:
                raise UsageError(f"{algorithm} has no env for wrappers=.")
            values["wrappers"] = _listed(self.wrappers)
        return values | ({} if self.eval_env is None else {"eval_env": self.eval_env})

    def require_those_of(self, config: RunConfig) -> None:
        """For a run that goes on, and so must keep its envs."""
        settings = vars(config.settings)
        if isinstance(self.env, str) and self.env != config.env:
            raise UsageError(
                f"This run trains on {config.env}. To carry its agent over to {self.env}, train with --init-from."
            )
        recorded = list(settings.get("wrappers", ()))
        if self.wrappers is not None and [*map(wrapper_name, _listed(self.wrappers))] != recorded:
            raise UsageError(
                f"This run's wrappers are {recorded}. Pass the same ones, or edit its config.toml."
            )
        if (self.eval_env is None) == (settings.get("eval_env") == PYTHON_CALLABLE):
            raise UsageError(
                "This run was given eval_env= as a Python callable. Pass that again."
                if self.eval_env is None
                else "eval_env= is for a run that was given it as a callable. Name another in its config.toml."
            )

    def fingerprints(self) -> dict[str, str]:
        """What a run records of those that are no names."""
        return {
            role: fingerprint(thing)
            for role, thing in vars(self).items()
            if not (thing is None or isinstance(thing, str | os.PathLike))
        }


def _listed(wrappers: Any) -> list[Any]:
    return list(wrappers) if isinstance(wrappers, list | tuple) else [wrappers]
