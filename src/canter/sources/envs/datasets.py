"""Logged steps as the ENV of a run."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from canter.core.atomic import describe_bytes
from canter.core.errors import UsageError
from canter.core.memory import memory_limit
from canter.envs import EnvBase
from canter.sources.envs.source import EnvSource
from canter.sources.user_code import users_code
from canter.training.buffer import bytes_per_row
from canter.training.experience.dataset import Dataset, Episode
from canter.training.spaces.interface import Interface


@dataclass(frozen=True)
class Logged:
    """A Minari dataset or a table.

    Attributes:
        episodes: reads them for an interface. Its flag says whether each step needs what followed it.
        env: what to evaluate in, or else the `obstacle` says why there is none.
    """

    name: str
    contents: str
    steps: int
    interface: Interface
    episodes: Callable[[Interface, bool], Iterable[Episode]]
    env: EnvSource | None
    obstacle: str
    preset_name: str
    has_rewards: bool = True


class DatasetSource(EnvSource):
    """Trains on the logged steps, and evaluates in their env if there is one."""

    offline = True

    def __init__(self, logged: Logged) -> None:
        self._logged, self._judge, self.name = logged, logged.env, logged.name
        self.interface = (logged.env or logged).interface
        self.interface.features, self.interface.actions  # noqa: B018  They refuse spaces that do not fit.
        if logged.env:
            self.time_limit, self.normalizes_itself = logged.env.time_limit, logged.env.normalizes_itself

    @property
    def preset_name(self) -> str:
        return self._logged.preset_name

    @property
    def can_evaluate(self) -> bool:
        return self._judge is not None

    def real_env(self) -> EnvSource:
        if self._judge is None:
            raise UsageError(f"There is no env to evaluate in. {self._logged.obstacle} Name one with --env.")
        return self._judge

    def fitted(self, settings: Any) -> Any:
        if settings.learns_values and not self._logged.has_rewards:
            raise UsageError(
                f"{self.name} has no reward column. Name it with --columns reward=NAME, or train bc, which needs none."
            )
        return super().fitted(settings)

    def note(self, settings: Any) -> str | None:
        holds = f"{self.name} holds {self._logged.contents}."
        if self._judge:
            return f"{holds} Returns are measured in {self._judge.name}."
        return f"{holds} {self._logged.obstacle} So there is no return until `canter eval --env`."

    def make_experience(self, settings: Any) -> Dataset:
        if not self._judge and (settings.eval_every or settings.stop_at is not None):
            raise UsageError(
                f"--eval-every and --stop-at need an env. {self._logged.obstacle} Name one with --eval-env."
            )
        size = self._logged.steps * (self.interface.features.nbytes + bytes_per_row(self.interface))
        if size > (limit := memory_limit()):
            raise UsageError(
                f"Loading {self.name} needs about {describe_bytes(size)} of memory, "
                f"and there are {describe_bytes(limit)}. Use a smaller dataset."
            )
        with users_code(f"Reading {self.name}"):
            episodes = self._logged.episodes(self.interface, settings.learns_values)
            return Dataset(episodes, self.interface, settings)

    def make_batch(self, rows: int, workers: int = 0) -> EnvBase:
        return self.real_env().make_batch(rows, workers)
