"""One update, written once in plain torch, on whichever backend the run has."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from canter.capturing import capture
from canter.capturing.pinned import OnArrays
from canter.core import arrays
from canter.core.errors import UsageError
from canter.core.record import Record, to_array, wrap
from canter.core.transfers import upload

Terms = dict[str, Tensor]
Figures = dict[Any, Any]  # All values in one vector, under their names. Then any errors of the rows.
_MAIN, _ERRORS = "main", "errors of the rows"
_OFTEN = 10


class Learner:
    """Minimises the sum of the terms whose names start with "loss", and logs every term that is one number.

    An update takes all gradients at the same weights, clips them and steps Adam. It honours `--backend`, `--lr`,
    `--lr-schedule`, `--adam-eps` and `--max-grad-norm`, and under torchrun averages the gradients of all ranks.

    Args:
        algorithm: gives the settings, and counts the updates.
        terms: a `Loss`, or another function from a TensorDict and the flags of `step` to named terms.
        weights: what to train; by default every weight that `algorithm` holds by now.
        groups: by name, some of those weights and their own learning rate (None for `--lr`). Each group is
            clipped by itself, unless it is one number.
        targets: a `SoftUpdate` or the like, which steps after every `--target-every` updates.
        constraint: is called after each step of Adam, to put the weights back where they may be.
        weight_decay: as in AdamW.
        warmup: the rates rise from 0 over this many first updates.
    """

    def __init__(
        self,
        algorithm: Any,
        terms: Callable[..., Mapping[str, Tensor]],
        *,
        weights: Iterable[Tensor] | None = None,
        groups: Mapping[str, tuple[Iterable[Tensor], float | None]] | None = None,
        targets: Any = None,
        constraint: Callable[[], object] | None = None,
        weight_decay: float = 0.0,
        warmup: int = 0,
    ) -> None:
        self._algorithm, self._ranks, self._warmup = algorithm, algorithm.experience._ranks, warmup
        self._settings = settings = algorithm.settings
        named = {name: (list(own), lr or settings.lr) for name, (own, lr) in (groups or {}).items()}
        grouped = {id(weight) for own, _ in named.values() for weight in own}
        rest = [
            w for w in (algorithm._weights().values() if weights is None else weights) if id(w) not in grouped
        ]
        self._optimizers = {
            name: _adam(trained, lr, weight_decay, settings)
            for name, (own, lr) in ({_MAIN: (rest, settings.lr)} | named).items()
            if (trained := [weight for weight in own if weight.requires_grad])
        }
        self._first_rates = {
            name: float(adam.param_groups[0]["lr"]) for name, adam in self._optimizers.items()
        }
        self._rates: list[tuple[Any, Any, float]] = []
        self._update = update = _Update(terms, self._optimizers, targets, constraint, settings.max_grad_norm)
        self._whole, self._gradient, self._apply = (
            _on_backend(function, settings) for function in (update.whole, update.gradient, update.apply)
        )
        is_pinned = settings.backend == "fused" and settings.device == "cpu"
        self._on_arrays = OnArrays(update.whole) if is_pinned else None
        self._takes_arrays = getattr(algorithm.experience, "device", None) is None
        self._target_every = getattr(settings, "target_every", 1)
        self._count, self._scale = 0, 1.0
        self._sums: dict[Any, list[Any]] = {}  # By their names, the sums of figures and their count.
        self._latest: Figures = {}

    def step(self, batch: Record, *flags: Any, hold: Sequence[str] = ()) -> Tensor | None:
        """One update on a dict of arrays. Returns each row's "td_error" if the batch has a "priority_weight".

        Args:
            flags: go to `terms`. Each value gets a capture of its own, so pass a bool and not a count.
            hold: groups that stay as they are in this update. Their terms, "loss_NAME", are left out.
        """
        self._schedule()
        # Targets that move seldom are not worth a capture of their own.
        moves = self._target_every <= _OFTEN and self._count % self._target_every == 0
        if self._ranks.size > 1:
            figures, gradient = self._gradient(self._on_device(batch), flags, tuple(hold))
            self._note(self._apply(self._ranks.average(gradient), tuple(hold), moves))
        elif self._on_arrays and type(batch) is dict and self._takes_arrays:
            figures = self._on_arrays.filled(batch, (flags, tuple(hold), moves))()
        else:
            figures = self._whole(self._on_device(batch), flags, tuple(hold), moves)
        errors, self._latest = self._note(figures), figures
        self._finish(moves)
        return errors

    def accumulate(self, pieces: Iterable[Any]) -> None:
        """One update on the sum of the terms of `pieces`, which go to `terms` as they are. It is not captured."""
        self._schedule()
        figures: dict[str, Any] = {}
        for piece in pieces:
            for name, value in self._update.backward(self._update.terms(piece), ()).items():
                figures[name] = figures.get(name, 0) + value
        self._note(_stacked(figures | self._update.descend((), False)))
        self._finish(False)

    def latest(self) -> dict[str, float]:
        """The figures of the last update alone, averaged over any ranks."""
        figures = {
            name: each
            for names, own in self._latest.items()
            if names != _ERRORS
            for name, each in zip(names, own.tolist(), strict=True)
        }
        return self._of_all_ranks(figures)

    def figures(self) -> dict[str, float]:
        """The mean of each figure since the last call, and the learning rate; nothing if there was no update.

        On a device they are tensors, since reading them would wait for it.
        """
        if not self._sums:
            return {}
        sums, self._sums = self._sums, {}
        names, (total, count) = sums.popitem()
        means = dict(zip(names, _numbers(total / count if count > 1 else total)))  # noqa: B905
        counts = sums and dict.fromkeys(names, count)
        for names, (total, count) in sums.items():  # Some updates had other terms.
            for name, value in zip(names, _numbers(total), strict=True):
                before = counts.get(name, 0)
                means[name], counts[name] = (
                    (means.get(name, 0) * before + value) / (before + count),
                    before + count,
                )
        means = self._of_all_ranks(means)
        means["lr"] = self._settings.lr * self._scale
        return means

    def state_dict(self) -> dict[str, Any]:
        """The count of updates, and Adam's moments for each group."""
        moments = {name: adam.state_dict()["state"] for name, adam in self._optimizers.items()}
        return {"count": self._count, "moments": moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a `state_dict`, which may come from another backend or device."""
        self._count = state["count"]
        for name, adam in self._optimizers.items():
            adam.load_state_dict(adam.state_dict() | {"state": state["moments"][name]})
        self._rates = []

    def _of_all_ranks(self, figures: dict[str, float]) -> dict[str, float]:
        """All ranks must see the same figures, to stop together."""
        if self._ranks.size == 1:
            return figures
        return dict(
            zip(
                figures,
                self._ranks.stack(np.array([*map(float, figures.values())])).mean(0).tolist(),
                strict=True,
            )
        )

    def _schedule(self) -> None:
        self._count += 1
        scale = self._algorithm.schedule(self._settings.lr_schedule)
        if self._count < self._warmup:
            scale *= self._count / self._warmup
        if scale != self._scale:
            self._scale, self._rates = scale, self._rates or self._find_rates()
            for owner, key, first in self._rates:
                owner[key] = first * scale

    def _find_rates(self) -> list[tuple[Any, Any, float]]:
        """Where each group's rate is written, and its first value."""
        places: list[Any] = []
        for name, adam in self._optimizers.items():
            group = adam.param_groups[0]
            place = (to_array(group["lr"]), ()) if isinstance(group["lr"], Tensor) else (group, "lr")
            places.append((*place, self._first_rates[name]))
        return places

    def _on_device(self, batch: Any) -> Any:
        device = self._settings.device
        return _as_tensordict(upload(batch, device)) if isinstance(batch, dict) else batch.to(device)

    def _note(self, figures: Figures) -> Any:
        """Adds them to the sums, and returns any errors of the rows."""
        for names, values in figures.items():
            if names == _ERRORS:
                return torch.from_numpy(values.copy()) if type(values) is np.ndarray else values
            if (entry := self._sums.get(names)) is None:
                self._sums[names] = [arrays.copy(values), 1]
            else:  # On a GPU they stay tensors, since reading one would wait for it.
                entry[0] += values
                entry[1] += 1
        return None

    def _finish(self, has_moved_targets: bool) -> None:
        self._algorithm.updates += 1
        if self._update.targets and not has_moved_targets and self._count % self._target_every == 0:
            self._update.targets.step()


class _Update:
    """What is captured. It reaches nothing but the terms, the optimisers, the targets and the constraint."""

    def __init__(
        self,
        terms: Any,
        optimizers: dict[str, Any],
        targets: Any,
        constraint: Any,
        max_grad_norm: float | None,
    ) -> None:
        self.terms, self._optimizers, self._max_grad_norm = terms, optimizers, max_grad_norm
        self.targets, self._constraint = targets, constraint
        self._groups = {name: adam.param_groups[0]["params"] for name, adam in optimizers.items()}
        self._weights = [weight for weights in self._groups.values() for weight in weights]

    def whole(self, batch: Any, flags: tuple[Any, ...], hold: tuple[str, ...], moves: bool) -> Figures:
        return _stacked(self._judge(batch, flags, hold) | self.descend(hold, moves))

    def gradient(self, batch: Any, flags: tuple[Any, ...], hold: tuple[str, ...]) -> tuple[Figures, Tensor]:
        """The first half of `whole`, for ranks. Another rank may have used a weight that this one did not."""
        figures = self._judge(batch, flags, hold)
        flat = torch.cat(
            [(torch.zeros_like(w) if w.grad is None else w.grad).reshape(-1) for w in self._weights]
        )
        self._drop_gradients()
        return _stacked(figures), flat

    def apply(self, gradient: Tensor, hold: tuple[str, ...], moves: bool) -> Figures:
        for weight, part in zip(
            self._weights, gradient.split([w.numel() for w in self._weights]), strict=True
        ):
            weight.grad = part.view_as(weight).clone()
        return _stacked(self.descend(hold, moves))

    def backward(self, terms: Mapping[str, Tensor], hold: tuple[str, ...]) -> Terms:
        """Add the gradient of the terms to the weights', and return those that are one number."""
        terms = {
            name: term
            for name, term in terms.items()
            if name.removeprefix("loss_") not in hold or name in hold
        }
        losses = [term for name, term in terms.items() if name.startswith("loss")]
        if not losses or any(term.numel() != 1 for term in losses):
            shapes = {name: list(term.shape) for name, term in terms.items()}
            raise UsageError(
                f'A loss needs terms named "loss...", each one number such as a mean: got {shapes}.'
            )
        sum(losses[1:], losses[0]).backward()
        return {
            name: term.detach().reshape(())
            for name, term in terms.items()
            if not term.ndim or name.startswith("loss")
        }

    def descend(self, hold: tuple[str, ...], moves: bool) -> Terms:
        """Clip, step and perhaps move the targets. Returns the norms of the gradients before clipping."""
        norms = {}
        for name, weights in self._groups.items():
            if name in hold or not (gradients := [w.grad for w in weights if w.grad is not None]):
                continue
            if name == _MAIN or sum(weight.numel() for weight in weights) > 1:
                norm = norms["grad_norm" if name == _MAIN else f"{name}_grad_norm"] = nn.utils.get_total_norm(
                    gradients
                )
                if self._max_grad_norm is not None:
                    nn.utils.clip_grads_with_norm_(weights, self._max_grad_norm, norm)
            self._optimizers[name].step()
        self._drop_gradients()
        if self._constraint:
            self._constraint()
        if moves and self.targets:
            self.targets.step()
        return norms

    def _judge(self, batch: Any, flags: tuple[Any, ...], hold: tuple[str, ...]) -> Terms:
        batch = _as_tensordict(batch)
        figures = self.backward(self.terms(batch, *flags), hold)
        return figures | {_ERRORS: batch["td_error"].reshape(-1)} if "priority_weight" in batch else figures

    def _drop_gradients(self) -> None:
        for weight in self._weights:
            weight.grad = None


def _numbers(values: Any) -> Sequence[Any]:
    return values.tolist() if type(values) is np.ndarray or values.is_cpu else values.unbind()


def _stacked(figures: Terms) -> Figures:
    errors = {_ERRORS: figures.pop(_ERRORS)} if _ERRORS in figures else {}
    return {tuple(figures): torch.stack([figure.float() for figure in figures.values()])} | errors


def _as_tensordict(batch: Any) -> Any:
    if not isinstance(batch, dict):
        return batch
    return wrap(
        batch, next(iter(batch.values())).shape[: 1 + ("is_init" in batch)]
    )  # Sequences, if recurrent.


def _adam(weights: list[Tensor], lr: float, weight_decay: float, settings: Any) -> torch.optim.Optimizer:
    options: dict[str, Any] = {"lr": lr, "fused": True if settings.backend == "torch" else None}
    if settings.backend == "compile":  # As a tensor, the rate can change without a new compilation.
        options = {"lr": torch.tensor(lr, device=settings.device), "capturable": weights[0].is_cuda}
    elif settings.backend == "fused" and settings.device == "cpu":  # Nor does it need a new recording.
        options = {"lr": torch.tensor(lr, dtype=torch.float64)}
    kind = torch.optim.AdamW if weight_decay else torch.optim.Adam
    adam = kind(weights, eps=settings.adam_eps, weight_decay=weight_decay, **options)
    if settings.backend == "fused":  # A first step that makes the moments would be recorded for itself alone.
        for weight in weights:
            moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[weight] = {"step": torch.tensor(0.0), **moments}
    return adam


def _on_backend(function: Callable[..., Any], settings: Any) -> Callable[..., Any]:
    if settings.backend != "compile":
        return function if settings.backend == "torch" else capture(function)
    if not settings.device.startswith("cuda"):
        return torch.compile(function)
    graphed = torch.compile(function, mode="reduce-overhead")

    def replay(*arguments: Any) -> Any:
        torch.compiler.cudagraph_mark_step_begin()
        return tree_map_only(Tensor, Tensor.clone, graphed(*arguments))  # The next replay reuses them.

    return replay
