"""Seeded random programs, with odd shapes and strides, broadcasting, aliasing, writes in place and NaN."""

import math
import random

import pytest
import torch

import canter
from tests.capturing.guarded import at_a_pages_edge
from tests.capturing.twins import assert_same

SIZES = [1, 1, 2, 3, 4, 5, 8, 9, 16, 17, 35]


def dim(rng, x):
    return rng.randrange(-x.ndim, x.ndim)


def sliced(rng, x):
    at = dim(rng, x) % x.ndim
    return x[(slice(None),) * at + (slice(rng.randrange(x.shape[at]), None, rng.choice([1, 1, 2, 3])),)]


def fitted(rng, x, y):
    """Elements of `y` in a shape that broadcasts to that of `x`."""
    shape = [rng.choice([size, size, 1]) for size in x.shape[rng.randrange(x.ndim + 1) :]]
    if y.shape == x.shape and rng.random() < 0.8:
        return y
    return y.reshape(-1).repeat(math.prod(shape) // y.numel() + 1)[: math.prod(shape)].view(shape)


def places(rng, size, *shape):
    return torch.tensor([rng.randrange(size) for _ in range(math.prod(shape))]).view(shape)


def written(rng, x, y):
    """In place, through a view, unless elements of `x` share memory."""
    x = x.clone() if 0 in x.stride() else x
    part = sliced(rng, x) if rng.random() < 0.6 else x
    rng.choice([part.add_, part.copy_, part.mul_, part.clamp_min_])(fitted(rng, part, y).clamp(-4, 4))
    return x


def product(rng, x, y):
    x = x if x.ndim > 1 else x[None]
    model = x.new_empty(*x.shape[: rng.choice([0, -2])], x.shape[-1], rng.choice(SIZES))
    other = fitted(rng, model, y).expand_as(model)
    return x @ (other.mT.contiguous().mT if rng.random() < 0.5 else other)


def gathered(rng, x, y):
    at = dim(rng, x)
    return (
        x.gather(at, places(rng, x.shape[at], *x.shape))
        if rng.random() < 0.5
        else x.index_select(at, places(rng, x.shape[at], 3))
    )


def scattered(rng, x, y):
    at = dim(rng, x)
    return x.scatter_add(at, places(rng, x.shape[at], *x.shape), fitted(rng, x, y).expand_as(x))


STEPS = [
    lambda rng, x, y: sliced(rng, x),
    lambda rng, x, y: x.transpose(dim(rng, x), dim(rng, x)),
    lambda rng, x, y: x.unsqueeze(0).expand(rng.choice([1, 3]), *x.shape) if x.ndim < 4 else x[0],
    lambda rng, x, y: x.reshape(-1, x.shape[0]),
    lambda rng, x, y: x.flip(dim(rng, x)),
    lambda rng, x, y: rng.choice([torch.neg, torch.abs, torch.relu, torch.clone, torch.sign])(x),
    lambda rng, x, y: x.clamp(-3, 2) * 2 - 1,
    lambda rng, x, y: rng.choice([torch.add, torch.sub, torch.maximum, torch.minimum])(x, fitted(rng, x, y)),
    lambda rng, x, y: x.clamp(-4, 4) * fitted(rng, x, y).clamp(-4, 4),
    lambda rng, x, y: x.where(x > fitted(rng, x, y), 1.0),
    lambda rng, x, y: rng.choice([torch.sum, torch.amax, torch.amin])(x, [dim(rng, x)], True),
    lambda rng, x, y: x - x.sum(),
    lambda rng, x, y: x.argmax(dim(rng, x), True).float(),
    lambda rng, x, y: x.cumsum(dim(rng, x)) if x.numel() < 40 else x.roll(1, -1),
    lambda rng, x, y: torch.cat([x, fitted(rng, x, y).expand_as(x)], dim(rng, x)) if x.numel() < 2000 else x,
    written,
    written,
    written,
    product,
    gathered,
    scattered,
]


def program(seed):
    """Its numbers stay small and whole, so every order of summing gives the same."""

    def function(*tensors):
        rng, values = random.Random(seed), list(tensors)
        for _ in range(14):
            x, y = rng.choice(values[-4:] + values), rng.choice(values)
            value = rng.choice(STEPS)(rng, x, y)
            values.append(value.clamp(-50, 50) if rng.random() < 0.3 else value)
        return rng.sample(values, 4) + values[-2:]

    return function


def arguments(seed, call):
    rng, generator, made = random.Random(seed), torch.Generator().manual_seed(call), []
    for _ in range(3):
        shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
        x = torch.randint(-3, 4, shape, generator=generator).float()
        if call % 2:
            x[torch.rand(shape, generator=generator) < 0.02] = [math.nan, math.inf][call // 2 % 2]
        x = at_a_pages_edge(x, at_end=call < 4)
        made.append(sliced(rng, x).movedim(0, -1) if rng.random() < 0.5 else x)
    return made


def compare(seed):
    captured = canter.capture(program(seed), strict=True)
    for call in range(8):
        ours, theirs = arguments(seed, call), arguments(seed, call)
        assert_same([captured(*ours), ours], [captured.__wrapped__(*theirs), theirs], rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_equals_eager_torch(seed):
    compare(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(30, 630, 100))
def test_many_more_do(first):
    for seed in range(first, first + 100):
        compare(seed)
