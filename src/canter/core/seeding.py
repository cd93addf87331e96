"""Independent random streams from one seed."""

import operator

import numpy as np

from canter.core.errors import UsageError


def checked_seed(seed: int) -> int:
    """`seed` as a plain int, which is all that Gymnasium accepts."""
    if operator.index(seed) < 0:
        raise UsageError(f"A seed cannot be negative: got {seed}.")
    return operator.index(seed)


def derive_seed(seed: int, purpose: str) -> int:
    """A seed whose stream is unrelated to that of `seed`, of `seed + 1`, and of any other purpose."""
    sequence = np.random.SeedSequence(checked_seed(seed), spawn_key=tuple(purpose.encode()))
    return int(sequence.generate_state(1)[0] >> 1)  # 31 bits fit every simulator's seed.
