"""Comparing with TorchRL, which is imported only by the tests that ask for it."""

import pytest
import torch


def torchrl(package="modules"):
    return pytest.importorskip(f"torchrl.{package}")


def assert_same_batch(ours, theirs, **tolerances):
    torch.testing.assert_close(dict(ours.items(True, True)), dict(theirs.items(True, True)), **tolerances)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="eager")
