"""Checks that stop tensors from broadcasting against each other by accident."""

from collections.abc import Sequence

from torch import Tensor

from canter.core.errors import UsageError


class ShapeError(UsageError, RuntimeError):
    """Shapes that differ, where broadcasting would give a wrong result and no error."""


def per_row(tensor: Tensor, rows: Sequence[int], name: str, remedy: str = "") -> Tensor:
    """`tensor` with the shape `rows`. It may come with one more dimension, of size 1."""
    if tensor.shape == rows:
        return tensor
    if tensor.shape == (*rows, 1):
        return tensor.squeeze(-1)
    raise ShapeError(
        f"{name} has shape {list(tensor.shape)}, where one number for each row is needed: "
        f"{list(rows)} or {[*rows, 1]}. {remedy}".rstrip()
    )


def rows_of(column: Tensor, batch_dims: int, name: str) -> Sequence[int]:
    """The shape of `column` without its last dimension of 1: the batch's, and any of agents after it."""
    if column.ndim == batch_dims and batch_dims:
        return column.shape
    if column.shape[-1:] != (1,):
        raise ShapeError(f"{name} has shape {list(column.shape)}, but must end in a dimension of 1.")
    return column.shape[:-1]


def spread(tensor: Tensor, rows: Sequence[int], name: str) -> Tensor:
    """`tensor`, whose shape starts like `rows`, with dimensions of 1 added to broadcast to `rows`."""
    shape = tensor.shape
    while len(shape) > 1 and shape[-1] == 1:
        shape = shape[:-1]
    if shape != tuple(rows[: len(shape)]):
        raise ShapeError(
            f"{name} has shape {list(tensor.shape)}, which does not fit rows of shape {list(rows)}."
        )
    return tensor.reshape((*shape, *(1,) * (len(rows) - len(shape))))
