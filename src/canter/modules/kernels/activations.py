"""What a dense layer does beside its product: the bias and the activation."""

import numpy as np

from canter.core.jit import vector_kernel

IDENTITY, TANH, RELU = 0, 1, 2

_ZERO, _ONE, _NO_FLOOR = np.float32(0), np.float32(1), np.float32(-np.inf)

# tanh(x) = x P(x²) / Q(x²), a minimax fit on [-9, 9]. Unlike libm's tanh it vectorises.
_LIMIT = np.float32(9)
_P1, _P2, _P3, _P4 = np.array([0.133839804, 0.0034989962, 2.06612647e-05, 1.3419825e-08], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array([0.467173019, 0.0258902068, 0.000329103858, 7.8047306e-07], np.float32)


@vector_kernel
def activate(out: np.ndarray, bias: np.ndarray, activation: int) -> None:
    """out = activation(out + bias), on [rows, width]. The comparisons are written so that NaN passes."""
    rows, width = out.shape
    floor = _ZERO if activation == RELU else _NO_FLOOR
    for i in range(rows):
        for j in range(width):
            x = out[i, j] + bias[j]
            out[i, j] = floor if x < floor else x
    if activation != TANH:
        return
    # One long loop, because a row is too short to fill the pipeline.
    flat = out.reshape(-1)
    for i in range(len(flat)):
        x = flat[i]
        x = _LIMIT if x > _LIMIT else x
        x = -_LIMIT if x < -_LIMIT else x
        s = x * x
        p = _ONE + s * (_P1 + s * (_P2 + s * (_P3 + s * _P4)))
        q = _ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4)))
        y = x * p / q
        y = _ONE if y > _ONE else y
        flat[i] = -_ONE if y < -_ONE else y


@vector_kernel
def dense_row(
    x: np.ndarray, transposed: np.ndarray, bias: np.ndarray, activation: int, out: np.ndarray
) -> None:
    """A whole layer on a single row, whose product takes less time than a call of BLAS."""
    for j in range(transposed.shape[1]):
        total = _ZERO
        for k in range(transposed.shape[0]):
            total += x[0, k] * transposed[k, j]
        out[0, j] = total
    activate(out, bias, activation)
