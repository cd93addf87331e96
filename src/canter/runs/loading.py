"""Loads a run's agent, and evaluates it."""

import dataclasses
import functools
import itertools
import os
import statistics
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
from canter.runs.given import Given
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
    interface, weights, frames = folder.read_policy(best)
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
    if critics := folder.read_critics(best, frames):
        policy._critics = critics
    agent = agent_class(kind)(policy, folder, config)
    agent._frames, agent._given, summary = frames, Given(network=network), folder.read_summary()
    agent.summary = summary if summary.get("frames") == frames else {}
    return agent


@plain_torch()
def evaluate(
    run: Agent | str | os.PathLike[str],
    *,
    episodes: int = 100,
    seed: int = 0,
    env: Env | None = None,
    env_args: Mapping[str, Any] | None = None,
    stochastic: bool = False,
    best: bool = False,
    network: Any = None,
    reward: Any = None,
    wrappers: Any = None,
    record: str | None = None,
    video: str | os.PathLike[str] | None = None,
) -> Mapping[str, Any]:
    """The mean `return` of episodes in the real env, its `std`, the count of `episodes`, and any figures of `info`.

    For a folder of seeds they are those of all episodes together, and `runs` has each seed's own.

    Args:
        run: an agent, or a run folder, which `best` and `network` are for as in `load`.
        env: another env with the same spaces; needed again if the run was given a callable. By default it is the
            run's `eval_env`, or else the env that it trained in.
        env_args: arguments for the env, which go over those of the run.
        stochastic: draw actions as in training. Otherwise they are deterministic.
        wrappers: in place of the run's; needed again if it was given objects that have no name.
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
    given = Given(env=env, reward=reward, wrappers=wrappers)

    def of_one(one: Any) -> dict[str, Any]:
        is_agent = isinstance(one, Agent)
        if is_agent and best:
            agent = load(
                one._folder.path, best=True, network=one._given.network if network is None else network
            )
        else:
            agent = one if is_agent else load(one, best=best, network=network)
        open_source = functools.partial((one if is_agent else agent)._open_source, given, env_args)
        with limited_threads(min(torch.get_num_threads(), usable_cores())):
            return agent._evaluate(open_source, episodes, seed, stochastic, record, video_file)

    seeds = [] if isinstance(run, Agent) else [each.path for each in RunFolder(run).runs()]
    if not seeds or seeds == [RunFolder(run).path]:  # type: ignore[arg-type]
        return of_one(run)
    if record is not None or video is not None:
        raise UsageError(f"--video and --record take one run. Name one, such as {seeds[0]}.")
    return _pooled([{"run": str(path), **of_one(path)} for path in seeds])


def _pooled(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Each has played equally many episodes."""
    names = dict.fromkeys(name for run in runs for name in run if name != "run")
    if "success_rate" in names:  # An env may speak of success only where there is some.
        runs = [run | {"success_rate": run.get("success_rate", 0.0)} for run in runs]
    means = {name: statistics.fmean(run[name] for run in runs if name in run) for name in names}
    variance = statistics.fmean(run["std"] ** 2 + (run["return"] - means["return"]) ** 2 for run in runs)
    return means | {"std": variance**0.5, "episodes": sum(run["episodes"] for run in runs), "runs": runs}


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
