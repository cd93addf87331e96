"""Multi-agent PPO (Yu et al., 2022), and with an independent critic IPPO (de Witt et al., 2020)."""

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from canter.algorithms.common.algorithm import NormalizingAlgorithm
from canter.algorithms.common.options import setting
from canter.algorithms.common.policy import Policy
from canter.algorithms.common.policy_gradient import (
    ROWS_PER_EVALUATION,
    PolicyGradient,
    explained_variance,
    mean_figures,
    merged,
    stochastic_actor,
)
from canter.algorithms.common.team import Group, Roster, TeamPolicy
from canter.algorithms.common.team_task import TeamTask, lanes
from canter.algorithms.ppo import FIGURES, ClipSettings, clip_options, clipped_loss
from canter.core.record import Record
from canter.objectives.value.functional import generalized_advantage_estimate


@dataclass(frozen=True, kw_only=True)
class MAPPOSettings(ClipSettings):
    rollout_steps: int = 64
    entropy_coeff: float = 0.01
    critic: Literal["central", "independent"] = setting(
        "central", "whether an agent's critic also sees the whole env, or only what that agent sees"
    )
    share_params: bool = setting(
        True, "one actor and critic for each group of like agents, not for each agent"
    )
    minibatch_size: int = setting(256, "most steps of single agents in one update", at_least=1)


class MAPPO(NormalizingAlgorithm):
    """Each group of agents learns by PPO from its own rewards. A frame is one step of a whole env."""

    Settings = MAPPOSettings

    def __init__(self, settings: MAPPOSettings, task: TeamTask, network: Any) -> None:
        super().__init__(settings, task, network)
        self.groups, self.learners = task.roster.groups, list[PolicyGradient]()
        make_loss, options = functools.partial(clipped_loss, settings), clip_options(settings)
        for index, group in enumerate(self.groups):
            actor = stochastic_actor(settings, group.interface, network).to(settings.device)
            learner = PolicyGradient(actor, settings, self.rng, make_loss, options, task.view_size)
            self.learners.append(learner)
            self.networks.update({f"actor_{index}": actor, f"critic_{index}": learner.critic})
            self.parts[f"optimizer_{index}"] = learner.optimizer

    @classmethod
    def make_policy(cls, settings: Any, interface: dict[str, Any], network: Any) -> TeamPolicy:
        roster = Roster.from_json(interface)
        policies = [
            Policy(each, stochastic_actor(settings, each, network), settings.normalize_observations)
            for each in (group.interface for group in roster.groups)
        ]
        return TeamPolicy(roster, policies)

    def policy(self) -> TeamPolicy:
        policies = [
            Policy.trained(group.interface, learner.actor, self.task.moments.get(group.name))
            for group, learner in zip(self.groups, self.learners, strict=True)
        ]
        return TeamPolicy(self.task.roster, policies)

    def next_batch(self) -> Record:
        self._lr = self.schedule(self.settings.lr, self.settings.lr_schedule, self.frames)
        self.networks.eval()
        return self.task.collect([learner.acting for learner in self.learners], self.settings.rollout_steps)

    def update(self, batch: Record) -> dict[str, float]:
        all_columns, view = self.with_advantages(batch)
        self.networks.train()
        figures = {"lr": self._lr}
        for group, learner, columns in zip(self.groups, self.learners, all_columns, strict=True):
            if not (count := len(columns["advantage"])):
                continue
            learner.optimizer.lr = self._lr
            minibatches = math.ceil(count / self.settings.minibatch_size)
            steps = [
                learner.step(columns, rows, view.take(columns["step"].take(rows), 0))
                for _ in range(self.settings.epochs)
                for rows in np.array_split(self.rng.permutation(count), minibatches)
            ]
            self.updates += len(steps)
            own = mean_figures(steps, FIGURES)
            own["explained_variance"] = explained_variance(columns["advantage"], columns["value_target"])
            figures |= {self.task.roster.named(name, group): value for name, value in own.items()}
        return figures

    def with_advantages(self, batch: Record) -> tuple[list[Record], np.ndarray]:
        """For each group a row for each action that an agent took, and the views that their `step` indexes."""
        task, settings = self.task, self.settings
        seen, view = task.seen(batch)
        # A step's next value is the following step's own, except where an agent or the batch ends.
        ends = batch["next", "done"][..., 0].copy()
        ends[:, -1] = True
        for group in self.groups:
            ends |= (batch["next", group.name, "truncated"][..., 0] & batch[group.name, "mask"]).any(2)
        seen_next, next_view = task.seen_next(batch, ends)

        all_columns = []
        for group, learner in zip(self.groups, self.learners, strict=True):
            name, present = group.name, batch[group.name, "mask"]
            value = _values(group, learner, seen[name], view).reshape(*present.shape, 1)
            next_value = np.roll(value, -1, 1)
            next_value[ends] = _values(group, learner, seen_next[name], next_view)
            estimates = generalized_advantage_estimate(
                settings.gamma,
                settings.gae_lambda,
                lanes(value),
                lanes(next_value),
                **task.rewards(batch, group),
            )
            envs, times, agents = present.nonzero()
            step = envs * present.shape[1] + times
            columns: Record = {key: array[step, agents] for key, array in seen[name].items()} | {"step": step}
            for key, array in zip(("advantage", "value_target"), estimates, strict=True):
                columns[key] = array[envs * present.shape[2] + agents, times]
            all_columns.append(columns)
        return all_columns, view


def _values(group: Group, learner: PolicyGradient, seen: Record, view: np.ndarray) -> np.ndarray:
    """`[steps, agents, 1]`, for features of `[steps, agents, ...]` and views of `[steps, size]`."""
    inputs: Record = {key: merged(seen[key]) for key in group.interface.features.keys}
    agents = len(group.agents)
    values = np.empty((len(view) * agents, 1), np.float32)
    for rows in np.array_split(np.arange(len(values)), math.ceil(len(values) / ROWS_PER_EVALUATION)):
        chosen = {key: array.take(rows, 0) for key, array in inputs.items()}
        values[rows] = learner.values(chosen, view[rows // agents])
    return group.by_env(values)
