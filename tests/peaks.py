"""How much memory a piece of work needs at once."""

import tracemalloc


def result_and_peak(work):
    """The lesser peak of two calls, since one may pay for an import or for Python's own tables growing."""
    peaks = []
    for _ in range(2):
        result = None  # It may map a file that the next call replaces, which Windows refuses.
        tracemalloc.start()
        try:
            result = work()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return result, min(peaks)
