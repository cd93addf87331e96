"""The table of operations that become machine code. All others run in torch.

An entry is keyed by ATen's name, and serves the operation's in-place and `out=` forms too. It is a rule, or
`InTerms` of other operations: by a function on tensors, or by torch's own decomposition.
"""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from canter.capturing.lowering import compositions, maths, rules
from canter.capturing.lowering.ir import Lanes
from canter.capturing.lowering.products import product
from canter.capturing.lowering.rules import Rule, logical, pointwise
from canter.capturing.lowering.statements import Unsupported


class InTerms(NamedTuple):
    function: Callable[..., Any] | None = None


def _scaled(x: Lanes, factor: Lanes | None) -> Lanes:
    return x if factor is None else x * factor


def _clamp(x: Lanes, low: Lanes | None = None, high: Lanes | None = None) -> Lanes:
    x = x if low is None else maths.maximum(x, low)
    return x if high is None else maths.minimum(x, high)


def _lerp(a: Lanes, b: Lanes, weight: Lanes) -> Lanes:
    is_near = abs(weight) < 0.5  # From the nearer end, so that both ends are exact.
    return is_near.pick(weight, weight - 1).intrinsic("fmuladd", b - a, is_near.pick(a, b))


def _nan_to_num(x: Lanes, nan: Any = None, high: Any = None, low: Any = None) -> Lanes:
    limits = torch.finfo(x.dtype)
    rest = (x == math.inf).pick(
        limits.max if high is None else high, (x != x).pick(0 if nan is None else nan, x)
    )
    return (x == -math.inf).pick(limits.min if low is None else low, rest)


def _rounding(name: str) -> Rule:
    return pointwise(lambda x: x.intrinsic(name) if x.dtype.is_floating_point else x)


def _only(is_usual: Callable[..., bool], rule: Rule) -> Rule:
    """`rule`, for the arguments that `is_usual` accepts."""

    def checked(to: Any, out: Any, *args: Any, **options: Any) -> None:
        if not is_usual(*args, **options):
            raise Unsupported("an unusual form")
        rule(to, out, *args, **options)

    return checked


def _filled(place: int) -> Rule:
    return lambda to, out, *args, **_: to.copy(out, args[place])


def _added_product(
    to: Any, out: Any, addend: Any, left: Any, right: Any, beta: Any = 1, alpha: Any = 1
) -> None:
    if beta == alpha == 1:
        return product(to, out, left, right, addend)
    product(to, plain := to.temporary(out.shape, out.dtype), left, right)
    pointwise(lambda x, a, y, b: x * a + y * b)(to, out, plain, alpha, addend if beta else 0, beta)


def _each(names: str, make: Callable[[str], Any]) -> dict[str, Any]:
    return {name: make(name) for name in names.split()}


OPERATIONS: dict[str, Rule | InTerms] = {
    # Making and moving
    **_each("empty empty_like empty_strided new_empty new_empty_strided", lambda _: lambda *_, **__: None),
    **_each("zeros zeros_like new_zeros zero", lambda _: lambda to, out, *_, **__: to.copy(out, 0)),
    **_each("ones ones_like new_ones", lambda _: lambda to, out, *_, **__: to.copy(out, 1)),
    **_each("clone _to_copy scalar_tensor convert_element_type", lambda _: _filled(0)),
    **_each("copy fill full full_like", lambda _: _filled(1)),
    "new_full": _filled(2),
    "cat": rules.cat,
    "stack": rules.stack,
    "flip": rules.flip,
    # Arithmetic
    "add": pointwise(lambda a, b, alpha=None: a + _scaled(b, alpha)),
    "sub": pointwise(lambda a, b, alpha=None: a - _scaled(b, alpha)),
    "rsub": pointwise(lambda a, b, alpha=None: b - _scaled(a, alpha)),
    "mul": pointwise(Lanes.__mul__),
    "div": rules.division,
    "floor_divide": lambda to, out, a, b: rules.division(to, out, a, b, "floor"),
    **_each("fmod remainder", lambda name: lambda to, out, a, b: rules.division(to, out, a, b, name)),
    "pow": rules.power,
    "neg": pointwise(Lanes.__neg__),
    "abs": pointwise(abs),
    **_each("sign sgn", lambda _: pointwise(lambda x: (x > 0).pick(1, (x < 0).pick(-1, x.like(0))))),
    "reciprocal": pointwise(lambda x: 1 / x),
    "sqrt": pointwise(lambda x: x.intrinsic("sqrt")),
    "rsqrt": pointwise(lambda x: 1 / x.intrinsic("sqrt")),
    "copysign": pointwise(lambda a, b: a.intrinsic("copysign", b)),
    "addcmul": pointwise(lambda x, a, b, value=None: x + _scaled(a, value) * b),
    "addcdiv": pointwise(lambda x, a, b, value=None: x + _scaled(a, value) / b),
    "lerp": pointwise(_lerp),
    **_each("floor ceil trunc", _rounding),
    "round": _only(lambda x, **decimals: not decimals, _rounding("rint")),
    # Elementary functions
    **_each("exp expm1 log log1p tanh atanh erf digamma", lambda name: pointwise(getattr(maths, name))),
    **_each(
        "sin cos tan asin acos atan atan2 sinh cosh asinh acosh erfc lgamma exp2 log2 log10 hypot",
        lambda name: pointwise(maths.library(name)),
    ),
    "polygamma": _only(lambda n, x: n == 1, pointwise(lambda _, x: maths.trigamma(x))),
    "sigmoid": pointwise(lambda x: 1 / (maths.exp(-x) + 1)),
    "xlogy": pointwise(lambda x, y: ((x == 0) & (y == y)).pick(0, x * maths.log(y))),
    "special_xlog1py": pointwise(lambda x, y: ((x == 0) & (y == y)).pick(0, x * maths.log1p(y))),
    "tanh_backward": pointwise(lambda gradient, y: gradient * (-y).intrinsic("fmuladd", y, 1)),
    "sigmoid_backward": pointwise(lambda gradient, y: gradient * (1 - y) * y),
    # Comparing and choosing
    **_each("lt le gt ge eq ne", lambda name: pointwise(getattr(Lanes, f"__{name}__"), compares=True)),
    **{f"bitwise_{name}": pointwise(getattr(Lanes, f"__{name}__")) for name in ("and", "or", "xor")},
    "isnan": pointwise(lambda x: x != x, compares=True),
    "isinf": pointwise(lambda x: abs(x.to(torch.float64)) == math.inf, compares=True),
    "bitwise_not": pointwise(Lanes.__invert__),
    "logical_not": logical(Lanes.__invert__),
    "logical_and": logical(Lanes.__and__),
    "logical_or": logical(operator.or_),
    "logical_xor": logical(Lanes.__xor__),
    "maximum": pointwise(maths.maximum),
    "minimum": pointwise(maths.minimum),
    "clamp": pointwise(_clamp),
    "clamp_min": pointwise(maths.maximum),
    "clamp_max": pointwise(maths.minimum),
    "relu": pointwise(lambda x: maths.at_least(x, 0)),
    "threshold": pointwise(lambda x, limit, value: (x <= limit).pick(value, x)),
    "threshold_backward": pointwise(lambda gradient, x, limit: (x <= limit).pick(0, gradient)),
    **_each(
        "hardshrink_backward softshrink_backward",
        lambda _: pointwise(lambda gradient, x, limit: (abs(x) <= limit).pick(0, gradient)),
    ),
    "nan_to_num": pointwise(_nan_to_num, floats=True),
    "where": rules.where,
    "masked_fill": lambda to, out, x, mask, value: rules.where(to, out, mask, value, x),
    # Sums and products
    "sum": rules.reduction("sum"),
    "prod": rules.reduction("prod"),
    "amax": rules.reduction("max"),
    "amin": rules.reduction("min"),
    **_each("any _is_any_true", lambda _: rules.truth("max")),
    **_each("all _is_all_true", lambda _: rules.truth("min")),
    "cumsum": rules.scan(Lanes.__add__),
    "cumprod": rules.scan(Lanes.__mul__),
    **_each("mm bmm", lambda _: product),
    **_each("addmm baddbmm", lambda _: _added_product),
    # Indices
    "gather": lambda to, out, x, dim, index, **_: rules.take(to, out, x, *rules.along(to, x, dim, index)),
    **_each(
        "index _unsafe_index",
        lambda _: lambda to, out, x, indices: rules.take(to, out, x, *rules.indexed(to, x, indices)),
    ),
    "index_select": lambda to, out, x, dim, index: rules.take(
        to, out, x, *rules.indexed(to, x, rules.one_dimension(x, dim, index), wraps=False)
    ),
    "embedding": lambda to, out, x, index, *_: rules.take(
        to, out, x, *rules.indexed(to, x, [index], wraps=False)
    ),
    "scatter": rules.scatter,
    "scatter_add": lambda to, out, *args: rules.scatter(to, out, *args, reduce="add"),  # type: ignore[misc]
    **_each("index_put _index_put_impl _unsafe_index_put", lambda _: rules.index_put),
    **_each(
        "index_add index_copy index_fill",
        lambda name: _only(
            lambda *_, **alpha: not alpha,
            lambda to, out, x, dim, index, values: rules.put(
                to,
                out,
                x,
                rules.indexed(to, out, rules.one_dimension(x, dim, index), False),
                values,
                "add" in name,
            ),
        ),
    ),
    "require": rules.require,
    # In terms of the above
    **{name: InTerms(function) for name, function in compositions.BY_NAME.items()},
    **_each(
        """
        elu elu_backward celu gelu gelu_backward silu silu_backward mish mish_backward glu glu_backward
        leaky_relu leaky_relu_backward _prelu_kernel _prelu_kernel_backward softplus softplus_backward
        hardtanh hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
        hardshrink softshrink log_sigmoid_backward logit logit_backward logaddexp frac
        _softmax_backward_data _log_softmax_backward_data native_layer_norm_backward native_group_norm_backward
        native_batch_norm_backward native_dropout_backward _weight_norm_interface
        mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
        binary_cross_entropy_backward binary_cross_entropy_with_logits soft_margin_loss soft_margin_loss_backward
        nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward
        tril triu diag_embed constant_pad_nd
        """,
        lambda _: InTerms(),
    ),
}
