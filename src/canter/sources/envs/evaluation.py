"""Scores a policy on whole episodes."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box

from canter.collectors.flat import FlatCollector
from canter.core.arrays import to_host
from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.record import FlatPolicy, Record
from canter.core.seeding import derive_seed
from canter.core.spaces import walk_space
from canter.core.transfers import upload
from canter.envs import EnvBase, StepCounter, TransformedEnv
from canter.sources.base import summary
from canter.sources.instances import as_many_as_possible, same_directory
from canter.training.experience.infos import InfoLog
from canter.training.networks.policy import Policy
from canter.training.spaces.interface import Interface
from canter.training.spaces.prepared import Prepare

_MOST_ENVS = 25
_STEPS_PER_CHUNK = 20
_STEPS_TO_GATHER_STATISTICS = 1000
# In an env with no known time limit, a deterministic policy could go round in circles for ever.
LONGEST_EPISODE = 10_000


class Ended(NamedTuple):
    row: int
    returns: np.ndarray
    length: int
    info: dict[str, float]


def evaluation(
    policy: Policy, source: Any, episodes: int, seed: int, explore: bool = False, recorder: Any = None
) -> dict[str, Any]:
    """The `summary` of that many episodes in the envs of an `EnvSource`, and the figures of their infos."""
    require_same_interface(policy.interface, source)
    rows = min(episodes, _MOST_ENVS)
    with private_streams(seed), same_directory(), as_many_as_possible(source.make_batch, rows) as base:
        gather_statistics(base, policy, source, seed)
        watched = base if recorder is None else TransformedEnv(base, recorder, auto_unwrap=False)
        ended = ended_episodes(evaluation_env(watched, policy, source, seed), acting(policy, explore))
        counted = fixed_shares(ended, base._batch_rows, episodes, cut_off(source.time_limit), recorder)
    (infos := InfoLog()).add(episode.info for episode in counted)
    return summary([float(episode.returns[0]) for episode in counted]) | infos.drain()


def fixed_shares(
    ended: Iterator[Ended], rows: int, episodes: int, longest: int, recorder: Any = None
) -> list[Ended]:
    """That many episodes, of which each of the `rows` envs plays a share fixed beforehand.

    Taking the first ones to end would favour short episodes. A `Recorder` is told whether each one counts.
    """
    kept: list[list[Ended]] = [[] for _ in range(rows)]
    missing, cut_short = episodes, 0
    while missing:
        row, _, length, _ = episode = next(ended)
        counts = len(kept[row]) < (episodes + row) // rows
        if recorder is not None:
            recorder.close_episode(row, keep=counts)
        if counts:
            kept[row].append(episode)
            missing -= 1
            cut_short += length == longest
    if cut_short:
        warnings.warn(
            f"{cut_short} of {episodes} episodes were cut off after {longest:,} steps. "
            "If they are meant to be longer, wrap the env in a TimeLimit.",
            stacklevel=3,
        )
    return [episode for row in kept for episode in row]


def cut_off(time_limit: int) -> int:
    """The length at which an episode is ended for the env, which is past any limit of its own."""
    return max(LONGEST_EPISODE, time_limit + 1)


def gather_statistics(base: EnvBase, policy: Policy, source: Any, seed: int) -> None:
    """An env that normalises its own observations starts with no statistics, so it plays uncounted steps first."""
    if source.normalizes_itself:
        collector = collector_of(evaluation_env(base, policy, source, derive_seed(seed, "statistics")))
        for _ in range(_STEPS_TO_GATHER_STATISTICS // _STEPS_PER_CHUNK):
            collector.collect(acting(policy), _STEPS_PER_CHUNK)


def evaluation_env(base: EnvBase, policy: Policy, source: Any, seed: int) -> EnvBase:
    """`base`, seeded, as the policy of `acting` sees it."""
    env = TransformedEnv(base, Prepare(_with_room_of(policy.interface, source)), auto_unwrap=False)
    if not policy.interface.atari:
        env.append_transform(StepCounter(cut_off(source.time_limit)))
    if policy.actor.memory:
        env.append_transform(policy.actor.memory.make_tensordict_primer())
    env.set_seed(derive_seed(seed, "evaluation"))
    return env


def require_same_interface(interface: Interface, source: Any) -> None:
    """Bounds of observations may differ, as they do where an env is made larger. What a value means may not."""
    require_same_observations(interface, source)
    theirs = source.interface
    fits = interface.action_space == theirs.action_space or _lies_within(interface, theirs)
    if not fits or interface.mask_key != theirs.mask_key:
        masks = [" with a mask" * bool(side.mask_key) for side in (interface, theirs)]
        raise UsageError(
            f"The agent acts in {interface.action_space}{masks[0]}, "
            f"but {source.name} takes {theirs.action_space}{masks[1]}."
        )


def require_same_observations(interface: Interface, source: Any) -> None:
    if interface.frame_stack != source.interface.frame_stack:
        raise UsageError(f"The saved agent has --frame-stack {interface.frame_stack}. Leave the flag out.")
    if _outline(_with_room_of(interface, source)) != _outline(source.interface):
        raise UsageError(
            f"The agent observes {interface.observation_space}, "
            f"but {source.name} gives {source.interface.observation_space}."
        )


def _lies_within(interface: Interface, theirs: Interface) -> bool:
    """Whether actions that were read off a table are some of the env's."""
    own: Any = interface.action_space
    wider: Any = theirs.action_space
    if not interface.from_data or type(own) is not type(wider) or own.shape != wider.shape:
        return False
    if isinstance(own, Box):
        return wider.dtype.kind == "f" and bool(((own.low >= wider.low) & (own.high <= wider.high)).all())
    has_room = np.less_equal(interface.actions.counts, theirs.actions.counts).all()
    return bool(has_room and np.array_equal(own.start, wider.start) and not interface.mask_key)


def _with_room_of(interface: Interface, source: Any) -> Interface:
    capacity = source.interface.capacity
    return interface if interface.capacity == capacity else replace(interface, capacity=capacity)


def _outline(interface: Interface) -> list[Any]:
    leaves = [leaf for _, leaf in walk_space(interface.padding.space)]
    return [
        [(key, spec.shape) for key, spec in interface.observation_codec.spec.leaves().items()],
        [np.ravel(getattr(leaf, "start", ())).tolist() for leaf in leaves],
        {key: counts.tolist() for key, counts in interface.features.choices.items()},
        interface.features.shapes,
        [interface.observation_codec.spec[key].dtype.is_floating_point for key in interface.features.images],
    ]


def collector_of(env: EnvBase) -> FlatCollector:
    """For the policy of `acting`."""
    return FlatCollector(env, env._expects_autograd())


def acting(policy: Policy, explore: bool = False) -> FlatPolicy:
    """The policy on arrays. It explores by torch's global generator."""
    keys = [*policy.interface.features.keys, "action_mask", "recurrent_state", "noise"]
    device = policy.mean.device

    @torch.no_grad()
    def act(record: Record) -> Record:
        acted = policy.act(upload({key: record[key] for key in keys if key in record}, device), explore)
        return {key: to_host(value) for key, value in acted.items()}

    return act


def ended_episodes(
    env: EnvBase, act: FlatPolicy, rewards: Callable[[Record], Any] = lambda steps: steps["next", "reward"]
) -> Iterator[Ended]:
    """Each episode, as it ends. `rewards` picks the `[rows, time, kinds]` that its returns sum."""
    collector, lengths = collector_of(env), np.zeros(env._batch_rows, int)
    totals = np.zeros((env._batch_rows, 1))
    env._visit("_ended_infos")  # The first call has them kept.
    while True:
        chunk = collector.collect(act, _STEPS_PER_CHUNK)
        infos, ends = env._visit("_ended_infos"), chunk["next", "done"].sum((1, 2))
        for reward, done in zip(rewards(chunk).swapaxes(0, 1), chunk["next", "done"].T[0], strict=True):
            totals = totals + reward
            lengths += 1
            for row in done.nonzero()[0].tolist():
                # An episode that was cut off for the env has no info. It is long, so it is the chunk's first.
                info, ends[row] = infos[row].pop(0) if len(infos[row]) >= ends[row] else {}, ends[row] - 1
                yield Ended(row, totals[row].copy(), int(lengths[row]), info)
                totals[row] = lengths[row] = 0
