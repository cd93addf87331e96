"""An actor and a critic that step along a policy gradient, on any backend: for one agent or for a group."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torch import nn

from canter.algorithms.common.actors import ActorNetwork, CategoricalActor, GaussianActor
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.learner import compiled_if_asked, make_optimizer, minimize
from canter.algorithms.common.networks import initialize_orthogonally, make_head
from canter.algorithms.common.options import setting
from canter.algorithms.common.settings import Settings
from canter.core import arrays
from canter.core.record import FlatPolicy, Record, wrap
from canter.fused.acting import CategoricalActing, GaussianActing
from canter.fused.mlp import FusedMLP
from canter.fused.policy_gradient import FusedPolicyGradient, with_view
from canter.modules import ActorValueOperator, ValueOperator, set_recurrent_mode

ROWS_PER_EVALUATION = 512  # Of a network, so that a rollout of images never lies in memory as floats.


@dataclass(frozen=True, kw_only=True)
class PolicyGradientSettings(Settings):
    num_envs: int = 16
    adam_eps: float = 1e-5
    max_grad_norm: float | None = 0.5
    rollout_steps: int = setting(128, "steps of each env in a batch", at_least=1)
    normalize_advantage: bool = setting(True, "standardise the advantages of each update")
    initial_log_std: float = setting(
        0.0, "first log deviation of actions, whose range is ±1", at_least=-10, at_most=5
    )


class PolicyGradient:
    """The actor and the critic are separate MLPs, behind one shared torso and memory where there are any.

    `make_loss(policy, critic)` defines the update, and `fused_options` make `FusedPolicyGradient` its gradient.
    With a `view_size`, the critic also reads a `view` of that many numbers a row, which the actor does not.
    """

    def __init__(
        self,
        actor: Any,
        settings: Any,
        rng: np.random.Generator,
        make_loss: Callable[[Any, Any], nn.Module],
        fused_options: Mapping[str, Any],
        view_size: int = 0,
    ) -> None:
        self.actor, self._device, self._is_fused = actor, settings.device, settings.backend == "fused"
        self._has_view = view_size > 0
        critic = initialize_orthogonally(make_head(actor.width + view_size, 1, settings), 1.0)
        self.critic = critic.to(settings.device)
        self.optimizer = make_optimizer(nn.ModuleList([actor, critic]).parameters(), settings.lr, settings)

        head, log_std = actor.head, getattr(actor, "log_std", None)
        self.acting: FlatPolicy = actor.flat_policy(explore=True)
        if settings.device == "cpu" and not actor.trunk():
            self.acting = (
                CategoricalActing(head, rng) if log_std is None else GaussianActing(head, log_std, rng)
            )
        self.objective: Any  # Holds the coefficients, which a schedule may change.
        if self._is_fused:
            self.objective = FusedPolicyGradient(head, critic, log_std, self.optimizer, **fused_options)
            self._fused_critic = FusedMLP(
                critic
            )  # Its changing counts of rows would evict the update's scratch.
        else:
            self.objective = make_loss(*self.modules)
            step = functools.partial(minimize, self.objective, self.optimizer)
            self._minimize = compiled_if_asked(step, settings)

    @functools.cached_property
    def modules(self) -> tuple[Any, Any]:
        """The policy and the critic, as TensorDict modules."""
        policy = self.actor.head_module()
        critic = ValueOperator(self.critic, [self.actor.head_key, *["view"] * self._has_view])
        if not (trunk := self.actor.trunk()):
            return policy, critic
        both = ActorValueOperator(TensorDictSequential(*trunk), policy, critic)
        return both.get_policy_operator(), both.get_value_operator()

    def values(self, steps: Record, view: np.ndarray | None = None) -> np.ndarray:
        """The critic's `[rows, 1]`, which the next call may overwrite."""
        if self._is_fused:
            return self._fused_critic.forward(with_view(steps["observation"], view))
        batch = self._batch(steps, view, next(iter(steps.values())).shape[:1])
        with torch.no_grad():
            return arrays.to_host(self.modules[1](batch)["state_value"])

    def step(self, columns: Record, rows: np.ndarray, view: np.ndarray | None = None) -> Mapping[str, Any]:
        """One update on those `rows`, which are single steps or sequences. The figures may be tensors."""
        if self._is_fused:
            return self.objective.update(columns, rows, view)
        chosen = {key: array.take(rows, 0) for key, array in columns.items()}
        with set_recurrent_mode(True):
            return self._minimize(self._batch(chosen, view, chosen["advantage"].shape[:-1]))

    def _batch(self, steps: Record, view: Any, shape: Sequence[int]) -> Any:
        batch = wrap(steps | {"view": view} if self._has_view else steps, shape)
        return batch if self._device == "cpu" else batch.to(self._device)


def stochastic_actor(settings: Any, interface: Interface, network: Any, memory_size: int = 0) -> ActorNetwork:
    actor = (
        CategoricalActor(interface, settings, network, memory_size)
        if interface.actions.discrete
        else GaussianActor(interface, settings, network, memory_size, settings.initial_log_std)
    )
    initialize_orthogonally(actor.head, 0.01)
    return actor


def mean_figures(steps: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, float]:
    return {name: float(sum(figures[name] for figures in steps)) / len(steps) for name in names}


def explained_variance(advantage: np.ndarray, target: np.ndarray) -> float:
    return 1 - float(advantage.var()) / (float(target.var()) + 1e-12)


def merged(array: np.ndarray) -> np.ndarray:
    """`array` with its first two dimensions as one."""
    return array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
