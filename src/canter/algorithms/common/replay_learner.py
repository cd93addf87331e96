"""Learning from replayed steps, wherever they came from: a loss, its optimisers and its targets."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import nn

from canter.algorithms.common.env_algorithm import EnvAlgorithm
from canter.algorithms.common.learner import compiled_if_asked, make_optimizer, total_loss
from canter.algorithms.common.options import setting
from canter.algorithms.common.settings import Settings
from canter.algorithms.common.task import Task
from canter.core.record import Record, wrap
from canter.fused.temporal import FusedTargets
from canter.objectives import SoftUpdate

# Given a batch and whether the actor is trained, fills the gradients and returns figures and "td_error".
Gradients = Callable[[Any, bool], dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ReplaySettings(Settings):
    activation: Literal["tanh", "relu"] = "relu"
    lr: float = 1e-3
    batch_size: int = setting(128, "replayed steps in one update", at_least=1)
    n_step: int = setting(1, "rewards that are summed before the target bootstraps", at_least=1, at_most=1000)
    loss_function: Literal["l2", "smooth_l1"] = setting(
        "l2", "distance of a value from its target: squared, or Huber's"
    )
    tau: float = setting(
        0.005, "share of the way that the target networks move; 1 copies", above=0, at_most=1
    )
    target_every: int = setting(1, "updates between two moves of the target networks", at_least=1)


class ReplayLearner(EnvAlgorithm):
    """The public loss defines the update and owns the targets on every backend, so all save the same state.

    One update takes all gradients at the same weights. The optimiser named "critic" then steps, and on
    every `policy_delay`-th update the others do too.
    """

    # Whether the loss's "td_error" is squared. Priorities are absolute errors, as in Schaul et al. (2016).
    squares_errors: ClassVar[bool] = True

    def __init__(self, settings: Any, task: Task, network: Any) -> None:
        super().__init__(settings, task, network)
        self.optimizers: dict[str, Any] = {}
        self._first_rates: dict[str, float] = {}
        self._latest: dict[str, Any] = {}
        self.loss: Any = self.make_loss().make_value_estimator(gamma=settings.gamma)
        self._targets = {
            id(module): copy
            for delayed, target in self.loss._target_pairs()
            for module, copy in zip(delayed.modules(), target.modules(), strict=True)
        }
        own = {"torso": self.actor.torso, "head": self.actor.head, **self.networks}
        self.networks["targets"] = nn.ModuleDict(
            {name: self.target_of(module) for name, module in own.items() if id(module) in self._targets}
        )
        self.make_optimizers()
        self._updater: Any
        if settings.backend == "fused":
            self._gradients = self.fused_gradients()
            self._updater = FusedTargets(self.loss._target_pairs(), settings.tau)
        else:
            self._gradients, self._updater = self._autograd, SoftUpdate(self.loss, tau=settings.tau)
        self._step = compiled_if_asked(self._descend, settings)

    @classmethod
    def rows_per_update(cls, settings: Any) -> int:
        return settings.batch_size

    @abstractmethod
    def make_loss(self) -> Any:
        """The loss. Any network beside the actor goes into `networks`; its target is then saved too."""

    @abstractmethod
    def make_optimizers(self) -> None:
        """Call `add_optimizer` for the "critic", and for whatever else is trained."""

    def fused_gradients(self) -> Gradients:
        """The gradient of the loss without autograd, unless `why_not_fused` always gives a reason."""
        raise NotImplementedError

    def terms(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        """The figures to log. The sum of those whose names start with "loss" is minimised."""
        return dict(self.loss(batch).items())

    @property
    def policy_delay(self) -> int:
        return 1

    def target_of(self, module: nn.Module) -> nn.Module:
        return self._targets[id(module)]

    def add_optimizer(
        self, name: str, parameters: Iterable[nn.Parameter], lr: float, settings: Settings | None = None
    ) -> None:
        optimizer = make_optimizer(parameters, lr, settings or self.settings)
        self.optimizers[name] = self.parts[f"{name}_optimizer"] = optimizer
        self._first_rates[name] = lr

    def schedule_rates(self, frames: int) -> None:
        for name, optimizer in self.optimizers.items():
            optimizer.lr = self.schedule(self._first_rates[name], self.settings.lr_schedule, frames)

    def learn(self, sample: Record) -> Any:
        """One update on a `Replay.sample`. Returns each row's absolute error, as an array or a tensor."""
        settings, batch = self.settings, sample
        self.updates += 1
        if settings.backend != "fused":
            batch = wrap(sample, [len(sample["action"])])
            batch = batch if settings.device == "cpu" else batch.to(settings.device)
        figures = self._step(
            batch, self.updates % self.policy_delay == 0, self.updates % settings.target_every == 0
        )
        errors = figures.pop("td_error")
        self._latest.update(figures)
        return errors

    def latest_figures(self) -> dict[str, float]:
        """Each figure as the last update that had it left it."""
        figures = {name: float(figure) for name, figure in self._latest.items()}
        figures["lr"] = self.optimizers["critic"].lr
        return figures

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "figures": {name: float(value) for name, value in self._latest.items()}
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        self._latest = dict(state["figures"])
        return super().load_state_dict(state)

    def _descend(self, batch: Any, trains_actor: bool, moves_targets: bool) -> dict[str, Any]:
        figures = self._gradients(batch, trains_actor)
        figures["grad_norm"] = self.optimizers["critic"].step()
        for name, optimizer in self.optimizers.items() if trains_actor else ():
            if name != "critic":
                norm = optimizer.step()
                if name == "actor":
                    figures["actor_grad_norm"] = norm
        if moves_targets:
            self._updater.step()
        return figures

    def _autograd(self, batch: Any, trains_actor: bool) -> dict[str, Any]:
        figures = self.terms(batch, trains_actor)
        for optimizer in self.optimizers.values():
            optimizer.zero_grad()
        total_loss(figures).backward()
        errors = batch["td_error"].reshape(-1)
        detached = {name: figure.detach() for name, figure in figures.items()}
        return detached | {"td_error": errors.sqrt() if self.squares_errors else errors}
