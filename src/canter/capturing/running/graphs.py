"""A recording on CUDA, where the calls are replayed as one CUDA graph and nothing is lowered."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from canter.capturing.recording.optimizers import adam, rmsprop, step_in_torch
from canter.capturing.recording.tape import Problem, flat, is_random, require
from canter.capturing.running.program import Memory
from canter.capturing.views import Buffer, Call, View, mapped, views_in


class NoGraph(Exception):
    """It carries the `Problem`."""


def on_device(buffers: Sequence[Buffer]) -> set[int]:
    return {number for number, buffer in enumerate(buffers) if buffer.device.type != "cpu"}


class Graphed:
    """It stands in for `Program`. Numbers on the host, such as rates, reach the device in one copy a call."""

    def __init__(
        self,
        calls: Sequence[Call],
        buffers: Sequence[Buffer],
        kept: Sequence[View],
        lent: Collection[int],
        places: Sequence[str],
    ) -> None:
        self.calls, self.buffers, self.lent, self.places = calls, buffers, lent, places
        self.inside = on_device(buffers)
        self.device = buffers[min(self.inside)].device
        self.pieces = [self]
        # An optimiser's count lies on the host. The graph counts in its copy, and the host by itself.
        counts = [call.args[2][0] for call in calls if call.operation in (adam, rmsprop)]
        self.counts = [view for view in counts if view.buffer not in self.inside]
        remedy = "Keep all that it computes on one device, with a stock optimiser."
        for call, place in zip(calls, places, strict=True):
            on_host = [
                view for view in views_in((call.outputs, call.writes)) if view.buffer not in self.inside
            ]
            is_effect = any(buffers[view.buffer].is_outside and view not in counts for view in on_host)
            if call.operation is step_in_torch or is_effect or (on_host and is_random(call.operation)):
                raise NoGraph(Problem("does work on the host that a CUDA graph cannot hold", remedy, place))
        if (
            any(view.buffer not in self.inside for view in kept)
            or len({buffers[i].device for i in self.inside}) > 1
        ):
            raise NoGraph(Problem("hands back tensors on several devices", remedy))

    def memory(self, tensors: Sequence[Tensor | None]) -> Memory:
        """A graph holds the addresses of the weights, so each set of them gets its own."""
        try:
            return Memory.of(
                list(tensors),
                [0 if each is None else each.data_ptr() for each in tensors],
                _Graph(self, tensors),
            )
        except RuntimeError as error:
            raise NoGraph(
                Problem(f"makes a call that CUDA cannot put in a graph ({error})", "Move it outside.")
            ) from None

    def reader(self, view: View) -> Callable[[Memory], Tensor]:
        is_given = self.buffers[view.buffer].is_outside
        return lambda memory: view.on((memory.tensors if is_given else memory.graph.tensors)[view.buffer])

    def __call__(self, memory: Memory) -> None:
        memory.graph.replay(memory.tensors)

    def __str__(self) -> str:
        return f"CUDA graph: {len(self.calls)} calls"


@contextlib.contextmanager
def _capturing(graph: Any, device: torch.device) -> Iterator[None]:
    """torch would capture a stream of the current GPU, and object to the calls of a simulator's own threads."""
    with (
        torch.cuda.device(device),
        torch.cuda.graph(graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"),
    ):
        yield


class _Graph:
    def __init__(self, program: Graphed, given: Sequence[Tensor | None]) -> None:
        self._program, buffers, device = program, program.buffers, program.device
        used = {view.buffer for call in program.calls for view in views_in(call[1:])}
        written = {view.buffer for call in program.calls for view in call.writes}
        outside = [number for number in sorted(used) if buffers[number].is_outside]
        self.tensors: dict[int, Any] = {number: given[number] for number in outside}
        self._uploads: list[tuple[int, slice]] = []
        self._copied_in = [number for number in outside if given[number] is None and number in program.inside]
        self._copied_out = [*(number for number in self._copied_in if number in written), *program.lent]
        for number in self._copied_in:
            self.tensors[number] = torch.empty(buffers[number].size, dtype=torch.uint8, device=device)
        end = 0
        for number in (number for number in outside if number not in program.inside):
            self._uploads.append((number, slice(end, end + buffers[number].size)))
            end += -(-buffers[number].size // 16) * 16
        self._staged = torch.zeros(end, dtype=torch.uint8, device="cpu")
        self._uploaded = torch.zeros(end, dtype=torch.uint8, device=device)
        self.tensors.update({number: self._uploaded[part] for number, part in self._uploads})
        self._checks: list[tuple[Tensor, type[Exception], str]] = []
        self._graph = torch.cuda.CUDAGraph()
        for call in program.calls:
            for each in *call.args, *dict(call.options).values():
                if isinstance(each, torch.Generator):
                    self._graph.register_generator_state(each)
        with _capturing(self._graph, device), torch.no_grad():
            for call, place in zip(program.calls, program.places, strict=True):
                self._make(call, place)

    def _make(self, call: Call, place: str) -> None:
        buffers, device = self._program.buffers, self._program.device

        def tensor(view: View) -> Tensor:
            if view.buffer not in self.tensors:
                self.tensors[view.buffer] = torch.empty(
                    buffers[view.buffer].size, dtype=torch.uint8, device=device
                )
            return view.on(self.tensors[view.buffer])

        args, options = mapped((call.args, call.options), tensor)
        if call.operation is require:
            return self._checks.append(((args[0] == args[1]).all(), args[2], f"{args[3]}, at {place}"))
        results = call.operation(*args, **{key: device if key == "device" else each for key, each in options})
        for view, result in zip(call.outputs, flat(results), strict=False):
            if view and view not in call.writes:
                is_as_recorded = (result.storage_offset(), result.stride(), result.dtype) == (0, *view[3:])
                if (
                    is_as_recorded
                    and view.buffer not in self.tensors
                    and view.span()[1] == buffers[view.buffer].size
                ):
                    self.tensors[view.buffer] = result
                else:
                    tensor(view).copy_(result)

    def replay(self, given: Sequence[Any]) -> None:
        def whole(tensors: Any, number: int) -> Tensor:
            return View(number, 0, (self._program.buffers[number].size,), (1,), torch.uint8).on(
                tensors[number]
            )

        for number, part in self._uploads:
            self._staged[part] = whole(given, number)
        self._uploaded.copy_(self._staged, non_blocking=True)
        for number in self._copied_in:
            whole(self.tensors, number).copy_(whole(given, number))
        self._graph.replay()
        for number in self._copied_out:
            whole(given, number).copy_(whole(self.tensors, number))
        for view in self._program.counts:
            view.on(given[view.buffer]).add_(1)
        if self._checks and not torch.stack([check[0] for check in self._checks]).all():
            raise next(kind(message) for holds, kind, message in self._checks if not holds)
