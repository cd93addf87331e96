import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from canter.core.scan import backward_scan


def slow_scan(a, b, stop, axis, at_stop):
    a, b, stop, at_stop = (np.moveaxis(np.broadcast_to(x, a.shape), axis, 0) for x in (a, b, stop, at_stop))
    y = at_stop.copy()
    for t in reversed(range(len(a) - 1)):
        y[t] = np.where(stop[t], at_stop[t], a[t] + b[t] * y[t + 1])
    return np.moveaxis(y, 0, axis)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=4), st.integers(-4, 3), st.booleans(), st.booleans())
def test_both_paths_equal_a_loop(shape, axis, scalar_factor, own_stop_value):
    axis = axis % len(shape) - (len(shape) if axis < 0 else 0)
    rng = np.random.default_rng(0)
    a, stop = rng.normal(size=shape[::-1]).T, rng.random(shape) < 0.2
    b = 0.9 if scalar_factor else rng.random(shape)
    at_stop = rng.normal(size=shape) if own_stop_value else None
    expected = slow_scan(a, b, stop, axis, a if at_stop is None else at_stop)
    np.testing.assert_allclose(backward_scan(a, b, stop, axis, at_stop), expected)
    tensors = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in (a, b, stop, axis, at_stop)]
    np.testing.assert_allclose(backward_scan(*tensors), expected)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_nan_does_not_cross_a_stop(array):
    a, b = array([1.0, 2.0, np.nan, 1.0]), array([0.5, 0.5, np.nan, 0.5])
    y = backward_scan(a, b, array([False, True, False, False]), 0)
    np.testing.assert_array_equal(y, [2, 2, np.nan, 1])


def test_gradients_equal_finite_differences():
    a, b, at_stop = (torch.rand(2, 7, dtype=torch.float64, requires_grad=True) for _ in range(3))
    stop = torch.rand(2, 7) < 0.2
    assert torch.autograd.gradcheck(lambda a, b, end: backward_scan(a, b, stop, 1, end), (a, b, at_stop))
