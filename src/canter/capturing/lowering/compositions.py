"""Operations in terms of simpler ones, where torch has no decomposition, or one that is slow or inexact here."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from canter.capturing.lowering.statements import Unsupported
from canter.capturing.recording.tape import require

BY_NAME: dict[str, Callable[..., Any]] = {}


def _defines(*names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        BY_NAME.update(dict.fromkeys(names, function))
        return function

    return register


@_defines("mean")
def _mean(x: Tensor, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    total = x.sum(dims or None, keepdim, dtype=dtype)
    return total / (x.numel() // max(total.numel(), 1))


@_defines("var_mean")
def _var_mean(
    x: Tensor, dims: Any = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    wide = x.double()  # As in torch, so that equal numbers have no variance.
    mean = _mean(wide, dims, True)
    total = (wide - mean).square().sum(dims or None, keepdim)
    count = x.numel() // max(total.numel(), 1) - (1 if correction is None else correction)
    return total / max(count, 0), mean.reshape(total.shape)


BY_NAME["var"] = lambda *args, **options: _var_mean(*args, **options)[0]
BY_NAME["std"] = lambda *args, **options: _var_mean(*args, **options)[0].sqrt()
BY_NAME["std_mean"] = lambda *args, **options: (
    BY_NAME["std"](*args, **options),
    _var_mean(*args, **options)[1],
)


@_defines("linalg_vector_norm", "norm")
def _norm(x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    x, order, dims = x.to(dtype or x.dtype), 2 if order is None else order, dims or tuple(range(x.ndim))
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim)
    if not order:
        return (x != 0).sum(dims, keepdim)
    return (x if order == 2 else x.abs()).pow(order).sum(dims, keepdim).pow(1 / order)


def _extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """Of several equal elements, the first is chosen."""
    if isinstance(dim, Tensor):
        return torch.maximum(x, dim) if largest else torch.minimum(x, dim)
    reduce = torch.amax if largest else torch.amin
    if dim is None:
        return reduce(x)
    best, size = reduce(x, dim, True), x.shape[dim] if x.ndim else 1
    places = torch.arange(size, dtype=torch.int32).view(
        [-1 if d == dim % x.ndim else 1 for d in range(x.ndim)]
    )
    index = places.where((x == best) | (x != x), size).amin(dim, keepdim)
    return best.reshape(index.shape), index


def _place_of_extreme(largest: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _extreme(largest, x.flatten() if dim is None else x, dim or 0, keepdim)[1]


for _name, _largest in ("max", True), ("min", False):
    BY_NAME[_name] = functools.partial(_extreme, _largest)
    BY_NAME[f"arg{_name}"] = functools.partial(_place_of_extreme, _largest)


@_defines("_softmax")
def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    weights = (x - x.amax(dim, True)).exp()
    return weights * weights.sum(dim, True).reciprocal()


@_defines("_log_softmax")
def _log_softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    shifted = x - x.amax(dim, True)
    return shifted - shifted.exp().sum(dim, True).log()


@_defines("logsumexp")
def _logsumexp(x: Tensor, dims: Any, keepdim: bool = False) -> Tensor:
    top = x.amax(dims, True)
    top = top.where(top.abs() != math.inf, 0)
    total = (x - top).exp().sum(dims, keepdim)
    return total.log() + top.reshape(total.shape)


@_defines("log_sigmoid_forward")
def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    small = (-x.abs()).exp()
    return x.clamp(max=0) - small.log1p(), small


@_defines("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Any = None, reduction: int = 1) -> Tensor:
    is_inside = (x >= 0) & (x <= 1) & (target >= 0) & (target <= 1)
    require(is_inside, True, RuntimeError, "all elements of input and target should be between 0 and 1")
    loss = (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100)
    loss = loss if weight is None else loss * weight
    return loss if not reduction else loss.mean() if reduction == 1 else loss.sum()


def _standardized(x: Tensor, dims: Any, eps: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    mean = x.mean(dims, True)
    variance = (x - mean).square().mean(dims, True)
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale, mean, scale, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    x = x if weight is None else x * weight.view(shape)
    return x if bias is None else x + bias.view(shape)


@_defines("native_layer_norm")
def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> tuple[Tensor, ...]:
    y, mean, scale, _ = _standardized(x, list(range(-len(shape), 0)), eps)
    return _affine(y, weight, bias, shape), mean, scale


@_defines("native_group_norm")
def _group_norm(
    x: Tensor, weight: Any, bias: Any, rows: int, _: int, __: int, groups: int, eps: float
) -> Any:
    y, mean, scale, _variance = _standardized(x.reshape(rows, groups, -1), [2], eps)
    return _affine(y.reshape(x.shape), weight, bias, (-1, *[1] * (x.ndim - 2))), mean, scale


@_defines("native_batch_norm")
def _batch_norm(
    x: Tensor, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> tuple[Tensor | None, ...]:
    shape = (-1, *[1] * (x.ndim - 2))
    if not training:
        y = (x - means.view(shape)) * (variances.view(shape) + eps).rsqrt()
        return _affine(y, weight, bias, shape), None, None
    y, mean, scale, variance = _standardized(x, [0, *range(2, x.ndim)], eps)
    if means is not None:
        count = x.numel() // x.shape[1]
        means.lerp_(mean.flatten(), momentum)
        variances.lerp_(variance.flatten() * (count / (count - 1)), momentum)
    return _affine(y, weight, bias, shape), mean, scale


@_defines("_weight_norm_interface_backward")
def _weight_norm_backward(
    gradient: Tensor, v: Tensor, g: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    along = (gradient * v).sum([each for each in range(v.ndim) if each != dim], True)
    return g / norm * (gradient - v * (along / norm.square())), along / norm


@_defines("embedding_dense_backward")
def _embedding_backward(
    gradient: Tensor, index: Tensor, count: int, padding: int, by_frequency: bool
) -> Tensor:
    if by_frequency:
        raise Unsupported("scale_grad_by_freq")
    gradient = gradient.where((index != padding)[..., None], 0)
    return gradient.new_zeros(count, gradient.shape[-1]).index_put_((index,), gradient, accumulate=True)


@_defines("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    x = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        cut = -shift % x.shape[dim]
        x = torch.cat(x.split([cut, x.shape[dim] - cut], dim)[::-1], dim)
    return x


@_defines("repeat")
def _repeat(x: Tensor, counts: Sequence[int]) -> Tensor:
    shape = [1] * (len(counts) - x.ndim) + list(x.shape)
    pairs = list(zip(counts, shape, strict=True))
    spread = x.reshape([size for _, length in pairs for size in (1, length)])
    return spread.expand([size for pair in pairs for size in pair]).clone(
        memory_format=torch.contiguous_format
    )


def _backward_of_view(
    view: Callable[..., Tensor], gradient: Tensor, shape: Sequence[int], *args: Any
) -> Tensor:
    whole = gradient.new_zeros(shape)
    view(whole, *args).copy_(gradient)
    return whole


def _scatter_into_view(view: Callable[..., Tensor], x: Tensor, part: Tensor, *args: Any) -> Tensor:
    whole = x.clone()
    view(whole, *args).copy_(part)
    return whole


for _name in "select", "slice", "diagonal":
    BY_NAME[f"{_name}_backward"] = functools.partial(_backward_of_view, getattr(torch.ops.aten, _name))
    BY_NAME[f"{_name}_scatter"] = functools.partial(_scatter_into_view, getattr(torch.ops.aten, _name))

BY_NAME["mv"] = lambda matrix, vector: matrix @ vector[:, None]
BY_NAME["dot"] = BY_NAME["vdot"] = lambda a, b: (a * b).sum()
BY_NAME["addmv"] = lambda addend, matrix, vector, **factors: torch.addmm(
    addend[..., None], matrix, vector[:, None], **factors
)


def _drawn(draw: Callable[..., Tensor], model: Any, generator: Any = None, **options: Any) -> Tensor:
    """In place, which gives the same numbers and saves a copy."""
    empty = torch.empty_like if isinstance(model, Tensor) else torch.empty
    return draw(empty(model, **options), generator=generator)


_defines("randn", "randn_like")(functools.partial(_drawn, Tensor.normal_))
_defines("rand", "rand_like")(functools.partial(_drawn, Tensor.uniform_))


@_defines("normal")
def _normal(mean: Any, deviation: Any = 1.0, *size: Any, generator: Any = None, **_: Any) -> Tensor:
    if size or not (isinstance(mean, Tensor) and isinstance(deviation, Tensor)):
        raise Unsupported("a random draw")
    require(deviation >= 0, True, RuntimeError, "normal expects all elements of std >= 0.0")
    noise = mean.new_empty(torch.broadcast_shapes(mean.shape, deviation.shape)).normal_(generator=generator)
    return noise * deviation + mean
