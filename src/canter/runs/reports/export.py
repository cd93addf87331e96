"""Writes a policy as a file that runs without canter."""

import contextlib
import inspect
import io
import keyword
import logging
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.core import arrays
from canter.core.atomic import atomic_write
from canter.core.errors import UsageError, import_extra
from canter.core.outputs import checked_output
from canter.core.record import Key, key_parts
from canter.runs.agents.base import Agent
from canter.runs.isolation import plain_torch
from canter.runs.loading import load
from canter.training.networks.policy import Policy

_EXAMPLE_ROWS = 2  # The exporter would take a size of 1 for a constant.
_NOISY_LOGGERS = ("torch.onnx", "torch.export", "torch._export", "torch.fx", "onnxscript", "onnx_ir")


class Port(NamedTuple):
    """An input or an output. Its first dimension, the batch, is left out of `shape`, and -1 is any size."""

    name: str
    dtype: str
    shape: tuple[int, ...]

    def __str__(self) -> str:
        sizes = (str(size) if size >= 0 else "entities" for size in self.shape)
        return f"{self.name}: {self.dtype} [{', '.join(['batch', *sizes])}]"


@plain_torch()
def export(
    run: Agent | str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    best: bool = False,
    network: Any = None,
) -> tuple[list[Port], list[Port]]:
    """Write the deterministic policy to a `.onnx` or `.pt2` file, and return its inputs and its outputs.

    Args:
        run: an agent, or a run folder, which `best` and `network` are for as in `load`.
    """
    path = checked_output(file, (".onnx", ".pt2"))
    as_onnx = path.suffix.lower() == ".onnx"
    for needed in ("onnx", "onnxscript") if as_onnx else ():
        import_extra(needed, "onnx")
    if best or not isinstance(run, Agent):
        run = load(run._folder.path if isinstance(run, Agent) else run, best=best, network=network)
    if not isinstance(run.policy, Policy):
        raise run._cannot("be exported")
    inputs, outputs = _ports(run.policy)
    module = _with_names(run.policy, inputs, outputs)
    example = tuple(
        torch.zeros([_EXAMPLE_ROWS if size < 0 else size for size in (-1, *port.shape)], dtype=_dtype(port))
        for port in inputs
    )
    try:
        with _quiet():
            _write(module, example, _free_sizes(run.policy), path, inputs, outputs)
    except (RuntimeError, torch.onnx.OnnxExporterError) as error:
        if run.config.settings.network is None:
            raise
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UsageError(
            f"torch cannot export your torso: {cause} Keep it from branching on values or on the batch size."
        ) from error
    return inputs, outputs


def _write(
    module: nn.Module,
    example: Any,
    free: list[dict[int, str]],
    path: Path,
    inputs: list[Port],
    outputs: list[Port],
) -> None:
    dims = {name: torch.export.Dim(name) for sizes in free for name in sizes.values()}
    dynamic = [{place: dims[name] for place, name in sizes.items()} for sizes in free]
    program = torch.export.export(module, example, dynamic_shapes=dynamic, strict=False)
    if path.suffix.lower() != ".onnx":
        with atomic_write(path) as file:
            torch.export.save(program, file)
        return
    converted: Any = torch.onnx.export(
        program,
        input_names=[port.name for port in inputs],
        output_names=[port.name for port in outputs],
        dynamic_shapes=free,
        verbose=False,
    )
    with atomic_write(path) as file:
        file.write(converted.model_proto.SerializeToString())


def _free_sizes(policy: Policy) -> list[dict[int, str]]:
    """For each input, the names of the dimensions that may have any size: the batch, and a Sequence's entities."""
    names = {
        key: {1: f"entities_{index}"}
        for index, prefix in enumerate(policy.interface.sequences)
        for key in policy.interface.observation_codec.keys
        if key_parts(key)[: len(prefix)] == prefix
    }
    return [{0: "batch"} | names.get(key, {}) for key in policy.input_keys]


def _ports(policy: Policy) -> tuple[list[Port], list[Port]]:
    """Observations and actions have the dtypes and shapes of the env's own spaces."""
    interface = policy.interface
    given = [(space.dtype, space.shape) for space in _leaves(interface.padding.space)]
    taken = [(space.dtype, space.shape) for space in _leaves(interface.action_space)]
    if interface.one_hot_action:
        taken = [(np.int64, (interface.actions.size,))]
    if interface.mask_beside:
        given.append((bool, (interface.read_mask.size,)))
    for side in (given, taken) if policy._state_size else ():
        side.append((np.float32, (1, policy._state_size)))
    given = [
        (dtype, (-1, *shape[1:]) if 1 in free else shape)
        for (dtype, shape), free in zip(given, _free_sizes(policy), strict=True)
    ]
    names = _identifiers([*policy.input_keys, *policy.output_keys])
    ports = [
        Port(name, np.dtype(dtype).name, tuple(shape))
        for name, (dtype, shape) in zip(names, given + taken, strict=True)
    ]
    return ports[: len(given)], ports[len(given) :]


def _with_names(policy: Policy, inputs: list[Port], outputs: list[Port]) -> nn.Module:
    class Exported(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.policy = policy

        def forward(self, *values: Tensor) -> Any:
            results = self.policy(*values)
            shaped = tuple(
                result.reshape(result.shape[0], *port.shape).to(_dtype(port))
                for result, port in zip(results if len(outputs) > 1 else [results], outputs, strict=True)
            )
            return shaped if len(outputs) > 1 else shaped[0]

    # The exporter names the program's inputs after these parameters.
    names = ["self", *(port.name for port in inputs)]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    Exported.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Exported().eval()


def _identifiers(keys: list[Key]) -> list[str]:
    """Different names that both Python and ONNX accept."""
    names: list[str] = []
    for key in keys:
        name = re.sub(r"\W", "_", key if isinstance(key, str) else "_".join(key), flags=re.ASCII)
        name = name if name[:1].isalpha() else f"x{name}"
        while name in names or name == "self" or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def _leaves(space: Any) -> list[Any]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [space]
    members = space.values() if isinstance(space, spaces.Dict) else space
    return [leaf for member in members for leaf in _leaves(member)]


def _dtype(port: Port) -> torch.dtype:
    return arrays.torch_dtype(port.dtype)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own deprecations, and print a whole graph when they fail."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _NOISY_LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)
