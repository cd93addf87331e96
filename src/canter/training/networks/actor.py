"""The network that acts: an optional torso, an optional memory, and a head."""

from typing import Any

import numpy as np
from torch import Tensor, nn

from canter import modules
from canter.core.errors import UsageError
from canter.core.record import Record
from canter.training.networks.acting import Outputs
from canter.training.networks.heads import CategoricalHead, Head, QValueHead, _Function
from canter.training.networks.layers import Torso, make_mlp, make_normalized_mlp
from canter.training.networks.parts import PartsHead

# Kept beside the actor that last asked, and not in it, since a copy of an actor must not run the original.
_NEXT_OUTPUTS: dict[nn.Module, Outputs] = {}


class Actor(nn.Module):
    """Built from the spaces and from `--hidden`, `--activation`, `--network` and `--recurrent`.

    Images, entities and the user's own network make a `torso`. Critics that are built on the actor share that.

    Args:
        head: says what the output means, such as `CategoricalHead()`. It gets the hidden layers.
        orthogonal: start as policy gradients like it, with orthogonal weights and an output near 0.
        layer_norm: put a layer norm before each activation of the head.
        rms_norm: put an RMS norm without weights there instead, and in the `Critics` that are built on this actor.
        light_convolutions: read images with the network of Mnih et al. (2013), for a third of the arithmetic.

    Attributes:
        width: the number of features that the head reads.
    """

    def __init__(
        self,
        settings: Any,
        interface: Any,
        head: Head,
        *,
        orthogonal: bool = False,
        layer_norm: bool = False,
        rms_norm: bool = False,
        light_convolutions: bool = False,
    ) -> None:
        super().__init__()
        if rms_norm and (orthogonal or layer_norm):
            raise UsageError(
                "rms_norm has a start of its own, and goes with neither orthogonal nor layer_norm."
            )
        if interface.in_parts and not isinstance(head, PartsHead):
            raise UsageError(
                f"A {type(head).__name__} cannot give an action in parts. Use policy_head(settings, interface), "
                'or leave "multi-part" out of the algorithm\'s actions.'
            )
        if not interface.in_parts and isinstance(head, CategoricalHead | QValueHead) != interface.discrete:
            raise UsageError(
                f"A {type(head).__name__} cannot give this env's {interface.actions.kind} actions."
            )
        self._interface, self._input_keys = interface, list(interface.features.keys)
        has_torso = settings.network is not None or interface.features.keys != ["observation"]
        self.torso = Torso(interface, settings.network, light_convolutions) if has_torso else None
        self.width = self.torso.out_features if self.torso else interface.features.vector_size
        self._key = "encoded" if self.torso else "observation"  # Where a loss finds the head's input.
        self.memory = None
        if getattr(settings, "recurrent", False):
            self.memory = modules.GRUModule(
                self.width, settings.memory_size, in_key=self._key, out_key="remembered"
            )
            self.width, self._key = settings.memory_size, "remembered"
            self._input_keys.append("recurrent_state")
        head._actions = interface.actions.size
        outputs = head._fit_to(self, interface.actions.size)
        self._rms_norm = rms_norm
        if rms_norm:
            self.head = head.extend(make_normalized_mlp(self.width, outputs, settings))
        else:
            self.head = head.extend(make_mlp(self.width, outputs, settings, 0.01 * orthogonal, layer_norm))
        self.to(settings.device)

    def features(self, step: Any) -> Tensor:
        """What the head reads, `[..., width]`, for the batch of a loss or for its "next"."""
        from tensordict.nn import TensorDictSequential

        if not self.memory:
            return self._encode(step)[0]
        # What followed starts from its stored state.
        with modules.set_recurrent_mode("next" in step.keys()):  # noqa: SIM118
            return TensorDictSequential(*self._trunk())(step.copy())[self._key]

    def module(self, *, trains_torso: bool = True) -> Any:
        """The actor as a TensorDict module on the same weights, which the losses of `canter.objectives` take."""
        from tensordict.nn import TensorDictModule, TensorDictSequential

        trunk, head = self._trunk(), self.head._module(self._key, self._interface.mask_key is not None)
        if trunk and not trains_torso:
            trunk.append(TensorDictModule(_Function(Tensor.detach), [self._key], [self._key]))
        return TensorDictSequential(*trunk, head) if trunk else head

    def head_parameters(self) -> list[nn.Parameter]:
        """The weights that the actor shares with no critic."""
        return [*self.head.parameters(), *self.parameters(recurse=False)]

    def next_outputs(self, batch: Record) -> np.ndarray:
        """The head's output for each next observation of a collected batch, `[envs, steps, outputs]`."""
        shape = batch["next", "done"].shape[:-1]
        if self not in _NEXT_OUTPUTS:
            _NEXT_OUTPUTS.clear()
            _NEXT_OUTPUTS[self] = Outputs(self, self.head)
        return _NEXT_OUTPUTS[self](batch, following=np.ones(shape, bool)).reshape(*shape, -1)

    def _encode(self, step: Any) -> tuple[Tensor, Record]:
        """The features of one step for each row, and under "next" what the memory carries on."""
        encoded = (
            self.torso(*(step[key] for key in self.torso.in_keys)) if self.torso else step["observation"]
        )
        if not self.memory:
            return encoded, {}
        from canter.modules.unroll import cell

        (encoded,) = cell(encoded, [step["recurrent_state"][:, 0]], self.memory.gru.all_weights[0])
        return encoded, {("next", "recurrent_state"): encoded[:, None]}

    def _trunk(self) -> list[Any]:
        """The TensorDict modules before the head. They are made once, so that a loss sees what networks share."""
        from tensordict.nn import TensorDictModule

        if "_stages" not in vars(self):
            torso = [TensorDictModule(self.torso, self.torso.in_keys, ["encoded"])] if self.torso else []
            self._stages = [*torso, self.memory] if self.memory else torso
        return list(self._stages)
