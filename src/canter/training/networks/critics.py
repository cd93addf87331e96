"""The networks that judge states and actions. They read an actor's features, and so share its torso."""

from typing import Any

from tensordict.nn import TensorDictSequential
from torch import Tensor, nn

from canter.core.errors import UsageError
from canter.modules import ValueOperator
from canter.modules.mlp import LayerStack
from canter.objectives.ensemble import Ensemble, ListEnsemble, StackedEnsemble
from canter.training.networks.actor import Actor
from canter.training.networks.layers import make_mlp, make_normalized_mlp


class Critic(LayerStack):
    """The layers from an actor's features to a state's value.

    Args:
        orthogonal: start with orthogonal weights.
        view_size: the critic also reads a "view" of this many numbers, which the actor does not.
    """

    def __init__(self, settings: Any, actor: Actor, *, orthogonal: bool = False, view_size: int = 0) -> None:
        mlp = make_mlp(actor.width + view_size, 1, settings, float(orthogonal)).to(settings.device)
        super().__init__(*mlp)
        vars(self).update(
            _actor=actor, _mlp=mlp
        )  # Not as modules, whose weights would be saved as the critic's.
        self._further = ["view"] * bool(view_size)

    def module(self) -> Any:
        """The critic as a TensorDict module that writes "state_value", for a loss."""
        actor = vars(self)["_actor"]
        return _on_trunk(actor, ValueOperator(vars(self)["_mlp"], [actor._key, *self._further]))


class Critics(nn.Module):
    """`count` networks that each value one continuous action, or all discrete ones at once.

    Args:
        bins: for a continuous action, give this many logits in place of one value.
    """

    def __init__(self, settings: Any, actor: Actor, count: int, *, bins: int = 1) -> None:
        super().__init__()
        actions = actor._interface.actions
        if actions.discrete and bins != 1:
            raise UsageError(
                "Critics have bins for continuous actions alone. For discrete ones, use a BinnedQHead."
            )
        inputs, outputs = (
            (actor.width, actions.size) if actions.discrete else (actor.width + actions.size, bins)
        )
        make = make_normalized_mlp if actor._rms_norm else make_mlp
        keys = ([actor._key], ["action_value"]) if actions.discrete else ([actor._key, "action"],)
        members = [
            _on_trunk(actor, ValueOperator(make(inputs, outputs, settings), *keys)) for _ in range(count)
        ]
        self.ensemble: Any = (StackedEnsemble if count > 1 else ListEnsemble)(members).to(settings.device)

    def module(self, *, of_choice: bool = False) -> Any:
        """The critics as one ensemble, for a loss. With `of_choice`, they value only the batch's discrete action."""
        return _OfChoice(self.ensemble) if of_choice else self.ensemble

    def only(self) -> Any:
        """The one critic, for a loss that takes no ensemble."""
        (critic,) = self.ensemble.members
        return critic


class _OfChoice(Ensemble):
    def __init__(self, of_all: Ensemble) -> None:
        super().__init__([of_all] * of_all.size)
        self.of_all, self.in_keys = of_all, [*of_all.in_keys, "action"]

    def values(
        self, step: Any, key: Any, given: Any = None, frozen: Any = False, members: Any = None
    ) -> Tensor:
        values = self.of_all.values(step, "action_value", None, frozen, members)
        action = (given or step.data)["action"]
        return values.gather(-1, action[None, ..., None].expand(*values.shape[:-1], 1))


def _on_trunk(actor: Actor, layers: Any) -> Any:
    return TensorDictSequential(*trunk, layers) if (trunk := actor._trunk()) else layers
