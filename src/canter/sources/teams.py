"""A team in a PettingZoo env, as the ENV of a run."""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.record import Record
from canter.core.seeding import derive_seed
from canter.core.spaces import SpaceCodec
from canter.envs import EnvBase, ParallelEnv, PettingZooWrapper, SerialEnv, StepCounter
from canter.envs.adapters.petting_zoo import as_parallel
from canter.sources.base import PYTHON_CALLABLE, Env, Needs, Source, evaluated_in, summary
from canter.sources.envs import habits
from canter.sources.envs.evaluation import acting, cut_off, ended_episodes, fixed_shares
from canter.sources.instances import Maker, as_many_as_possible, require_room_to_evaluate, same_directory
from canter.sources.machine import needs_of_envs
from canter.sources.petting_zoo_ids import make_registered, registered_id
from canter.sources.reader import READER, Reader, reader_in
from canter.sources.trial import Trial
from canter.sources.user_code import import_callable, is_import_path, users_code
from canter.training.experience.team import Team, earned
from canter.training.networks.policy import TeamPolicy
from canter.training.spaces.description import describe
from canter.training.spaces.features import Features
from canter.training.spaces.roster import Group, Roster

_MOST_EVALUATION_ENVS = 10


class _TeamEnv(PettingZooWrapper):
    _index_observations = True  # As `Features` takes them.


class _MaskedTeamEnv(_TeamEnv):
    _masks_parts = True


class TeamSource(Source):
    judge: "TeamSource | None" = None  # The envs in which it evaluates, if those are others.

    def __init__(self, name: str, maker: Callable[..., Any], settings: Mapping[str, Any]) -> None:
        self.name, env_args = name, settings.get("env_args", {})
        if settings.get("frame_stack", 1) > 1:
            raise UsageError("--frame-stack is for a single agent. Stack a team's frames with --wrappers.")
        reader, use_mask = reader_in(settings), settings.get("action_mask", True)
        self._make = functools.partial(
            _make_env,
            f"Making {name}" + " with these --env-args" * bool(env_args),
            Maker(maker, env_args, settings.get("wrappers", ())),
            _MaskedTeamEnv if use_mask and reader.version > 1 else _TeamEnv,
            settings.get("share_params", True),
        )
        with private_streams(0), same_directory(), self._make() as env:
            if use_mask:
                reader.overlooks_mask(all(group.masked == group.offers_mask for group in env.groups))
            self.roster = self._read([Group.of(group, use_mask) for group in env.groups], env, reader)
            self._has_state, self._time_limit = _has_vector_state(env), habits.time_limit(env.unwrapped)
        self._has_images = any(group.interface.has_images for group in self.roster.groups)

    def _read(self, groups: list[Group], env: EnvBase, reader: Reader) -> Roster:
        reader.require_same_team({group.name: group.agents for group in groups})
        interfaces = [reader.of_group(index).read(group.interface) for index, group in enumerate(groups)]
        if reader.purpose == "start":
            trial = Trial(env, {(group.name,): each for group, each in zip(groups, interfaces, strict=True)})
            trial.before_training(self.name)
            for index, group in enumerate(groups) if reader.earlier is None else ():
                seen = {key: trial.largest[path] for key, path in group.keys.items() if path in trial.largest}
                interfaces[index] = interfaces[index].scaled_by(seen)
        return Roster(
            [replace(group, interface=each) for group, each in zip(groups, interfaces, strict=True)]
        )

    @property
    def preset_name(self) -> str:
        return re.sub(r"-v\d+$", "", self.name)

    def defaults(self, kind: Any) -> dict[str, Any]:
        interfaces = [group.interface for group in self.roster.groups]
        # A rare one-hot would be scaled far out of range.
        defaults: dict[str, Any] = (
            {"normalize_observations": False}
            if all(each.features.all_discrete for each in interfaces)
            else {}
        )
        for_images = {"hidden": (), "num_envs": 4, "epochs": 4, "lr": 5e-4, "critic": "independent"}
        return defaults | for_images if self._has_images else defaults

    def wants_gpu(self, settings: Any) -> bool:
        return self._has_images or bool(settings.network)

    def fitted(self, settings: Any) -> Any:
        if settings.max_entities:
            raise UsageError("--max-entities is for a Sequence space, which a team cannot observe.")
        if self._has_images and settings.critic == "central" and not self._has_state:
            raise UsageError(
                "A central critic reads the env's state() or the agents' vectors, and cannot read their images. "
                "Give the env a state() with a state_space of vectors, or use --critic independent."
            )
        return settings

    def needs(self, settings: Any) -> Needs:
        step = sum(len(group.agents) * (group.interface.features.nbytes + 16) for group in self.roster.groups)
        widths = [step // 4, *settings.hidden, 1]  # Of a central critic, which is the widest network.
        threads, memory = needs_of_envs(settings, widths, self._has_images, settings.num_envs)
        rollout = 6 * step * settings.num_envs * settings.rollout_steps
        return Needs(threads, [(rollout, "--num-envs or --rollout-steps"), *memory])

    def note(self, settings: Any) -> str:
        return f"Groups: {', '.join(f'{group.name} ({len(group.agents)})' for group in self.roster.groups)}."

    def reading(self) -> list[str]:
        return [f"Each agent of {group.name!r} {describe(group.interface)}." for group in self.roster.groups]

    def make_batch(self, rows: int, workers: int = 0, state: bool = False) -> EnvBase:
        make = functools.partial(self._make, state)
        return ParallelEnv(rows, make, num_processes=min(workers, rows)) if workers else SerialEnv(rows, make)

    def make_experience(self, settings: Any) -> Team:
        state = self._has_state and settings.critic == "central"
        batch = self.make_batch(settings.num_envs, settings.workers, state)
        require_room_to_evaluate((self.judge or self).make_batch, batch, settings)
        return Team(batch, self.roster, settings)

    def require_fit(self, roster: Roster) -> None:
        if roster != self.roster:
            raise UsageError(
                f"The agent plays {_described(roster)}, but {self.name} has {_described(self.roster)}."
            )

    def evaluate(self, policy: TeamPolicy, episodes: int, seed: int, explore: bool = False) -> dict[str, Any]:
        """An episode's return is the mean over all agents. With several groups, each has a figure too."""
        if self.judge:
            return self.judge.evaluate(policy, episodes, seed, explore)
        self.require_fit(policy.interface)
        groups, rows, longest = (
            self.roster.groups,
            min(episodes, _MOST_EVALUATION_ENVS),
            cut_off(self._time_limit),
        )
        with private_streams(seed), same_directory(), as_many_as_possible(self.make_batch, rows) as base:
            env = base.append_transform(StepCounter(longest))
            env.set_seed(derive_seed(seed, "evaluation"))
            returns = _returns(policy, env, episodes, longest, explore)
        result = summary(np.average(returns, 1, [len(group.agents) for group in groups]).tolist())
        own = zip(groups, returns.mean(0).tolist(), strict=True) if len(groups) > 1 else ()
        return result | {f"eval_return/{group.name}": mean for group, mean in own}


def open_source(env: Env, settings: Mapping[str, Any]) -> TeamSource:
    source = _named(env, settings)
    if other := evaluated_in(env, settings):
        reader = Reader("evaluate", earlier=source.roster.to_json())
        source.judge = _named(other[0], {**settings, "env_args": other[1], READER: reader})
        source.judge.require_fit(source.roster)
    return source


def _named(env: Env, settings: Mapping[str, Any]) -> TeamSource:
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


def _make_env(making: str, maker: Maker, kind: type[_TeamEnv], share: bool, state: bool = False) -> _TeamEnv:
    with users_code(making):
        env = as_parallel(maker())
        groups = None if share else {str(agent): [agent] for agent in env.possible_agents}
        return kind(env, state, groups, use_mask=True, done_on_any=False)


def _has_vector_state(env: _TeamEnv) -> bool:
    try:
        space, _ = env.state_space, env.state()
        return not Features(SpaceCodec(space, "state", True).spec.leaves()).image_scales
    except (AttributeError, NotImplementedError, UsageError):  # The last, for a space with no fixed shape.
        return False


def _described(roster: Roster) -> str:
    return "; ".join(
        f"{', '.join(group.agents)} observing {group.interface.observation_space['observation']} and acting in "  # type: ignore[index]
        f"{group.interface.action_space['action']}{' with a mask' * bool(group.interface.mask_key)}"  # type: ignore[index]
        for group in roster.groups
    )


def _returns(policy: TeamPolicy, env: EnvBase, episodes: int, longest: int, explore: bool) -> np.ndarray:
    """`[episodes, groups]`, each the mean over the group's agents."""
    groups, policies = policy.interface.groups, [acting(own, explore) for own in policy.groups]

    def act(step: Record) -> Record:
        actions: Record = {}
        for group, choose in zip(groups, policies, strict=True):
            actions |= group.env_actions(
                choose(group.features(step, step[group.name, "mask"].ravel()))["action"]
            )
        return actions

    def rewards(steps: Record) -> np.ndarray:
        return np.concatenate([earned(steps, group.name).mean(2) for group in groups], 2)

    counted = fixed_shares(ended_episodes(env, act, rewards), env._batch_rows, episodes, longest)
    return np.array([episode.returns for episode in counted])
