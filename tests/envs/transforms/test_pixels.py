import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.envs import GrayScale, Resize, ToTensorImage, TransformedEnv
from tests.envs.transforms.scenes import parts, scene

SIZES = st.tuples(st.integers(1, 40), st.integers(1, 40))


def apply(transform, pixels):
    return transform(TensorDict(pixels=pixels))["pixels"]


@given(SIZES, SIZES, st.sampled_from(["bilinear", "bicubic", "nearest", "nearest-exact"]))
def test_resize_equals_torchs_interpolation(source, target, mode):
    image = torch.randint(256, (2, 3, *source), dtype=torch.uint8)
    smooth = mode.startswith("bi")
    expected = torch.nn.functional.interpolate(image.float(), target, mode=mode, antialias=smooth)
    resize = Resize(*target, mode)
    for dtype in (torch.float32, torch.float64) if smooth else (torch.float32,):
        torch.testing.assert_close(apply(resize, image.to(dtype)), expected.to(dtype), rtol=0, atol=5e-3)
    rounded = apply(resize, image)
    assert rounded.dtype is torch.uint8
    assert (rounded - expected.clamp(0, 255)).abs().max() < 0.501


@given(SIZES, SIZES)
def test_resize_never_leaves_the_bounds_of_the_image(source, target):
    resized = apply(Resize(target), (torch.rand(4, *source) < 0.95).float())
    assert 0 <= resized.min() <= resized.max() <= 1


@pytest.mark.parametrize(
    ("name", "options", "shape", "dtype"),
    [
        ("ToTensorImage", {}, (2, 16, 17, 3), torch.uint8),
        ("ToTensorImage", {}, (5, 4, 1), torch.uint8),
        ("ToTensorImage", {}, (5, 4, 3), torch.float32),
        ("ToTensorImage", {"from_int": True}, (5, 4, 3), torch.float32),
        ("ToTensorImage", {"dtype": torch.bfloat16}, (5, 4, 3), torch.uint8),
        ("ToTensorImage", {"shape_tolerant": True}, (3, 5, 4), torch.uint8),
        ("GrayScale", {}, (2, 3, 16, 17), torch.uint8),
        ("GrayScale", {}, (3, 5, 4), torch.float32),
        ("GrayScale", {}, (3, 5, 4), torch.float64),
    ],
)
def test_equals_torchrl(name, options, shape, dtype):
    image = torch.randint(256, shape).to(dtype)
    ours, theirs = (getattr(parts(library)[0], name)(**options) for library in ("canter", "torchrl"))
    torch.testing.assert_close(apply(ours, image), apply(theirs, image))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TransformedEnv(scene(), GrayScale()), "ToTensorImage before it"),
        (lambda: TransformedEnv(scene(), ToTensorImage(in_keys="observation")), "last 3 dimensions"),
        (lambda: Resize(2)(TensorDict(pixels=torch.ones(4, 4), batch_size=[4])), "last 2 dimensions"),
        (lambda: Resize(0), "at least one pixel"),
        (lambda: Resize(8, 8, "lanczos"), "bilinear"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
