"""What LSTM and GRU cells do beside their products, for one time step `t`, and its derivatives.

Arrays are float32 and hold all steps. `before` and `after` [parts, T, rows, H] are the state on either
side of each step, h first. `gates` [T, rows, G·H] arrives holding h·Wᵀ and is left holding what the
backward pass needs. A row continues from step t − 1 unless `restart[t, row]`.
"""

import numpy as np

from canter.core.jit import vector_kernel

_HALF, _ONE, _LIMIT = np.float32(0.5), np.float32(1), np.float32(9)

# tanh(x) = x P(x²) / Q(x²) to 1e-6 on [−9, 9]. Unlike libm's tanh it vectorises.
_P1, _P2, _P3, _P4 = np.array([0.133839804, 0.0034989962, 2.06612647e-05, 1.3419825e-08], np.float32)
_Q1, _Q2, _Q3, _Q4 = np.array([0.467173019, 0.0258902068, 0.000329103858, 7.8047306e-07], np.float32)


@vector_kernel
def _tanh(x: np.float32) -> np.float32:
    """The comparisons are written so that NaN passes."""
    x = _LIMIT if x > _LIMIT else x
    x = -_LIMIT if x < -_LIMIT else x
    s = x * x
    p = _ONE + s * (_P1 + s * (_P2 + s * (_P3 + s * _P4)))
    q = _ONE + s * (_Q1 + s * (_Q2 + s * (_Q3 + s * _Q4)))
    y = x * p / q
    y = _ONE if y > _ONE else y
    return -_ONE if y < -_ONE else y


@vector_kernel
def _sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * _tanh(_HALF * x)


@vector_kernel
def _carry_forward(t: int, restart: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    parts, steps, rows, width = after.shape
    for row in range(rows if t + 1 < steps else 0):
        if not restart[t + 1, row]:
            for part in range(parts):
                for j in range(width):
                    before[part, t + 1, row, j] = after[part, t, row, j]


@vector_kernel
def _carry_backward(t: int, restart: np.ndarray, d_before: np.ndarray, d_after: np.ndarray) -> None:
    parts, steps, rows, width = d_after.shape
    for row in range(rows if t + 1 < steps else 0):
        if not restart[t + 1, row]:
            for part in range(parts):
                for j in range(width):
                    d_after[part, t, row, j] += d_before[part, t + 1, row, j]


@vector_kernel
def lstm_forward(
    t: int,
    restart: np.ndarray,
    projected: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
) -> None:
    """c' = f c + i g and h' = o tanh c'. `gates` is left holding i, f, g and o."""
    n = after.shape[-1]
    for row in range(after.shape[2]):
        a, x = gates[t, row], projected[t, row]
        i, f, g, o = a[:n], a[n : 2 * n], a[2 * n : 3 * n], a[3 * n :]
        old_c, h, c = before[1, t, row], after[0, t, row], after[1, t, row]
        for j in range(4 * n):
            a[j] += x[j] + bias[j]
        for j in range(2 * n):
            a[j] = _sigmoid(a[j])
        for j in range(n):
            g[j] = _tanh(g[j])
        for j in range(n):
            o[j] = _sigmoid(o[j])
        for j in range(n):
            c[j] = f[j] * old_c[j] + i[j] * g[j]
        for j in range(n):
            h[j] = o[j] * _tanh(c[j])
    _carry_forward(t, restart, before, after)


@vector_kernel
def lstm_backward(
    t: int,
    restart: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
    d_gates: np.ndarray,
    d_before: np.ndarray,
    d_after: np.ndarray,
) -> None:
    """Fills `d_gates[t]`, and `d_before[:, t]` but for what flows through the product."""
    _carry_backward(t, restart, d_before, d_after)
    n = after.shape[-1]
    for row in range(after.shape[2]):
        a, d = gates[t, row], d_gates[t, row]
        i, f, g, o = a[:n], a[n : 2 * n], a[2 * n : 3 * n], a[3 * n :]
        di, df, dg, do = d[:n], d[n : 2 * n], d[2 * n : 3 * n], d[3 * n :]
        old_c, c, dh, dc = before[1, t, row], after[1, t, row], d_after[0, t, row], d_after[1, t, row]
        for j in range(n):
            y = _tanh(c[j])
            do[j] = dh[j] * y * o[j] * (_ONE - o[j])
            dc[j] += dh[j] * o[j] * (_ONE - y * y)
        for j in range(n):
            di[j] = dc[j] * g[j] * i[j] * (_ONE - i[j])
            dg[j] = dc[j] * i[j] * (_ONE - g[j] * g[j])
        for j in range(n):
            df[j] = dc[j] * old_c[j] * f[j] * (_ONE - f[j])
        for j in range(n):
            d_before[0, t, row, j] = 0
            d_before[1, t, row, j] = dc[j] * f[j]


@vector_kernel
def gru_forward(
    t: int,
    restart: np.ndarray,
    projected: np.ndarray,
    bias: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    after: np.ndarray,
) -> None:
    """h' = (1 − z) tanh(x + r m) + z h, where m is h's own share. `gates` is left holding r, z and m."""
    n = after.shape[-1]
    for row in range(after.shape[2]):
        a, x = gates[t, row], projected[t, row]
        r, z, m, x_new, m_bias = a[:n], a[n : 2 * n], a[2 * n :], x[2 * n :], bias[2 * n :]
        old_h, h = before[0, t, row], after[0, t, row]
        for j in range(2 * n):
            a[j] = _sigmoid(a[j] + x[j] + bias[j])
        for j in range(n):
            m[j] += m_bias[j]
        for j in range(n):
            new = _tanh(x_new[j] + r[j] * m[j])
            h[j] = new + z[j] * (old_h[j] - new)
    _carry_forward(t, restart, before, after)


@vector_kernel
def gru_backward(
    t: int,
    restart: np.ndarray,
    gates: np.ndarray,
    before: np.ndarray,
    projected: np.ndarray,
    d_gates: np.ndarray,
    d_before: np.ndarray,
    d_after: np.ndarray,
) -> None:
    """As `lstm_backward`. The gradient of x in the formula is left in `d_after[0, t]`."""
    _carry_backward(t, restart, d_before, d_after)
    n = before.shape[-1]
    for row in range(before.shape[2]):
        a, d = gates[t, row], d_gates[t, row]
        r, z, m, x_new = a[:n], a[n : 2 * n], a[2 * n :], projected[t, row, 2 * n :]
        dr, dz, dm = d[:n], d[n : 2 * n], d[2 * n :]
        old_h, dh, d_old_h = before[0, t, row], d_after[0, t, row], d_before[0, t, row]
        for j in range(n):
            d_old_h[j] = dh[j] * z[j]
        for j in range(n):
            new = _tanh(x_new[j] + r[j] * m[j])
            dz[j] = d_old_h[j] * (old_h[j] - new) * (_ONE - z[j])
            dh[j] *= (_ONE - z[j]) * (_ONE - new * new)
        for j in range(n):
            dm[j] = dh[j] * r[j]
            dr[j] = dm[j] * m[j] * (_ONE - r[j])
