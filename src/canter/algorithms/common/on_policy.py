"""What PPO, A2C and REINFORCE share: an actor and a critic that learn from each rollout and then drop it."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from canter.algorithms.common.actors import ActorNetwork
from canter.algorithms.common.env_algorithm import EnvAlgorithm, bytes_per_step
from canter.algorithms.common.interface import Interface
from canter.algorithms.common.options import setting
from canter.algorithms.common.policy_gradient import (
    ROWS_PER_EVALUATION,
    PolicyGradient,
    PolicyGradientSettings,
    explained_variance,
    mean_figures,
    merged,
    stochastic_actor,
)
from canter.algorithms.common.task import Task
from canter.core import arrays
from canter.core.ranks import ALONE, Ranks
from canter.core.record import Record, next_key, wrap
from canter.envs import InitTracker
from canter.objectives.statistics import log_prob
from canter.objectives.step import Step
from canter.objectives.value.functional import generalized_advantage_estimate

_LEAST_DEVIATION = 1e-6  # Of advantages, as in ClipPPOLoss.


@dataclass(frozen=True, kw_only=True)
class OnPolicySettings(PolicyGradientSettings):
    recurrent: bool = setting(False, "give the networks a GRU, for envs that need memory")
    memory_size: int = setting(64, "width of the GRU", at_least=1)
    ray: str | None = setting(
        None, "collect in --workers Ray actors (2 by default): local, auto or a cluster's HOST:PORT"
    )


class OnPolicy(EnvAlgorithm):
    ranks = ALONE

    def __init__(self, settings: Any, task: Task, network: Any) -> None:
        super().__init__(settings, task, network)
        actor = self.actor
        self.learner = PolicyGradient(actor, settings, self.rng, self.make_loss, self.fused_options())
        self.critic = self.networks["critic"] = self.learner.critic
        self.optimizer = self.parts["optimizer"] = self.learner.optimizer
        self._input_keys = list(task.interface.features.keys)
        if actor.memory:
            task.env.append_transform(InitTracker()).append_transform(actor.memory.make_tensordict_primer())
            self._input_keys += ["is_init", "recurrent_state"]

    @classmethod
    def make_actor(cls, settings: Any, interface: Interface, network: Any) -> ActorNetwork:
        return stochastic_actor(settings, interface, network, settings.memory_size * settings.recurrent)

    @classmethod
    def rows_per_update(cls, settings: Any) -> int:
        return settings.num_envs * settings.rollout_steps

    @classmethod
    def memory_needed(cls, settings: Any, interface: Interface) -> tuple[int, str]:
        steps = settings.num_envs * settings.rollout_steps
        return steps * (4 * bytes_per_step(interface) + 64), "--num-envs or --rollout-steps"

    @classmethod
    def defaults_for(cls, interface: Interface, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(interface, given)
        return defaults | {"hidden": (), "num_envs": 8} if interface.features.image_scales else defaults

    @classmethod
    def why_not_fused(cls, settings: Any, interface: Interface) -> str | None:
        return (
            "--recurrent needs autograd" if settings.recurrent else super().why_not_fused(settings, interface)
        )

    @abstractmethod
    def make_loss(self, policy: Any, critic: Any) -> torch.nn.Module:
        """The loss, which defines the update."""

    @abstractmethod
    def fused_options(self) -> dict[str, Any]:
        """The arguments that make `FusedPolicyGradient` the gradient of that loss."""

    def share_updates(self, ranks: Ranks) -> None:
        """From now on, make each update together with the other ranks, from the first one's weights."""
        self.ranks, self.optimizer.share = ranks, ranks.average
        weights = ranks.led(lambda: {name: value.cpu() for name, value in self.networks.state_dict().items()})
        self.networks.load_state_dict(weights)
        self.learner.objective.normalize_advantage = False  # `standardized` takes the rows of all ranks.

    def standardized(self, columns: Record, minibatches: Sequence[np.ndarray], unbiased: bool) -> Record:
        """`columns` with the advantages of each minibatch standardised over its rows on all ranks."""
        advantage = columns["advantage"].astype(np.float64)
        parts = [advantage[rows] for rows in minibatches]
        totals = self.ranks.sum([(part.size, part.sum(), np.square(part).sum()) for part in parts])
        for rows, part, (count, total, squares) in zip(minibatches, parts, totals, strict=True):
            variance = max(squares - total * total / count, 0) / (count - unbiased)
            advantage[rows] = (part - total / count) / max(np.sqrt(variance), _LEAST_DEVIATION)
        return columns | {"advantage": advantage.astype(np.float32)}

    def next_batch(self) -> Record:
        self._frames_before = self.frames
        self.optimizer.lr = self.schedule(self.settings.lr, self.settings.lr_schedule, self.frames)
        self.networks.eval()
        return self.task.collect(self.learner.acting, self.settings.rollout_steps)

    def with_advantages(self, batch: Record, lmbda: float, sequence_length: int) -> Record:
        """What an update reads, with `advantage` and `value_target`.

        Rows are single steps, or for a recurrent network sequences of `sequence_length` steps.
        """
        done, terminated = batch["next", "done"], batch["next", "terminated"]
        value = self._values({key: merged(batch[key]) for key in self._input_keys}).reshape(done.shape)
        # A step's next value is the following step's own, except where the episode or the batch ends.
        next_value, ends = np.roll(value, -1, 1), done[..., 0].copy()
        ends[:, -1] = True
        next_value[ends] = self._values({key: batch[next_key(key)][ends] for key in self._input_keys})
        reward = self.task.scaled(batch["next", "reward"])
        outcomes = (value, next_value, reward, done, terminated)
        if self.settings.ray:  # Older weights acted. The update goes on as if the present ones had.
            present = self._log_probs(batch)
            log_ratio = (present - batch["action_log_prob"])[..., None]
            advantage, target = vtrace(self.settings.gamma, lmbda, log_ratio, *outcomes)
            batch = batch | {"action_log_prob": present}
        else:
            advantage, target = generalized_advantage_estimate(self.settings.gamma, lmbda, *outcomes)
        kept = {
            key: batch[key]
            for key in (*self._input_keys, "action", "action_log_prob", "action_mask")
            if key in batch
        }
        kept |= {"advantage": advantage, "value_target": target}
        self._explained_variance = explained_variance(advantage, target)
        self.networks.train()
        leading = (-1, sequence_length) if self.settings.recurrent else (-1,)
        return {key: array.reshape(*leading, *array.shape[2:]) for key, array in kept.items()}

    def step(self, columns: Record, rows: np.ndarray) -> Mapping[str, Any]:
        """One update on those `rows`. The figures may be tensors."""
        self.updates += 1
        return self.learner.step(columns, rows)

    def summarize(self, steps: Sequence[Mapping[str, Any]], names: Sequence[str]) -> dict[str, float]:
        """The mean of each named figure over `steps`."""
        means = mean_figures(steps, names) | {"explained_variance": self._explained_variance}
        if self.ranks.size > 1:  # All ranks must see the same figures, to stop together if one is NaN.
            means = dict(
                zip(means, (self.ranks.sum([*means.values()]) / self.ranks.size).tolist(), strict=True)
            )
        return means | {"lr": self.optimizer.lr}

    def learn_once(self, batch: Record, lmbda: float, names: Sequence[str]) -> dict[str, float]:
        """One update on the whole of `batch`."""
        columns = self.with_advantages(batch, lmbda, self.settings.rollout_steps)
        rows = np.arange(len(columns["advantage"]))
        if self.settings.normalize_advantage and self.ranks.size > 1:
            columns = self.standardized(columns, [rows], unbiased=False)
        elif self.settings.normalize_advantage:
            advantage = columns["advantage"]
            columns["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return self.summarize([self.step(columns, rows)], names)

    @torch.no_grad()
    def _log_probs(self, batch: Record) -> np.ndarray:
        """The present actor's log-probability of each action. A memory starts each step from its stored state."""
        steps: Record = {
            key: merged(batch[key]) for key in (*self._input_keys, "action", "action_mask") if key in batch
        }
        chunks = wrap(steps, [len(steps["action"])]).split(ROWS_PER_EVALUATION)
        parts = [
            log_prob(Step(chunk).distribution(self.learner.modules[0]), chunk["action"], chunk.shape)
            for chunk in (chunk.to(self.settings.device) for chunk in chunks)
        ]
        return arrays.to_host(torch.cat(parts)).reshape(batch["action_log_prob"].shape)

    def _values(self, steps: Record) -> np.ndarray:
        count = len(steps[self._input_keys[0]])
        values = np.empty((count, 1), np.float32)
        for start in range(0, count, ROWS_PER_EVALUATION):
            rows = slice(start, start + ROWS_PER_EVALUATION)
            values[rows] = self.learner.values({key: array[rows] for key, array in steps.items()})
        return values


def vtrace(
    gamma: float, lmbda: float, log_ratio: np.ndarray, value: np.ndarray, *outcomes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """V-trace's advantage and target, with ρ = min(1, π/μ) and c = λρ (Espeholt et al., 2018, remark 2).

    That is GAE with λρ[t+1] in place of λ, times ρ[t]. `outcomes` are GAE's arguments after `value`.
    """
    rho = np.exp(np.minimum(log_ratio, 0))
    advantage = rho * generalized_advantage_estimate(gamma, lmbda * np.roll(rho, -1, -2), value, *outcomes)[0]
    return advantage, value + advantage
