"""Layers that compute one thing in training mode and another in evaluation mode."""

import warnings
from collections.abc import Iterable

from torch import nn

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)


def act_and_learn_alike(actors: Iterable[nn.Module]) -> None:
    """Keep the torsos in the mode in which they act, so that a ratio of probabilities starts at 1."""
    torsos = [torso for actor in actors if (torso := getattr(actor, "torso", None))]
    layers = [layer for torso in torsos for layer in torso.eval().modules()]
    if names := sorted({type(layer).__name__ for layer in layers if _has_two_modes(layer)}):
        warnings.warn(
            f"The torso's {' and '.join(names)} stays in evaluation mode, since this algorithm compares the "
            "policy that learns with the one that acted. LayerNorm works alike in both.",
            stacklevel=2,
        )
    for layer in layers:
        if isinstance(layer, nn.RNNBase):  # cuDNN gives gradients in training mode alone.
            layer.train().dropout = 0.0


def _has_two_modes(layer: nn.Module) -> bool:
    rate = layer.p if isinstance(layer, _DROPOUTS) else getattr(layer, "dropout", 0.0)
    return (isinstance(rate, float) and rate > 0) or getattr(layer, "track_running_stats", False)
