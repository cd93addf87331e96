"""An MLP's forward pass, as a BLAS product and one kernel a layer."""

from typing import Any

import numpy as np
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.modules.kernels.activations import activate, dense_row
from canter.modules.kernels.layers import dense_layers

_FLOAT32 = np.dtype(np.float32)


class FusedMLP:
    """Runs a fusable module on NumPy views of its parameters, so there is nothing to synchronise.

    Parameters that are replaced or moved are found again: on every call or, if `pinned`, only by `follow`.
    """

    def __init__(self, module: nn.Module, *, pinned: bool = False) -> None:
        self.module, self._pinned = module, pinned
        self._bind()

    def forward(self, x: np.ndarray) -> np.ndarray:
        """[rows, in_features] to [rows, out_features], in float32. The next call overwrites the result."""
        if not self._pinned:
            self.follow()
        if type(x) is not np.ndarray or x.dtype != _FLOAT32 or x.shape[1:] != self._input_shape:
            found = (
                f"{x.dtype} of shape {list(x.shape)}" if type(x) is np.ndarray else f"a {type(x).__name__}"
            )
            raise UsageError(
                f"The network takes a float32 array of shape [rows, {self.in_features}], not {found}. "
                "Convert the input (DoubleToFloat does that for an env), or change the network's size."
            )
        if (rows := len(x)) != self._rows:
            self._make_room(rows)
        for (transposed, bias, activation), out in zip(self._layers, self._outputs):  # noqa: B905
            if rows == 1:
                dense_row(x, transposed, bias, activation, out)
            else:
                activate(x.dot(transposed, out), bias, activation)
            x = out
        return x

    def follow(self) -> None:
        if [owner[name].data_ptr() for owner, name in self._slots] != self._addresses:
            self._bind()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a view is no view: copies and pickles start again from the module.
        return type(self), (self.module,)

    def _bind(self) -> None:
        layers = dense_layers(self.module)
        self._slots: list[tuple[Any, str]] = [
            (linear._parameters, name) for linear, _ in layers for name, _ in linear.named_parameters()
        ]
        self._addresses = [owner[name].data_ptr() for owner, name in self._slots]
        self._layers = [
            (linear.weight.detach().numpy().T, _bias_array(linear), activation)
            for linear, activation in layers
        ]
        self.in_features = len(self._layers[0][0])
        self._input_shape, self._rows = (self.in_features,), -1
        self._scratch: list[np.ndarray] = []

    def _make_room(self, rows: int) -> None:
        if not self._scratch or rows > len(self._scratch[0]):
            # torch aligns to a cache line and NumPy to 16 bytes, which splits every other vector load.
            shapes = ((rows, len(bias)) for _, bias, _ in self._layers)
            self._scratch = [
                torch.empty(shape, dtype=torch.float32, device="cpu").numpy() for shape in shapes
            ]
        self._rows, self._outputs = rows, [array[:rows] for array in self._scratch]


def _bias_array(linear: nn.Linear) -> np.ndarray:
    return np.zeros(len(linear.weight), np.float32) if linear.bias is None else linear.bias.detach().numpy()
