"""The networks that act: an optional torso, an optional memory, and a head."""

from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictModuleBase
from torch import Tensor, nn

from canter.algorithms.common.interface import Interface
from canter.algorithms.common.networks import make_head, make_torso
from canter.algorithms.common.settings import Settings
from canter.core import arrays
from canter.core.record import FlatPolicy, Record, to_tensor
from canter.modules import GRUModule, IndependentNormal, MaskedCategorical, ProbabilisticActor
from canter.modules.categorical import IndexCategorical
from canter.modules.unroll import cell


class ActorNetwork(nn.Module):
    """Acts on plain tensors through `act`; `trunk` gives the same layers as TensorDict modules, for a loss."""

    def __init__(
        self, interface: Interface, settings: Settings, network: Any, outputs: int, memory_size: int = 0
    ) -> None:
        super().__init__()
        self.masked = interface.mask_key is not None
        self.torso = make_torso(interface, network)
        self.width = self.torso.out_features if self.torso else interface.features.vector_size
        self.head_key = "encoded" if self.torso else "observation"
        self.memory = None
        if memory_size:
            self.memory = GRUModule(self.width, memory_size, in_key=self.head_key, out_key="remembered")
            self.width, self.head_key = memory_size, "remembered"
        self.memory_size = memory_size
        self.head = make_head(self.width, outputs, settings)

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        """The `action` for the head's output, and whatever else training keeps of the choice."""
        raise NotImplementedError

    def act(self, step: Record, explore: bool) -> Record:
        """One step for each row of `Features`. A memory reads `recurrent_state` and writes it under `next`."""
        encoded = (
            self.torso(*(step[key] for key in self.torso.in_keys)) if self.torso else step["observation"]
        )
        carried: Record = {}
        if self.memory:
            (encoded,) = cell(encoded, [step["recurrent_state"][:, 0]], self.memory.gru.all_weights[0])
            carried["next", "recurrent_state"] = encoded[:, None]
        return self.choose(self.head(encoded), step.get("action_mask"), explore) | carried

    def flat_policy(self, explore: bool) -> FlatPolicy:
        """`act` on NumPy arrays, wherever the weights are."""
        device = next(self.parameters()).device
        keys = [*(self.torso.in_keys if self.torso else ["observation"]), "action_mask", "recurrent_state"]

        def act(record: Record) -> Record:
            step: Record = {key: to_tensor(record[key]).to(device) for key in keys if key in record}
            return {key: arrays.to_host(value) for key, value in self.act(step, explore).items()}

        return act

    def trunk(self) -> list[TensorDictModuleBase]:
        """The modules that come before the head, and write `head_key`."""
        torso = [TensorDictModule(self.torso, self.torso.in_keys, ["encoded"])] if self.torso else []
        return [*torso, self.memory] if self.memory else [*torso]


class CategoricalActor(ActorNetwork):
    """The head gives the logits of the legal actions."""

    def __init__(self, interface: Interface, settings: Settings, network: Any, memory_size: int = 0) -> None:
        super().__init__(interface, settings, network, interface.actions.size, memory_size)

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        if not explore:
            return {"action": best_legal(output, mask)}
        distribution = IndexCategorical(output, mask=mask)
        action = distribution.sample()
        return {"action": action, "action_log_prob": distribution.log_prob(action)}

    def head_module(self) -> ProbabilisticActor:
        return ProbabilisticActor(
            TensorDictModule(self.head, [self.head_key], ["logits"]),
            {"logits": "logits", "mask": "action_mask"} if self.masked else ["logits"],
            distribution_class=MaskedCategorical if self.masked else IndexCategorical,
            return_log_prob=True,
        )


class GaussianActor(ActorNetwork):
    """The head gives the mean of a Gaussian whose deviation is the same in every state."""

    def __init__(
        self, interface: Interface, settings: Settings, network: Any, memory_size: int, initial_log_std: float
    ) -> None:
        super().__init__(interface, settings, network, interface.actions.size, memory_size)
        self.log_std = nn.Parameter(torch.full((interface.actions.size,), initial_log_std))

    def choose(self, output: Tensor, mask: Tensor | None, explore: bool) -> Record:
        if not explore:
            return {"action": output}
        distribution = IndependentNormal(output, self.log_std.exp())
        action = distribution.sample()
        return {"action": action, "action_log_prob": distribution.log_prob(action)}

    def head_module(self) -> ProbabilisticActor:
        parameters = TensorDictModule(
            _WithDeviation(self.head, self.log_std), [self.head_key], ["loc", "scale"]
        )
        return ProbabilisticActor(
            parameters, ["loc", "scale"], distribution_class=IndependentNormal, return_log_prob=True
        )


class _WithDeviation(nn.Module):
    def __init__(self, head: nn.Module, log_std: nn.Parameter) -> None:
        super().__init__()
        self.head, self.log_std = head, log_std

    def forward(self, encoded: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.head(encoded)
        return mean, self.log_std.exp().expand_as(mean)


def best_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """The index of each row's highest score among those that `mask` allows."""
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).argmax(-1)
