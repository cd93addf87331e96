"""What a run trains on."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from canter.core.arguments import merged
from canter.training.experience.base import Experience

PYTHON_CALLABLE = "<callable>"  # The name of an env that a run cannot make again by itself.
PYTHON_OBJECT = "<object>"  # A `network` or a `reward` that the run cannot import by itself.

Env = str | Callable[..., Any]


class Needs(NamedTuple):
    threads: int
    memory: list[tuple[int, str]]  # Roughly the bytes of each large thing, and the flags that set them.


class Source(ABC):
    """Envs, a dataset, a game or a file of prompts. `runs/planning.py` asks it how a run must be set up."""

    name: str  # As ENV, from which `resume` opens it again.
    rows_per_env = 1
    title = ""  # What the env calls itself, for the plot of a run whose ENV was no name.

    @property
    def preset_name(self) -> str:
        return self.name

    @property
    def can_evaluate(self) -> bool:
        return True

    def defaults(self, kind: Any) -> dict[str, Any]:
        """What suits this source better than the plain defaults of the settings' class `kind`."""
        return {}

    @abstractmethod
    def wants_gpu(self, settings: Any) -> bool:
        """Whether `--device auto` takes one. A small MLP is quicker on the CPU."""

    def fitted(self, settings: Any) -> Any:
        """`settings`, whose device is chosen, with whatever was left to this source. Raises for what cannot work."""
        return settings

    @abstractmethod
    def needs(self, settings: Any) -> Needs: ...

    def note(self, settings: Any) -> str | None:
        """What a user should know of what the run trains on."""
        return None

    def fit_to_network(self, network: Any) -> None:  # noqa: B027
        """Give a new run's own torso the observations in the form that it takes."""

    def reading(self) -> list[str]:
        """How the spaces were read, in a line for each network that acts."""
        return []

    @abstractmethod
    def make_experience(self, settings: Any) -> Experience: ...

    @abstractmethod
    def evaluate(self, policy: Any, episodes: int, seed: int) -> dict[str, Any]:
        """The `summary` of the policy's returns, and perhaps further figures, which are logged beside them."""


def evaluated_in(env: Env, settings: Mapping[str, Any]) -> tuple[Env, dict[str, Any]] | None:
    """The env of `--eval-env` and `--eval-env-args` with its arguments, if either is given."""
    other, arguments = settings.get("eval_env"), settings.get("eval_env_args", {})
    if other is None:
        return (env, merged(settings["env_args"], arguments)) if arguments else None
    return other, merged(settings["env_args"] if is_same_env(other, env) else {}, arguments)


def is_same_env(one: Env, other: Env) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return one.removeprefix("gym:") == other.removeprefix("gym:")
    return one is other


def summary(returns: Sequence[float]) -> dict[str, Any]:
    return {"return": statistics.fmean(returns), "std": statistics.pstdev(returns), "episodes": len(returns)}
