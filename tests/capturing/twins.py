"""Runs a function as plain torch and captured, on copies of the same state, and compares all that is left."""

import warnings

import numpy as np
import torch
from tensordict import TensorDictBase
from torch.utils._pytree import tree_map

import canter


def plain(tree):
    return tree_map(
        lambda x: x.to_dict() if isinstance(x, TensorDictBase) else x, tree, is_leaf=_is_tensordict
    )


def _is_tensordict(value):
    return isinstance(value, TensorDictBase)


def assert_same(actual, expected, rtol=2e-4, atol=2e-5):
    actual, expected = (tree_map(_comparable, plain(each)) for each in (actual, expected))
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)


def _comparable(value):
    return list(value.encode()) if isinstance(value, str) else value


def left_to_torch(captured):
    """The names of the operations that are not machine code, apart from random draws."""
    lines = [line for line in captured.explain().splitlines() if " torch: " in line]
    return {line.split(" torch: ")[1].split(", at ")[0] for line in lines if "a random draw" not in line}


def recordings(captured):
    return int(captured.explain().split("of which ")[1].split()[0])


def run_twins(make, calls=7, *, warns=None, **tolerances):
    """`make(capture)` builds the state, and returns the function and a `call(i)` that gives what to compare.

    Returns the captured function. With `warns`, it must give one warning that matches; else it is strict.
    """
    seen = []
    for wrap in (lambda function: function), lambda function: canter.capture(function, strict=not warns):
        torch.manual_seed(0)
        np.random.seed(0)
        function, call = make(wrap)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            seen.append([tree_map(_copied, plain(call(i))) for i in range(calls)])
    assert_same(seen[1], seen[0], **tolerances)
    messages = [str(each.message) for each in caught if "cannot be captured" in str(each.message)]
    assert len(messages) == bool(warns), messages
    assert not warns or warns in messages[0], messages
    return function


def _copied(value):
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def check(function, *makers, calls=2, **tolerances):
    """`function` of fresh tensors from `makers`. What it wrote into them is compared too."""

    def make(wrap):
        wrapped = wrap(function)

        def call(_):
            arguments = [maker() for maker in makers]
            return wrapped(*arguments), arguments

        return wrapped, call

    return run_twins(make, calls, **tolerances)


def with_gradients(function):
    """Also returns the gradients, by its float arguments, of a weighted sum of the result."""

    def both(*arguments):
        inputs = [x.detach().requires_grad_() if x.is_floating_point() else x for x in arguments]
        result = function(*inputs)
        result = result[0] if isinstance(result, tuple) else result
        weights = torch.linspace(0.5, 1.5, result.numel()).view(result.shape)
        wanted = [x for x in inputs if x.requires_grad]
        return result.detach(), torch.autograd.grad((result * weights).sum(), wanted, allow_unused=True)

    return both
