"""An env's boundary between flat records and TensorDicts."""

import torch
from tensordict import TensorDict, TensorDictBase

from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Record, flatten, unflatten_rows, widen_groups, wrap
from canter.core.specs import TensorSpec
from canter.core.specs.base import Device, Shape
from canter.envs.specified import Specified


class Packing(Specified):
    """Converts between flat records and TensorDicts of its batch size, names and device."""

    def __init__(self, *, device: Device = None, batch_size: Shape | None = None) -> None:
        super().__init__(device=device, batch_size=batch_size)
        # Where the arrays of flat records live; None means NumPy. A CPU simulator keeps None whatever its
        # `device`, so that data moves once, when it is handed out.
        self._array_device = None if self.device is None or self.device.type == "cpu" else self.device

    def _pack_record(self, record: Record) -> TensorDict:
        """A TensorDict with a copy of one step."""
        return self._wrap(arrays.copy_record(record), ())

    def _pack_steps(self, record: Record) -> TensorDict:
        """A TensorDict on the memory of `[rows, time, ...]` arrays."""
        return self._wrap(record, (record["done"].shape[1],))

    def _wrap(self, record: Record, time: tuple[int, ...]) -> TensorDict:
        names = [*self.observation_spec.names, *["time"] * len(time)]
        unflattened = unflatten_rows(record, self.batch_size)
        data = wrap(unflattened, (*self.batch_size, *time), self.device)
        widen_groups(data, self._group_shapes)
        if any(names):
            data.names = names
        return data

    def _specs_changed(self) -> None:
        super()._specs_changed()
        # Nested groups with batch dimensions of their own, such as one for the agents.
        self._group_shapes = [
            (key, spec.shape[len(self.batch_size) :])
            for group in self._specs.values()
            for key, spec in group.items(include_nested=True)
            if not isinstance(spec, TensorSpec) and spec.ndim > len(self.batch_size)
        ]

    def _unpack_record(self, data: TensorDictBase) -> Record:
        """The flat record on the memory of `data`, which has the env's batch size."""
        if data.batch_size != self.batch_size:
            if data.ndim > len(self.batch_size):
                raise UsageError(
                    f"This env takes data of batch size {list(self.batch_size)}, not {list(data.batch_size)}. "
                    "Make the env with the batch size that you need."
                )
            try:
                data = TensorDict(dict(data.items(True, True)), batch_size=self.batch_size)
            except RuntimeError as error:
                raise UsageError(
                    f"This env takes data of batch size {list(self.batch_size)}: {error}"
                ) from error
        record = flatten(data, len(self.batch_size))
        for key, array in record.items():
            if isinstance(array, torch.Tensor) and not array.is_cpu and self._array_device is None:
                record[key] = arrays.to_host(array)
            elif self._array_device is not None:
                record[key] = torch.as_tensor(array, device=self._array_device)
        return record
