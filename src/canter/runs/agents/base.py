"""What every trained agent offers."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from canter.core.arguments import merged
from canter.core.errors import UsageError
from canter.core.options import options_of
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.runs.objects import arguments_for, bound_arguments
from canter.sources.base import PYTHON_CALLABLE, Env, Source
from canter.sources.reader import READER, Reader
from canter.training.settings.base import RunSettings


class Agent:
    """What `train`, `resume` and `load` return.

    Attributes:
        policy: the torch module, on the CPU. In an env it goes from the observation to the deterministic action.
        run: the run's folder.
        config: its algorithm, env and settings.
        game: of an AlphaZero agent alone, its `Game`.
        summary: after training, the figures that `canter train --json` prints.
    """

    _remedy = ""  # What to call instead of a method that this kind of agent lacks.
    _opener: Any  # From ENV and the settings by name to the source that this kind of agent trains on.
    _make_policy: Any  # From the algorithm, its settings and the stored interface to an untrained policy.

    def __init__(self, policy: Any, folder: RunFolder, config: RunConfig) -> None:
        self.policy, self.run, self.config = policy.eval(), folder.path, config
        self.summary: dict[str, Any] = {}
        self._source: Source | None = None

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for an observation as the env gives it, or the actions for a batch of them.

        Args:
            mask: true for each legal action of a discrete env, unless the observation holds it.
            deterministic: if false, the action is drawn as in training, by torch's global generator.
        """
        raise self._cannot("act in an env")

    def reset(self, rows: Any = None) -> None:
        """Forget recurrent state and stacked frames: of all envs, or of those that the flags `rows` mark."""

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

    def _cannot(self, what: str) -> UsageError:
        return UsageError(
            f"This agent was trained by {self.config.algorithm}, so it cannot {what}.{self._remedy}"
        )

    def _open_source(self, env: Env | None = None, reward: Any = None, env_args: Any = None) -> Any:
        """What the agent trained on, or another env. The run's `env_args` apply to its own alone."""
        if env is None and reward is None and not env_args and self._source:
            return self._source
        settings = with_reward(self.config, reward)
        arguments = options_of(RunSettings)["env_args"].read(env_args or {})
        settings = settings | {"env_args": merged(self._arguments_of(env), arguments)}
        reader = Reader("evaluate", earlier=self.policy.interface.to_json())
        return self._opener(self.config.env if env is None else env, settings | {READER: reader})

    def _arguments_of(self, env: Env | None) -> dict[str, Any]:
        own, env_args = self.config.env, self.config.settings.env_args
        if env is None or isinstance(env, str):
            return env_args if (env or own).removeprefix("gym:") == own.removeprefix("gym:") else {}
        recorded = self.config.objects.get("env")
        if own == PYTHON_CALLABLE:
            kept = arguments_for(env, recorded, env_args)
            if left := [key for key in env_args if key not in kept and key not in bound_arguments(env)]:
                message = f"env= is another function than the run's, so it does not get {', '.join(left)}."
                warnings.warn(f"{message} Pass env_args= if it should.", stacklevel=2)
            return kept
        return {}

    def _evaluate(
        self, open_source: Callable[[], Any], episodes: int, seed: int, record: str | None, video: Any
    ) -> dict[str, Any]:
        if record is not None or video is not None:
            raise self._cannot("be filmed or recorded")
        return open_source().evaluate(self.policy, episodes, seed)


def with_reward(config: RunConfig, reward: Any) -> dict[str, Any]:
    """The run's settings by name, with `reward` in place of the recorded one if it is given."""
    if reward is None:
        return vars(config.settings)
    if not hasattr(config.settings, "reward"):
        raise UsageError(f"reward= is for grpo, and this run was trained by {config.algorithm}.")
    if not (isinstance(reward, str) or callable(reward)):
        raise UsageError(f"reward= takes a callable or a module:callable name, not {reward!r}.")
    return vars(config.settings) | {"reward": reward}
