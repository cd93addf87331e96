"""Loads a run's agent, and evaluates it."""

import dataclasses
import itertools
import os
from collections.abc import Mapping
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.core.seeding import checked_seed
from canter.core.threads import limited_threads, usable_cores
from canter.runs.agents.base import Agent
from canter.runs.agents.env import EnvAgent
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import RunFolder
from canter.runs.isolation import plain_torch
from canter.sources.base import PYTHON_OBJECT, Env
from canter.sources.machine import require_memory
from canter.sources.user_code import import_callable
from canter.training import Dataset, Envs


def agent_class(kind: Any) -> Any:
    """The kind of agent that an algorithm trains, which also knows what its ENV means."""
    if kind.Experience in (Envs, Dataset):
        return EnvAgent
    from canter.runs.agents.game import GameAgent
    from canter.runs.agents.team import TeamAgent
    from canter.runs.agents.text import PromptAgent
    from canter.training import Prompts, SelfPlay, Team

    agents = {Team: TeamAgent, SelfPlay: GameAgent, Prompts: PromptAgent}
    if kind.Experience not in agents:
        raise UsageError(f"{kind.__name__}.Experience must be one of Envs, Dataset, Team, SelfPlay, Prompts.")
    return agents[kind.Experience]


@plain_torch()
def load(run: str | os.PathLike[str], *, best: bool = False, network: Any = None) -> Agent:
    """The agent of a run folder. It needs neither the env nor a GPU, and unpickles nothing.

    Args:
        best: take the policy of the best evaluation, not the last one.
        network: the torso that `train` was given as an object. One named as `module:callable` is imported.
    """
    folder = RunFolder(run)
    config = folder.read_config()
    interface, weights = folder.read_policy(best)
    kind, settings = (
        algorithm_class(config.algorithm),
        with_network(config.changed(device="cpu").settings, network),
    )
    widths = [*getattr(settings, "hidden", ())]
    widths += [settings.memory_size] * 2 if getattr(settings, "recurrent", False) else []
    require_memory(
        4 * sum(a * b for a, b in itertools.pairwise(widths)), "hidden or memory_size in its config.toml"
    )
    with plain_torch():  # Again, since the network's module may have changed a default as it was imported.
        policy = agent_class(kind)._make_policy(kind, settings, interface)
    try:
        if weights is not None:
            policy.load_state_dict(weights)
    except RuntimeError as error:
        raise UsageError(
            f"{folder.policy_file(best)} does not fit the network of its config.toml. {error}"
        ) from None
    return agent_class(kind)(policy, folder, config)


@plain_torch()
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
    from canter.sources.envs.recording import new_dataset_folder
    from canter.sources.envs.video import checked_video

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
    with limited_threads(min(torch.get_num_threads(), usable_cores())):
        return agent._evaluate(
            lambda: origin._open_source(env, reward, env_args), episodes, seed, record, video_file
        )


def with_network(settings: Any, given: Any) -> Any:
    """`settings` whose `network` is the torso, or the maker of it, in place of its name."""
    recorded = getattr(settings, "network", None)
    if given is not None and recorded is None:
        raise UsageError("This run was trained without network=, so it cannot take one now.")
    if given is None and recorded == PYTHON_OBJECT:
        raise UsageError("This run was given its torso as a Python object. Pass that again, as network=.")
    if (network := recorded if given is None else given) is None:
        return settings
    return dataclasses.replace(
        settings, network=import_callable(network) if isinstance(network, str) else network
    )
