"""LSTM and GRU modules whose state travels in the TensorDict and restarts with each episode."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from canter.core.errors import UsageError, checks_arguments
from canter.core.record import Key, as_key, as_keys, key_parts, next_key, sibling_key
from canter.core.specs import Unbounded
from canter.modules.entries import flag_like, read
from canter.modules.unroll import cell, unroll


class _Mode(threading.local):
    def __init__(self) -> None:
        self.recurrent: bool | None = None


_mode = _Mode()
_MODES = {True: True, "recurrent": True, False: False, "sequential": False, None: None}
_WHAT_TO_ADD = (
    "Give the env InitTracker(), which marks each episode's first step, and this module's "
    "make_tensordict_primer(), which carries its state: env = env.append_transform(...)."
)


@contextlib.contextmanager
def set_recurrent_mode(mode: bool | str | None = True) -> Iterator[None]:
    """Within this block and thread, recurrent modules take the last batch dimension for time.

    With False they take one step for every row, and with None each follows its own default.
    """
    if mode not in _MODES:
        raise UsageError(f"The recurrent mode is one of {list(_MODES)}, not {mode!r}.")
    outer, _mode.recurrent = _mode.recurrent, _MODES[mode]
    try:
        yield
    finally:
        _mode.recurrent = outer


class _Recurrent(TensorDictModuleBase):
    _layer_class: ClassVar[type[nn.LSTM | nn.GRU]]
    _state_names: ClassVar[tuple[str, ...]]

    @checks_arguments
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        *,
        dropout: float = 0.0,
        in_key: Key | None = None,
        in_keys: Sequence[Key] | None = None,
        out_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        device: torch.device | str | int | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        super().__init__()
        self._layers_name = self._layer_class.__name__.lower()
        layers = self._layer_class(input_size, hidden_size, num_layers, bias, True, dropout, device=device)
        self.add_module(self._layers_name, layers)
        self.default_recurrent_mode = default_recurrent_mode

        inputs = self._keys("in_key", in_key, in_keys, self._state_names)
        if len(inputs) == len(self._state_names) + 1:
            inputs.append("is_init")
        self.in_keys = inputs
        self._input_key, *self._state_keys, self._is_init_key = inputs
        self.out_keys = self._keys("out_key", out_key, out_keys, [next_key(key) for key in self._state_keys])
        self._output_keys = list(self.out_keys)
        done = sibling_key(self._is_init_key, "done")
        self._done_keys = next_key(done), done

    def _keys(self, name: str, one: Key | None, several: Any, state: Sequence[Key]) -> list[Key]:
        if (one is None) == (several is None):
            raise UsageError(f"{type(self).__name__} takes either {name} or {name}s.")
        keys = [as_key(one), *state] if several is None else as_keys(list(several))
        names_is_init = name == "in_key" and bool(keys) and key_parts(keys[-1])[-1] == "is_init"
        if len(keys) - names_is_init != len(state) + 1:
            raise UsageError(
                f"{name}s names the features and then the state, such as {list(state)}: got {keys}."
            )
        return keys

    @property
    def _layers(self) -> nn.LSTM | nn.GRU:
        return getattr(self, self._layers_name)

    @property
    def recurrent_mode(self) -> bool:
        return bool(self.default_recurrent_mode if _mode.recurrent is None else _mode.recurrent)

    def make_tensordict_primer(self) -> Any:
        """The transform that makes an env carry this module's state from step to step."""
        from canter.envs.transforms import TensorDictPrimer

        layers = self._layers
        weight = next(layers.parameters())
        for key, written in zip(self._state_keys, self._output_keys[1:], strict=True):
            if written != next_key(key):
                raise UsageError(f"An env carries {key!r} on from {next_key(key)!r}, not from {written!r}.")
        spec = Unbounded((layers.num_layers, layers.hidden_size), dtype=weight.dtype)
        return TensorDictPrimer({key: spec.clone() for key in self._state_keys})

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        is_init = read(tensordict, self._is_init_key, self, _WHAT_TO_ADD)
        x = tensordict.get(self._input_key, None)
        if x is None or x.shape[tensordict.ndim :][-1:] != (self._layers.input_size,):
            raise UsageError(
                f"{type(self).__name__} needs {self._input_key!r} with {self._layers.input_size} features, "
                f"but it {'is missing' if x is None else f'has shape {tuple(x.shape)}'}."
            )
        is_init = flag_like(is_init, x.shape[:-1])
        time = tensordict.ndim - 1
        is_sequence = self.recurrent_mode and time >= 0
        restart = is_init
        if is_sequence and (follows_done := self._follows_done(tensordict, is_init.shape)) is not None:
            restart, is_init = is_init | follows_done, is_init & ~follows_done
        stored = [self._stored_state(tensordict, key, x, is_init) for key in self._state_keys]
        if is_sequence and x.shape[time] > 1:
            outputs = self._sequence(x, stored, restart, time)
        else:
            outputs = self._step(x, stored)
        if not is_sequence:
            # A loop without a primer leaves the last episode's state here, which a sequence would take up.
            for key, state in zip(self._state_keys, stored, strict=True):
                if tensordict.get(key, None) is not None:
                    tensordict.set(key, state)
        for key, value in zip(self._output_keys, outputs, strict=True):
            tensordict.set(key, value)
        return tensordict

    def _stored_state(self, data: TensorDictBase, key: Key, x: Tensor, is_init: Tensor) -> Tensor:
        shape = (*x.shape[:-1], self._layers.num_layers, self._layers.hidden_size)
        state = data.get(key, None)
        if state is None:
            return x.new_zeros(()).expand(shape)
        if state.shape != shape:
            raise UsageError(
                f"{type(self).__name__} needs {key!r} of shape {shape}, not {tuple(state.shape)}. "
                "If another module keeps its state there, give each its own in_keys and out_keys."
            )
        return torch.where(is_init.view(*is_init.shape, 1, 1), 0.0, state.to(x.dtype))

    def _follows_done(self, data: TensorDictBase, shape: torch.Size) -> Tensor | None:
        """The steps of a sequence that go on from their stored state, whatever `is_init` says.

        That state is zero where an episode starts. It is not in a step's "next" part, whose `is_init` is
        never true, nor where a slice starts in mid-episode, which samplers mark with `is_init`. Slices
        end in a `done`, so the first step counts as following the last.
        """
        for key in self._done_keys:
            done = data.get(key, None)
            if done is not None:
                return flag_like(done, shape).roll(1, data.ndim - 1)
        return None

    def _step(self, x: Tensor, stored: list[Tensor]) -> list[Tensor]:
        shape, width = stored[0].shape, stored[0].shape[-1]
        x, after = x.reshape(-1, x.shape[-1]), []
        for layer, weights in enumerate(self._layers.all_weights):
            before = [part.select(-2, layer).reshape(-1, width) for part in stored]
            after.append(cell(self._dropped(x, layer), before, weights))
            x = after[-1][0]
        states = [torch.stack(part, -2).view(shape) for part in zip(*after, strict=True)]
        return [x.view(*shape[:-2], width), *states]

    def _sequence(self, x: Tensor, stored: list[Tensor], restart: Tensor, time: int) -> list[Tensor]:
        shape = x.movedim(time, 0).shape[:-1]
        rows = shape[0], shape[1:].numel()

        def time_first(value: Tensor) -> Tensor:
            return value.movedim(time, 0).reshape(*rows, *value.shape[len(shape) :])

        def as_given(value: Tensor) -> Tensor:
            return value.reshape(*shape, value.shape[-1]).movedim(0, time)

        x, restart, after = time_first(x), time_first(restart), []
        for layer, weights in enumerate(self._layers.all_weights):
            starts = [time_first(part.select(-2, layer)) for part in stored]
            after.append(unroll(self._dropped(x, layer), starts, restart, weights))
            x = after[-1][0]
        states = [torch.stack([as_given(each) for each in part], -2) for part in zip(*after, strict=True)]
        return [as_given(x).contiguous(), *states]

    def _dropped(self, x: Tensor, layer: int) -> Tensor:
        return nn.functional.dropout(x, self._layers.dropout, self._layers.training) if layer else x


class LSTMModule(_Recurrent):
    """An LSTM on TensorDicts. Each row is one step, unless `set_recurrent_mode` is on.

    It reads its state `[..., num_layers, hidden_size]` from "recurrent_state_h" and "recurrent_state_c", as
    zeros where "is_init" is true or the entry is missing, and writes the new state under "next".
    `make_tensordict_primer()` gives the transform by which an env carries that state.

    Args:
        in_key: the features that it reads, `[..., input_size]`.
        in_keys: in place of `in_key`, the features and then the state.
        out_key: the features that it writes, `[..., hidden_size]`.
        out_keys: in place of `out_key`, the features and then the next state.
        dropout: its probability, between layers.
        default_recurrent_mode: the mode where `set_recurrent_mode` has set none.
    """

    _layer_class = nn.LSTM
    _state_names = ("recurrent_state_h", "recurrent_state_c")


class GRUModule(_Recurrent):
    """A GRU on TensorDicts. Each row is one step, unless `set_recurrent_mode` is on.

    It reads its state `[..., num_layers, hidden_size]` from "recurrent_state", as zeros where "is_init" is
    true or the entry is missing, and writes the new state under "next". `make_tensordict_primer()` gives the
    transform by which an env carries that state.

    Args:
        in_key: the features that it reads, `[..., input_size]`.
        in_keys: in place of `in_key`, the features and then the state.
        out_key: the features that it writes, `[..., hidden_size]`.
        out_keys: in place of `out_key`, the features and then the next state.
        dropout: its probability, between layers.
        default_recurrent_mode: the mode where `set_recurrent_mode` has set none.
    """

    _layer_class = nn.GRU
    _state_names = ("recurrent_state",)
