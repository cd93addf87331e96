"""A trained agent: loading it, acting with it and evaluating it."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from canter.algorithms.common.options import options_of
from canter.algorithms.common.settings import RunSettings
from canter.algorithms.registry import algorithm_class
from canter.core.errors import UsageError
from canter.core.seeding import checked_seed
from canter.runs.config import PYTHON_OBJECT, RunConfig
from canter.runs.envs.recording import new_dataset_folder
from canter.runs.envs.video import checked_video
from canter.runs.folder import RunFolder
from canter.runs.imports import import_callable
from canter.runs.source import PYTHON_CALLABLE, Source, family
from canter.runs.streams import private_streams

Env = str | Callable[..., Any]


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
        name = self.config.env if env is None else env if isinstance(env, str) else PYTHON_CALLABLE
        own = name.removeprefix("gym:") == self.config.env.removeprefix("gym:")
        settings = with_reward(self.config, reward)
        arguments = options_of(RunSettings)["env_args"].read(env_args or {})
        settings = settings | {"env_args": (settings["env_args"] if own else {}) | arguments}
        return family(self.config.algorithm).open_source(env or self.config.env, settings)

    def _evaluate(
        self, open_source: Callable[[], Any], episodes: int, seed: int, record: str | None, video: Any
    ) -> dict[str, Any]:
        if record is not None or video is not None:
            raise self._cannot("be filmed or recorded")
        return open_source().evaluate(self.policy, episodes, seed)


def load(run: str | os.PathLike[str], *, best: bool = False, network: Any = None) -> Agent:
    """The agent of a run folder. It needs neither the env nor a GPU, and unpickles nothing.

    Args:
        best: take the policy of the best evaluation, not the last one.
        network: the torso that `train` was given as an object. One named as `module:callable` is imported.
    """
    folder = RunFolder(run)
    config = folder.read_config()
    interface, weights = folder.read_policy(best)
    with private_streams():
        policy = algorithm_class(config.algorithm).make_policy(
            config.settings, interface, users_network(config, network)
        )
    try:
        if weights is not None:
            policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{folder.policy_file(best)} does not fit the network of its config.toml. {error}"
        ) from None
    return family(config.algorithm).make_agent(policy, folder, config)


def evaluate(
    run: Agent | str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    env: Env | None = None,
    env_args: Mapping[str, Any] | None = None,
    best: bool = False,
    network: Any = None,
    reward: Any = None,
    record: str | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Mapping[str, Any]:
    """The mean `return` of deterministic episodes in the real env, its `std`, and the count of `episodes`.

    Args:
        run: an agent, or a run folder, which `best` and `network` are for as in `load`.
        env: another env with the same spaces; needed again if the run was given a callable.
        env_args: arguments for the env, which go over those of the run.
        reward: for grpo, another reward; needed again if the run was given a callable.
        record: the id of a new Minari dataset to write these episodes to.
        video: an `.mp4` or `.gif` file to film the first of them into.
    """
    if episodes < 1:
        raise UsageError(f"--episodes must be at least 1: got {episodes}.")
    seed, video_file = checked_seed(seed), None if video is None else checked_video(video)
    if record is not None:
        new_dataset_folder(record)
    agent = (
        run
        if isinstance(run, Agent) and not best
        else load(run.run if isinstance(run, Agent) else run, best=best, network=network)
    )
    origin = run if isinstance(run, Agent) else agent
    return agent._evaluate(
        lambda: origin._open_source(env, reward, env_args), episodes, seed, record, video_file
    )


def with_reward(config: RunConfig, reward: Any) -> dict[str, Any]:
    """The run's settings by name, with `reward` in place of the recorded one if it is given."""
    if reward is None:
        return vars(config.settings)
    if not hasattr(config.settings, "reward"):
        raise UsageError(f"reward= is for grpo, and this run was trained by {config.algorithm}.")
    if not (isinstance(reward, str) or callable(reward)):
        raise UsageError(f"reward= takes a callable or a module:callable name, not {reward!r}.")
    return vars(config.settings) | {"reward": reward}


def users_network(config: RunConfig, given: Any) -> Any:
    """The torso, or the maker of it, that the run's networks are built with; None for canter's own."""
    recorded = getattr(config.settings, "network", None)
    if given is not None and recorded is None:
        raise UsageError("This run was trained without network=, so it cannot take one now.")
    if given is None and recorded == PYTHON_OBJECT:
        raise UsageError("This run was given its torso as a Python object. Pass that again, as network=.")
    network = recorded if given is None else given
    return import_callable(network) if isinstance(network, str) else network
