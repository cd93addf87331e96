"""Proximal policy optimisation (Schulman et al., 2017), with clipping or with a KL penalty."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import kl_divergence

from canter.core.errors import UsageError
from canter.objectives.on_policy import EntropyRegularizedLoss, Evaluation
from canter.objectives.shapes import per_row
from canter.objectives.stages import flattened
from canter.objectives.statistics import composite_parts, log_prob, standardized, total
from canter.objectives.step import read

DEVIATION_FLOOR = 1e-6
# A ratio of exp(40) and its square are finite in float32, so a clipped row's gradient is 0 and not NaN.
_MAX_LOG_RATIO = 40.0
# Halving or doubling on every call would reach 0 or infinity, and never come back.
_BETA_RANGE = (1e-10, 1e10)


class PPOLoss(EntropyRegularizedLoss):
    """The surrogate objective without a trust region (Kakade and Langford, 2002): "loss_objective" is −ρA.

    ρ = π(a|s) / π_old(a|s) comes from the batch's "action_log_prob" or, for a composite action, from the
    log-probabilities that the actor writes for its parts. "loss_critic" and "loss_entropy" are those of `A2CLoss`.

    Args:
        actor_network: a `ProbabilisticActor`.
        critic_network: writes "state_value". Without one, the batch must hold the "advantage".
        normalize_advantage: standardise A over the batch.
        normalize_advantage_exclude_dims: standardise it apart for each position in these dimensions.
        log_explained_variance: also return the critic's "explained_variance".
        **options: those of `A2CLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        normalize_advantage: bool = False,
        normalize_advantage_exclude_dims: Sequence[int] = (),
        log_explained_variance: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        self.normalize_advantage = normalize_advantage
        self.normalize_advantage_exclude_dims = tuple(normalize_advantage_exclude_dims)
        self.log_explained_variance = log_explained_variance

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        log_ratio = self._log_ratio(batch, seen)
        objective = -seen.rows.reduce(log_ratio.exp() * self._advantage(seen))
        return TensorDict({"loss_objective": objective, **self._shared_terms(batch, seen, log_ratio)})

    def _log_ratio(self, batch: TensorDictBase, seen: Evaluation) -> Tensor:
        keys = self.tensor_keys.sample_log_prob
        is_composite = hasattr(seen.policy, "dists")
        if not isinstance(keys, list):
            is_by_part = is_composite and keys not in batch
            keys = list(flattened(self.actor_network)[-1].log_prob_keys) if is_by_part else [keys]
        stored = [read(batch, key) for key in keys]
        if is_composite:
            stored = composite_parts(batch.select(*keys), seen.rows.shape)
        old_log_prob = total(stored, seen.rows.shape, "The stored log-probability").detach()
        return (seen.log_prob - old_log_prob).clamp(max=_MAX_LOG_RATIO)

    def _advantage(self, seen: Evaluation) -> Tensor:
        if not self.normalize_advantage:
            return seen.advantage
        # Dimensions are counted on the advantage as the batch holds it, with a last one of 1.
        mask = None if seen.rows.mask is None else seen.rows.mask.unsqueeze(-1)
        column = seen.advantage.unsqueeze(-1)
        return standardized(column, DEVIATION_FLOOR, self.normalize_advantage_exclude_dims, mask).squeeze(-1)

    def _shared_terms(self, batch: TensorDictBase, seen: Evaluation, log_ratio: Tensor) -> dict[str, Tensor]:
        rows, terms = seen.rows, self._entropy_and_critic_terms(batch, seen)
        terms["kl_approx"] = -rows.mean(log_ratio.detach())
        if self.log_explained_variance and seen.value is not None and seen.value_target is not None:
            pair = (seen.value_target - seen.value.detach(), seen.value_target)
            unexplained, variance = (rows.mean((each - rows.mean(each)).square()) for each in pair)
            terms["explained_variance"] = 1 - unexplained / (variance + 1e-8)
        return terms


class ClipPPOLoss(PPOLoss):
    """Proximal policy optimisation (Schulman et al., 2017): "loss_objective" is −min(ρA, clip(ρ, 1 ± ε) A).

    ρ = π(a|s) / π_old(a|s) comes from the batch's "action_log_prob". "loss_critic" and "loss_entropy" are
    those of `A2CLoss`. The batch's "advantage" A and "value_target" are used if it has them, and are
    otherwise estimated, by default with GAE.

    Args:
        actor_network: a `ProbabilisticActor`.
        critic_network: writes "state_value". Without one, the batch must hold the "advantage".
        clip_epsilon: ε.
        clip_value: keeps the critic this near to the batch's "state_value"; True stands for ε.
        **options: `normalize_advantage`, `normalize_advantage_exclude_dims`, `log_explained_variance`, and
            those of `A2CLoss`.
    """

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        clip_epsilon: float = 0.2,
        clip_value: float | bool | None = None,
        **options: Any,
    ) -> None:
        if not clip_epsilon >= 0:
            raise UsageError(f"clip_epsilon must be 0 or more, not {clip_epsilon}.")
        clip_value = clip_epsilon if clip_value is True else clip_value
        super().__init__(actor_network, critic_network, clip_value=clip_value, **options)
        self.clip_epsilon = clip_epsilon

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        rows, advantage, log_ratio = seen.rows, self._advantage(seen), self._log_ratio(batch, seen)
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - self.clip_epsilon, 1 + self.clip_epsilon)
        terms = self._shared_terms(batch, seen, log_ratio)
        terms["loss_objective"] = -rows.reduce(torch.minimum(ratio * advantage, clipped * advantage))

        ratio = ratio.detach()
        terms["clip_fraction"] = rows.mean((ratio != clipped).to(ratio.dtype))
        terms["mean_ratio"] = rows.mean(ratio)
        terms["max_ratio"] = (ratio if rows.mask is None else ratio.where(rows.mask, 0)).max()
        terms["ESS"] = terms["mean_ratio"].square() / rows.mean(ratio.square())
        return TensorDict(terms)


class KLPENPPOLoss(PPOLoss):
    """PPO with a KL penalty (Schulman et al., 2017): "loss_objective" is −ρA + β KL(π_old ‖ π).

    The batch must hold π_old's parameters. ρ = π(a|s) / π_old(a|s) comes from the batch's "action_log_prob".
    "loss_critic" and "loss_entropy" are those of `A2CLoss`.

    Args:
        actor_network: a `ProbabilisticActor`.
        critic_network: writes "state_value". Without one, the batch must hold the "advantage".
        dtarg: the KL to aim at.
        beta: the first β.
        increment: multiplies β after a call whose mean KL is over 1.5 `dtarg`.
        decrement: multiplies β after a call whose mean KL is under `dtarg` / 1.5.
        samples_mc_kl: the draws that estimate a KL which has no closed form.
        **options: `normalize_advantage`, `normalize_advantage_exclude_dims`, `log_explained_variance`, and
            those of `A2CLoss`.
    """

    beta: Tensor

    def __init__(
        self,
        actor_network: nn.Module,
        critic_network: nn.Module | None = None,
        *,
        dtarg: float = 0.01,
        beta: float = 1.0,
        increment: float = 2,
        decrement: float = 0.5,
        samples_mc_kl: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(actor_network, critic_network, **options)
        if not 0 < decrement <= 1 <= increment:
            raise UsageError(
                f"It must hold that 0 < decrement ≤ 1 ≤ increment: got {decrement} and {increment}."
            )
        if samples_mc_kl < 1:
            raise UsageError(f"samples_mc_kl must be 1 or more, not {samples_mc_kl}.")
        self.dtarg, self.increment, self.decrement = dtarg, increment, decrement
        self.samples_mc_kl = samples_mc_kl
        self._initial_beta = float(beta)
        self.register_buffer("beta", torch.tensor(self._initial_beta, device=self._device()))

    def forward(self, batch: TensorDictBase) -> TensorDict:
        seen = self._evaluate(batch)
        rows, log_ratio, kl = seen.rows, self._log_ratio(batch, seen), self._kl(batch, seen)
        beta = self.beta.clone()
        terms = self._shared_terms(batch, seen, log_ratio)
        terms["loss_objective"] = rows.reduce(beta * kl - log_ratio.exp() * self._advantage(seen))
        terms["kl"] = kl.detach().unsqueeze(-1)

        mean_kl = rows.mean(kl.detach())
        beta = torch.where(
            mean_kl > self.dtarg * 1.5, (beta * self.increment).clamp(max=_BETA_RANGE[1]), beta
        )
        beta = torch.where(
            mean_kl < self.dtarg / 1.5, (beta * self.decrement).clamp(min=_BETA_RANGE[0]), beta
        )
        if torch.compiler.is_compiling():
            self.beta = beta  # A compiled backward pass reads the old buffer again, so it must stay as it is.
        else:
            self.beta.copy_(beta)
        return TensorDict(terms)

    def reset(self) -> None:
        """Set β back to its first value."""
        self.beta.fill_(self._initial_beta)

    def _kl(self, batch: TensorDictBase, seen: Evaluation) -> Tensor:
        sampler = flattened(self.actor_network)[-1]
        stored = batch.select(*(key for key in sampler.in_keys if read(batch, key) is not None))
        old_policy = sampler.build_dist_from_params(stored.detach())
        try:
            return per_row(kl_divergence(old_policy, seen.policy), seen.rows.shape, "The KL divergence")
        except NotImplementedError:
            action, shape = old_policy.sample((self.samples_mc_kl,)), (self.samples_mc_kl, *seen.rows.shape)
            return (log_prob(old_policy, action, shape) - log_prob(seen.policy, action, shape)).mean(0)
