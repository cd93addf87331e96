"""Scores a policy on whole episodes."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from canter.collectors.flat import FlatCollector
from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.record import FlatPolicy, Record, to_array, to_tensor
from canter.core.seeding import derive_seed
from canter.envs import EnvBase, StepCounter, TransformedEnv
from canter.training.networks.policy import Policy
from canter.training.spaces.interface import Interface
from canter.training.spaces.prepared import Prepare

_MOST_ENVS = 25
_STEPS_PER_CHUNK = 20
# In an env with no known time limit, a deterministic policy could go round in circles for ever.
LONGEST_EPISODE = 10_000

_Ended = tuple[int, np.ndarray, int]  # An episode's row, its returns and its length.


def episode_returns(
    policy: Policy, source: Any, episodes: int, seed: int, recorder: Any = None
) -> list[float]:
    """The returns of `episodes` deterministic episodes in the real env of an `EnvSource`."""
    require_same_interface(policy.interface, source)
    with private_streams(seed), source.make_batch(min(episodes, _MOST_ENVS)) as base:
        watched = base if recorder is None else TransformedEnv(base, recorder, auto_unwrap=False)
        ended = ended_episodes(evaluation_env(watched, policy, source, seed), acting(policy))
        return fixed_shares(ended, base._batch_rows, episodes, source.has_time_limit, recorder)[:, 0].tolist()


def fixed_shares(
    ended: Iterator[_Ended], rows: int, episodes: int, has_time_limit: bool = False, recorder: Any = None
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
            cut_short += length == LONGEST_EPISODE and not has_time_limit
    if cut_short:
        warnings.warn(
            f"{cut_short} of {episodes} episodes were cut off after {LONGEST_EPISODE:,} steps.", stacklevel=3
        )
    return np.array([total for row in returns for total in row])


def evaluation_env(base: EnvBase, policy: Policy, source: Any, seed: int) -> EnvBase:
    """`base`, seeded, as the policy of `acting` sees it."""
    env = TransformedEnv(base, Prepare(policy.interface), auto_unwrap=False)
    if not source.has_time_limit:
        env.append_transform(StepCounter(LONGEST_EPISODE))
    if policy.actor.memory:
        env.append_transform(policy.actor.memory.make_tensordict_primer())
    env.set_seed(derive_seed(seed, "evaluation"))
    return env


def require_same_interface(interface: Interface, source: Any) -> None:
    theirs = source.interface
    shapes = [
        [(key, spec.shape) for key, spec in side.observation_codec.spec.leaves().items()]
        for side in (interface, theirs)
    ]
    if shapes[0] != shapes[1] or interface.features.shapes != theirs.features.shapes:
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


def acting(policy: Policy) -> FlatPolicy:
    """The deterministic policy, on arrays."""
    keys = [*policy.interface.features.keys, "action_mask", "recurrent_state"]

    def act(record: Record) -> Record:
        acted = policy.act({key: to_tensor(record[key]) for key in keys if key in record})
        return {key: to_array(value) for key, value in acted.items()}

    return act


def ended_episodes(
    env: EnvBase, act: FlatPolicy, rewards: Callable[[Record], Any] = lambda steps: steps["next", "reward"]
) -> Iterator[_Ended]:
    """Each episode, as it ends. `rewards` picks the `[rows, time, kinds]` that its returns sum."""
    collector, lengths = FlatCollector(env), np.zeros(env._batch_rows, int)
    totals = np.zeros((env._batch_rows, 1))
    while True:
        chunk = collector.collect(act, _STEPS_PER_CHUNK)
        for reward, done in zip(rewards(chunk).swapaxes(0, 1), chunk["next", "done"].T[0], strict=True):
            totals = totals + reward
            lengths += 1
            for row in done.nonzero()[0].tolist():
                yield row, totals[row].copy(), int(lengths[row])
                totals[row] = lengths[row] = 0
