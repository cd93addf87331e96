"""Scores a policy on whole episodes."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from canter.collectors.flat import FlatCollector
from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.record import FlatPolicy, Record, to_array, to_tensor
from canter.core.seeding import derive_seed
from canter.core.spaces import walk_space
from canter.envs import EnvBase, StepCounter, TransformedEnv
from canter.sources.instances import as_many_as_possible, same_directory
from canter.training.networks.policy import Policy
from canter.training.spaces.interface import Interface
from canter.training.spaces.prepared import Prepare

_MOST_ENVS = 25
_STEPS_PER_CHUNK = 20
_STEPS_TO_GATHER_STATISTICS = 1000
# In an env with no known time limit, a deterministic policy could go round in circles for ever.
LONGEST_EPISODE = 10_000

_Ended = tuple[int, np.ndarray, int]  # An episode's row, its returns and its length.


def episode_returns(
    policy: Policy, source: Any, episodes: int, seed: int, recorder: Any = None
) -> list[float]:
    """The returns of `episodes` deterministic episodes in the real env of an `EnvSource`."""
    require_same_interface(policy.interface, source)
    rows = min(episodes, _MOST_ENVS)
    with private_streams(seed), same_directory(), as_many_as_possible(source.make_batch, rows) as base:
        gather_statistics(base, policy, source, seed)
        watched = base if recorder is None else TransformedEnv(base, recorder, auto_unwrap=False)
        ended = ended_episodes(evaluation_env(watched, policy, source, seed), acting(policy))
        return fixed_shares(ended, base._batch_rows, episodes, cut_off(source.time_limit), recorder)[
            :, 0
        ].tolist()


def fixed_shares(
    ended: Iterator[_Ended], rows: int, episodes: int, longest: int, recorder: Any = None
) -> np.ndarray:
    """The returns of that many episodes, of which each of the `rows` envs plays a share fixed beforehand.

    Taking the first ones to end would favour short episodes. A `Recorder` is told whether each one counts.
    """
    returns: list[list[np.ndarray]] = [[] for _ in range(rows)]
    missing, cut_short = episodes, 0
    while missing:
        row, total, length = next(ended)
        counts = len(returns[row]) < (episodes + row) // rows
        if recorder is not None:
            recorder.close_episode(row, keep=counts)
        if counts:
            returns[row].append(total)
            missing -= 1
            cut_short += length == longest
    if cut_short:
        warnings.warn(
            f"{cut_short} of {episodes} episodes were cut off after {longest:,} steps. "
            "If they are meant to be longer, wrap the env in a TimeLimit.",
            stacklevel=3,
        )
    return np.array([total for row in returns for total in row])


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
    interface, theirs = _with_room_of(interface, source), source.interface
    if _outline(interface) != _outline(theirs):
        raise UsageError(
            f"The agent observes {interface.observation_space}, "
            f"but {source.name} gives {theirs.observation_space}."
        )
    if interface.action_space != theirs.action_space or interface.mask_key != theirs.mask_key:
        masks = [" with a mask" * bool(side.mask_key) for side in (interface, theirs)]
        raise UsageError(
            f"The agent acts in {interface.action_space}{masks[0]}, "
            f"but {source.name} takes {theirs.action_space}{masks[1]}."
        )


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


def acting(policy: Policy) -> FlatPolicy:
    """The deterministic policy, on arrays."""
    keys = [*policy.interface.features.keys, "action_mask", "recurrent_state"]

    @torch.no_grad()
    def act(record: Record) -> Record:
        acted = policy.act({key: to_tensor(record[key]) for key in keys if key in record})
        return {key: to_array(value) for key, value in acted.items()}

    return act


def ended_episodes(
    env: EnvBase, act: FlatPolicy, rewards: Callable[[Record], Any] = lambda steps: steps["next", "reward"]
) -> Iterator[_Ended]:
    """Each episode, as it ends. `rewards` picks the `[rows, time, kinds]` that its returns sum."""
    collector, lengths = collector_of(env), np.zeros(env._batch_rows, int)
    totals = np.zeros((env._batch_rows, 1))
    while True:
        chunk = collector.collect(act, _STEPS_PER_CHUNK)
        for reward, done in zip(rewards(chunk).swapaxes(0, 1), chunk["next", "done"].T[0], strict=True):
            totals = totals + reward
            lengths += 1
            for row in done.nonzero()[0].tolist():
                yield row, totals[row].copy(), int(lengths[row])
                totals[row] = lengths[row] = 0
