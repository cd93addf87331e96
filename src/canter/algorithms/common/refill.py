"""Collecting a few steps at a time, where making new arrays for them would cost more than the steps."""

from collections.abc import Iterable

from canter.collectors.flat import FlatCollector
from canter.core.arrays import any_true
from canter.core.record import FlatPolicy, Key, Record


class Refill:
    """`FlatCollector.collect` for a policy without state or gradients, into the `keys` of an earlier batch."""

    def __init__(self, collector: FlatCollector, batch: Record, keys: Iterable[Key]) -> None:
        self._collector = collector
        self._batch = batch = {key: batch[key] for key in keys}
        self._places = [
            (
                [(key, array[:, time]) for key, array in batch.items() if isinstance(key, str)],
                [(key[1], array[:, time]) for key, array in batch.items() if not isinstance(key, str)],
            )
            for time in range(batch["next", "done"].shape[1])
        ]

    def __call__(self, policy: FlatPolicy) -> Record:
        env, state = self._collector.env, self._collector.state
        for before, after in self._places:
            if any_true(state["done"]):
                env._restart_ended(state)
            state.update(policy(state))
            for key, place in before:
                place[...] = state[key]
            state.update(env._step_rows(state))
            for key, place in after:
                place[...] = state[key]
            del state["reward"]
        return self._batch.copy()
