"""The source and the agent of a team in a PettingZoo env."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from canter.algorithms.common.env_algorithm import EnvAlgorithm, bytes_per_step
from canter.algorithms.common.features import Features
from canter.algorithms.common.team import AGENT, Group, Roster, TeamPolicy
from canter.algorithms.common.team_task import TeamTask, earned
from canter.algorithms.mappo import MAPPOSettings
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.core.seeding import derive_seed
from canter.envs import EnvBase, ParallelEnv, PettingZooWrapper, SerialEnv, StepCounter
from canter.envs.adapters.agent_groups import MASK
from canter.envs.adapters.petting_zoo import as_parallel
from canter.envs.adapters.spaces import SpaceCodec
from canter.fused.threads import thread_count, usable_cores
from canter.runs.agent import Agent, Env
from canter.runs.config import RunConfig
from canter.runs.envs.agent import EnvAgent
from canter.runs.envs.evaluation import LONGEST_EPISODE, acting, ended_episodes, fixed_shares
from canter.runs.families.petting_zoo_ids import make_registered, registered_id
from canter.runs.folder import RunFolder
from canter.runs.imports import import_callable, is_import_path, users_code
from canter.runs.machine import least_env_memory, placed, require_memory
from canter.runs.source import PYTHON_CALLABLE, Source, summary
from canter.runs.streams import private_streams

_MOST_EVALUATION_ENVS = 10
_BYTES_PER_WEIGHT = 64  # Two networks, each with gradients, two moments and copies.


class _TeamEnv(PettingZooWrapper):
    _index_observations = True  # As `Features` takes them.


class TeamSource(Source):
    def __init__(self, name: str, maker: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self.name = name
        self._make = functools.partial(
            _make_env, name, maker, dict(settings.get("env_args", {})), settings.get("share_params", True)
        )
        with self._make() as env:
            self.roster = Roster([Group.of(group, settings.get("action_mask", True)) for group in env.groups])
            self._has_state = _has_vector_state(env)

    @property
    def preset_name(self) -> str:
        return re.sub(r"-v\d+$", "", self.name)

    def plan(
        self, algorithm: str, chosen: Mapping[str, Any], given: Mapping[str, Any]
    ) -> tuple[Any, list[str]]:
        groups, defaults = self.roster.groups, dict[str, Any]()
        features = [group.interface.features for group in groups]
        images = any(each.image_scales for each in features)
        if all(each.all_discrete for each in features):  # A rare one-hot would be scaled far out of range.
            defaults["normalize_observations"] = False
        if images:
            defaults |= {"hidden": (), "num_envs": 4, "epochs": 4, "lr": 5e-4, "critic": "independent"}
        settings: Any = MAPPOSettings(**defaults | dict(chosen))
        if images and settings.critic == "central" and not self._has_state:
            raise UsageError(
                "A central critic reads the env's state() or the agents' vectors, and cannot read their images. "
                "Give the env a state() with a state_space of vectors, or use --critic independent."
            )
        obstacles = (EnvAlgorithm.why_not_fused(settings, group.interface) for group in groups)
        settings, notes = placed(settings, next(filter(None, obstacles), None))

        step = sum(len(group.agents) * (bytes_per_step(group.interface) + 16) for group in groups)
        widths = [step // 4, *settings.hidden, 1]  # Of a central critic, which is the widest network.
        require_memory(_BYTES_PER_WEIGHT * len(groups) * int(np.dot(widths[:-1], widths[1:])), "--hidden")
        require_memory(6 * step * settings.num_envs * settings.rollout_steps, "--num-envs or --rollout-steps")
        require_memory(least_env_memory(settings.num_envs, settings), "--num-envs or --workers")
        threads = settings.threads or (
            usable_cores() if images else thread_count(widths, settings.minibatch_size)
        )
        named = ", ".join(f"{group.name} ({len(group.agents)})" for group in groups)
        return dataclasses.replace(settings, threads=threads), [f"Groups: {named}.", *notes]

    def make_batch(self, rows: int, workers: int = 0, state: bool = False) -> EnvBase:
        make = functools.partial(self._make, state)
        return ParallelEnv(rows, make, num_processes=min(workers, rows)) if workers else SerialEnv(rows, make)

    def make_task(self, settings: Any) -> TeamTask:
        state = self._has_state and settings.critic == "central"
        return TeamTask(self.make_batch(settings.num_envs, settings.workers, state), self.roster, settings)

    def evaluate(self, policy: TeamPolicy, episodes: int, seed: int) -> dict[str, Any]:
        """An episode's return is the mean over all agents. With several groups, each has a figure too."""
        if policy.interface != self.roster:
            raise UsageError(
                f"The agent plays {_described(policy.interface)}, but {self.name} has {_described(self.roster)}."
            )
        groups = self.roster.groups
        with private_streams(seed), self.make_batch(min(episodes, _MOST_EVALUATION_ENVS)) as base:
            env = base.append_transform(StepCounter(LONGEST_EPISODE))
            env.set_seed(derive_seed(seed, "evaluation"))
            returns = _returns(policy, env, episodes)
        result = summary(np.average(returns, 1, [len(group.agents) for group in groups]).tolist())
        own = zip(groups, returns.mean(0).tolist(), strict=True) if len(groups) > 1 else ()
        return result | {f"eval_return/{group.name}": mean for group, mean in own}


class TeamAgent(Agent):
    _remedy = " Call agent.act({agent: observation})."

    def __init__(self, policy: TeamPolicy, folder: RunFolder, config: RunConfig) -> None:
        super().__init__(policy, folder, config)
        self._players = {
            name: (EnvAgent(own, folder, config), slot)
            for group, own in zip(policy.interface.groups, policy.groups, strict=True)
            for slot, name in enumerate(group.agents)
        }

    def act(self, observation: Any, *, mask: Any = None, deterministic: bool = True) -> Any:
        """`{agent: action}` for `{agent: observation}`. `mask` is `{agent: legal}`, unless the observations hold it."""
        if not isinstance(observation, Mapping) or not isinstance(mask, Mapping | None):
            raise UsageError("A team takes dicts by agent. Of env.reset(), pass the observations alone.")
        actions = {}
        for name, own in observation.items():
            if str(name) not in self._players:
                raise UsageError(f"There is no agent {name!r}. The agents are {', '.join(self._players)}.")
            (player, slot), legal = self._players[str(name)], (mask or {}).get(name)
            if (
                legal is None
                and player.policy.interface.mask_key
                and isinstance(own, Mapping)
                and MASK in own
            ):
                # A last observation may allow nothing.
                legal = np.asarray(own[MASK], bool) | ~np.any(own[MASK])
            try:
                acted = player.act({"observation": own, AGENT: slot}, mask=legal, deterministic=deterministic)
            except UsageError as error:
                raise UsageError(f"For {name!r}: {error}") from None
            actions[name] = acted["action"]
        return actions


make_agent = TeamAgent


def open_source(env: Env, settings: Mapping[str, Any]) -> TeamSource:
    if callable(env):
        return TeamSource(PYTHON_CALLABLE, env, settings)
    if env == PYTHON_CALLABLE:
        raise UsageError("This run was given its env as a Python callable. Pass that again, as env=.")
    if isinstance(env, str) and env.startswith("pettingzoo:"):
        env_id = registered_id(env.removeprefix("pettingzoo:"))
        return TeamSource(f"pettingzoo:{env_id}", functools.partial(make_registered, env_id), settings)
    if isinstance(env, str) and is_import_path(env):
        return TeamSource(env, import_callable(env), settings)
    raise UsageError(
        "mappo takes pettingzoo:ID, such as pettingzoo:simple_spread, or a module:callable or function that "
        f"makes a PettingZoo parallel env: got {env}. For a single agent, use ppo."
    )


def _make_env(name: str, maker: Any, env_args: dict[str, Any], share: bool, state: bool = False) -> _TeamEnv:
    with users_code(f"Making {name}" + " with these --env-args" * bool(env_args)):
        env = as_parallel(maker(**env_args))
        groups = None if share else {str(agent): [agent] for agent in env.possible_agents}
        return _TeamEnv(env, state, groups, use_mask=True, done_on_any=False)


def _has_vector_state(env: _TeamEnv) -> bool:
    try:
        space, _ = env.state_space, env.state()
        return not Features(SpaceCodec(space, "state", True).spec.leaves(), None).image_scales
    except (AttributeError, NotImplementedError, UsageError):  # The last, for a space with no fixed shape.
        return False


def _described(roster: Roster) -> str:
    return "; ".join(
        f"{', '.join(group.agents)} observing {group.interface.observation_space['observation']} and acting in "  # type: ignore[index]
        f"{group.interface.action_space['action']}{' with a mask' * bool(group.interface.mask_key)}"  # type: ignore[index]
        for group in roster.groups
    )


def _returns(policy: TeamPolicy, env: EnvBase, episodes: int) -> np.ndarray:
    """`[episodes, groups]`, each the mean over the group's agents."""
    groups, policies = policy.interface.groups, [acting(own) for own in policy.groups]

    def act(step: Record) -> Record:
        actions: Record = {}
        for group, choose in zip(groups, policies, strict=True):
            actions |= group.env_actions(
                choose(group.features(step, step[group.name, "mask"].ravel()))["action"]
            )
        return actions

    def rewards(steps: Record) -> np.ndarray:
        return np.concatenate([earned(steps, group.name).mean(2) for group in groups], 2)

    return fixed_shares(ended_episodes(env, act, rewards), env._batch_rows, episodes)
