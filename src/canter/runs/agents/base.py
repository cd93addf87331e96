"""What every trained agent offers."""

import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from canter.core.arguments import merged
from canter.core.errors import UsageError
from canter.core.options import options_of
from canter.runs.catalogue import algorithm_class
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.runs.given import Given
from canter.runs.objects import arguments_for, bound_arguments
from canter.sources.base import PYTHON_CALLABLE, Env, Source, evaluated_in, is_same_env
from canter.sources.reader import READER, Reader
from canter.training.settings.base import RunSettings


class Agent:
    """What `train`, `resume` and `load` return.

    Attributes:
        policy: the torch module, on the CPU. In an env it goes from the observation to the deterministic action.
        run: the run's folder.
        config: its algorithm, env and settings.
        game: of an AlphaZero agent alone, its `Game`.
        summary: the figures that `canter train --json` prints, if this is the last policy of a run that has ended.
    """

    _remedy = ""  # What to call instead of a method that this kind of agent lacks.
    _explores = False  # Whether its source's `evaluate` takes that as a further flag.
    _opener: Any  # From ENV and the settings by name to the source that this kind of agent trains on.
    _make_policy: Any  # From the algorithm, its settings and the stored interface to an untrained policy.

    def __init__(self, policy: Any, folder: RunFolder, config: RunConfig) -> None:
        self.policy, self.run, self.config = policy.eval(), folder.path, config
        self.summary: dict[str, Any] = {}
        self._source: Source | None = None
        self._folder, self._given, self._frames = folder, Given(), 0

    def __repr__(self) -> str:
        unit, summary = algorithm_class(self.config.algorithm).Experience._unit, self.summary
        lines = [
            f"{self.config.algorithm} agent for {self.config.objects.get('title', self.config.env)}, "
            f"after {self._frames:,} {unit}s",
            *self._described(),
            f"has {sum(weight.numel() for weight in self.policy.parameters()):,} weights",
            f"run: {self.run}",
        ]
        if summary.get("return") is not None:
            success = f", {summary['success_rate']:.0%} success" if "success_rate" in summary else ""
            lines.insert(-1, f"return {summary['return']:,.2f}{success}")
        return "\n  ".join(lines)

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for an observation as the env gives it, or the actions for a batch of them.

        Args:
            mask: true for each legal action of a discrete env, unless the observation holds it.
            deterministic: if false, the action is drawn as in training, by torch's global generator.
        """
        raise self._cannot("act in an env")

    def reset(self, rows: Any = None) -> None:
        """Forget recurrent state and stacked frames: of all envs, or of those that the flags `rows` mark."""

    def value(self, observation: Any, *, mask: Any = None) -> Any:
        """The discounted return that the critic expects from here on, in the env's own rewards.

        It takes what `act` takes. Like `q_values` and `probabilities`, it leaves recurrent state as it is.
        """
        raise self._cannot("value an observation")

    def q_values(self, observation: Any, *, mask: Any = None) -> Any:
        """That return for each discrete action, and −∞ for an illegal one."""
        raise self._cannot("value each action")

    def probabilities(self, observation: Any, *, mask: Any = None) -> Any:
        """The chance that it draws each discrete action. For an action in parts, that of each option of each part."""
        raise self._cannot("give each action a probability")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the agent as it is now into a new folder, which `load`, `evaluate`, `export` and `init_from` take."""
        if not os.fspath(path):
            raise UsageError("save needs the path of a folder: got nothing.")
        folder = RunFolder(path)
        try:
            folder.refuse_if_used()
        except UsageError:
            raise UsageError(
                f"{folder.path} is taken, and save writes over nothing. Choose another path."
            ) from None
        folder.create(self.config)
        folder.save_policy(self.policy, self._frames)

    def move(self, moves: Sequence[int], *, simulations: int = 200) -> int:
        """In a board game, the next move after `moves`, by a search of that many simulations."""
        raise self._cannot("play a board game")

    def analyze(self, moves: Sequence[int], *, simulations: int = 200) -> Any:
        """The whole `SearchResult` behind `move`, as a batch of one."""
        raise self._cannot("play a board game")

    def generate(self, prompt: Any, *, max_new_tokens: int | None = None, deterministic: bool = True) -> Any:
        """A language model's completion of a text or of a list of messages; for a list of prompts, a list of them.

        Args:
            max_new_tokens: by default as in training.
            deterministic: if false, tokens are drawn as in training, by torch's global generator.
        """
        raise self._cannot("write text")

    def _described(self) -> list[str]:
        return []

    def _cannot(self, what: str) -> UsageError:
        return UsageError(
            f"This agent was trained by {self.config.algorithm}, so it cannot {what}.{self._remedy}"
        )

    def _open_source(self, given: Given = Given(), env_args: Any = None) -> Any:  # noqa: B008
        """What the run evaluates in, or the `given` env. The run's arguments apply to its own envs alone."""
        if given == Given() and not env_args and self._source:
            return self._source
        settings = given.over(self._given).in_place(self.config.algorithm, self.config.settings)
        trained_in = self._given.env or self.config.env
        own, arguments = evaluated_in(trained_in, settings) or (trained_in, settings["env_args"])
        names_the_first = isinstance(given.env, str) and settings.get("eval_env") is None
        if given.env is not None and (names_the_first or not is_same_env(given.env, own)):
            own, arguments = given.env, self._arguments_of(given.env, own, arguments)
        arguments = merged(arguments, options_of(RunSettings)["env_args"].read(env_args or {}))
        settings |= {"env_args": arguments, "eval_env": None, "eval_env_args": {}}
        if not is_same_env(own, trained_in):
            settings["columns"] = {}
        return self._opener(
            own, settings | {READER: Reader("evaluate", earlier=self.policy.interface.to_json())}
        )

    def _arguments_of(self, env: Env, evaluated: Env, of_evaluated: dict[str, Any]) -> dict[str, Any]:
        config, role = (
            self.config,
            "env" if getattr(self.config.settings, "eval_env", None) is None else "eval_env",
        )
        if isinstance(env, str):
            return config.settings.env_args if is_same_env(env, config.env) else {}
        if isinstance(evaluated, str) and evaluated != PYTHON_CALLABLE:
            role, of_evaluated = "env", config.settings.env_args if config.env == PYTHON_CALLABLE else {}
        kept = arguments_for(env, config.objects.get(role), of_evaluated)
        if left := [key for key in of_evaluated if key not in kept and key not in bound_arguments(env)]:
            message = f"env= is another function than the run's, so it does not get {', '.join(left)}."
            warnings.warn(f"{message} Pass env_args= if it should.", stacklevel=2)
        return kept

    def _evaluate(
        self, open_source: Callable[[], Any], episodes: int, seed: int, explore: bool, record: Any, video: Any
    ) -> dict[str, Any]:
        if record is not None or video is not None:
            raise self._cannot("be filmed or recorded")
        if explore and not self._explores:
            raise self._cannot("be evaluated with --stochastic")
        return open_source().evaluate(self.policy, episodes, seed, *[True] * explore)
