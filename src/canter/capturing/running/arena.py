"""Lays temporary buffers out in one block. Memory that was just given up is used again, while it is in the cache."""

import bisect
from collections.abc import Collection, Mapping, Sequence

_ALIGNMENT = 64


def place(sizes: Mapping[int, int], uses: Sequence[Collection[int]]) -> tuple[dict[int, int], int]:
    """The start of each buffer in `sizes` that some step uses, and the size of the whole."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    starts: dict[int, int] = {}
    taken: list[tuple[int, int, int]] = []  # Start, end and last use, in the order of memory.
    whole = 0
    for step, buffers in enumerate(uses):
        for buffer in sorted(buffers):
            if buffer in sizes and buffer not in starts:
                size, start = -(-sizes[buffer] // _ALIGNMENT) * _ALIGNMENT, 0
                for low, high, _ in taken:
                    if low - start >= size:
                        break
                    start = high
                bisect.insort(taken, (start, start + size, last_use[buffer]))
                starts[buffer], whole = start, max(whole, start + size)
        taken = [block for block in taken if block[2] > step]
    return starts, whole
