"""A trained agent: loading it, acting with it and evaluating it."""

import contextlib
import os
import statistics
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.algorithms.common.policy import Policy
from canter.algorithms.registry import algorithm_class
from canter.core.arrays import to_host
from canter.core.errors import EnvOutputError, UsageError
from canter.core.record import Record, to_array, to_tensor
from canter.core.seeding import checked_seed
from canter.runs.atari_frames import AtariFrames
from canter.runs.config import PYTHON_OBJECT, RunConfig
from canter.runs.evaluation import episode_returns
from canter.runs.folder import RunFolder
from canter.runs.imports import import_callable
from canter.runs.recording import new_dataset_folder, recording
from canter.runs.sources import PYTHON_CALLABLE, EnvSource, env_source
from canter.runs.streams import private_streams
from canter.runs.video import checked_video, film, without_display

Env = str | Callable[..., Any]


class Agent:
    """What `train`, `resume` and `load` return.

    Attributes:
        policy: the torch module, from the env's observation to the env's deterministic action, on the CPU.
        run: the run's folder.
        config: its algorithm, env and settings.
        summary: after training, the figures that `canter train --json` prints.
    """

    def __init__(self, policy: Policy, folder: RunFolder, config: RunConfig) -> None:
        self.policy, self.run, self.config = policy.eval(), folder.path, config
        self.summary: dict[str, Any] = {}
        self._source: EnvSource | None = None
        self.reset()

    def reset(self, rows: Any = None) -> None:
        """Forget recurrent state and stacked frames: of all envs, or of those that the flags `rows` mark."""
        if rows is None:
            self._memory: torch.Tensor | None = None
            self._frames = (
                AtariFrames(self.policy.interface.observation_space) if self.policy.interface.atari else None
            )
            return
        ended = np.atleast_1d(np.asarray(rows, bool))
        if not np.isin(rows, (0, 1)).all() or (
            self._memory is not None and ended.shape != self._memory.shape[:1]
        ):
            raise UsageError(
                f"reset() takes one flag for each env, such as terminated | truncated: got {rows}."
            )
        if self._memory is not None:
            self._memory[torch.from_numpy(ended)] = 0
        if self._frames:
            self._frames.forget(ended)

    @torch.no_grad()
    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """The action for an observation as the env gives it, or the actions for a batch of them.

        Args:
            mask: true for each legal action of a discrete env, unless the observation holds it.
            deterministic: if false, the action is drawn as in training, by torch's global generator.
        """
        interface = self.policy.interface
        step, batched = self._encode(self._frames.stacked(observation) if self._frames else observation)
        features = interface.features({key: to_tensor(array) for key, array in step.items()})
        rows = len(next(iter(features.values())))
        if mask is not None:
            features["action_mask"] = self._checked_mask(mask, rows)
        elif interface.mask_key and "action_mask" not in features:
            warnings.warn(
                "This agent learned with the env's mask of legal actions: pass it as mask=.", stacklevel=3
            )
        if size := self.policy.actor.memory_size:
            if self._memory is not None and len(self._memory) != rows:
                raise UsageError(
                    f"The agent remembers {len(self._memory)} envs, not {rows}. Call reset() first."
                )
            features["recurrent_state"] = torch.zeros(rows, 1, size) if self._memory is None else self._memory
        acted = self.policy.act(features, explore=not deterministic)
        self._memory = acted.get(("next", "recurrent_state"))
        action = to_array(acted["action"])
        if interface.one_hot_action:
            return np.eye(interface.actions.size, dtype=np.int64)[action if batched else action[0]]
        codec, actions = interface.action_codec, interface.actions(action)
        return codec.decode_batch(actions) if batched else codec.decode(actions)[0]

    def _encode(self, observation: Any) -> tuple[Record, bool]:
        """The observation as a record, and whether it was a batch."""
        interface = self.policy.interface
        codec, space = interface.observation_codec, interface.observation_space
        if isinstance(observation, torch.Tensor):
            observation = to_host(observation)
        if (
            isinstance(observation, tuple)
            and len(observation) == 2
            and isinstance(observation[1], dict)
            and not isinstance(space, spaces.Tuple)
        ):
            raise UsageError("env.reset() returns (observation, info): pass the observation alone.")
        readings = [
            (lambda: codec.encode([observation]), False),
            (lambda: codec.encode_batch(observation), True),
        ]
        if isinstance(observation, list):
            readings.insert(1, (lambda: codec.encode(observation), True))
        for read, batched in readings:
            try:
                step = read()
            except (EnvOutputError, TypeError, IndexError):
                continue
            for key, array in step.items():
                counts = interface.features.choices.get(key)
                choices = None if counts is None else array.reshape(len(array), -1)
                if not np.isfinite(array).all() or (
                    choices is not None and ((choices < 0) | (choices >= counts)).any()
                ):
                    raise UsageError(f"The observation's {key!r} is not finite, or is outside {space}.")
            return step, batched
        found = (
            f"shape {list(observation.shape)}" if hasattr(observation, "shape") else repr(observation)[:80]
        )
        raise UsageError(f"The agent takes an observation of {space}, or a batch of them, but got {found}.")

    def _checked_mask(self, mask: Any, rows: int) -> torch.Tensor:
        actions, legal = self.policy.interface.actions, np.atleast_2d(np.asarray(mask, bool))
        if not actions.discrete:
            raise UsageError("mask= is for discrete actions, and this agent's are continuous.")
        if legal.shape not in ((1, actions.size), (rows, actions.size)) or not legal.any(1).all():
            raise UsageError(
                f"mask= needs {actions.size} flags for each observation, at least one of them true."
            )
        return torch.tensor(legal).expand(rows, -1)

    def env_source(self, env: Env | None = None) -> EnvSource:
        """The agent's own env, or another one. The run's `env_args` apply to its own alone."""
        if env is None and self._source:
            return self._source
        name = self.config.env if env is None else env if isinstance(env, str) else PYTHON_CALLABLE
        own = name.removeprefix("gym:") == self.config.env.removeprefix("gym:")
        settings = self.config.settings
        return env_source(env or self.config.env, settings.env_args if own else {}, settings.action_mask)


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
        actor = algorithm_class(config.algorithm).make_actor(
            config.settings, interface, users_network(config, network)
        )
    policy = Policy(interface, actor, config.settings.normalize_observations)
    try:
        policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{folder.policy_file(best)} does not fit the network of its config.toml. {error}"
        ) from None
    return Agent(policy, folder, config)


def evaluate(
    run: Agent | str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    env: Env | None = None,
    best: bool = False,
    network: Any = None,
    record: str | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Mapping[str, Any]:
    """The mean `return` of deterministic episodes in the real env, its `std`, and the count of `episodes`.

    Args:
        run: an agent, or a run folder, which `best` and `network` are for as in `load`.
        env: another env with the same spaces; needed again if the run was given a callable.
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
    with without_display() if video_file else contextlib.nullcontext():
        source = (run if isinstance(run, Agent) else agent).env_source(env).real_env()
        if video_file:
            film(agent.policy, source, video_file, seed)
    if record is None:
        returns = episode_returns(agent.policy, source, episodes, seed)
    else:
        with recording(record, source, agent.config.algorithm) as recorder:
            returns = episode_returns(agent.policy, source.with_exact_rewards(), episodes, seed, recorder)
    return {"return": statistics.fmean(returns), "std": statistics.pstdev(returns), "episodes": len(returns)}


def users_network(config: RunConfig, given: Any) -> Any:
    """The torso, or the maker of it, that the run's networks are built with; None for canter's own."""
    recorded = config.settings.network
    if given is not None and recorded is None:
        raise UsageError("This run was trained without network=, so it cannot take one now.")
    if given is None and recorded == PYTHON_OBJECT:
        raise UsageError("This run was given its torso as a Python object. Pass that again, as network=.")
    network = recorded if given is None else given
    return import_callable(network) if isinstance(network, str) else network
