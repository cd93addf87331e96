"""Multi-agent PPO (Yu et al., 2022), and with an independent critic IPPO (de Witt et al., 2020)."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from tensordict.nn import TensorDictSequential
from torch import nn

from canter.algorithms.common.actors import ActorNetwork, CategoricalActor, GaussianActor
from canter.algorithms.common.algorithm import Algorithm
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.learner import compiled_if_asked, make_optimizer, minimize
from canter.algorithms.common.networks import initialize_orthogonally, make_head
from canter.algorithms.common.options import setting
from canter.algorithms.common.policy import Policy
from canter.algorithms.common.settings import Settings
from canter.algorithms.common.team import Group, Roster, TeamPolicy
from canter.algorithms.common.team_task import TeamTask, lanes, merged
from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import FlatPolicy, Record, wrap
from canter.fused.acting import CategoricalActing, GaussianActing
from canter.fused.mlp import FusedMLP
from canter.fused.policy_gradient import FusedPolicyGradient
from canter.modules import ValueOperator
from canter.objectives import ClipPPOLoss
from canter.objectives.value.functional import generalized_advantage_estimate

_FIGURES = ("loss_objective", "loss_critic", "entropy", "kl_approx", "clip_fraction", "grad_norm")
_COEFFICIENTS = ("clip_epsilon", "entropy_coeff", "critic_coeff", "normalize_advantage")
_ROWS_PER_EVALUATION = 512


@dataclass(frozen=True, kw_only=True)
class MAPPOSettings(Settings):
    num_envs: int = 16
    lr: float = 1e-3
    lr_schedule: Literal["constant", "linear"] = "linear"
    adam_eps: float = 1e-5
    max_grad_norm: float | None = 0.5
    critic: Literal["central", "independent"] = setting(
        "central", "whether an agent's critic also sees the whole env, or only what that agent sees"
    )
    share_params: bool = setting(
        True, "one actor and critic for each group of like agents, not for each agent"
    )
    rollout_steps: int = setting(64, "steps of each env in a batch", at_least=1)
    minibatch_size: int = setting(256, "most steps of single agents in one update", at_least=1)
    epochs: int = setting(10, "passes over each batch", at_least=1)
    gae_lambda: float = setting(0.95, "λ of the advantage estimate", at_least=0, at_most=1)
    clip_epsilon: float = setting(0.2, "how far the ratio of probabilities may move from 1", above=0)
    entropy_coeff: float = setting(0.01, "weight of the entropy bonus", at_least=0)
    critic_coeff: float = setting(0.5, "weight of the critic's loss", at_least=0)
    normalize_advantage: bool = setting(True, "standardise the advantages of each update")
    initial_log_std: float = setting(
        0.0, "first log deviation of actions, whose range is ±1", at_least=-10, at_most=5
    )


class MAPPO(Algorithm):
    """Each group of agents learns by PPO from its own rewards. A frame is one step of a whole env."""

    Settings = MAPPOSettings

    def __init__(self, settings: MAPPOSettings, task: TeamTask, network: Any) -> None:
        super().__init__(settings, task, network)
        self.learners = [
            GroupLearner(group, task.view_size, settings, network, self.rng) for group in task.roster.groups
        ]
        for index, learner in enumerate(self.learners):
            self.networks.update({f"actor_{index}": learner.actor, f"critic_{index}": learner.critic})
            self.parts[f"optimizer_{index}"] = learner.optimizer

    @classmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> TeamPolicy:
        roster = Roster.from_json(interface)
        policies = [
            Policy(
                group.interface, _actor(settings, group.interface, network), settings.normalize_observations
            )
            for group in roster.groups
        ]
        return TeamPolicy(roster, policies)

    def policy(self) -> TeamPolicy:
        policies = []
        for learner in self.learners:
            moments = self.task.moments.get(learner.group.name)
            policies.append(Policy(learner.group.interface, learner.actor, moments is not None))
            if moments:
                policies[-1].take_statistics(moments)
        return TeamPolicy(self.task.roster, policies)

    def next_batch(self) -> Record:
        self._lr = self.schedule(self.settings.lr, self.settings.lr_schedule, self.frames)
        self.networks.eval()
        return self.task.collect([learner.acting for learner in self.learners], self.settings.rollout_steps)

    def update(self, batch: Record) -> dict[str, float]:
        all_columns, view = self.with_advantages(batch)
        self.networks.train()
        figures = {"lr": self._lr}
        for learner, columns in zip(self.learners, all_columns, strict=True):
            if not (count := len(columns["advantage"])):
                continue
            learner.optimizer.lr = self._lr
            minibatches = math.ceil(count / self.settings.minibatch_size)
            steps = [
                learner.step(columns, view, rows)
                for _ in range(self.settings.epochs)
                for rows in np.array_split(self.rng.permutation(count), minibatches)
            ]
            self.updates += len(steps)
            own = {name: float(sum(step[name] for step in steps)) / len(steps) for name in _FIGURES}
            variances = [float(columns[key].var()) for key in ("advantage", "value_target")]
            own["explained_variance"] = 1 - variances[0] / (variances[1] + 1e-12)
            figures |= {self.task.roster.named(name, learner.group): value for name, value in own.items()}
        return figures

    def with_advantages(self, batch: Record) -> tuple[list[Record], np.ndarray]:
        """For each group a row for each action that an agent took, and the views that their `step` indexes."""
        task, settings = self.task, self.settings
        seen, view = task.seen(batch)
        # A step's next value is the following step's own, except where an agent or the batch ends.
        ends = batch["next", "done"][..., 0].copy()
        ends[:, -1] = True
        for group in task.roster.groups:
            ends |= (batch["next", group.name, "truncated"][..., 0] & batch[group.name, "mask"]).any(2)
        seen_next, next_view = task.seen_next(batch, ends)

        all_columns = []
        for learner in self.learners:
            name, present = learner.group.name, batch[learner.group.name, "mask"]
            value = learner.values(seen[name], view).reshape(*present.shape, 1)
            next_value = np.roll(value, -1, 1)
            next_value[ends] = learner.values(seen_next[name], next_view)
            estimates = generalized_advantage_estimate(
                settings.gamma,
                settings.gae_lambda,
                lanes(value),
                lanes(next_value),
                **task.rewards(batch, learner.group),
            )
            envs, times, agents = present.nonzero()
            step = envs * present.shape[1] + times
            columns: Record = {key: array[step, agents] for key, array in seen[name].items()} | {"step": step}
            for key, array in zip(("advantage", "value_target"), estimates, strict=True):
                columns[key] = array[envs * present.shape[2] + agents, times]
            all_columns.append(columns)
        return all_columns, view

    def state_dict(self) -> dict[str, Any]:
        normalizers = {name: moments.state_dict() for name, moments in self.task.normalizers().items()}
        return super().state_dict() | {"normalizers": normalizers}

    def start_from(self, state: dict[str, Any]) -> None:
        super().start_from(state)
        ours, theirs = self.task.normalizers(), state["normalizers"]
        if any(name.startswith("observation") for name in ours.keys() ^ theirs.keys()):
            raise UsageError(
                "The saved networks do not fit: use the same agents and --normalize-observations as the saved run."
            )
        for name in ours.keys() & theirs.keys():
            ours[name].load_state_dict(theirs[name])


class GroupLearner:
    """A group's actor and critic. The critic reads what the actor's head reads, and then the step's view."""

    def __init__(self, group: Group, view_size: int, settings: Any, network: Any, rng: Any) -> None:
        self.group, self._device, self._is_fused = group, settings.device, settings.backend == "fused"
        actor: Any = _actor(settings, group.interface, network).to(settings.device)
        self.actor = actor
        self.critic = initialize_orthogonally(make_head(actor.width + view_size, 1, settings), 1.0).to(
            settings.device
        )
        self.optimizer = make_optimizer(
            nn.ModuleList([actor, self.critic]).parameters(), settings.lr, settings
        )
        log_std = getattr(actor, "log_std", None)
        self.acting: FlatPolicy = actor.flat_policy(explore=True)
        if settings.device == "cpu" and not actor.trunk():
            self.acting = (
                CategoricalActing(actor.head, rng)
                if log_std is None
                else GaussianActing(actor.head, log_std, rng)
            )
        coefficients = {name: getattr(settings, name) for name in _COEFFICIENTS}
        if self._is_fused:
            self._gradient = FusedPolicyGradient(
                actor.head, self.critic, log_std, self.optimizer, **coefficients
            )
            self._fused_critic = self._gradient._critic = _CriticWithView(self.critic)
            return
        policy, critic, trunk = (
            actor.head_module(),
            ValueOperator(self.critic, [actor.head_key, "view"]),
            actor.trunk(),
        )
        self._value_module = TensorDictSequential(*trunk, critic)
        loss = ClipPPOLoss(
            TensorDictSequential(*trunk, policy) if trunk else policy,
            self._value_module,
            loss_critic_type="l2",
            log_explained_variance=False,
            **coefficients,
        )
        self._minimize = compiled_if_asked(functools.partial(minimize, loss, self.optimizer), settings)

    def values(self, seen: Record, view: np.ndarray) -> np.ndarray:
        """`[steps, agents, 1]`, for features of `[steps, agents, ...]` and views of `[steps, size]`."""
        inputs: Record = {key: merged(seen[key]) for key in self.group.interface.features.keys}
        agents = len(self.group.agents)
        values = np.empty((len(view) * agents, 1), np.float32)
        for rows in np.array_split(np.arange(len(values)), math.ceil(len(values) / _ROWS_PER_EVALUATION)):
            if self._is_fused:
                self._fused_critic.view = view[rows // agents]
                values[rows] = self._fused_critic.forward(inputs["observation"][rows])
                continue
            with torch.no_grad():
                valued = self._value_module(self._batch(inputs, rows, view[rows // agents]))
            values[rows] = arrays.to_host(valued["state_value"])
        return self.group.by_env(values)

    def step(self, columns: Record, view: np.ndarray, rows: np.ndarray) -> Mapping[str, Any]:
        """One update on those `rows`. The figures may be tensors."""
        views = view.take(columns["step"].take(rows), 0)
        if not self._is_fused:
            return self._minimize(self._batch(columns, rows, views))
        self._fused_critic.view = views
        return self._gradient.update(columns, rows)

    def _batch(self, columns: Record, rows: np.ndarray, views: np.ndarray) -> Any:
        batch = wrap(
            {key: array.take(rows, 0) for key, array in columns.items()} | {"view": views}, [len(rows)]
        )
        return batch if self._device == "cpu" else batch.to(self._device)


class _CriticWithView(FusedMLP):
    """Joins `view` to the observations, which are all that the fused policy gradient gives its critic."""

    view: np.ndarray

    def forward(self, observation: np.ndarray) -> np.ndarray:
        return super().forward(np.concatenate([observation, self.view], 1))


def _actor(settings: Any, interface: Interface, network: Any) -> ActorNetwork:
    actor = (
        CategoricalActor(interface, settings, network)
        if interface.actions.discrete
        else GaussianActor(interface, settings, network, 0, settings.initial_log_std)
    )
    initialize_orthogonally(actor.head, 0.01)
    return actor
