"""An MLP's forward and backward passes, as BLAS products and one kernel a layer."""

from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import nn

from canter.core.errors import UsageError
from canter.fused.activations import activate, activate_backward, dense_row
from canter.fused.layers import dense_layers, why_not_fusable

__all__ = ["FusedMLP", "gradient_array", "why_not_fusable"]

_FLOAT32 = np.dtype(np.float32)
_MAX_ROW_COUNTS = 8


class FusedMLP:
    """Runs a fusable module on NumPy views of its parameters, so there is nothing to synchronise.

    Parameters that are replaced or moved, as `FusedAdam` moves them, are found again. Networks that take
    turns stay in the cache if one is built with `scratch_of` the other: a call of either then overwrites
    the results of both, so nothing of the other may come between a `forward` and its `backward`.
    `pinned` promises that no parameter or gradient moves any more, which saves looking on every call.
    """

    def __init__(
        self, module: nn.Module, *, scratch_of: "FusedMLP | None" = None, pinned: bool = False
    ) -> None:
        self.module, self._pinned = module, pinned
        self._pool: WeakValueDictionary[Any, np.ndarray] = (
            WeakValueDictionary() if scratch_of is None else scratch_of._pool
        )
        self._bind()

    def forward(self, x: np.ndarray) -> np.ndarray:
        """[rows, in_features] to [rows, out_features], in float32. The next call overwrites the result."""
        if not self._pinned and [owner[name].data_ptr() for owner, name in self._slots] != self._addresses:
            self._bind()
        if type(x) is not np.ndarray or x.dtype != _FLOAT32 or x.shape[1:] != self._input_shape:
            raise UsageError(
                f"The network takes a float32 array of shape [rows, {self.in_features}], not {_describe(x)}. "
                "Convert the input (DoubleToFloat does that for an env), or change the network's size."
            )
        self._input = x
        rows = len(x)
        self._outputs = self._output_scratch.get(rows) or self._allocate(rows)
        for (transposed, bias, activation), out in zip(self._layers, self._outputs):  # noqa: B905
            if rows == 1:
                dense_row(x, transposed, bias, activation, out)
            else:
                activate(x.dot(transposed, out), bias, activation)
            x = out
        return x

    def backward(
        self,
        grad_out: np.ndarray,
        *,
        weights: bool = True,
        input: bool = False,
        rows: np.ndarray | None = None,
    ) -> Any:
        """Backpropagate [rows, out_features] through the last `forward`, whose input must be unchanged.

        With `weights`, every parameter's `.grad` is overwritten in place. With `input`, the input's gradient
        is returned, and is valid until the next call. With `rows`, only those are passed back and returned.
        """
        if not self._outputs:
            raise UsageError("Call forward before backward.")
        if grad_out.shape != self._outputs[-1].shape:
            raise UsageError(
                f"The gradient has shape {list(grad_out.shape)}, not {list(self._outputs[-1].shape)}. "
                "Give one value for each output of the last forward pass."
            )
        values = [self._input, *self._outputs]
        grads = self._grad_scratch.get(len(grad_out))
        if grads is None:
            grads = self._grad_scratch[len(grad_out)] = [
                self._scratch("grad", index, value.shape) for index, value in enumerate(values)
            ]
        targets = self._gradient_targets() if weights else self._discarded
        if rows is not None:
            values, grads = [value.take(rows, 0) for value in values], [grad[: len(rows)] for grad in grads]
        grads[-1][...] = grad_out if rows is None else grad_out[rows]
        for index in range(len(self._layers) - 1, -1, -1):
            transposed, _, activation = self._layers[index]
            weight_grad, bias_grad = targets[index]
            grad = grads[index + 1]
            activate_backward(grad, values[index + 1], activation, bias_grad)
            if weight_grad is not None:
                grad.T.dot(values[index], weight_grad)
            if index or input:
                grad.dot(transposed.T, grads[index])
        return grads[0] if input else None

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of a view is no view: copies and pickles start again from the module.
        return type(self), (self.module,)

    def _bind(self) -> None:
        layers = dense_layers(self.module)
        self._linears = [layer.linear for layer in layers]
        self._slots: list[tuple[Any, str]] = [
            (linear._parameters, name)
            for linear in self._linears
            for name, parameter in linear._parameters.items()
            if parameter is not None
        ]
        self._addresses = [owner[name].data_ptr() for owner, name in self._slots]
        self._layers = [
            (linear.weight.detach().numpy().T, _bias_array(linear), activation)
            for linear, activation in layers
        ]
        self.in_features = len(self._layers[0][0])
        self.out_features = len(self._layers[-1][1])
        self._input_shape = (self.in_features,)
        self._discarded: list[tuple[Any, Any]] = [(None, np.empty_like(bias)) for _, bias, _ in self._layers]
        self._targets = self._discarded
        self._grad_addresses: list[int] = []
        self._output_scratch: dict[int, list[np.ndarray]] = {}
        self._grad_scratch: dict[int, list[np.ndarray]] = {}
        self._outputs = []

    def _allocate(self, rows: int) -> list[np.ndarray]:
        if len(self._output_scratch) == _MAX_ROW_COUNTS:
            self._grad_scratch.clear()
            if rows < (most := max(self._output_scratch)):  # The count keeps changing, as in a tree search.
                return [out[:rows] for out in self._output_scratch[most]]
            self._output_scratch.clear()
        self._output_scratch[rows] = [
            self._scratch("output", index, (rows, len(bias)))
            for index, (_, bias, _) in enumerate(self._layers)
        ]
        return self._output_scratch[rows]

    def _scratch(self, role: str, index: int, shape: tuple[int, ...]) -> np.ndarray:
        # torch aligns to a cache line and NumPy to 16 bytes, which splits every other vector load.
        array = torch.empty(shape, dtype=torch.float32, device="cpu").numpy()
        return self._pool.setdefault((role, index, shape), array)

    def _gradient_targets(self) -> list[tuple[Any, Any]]:
        """Views of each layer's two `.grad`s, renewed when an optimiser has dropped or moved one."""
        if self._pinned and self._grad_addresses:
            return self._targets
        grads = [owner[name].grad for owner, name in self._slots]
        if [None if grad is None else grad.data_ptr() for grad in grads] != self._grad_addresses:
            self._targets = [
                (gradient_array(linear.weight), spare if linear.bias is None else gradient_array(linear.bias))
                for linear, (_, spare) in zip(self._linears, self._discarded, strict=True)
            ]
            self._grad_addresses = [owner[name].grad.data_ptr() for owner, name in self._slots]
        return self._targets


def gradient_array(parameter: torch.Tensor) -> np.ndarray:
    """A NumPy view of `parameter.grad`, which is made if there is none."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad.numpy()


def _bias_array(linear: nn.Linear) -> np.ndarray:
    if linear.bias is None:
        return np.zeros(len(linear.weight), np.float32)
    return linear.bias.detach().numpy()


def _describe(x: Any) -> str:
    if isinstance(x, np.ndarray):
        return f"{x.dtype} of shape {list(x.shape)}"
    return f"a {type(x).__name__}"
