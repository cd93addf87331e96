"""Elementary functions on lanes, good to a few units in the last place, with torch's NaNs and infinities.

The common ones are polynomials in float32, since the C library would take one lane at a time.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch

from canter.capturing.lowering.ir import TYPES, Lanes

Function = Callable[..., Lanes]

_LN2_HIGH = 0.693359375  # Few bits, so that its whole multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in a float32's last bits.
_SHIFT = 8  # Past this, the gamma functions' asymptotic series are exact enough.


def library(name: str) -> Function:
    """The C library's function."""

    def call(x: Lanes, *others: Lanes) -> Lanes:
        kind, symbol = TYPES[x.dtype], name + "f" * (x.dtype is torch.float32)
        lanes = ([f"{kind} {each.lane(lane)}" for each in (x, *others)] for lane in range(x.width))
        return x.code.joined([x.code.call(kind, symbol, *arguments) for arguments in lanes], x.dtype)

    return call


def _for_float32(function: Function) -> Function:
    return lambda x: function(x) if x.dtype is torch.float32 else library(function.__name__)(x)


def polynomial(x: Lanes, coefficients: Sequence[float]) -> Lanes:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.intrinsic("fmuladd", x, coefficient)
    return total


def at_least(x: Lanes, low: Lanes | float) -> Lanes:
    return (x < low).pick(low, x)


def at_most(x: Lanes, high: Lanes | float) -> Lanes:
    return (x > high).pick(high, x)


def maximum(x: Lanes, y: Lanes) -> Lanes:
    return (y != y).pick(y, at_least(x, y))


def minimum(x: Lanes, y: Lanes) -> Lanes:
    return (y != y).pick(y, at_most(x, y))


def _exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """The integer n and the small q for which exp(x) = 2ⁿ (1 + q)."""
    rounded = x.intrinsic("fmuladd", 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = n.intrinsic("fmuladd", _LN2_HIGH - math.log(2), n.intrinsic("fmuladd", -_LN2_HIGH, x))
    series = polynomial(
        rest, _fitted(lambda r: (math.expm1(r) - r) / r**2 if abs(r) > 1e-6 else 0.5, 0.35, 4)
    )
    return rounded.bits_as(torch.int32) - 0x4B400000, (rest * rest).intrinsic("fmuladd", series, rest)


def _power_of_two(n: Lanes) -> Lanes:
    return ((n + 127) << 23).bits_as(torch.float32)


@_for_float32
def exp(x: Lanes) -> Lanes:
    n, q = _exp_parts(at_most(at_least(x, -105), 89))
    half = n >> 1  # Two factors, so that the result may overflow, or be denormal.
    return (q + 1) * _power_of_two(half) * _power_of_two(n - half)


@_for_float32
def expm1(x: Lanes) -> Lanes:
    n, q = _exp_parts(at_most(at_least(x, -20), 89))
    half = _power_of_two(n - 1)
    return (abs(x) < 1e-30).pick(x, half.intrinsic("fmuladd", q, half - 0.5) * 2)


@_for_float32
def tanh(x: Lanes) -> Lanes:
    n, q = _exp_parts(at_most(abs(x + x), 20))
    power = _power_of_two(n)
    grown = power.intrinsic("fmuladd", q, power - 1)
    return (grown / (grown + 2)).intrinsic("copysign", x)


@_for_float32
def log(x: Lanes) -> Lanes:
    is_tiny = x < 2.0**-126
    bits = is_tiny.pick(x * 2.0**24, x).bits_as(torch.int32)
    n = (bits - 0x3F3504F3) >> 23  # x = 2ⁿ m, with m between √½ and √2.
    m = (bits - (n << 23)).bits_as(torch.float32)
    s = (m - 1) / (m + 1)
    series = s * polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)])
    result = is_tiny.pick(n - 24, n).to(x.dtype).intrinsic("fmuladd", math.log(2), series)
    return (x <= 0).pick((x == 0).pick(-math.inf, x.like(math.nan)), (x < math.inf).pick(result, x))


@_for_float32
def log1p(x: Lanes) -> Lanes:
    u = x + 1
    lost = (x - (u - 1)) / u  # What rounding took from 1 + x.
    return log(u) + (lost == lost).pick(lost, 0)


@_for_float32
def atanh(x: Lanes) -> Lanes:
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).intrinsic("copysign", x)


@_for_float32
def erf(x: Lanes) -> Lanes:
    size = at_most(abs(x), 4)
    near = polynomial(x * x - 0.5, _fitted(lambda u: math.erf((u + 0.5) ** 0.5) / (u + 0.5) ** 0.5, 0.5, 6))
    far = polynomial(size - 2.5, _fitted(lambda u: math.log(math.erfc(u + 2.5)) + (u + 2.5) ** 2, 1.5, 9))
    return (size < 1).pick(x * near, (1 - exp(far - size * size)).intrinsic("copysign", x))


def digamma(x: Lanes) -> Lanes:
    wide = x.to(torch.float64)
    y = (wide < 0).pick(1 - wide, wide)
    far = y + _SHIFT
    series = polynomial(1 / (far * far), [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760])
    result = log(far) - 0.5 / far - series - sum(1 / (y + step) for step in range(_SHIFT))
    fraction = wide - wide.intrinsic("floor")
    reflected = (fraction == 0).pick(math.nan, result - math.pi / library("tan")(fraction * math.pi))
    return (wide < 0).pick(reflected, (wide == 0).pick(-1 / wide, result))


def trigamma(x: Lanes) -> Lanes:
    wide = x.to(torch.float64)
    y = (wide < 0).pick(1 - wide, wide)
    inverse = 1 / (y + _SHIFT)
    series = polynomial(inverse, [0, 1, 1 / 2, 1 / 6, 0, -1 / 30, 0, 1 / 42, 0, -1 / 30, 0, 5 / 66])
    result = series + sum(1 / ((y + step) * (y + step)) for step in range(_SHIFT))
    sine = library("sin")(wide * math.pi)
    return (wide < 0).pick(math.pi**2 / (sine * sine) - result, result)


_FITS: dict[object, list[float]] = {}


def _fitted(function: Callable[[float], float], radius: float, degree: int) -> list[float]:
    """The coefficients of the polynomial that meets `function` at Chebyshev's points in ±`radius`."""
    if function.__code__ not in _FITS:
        fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (-radius, radius))
        _FITS[function.__code__] = list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))
    return _FITS[function.__code__]
