"""Settings that were edited in `config.toml` since a checkpoint: each is taken, or refused."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from canter.core.errors import UsageError
from canter.training.algorithm import Algorithm

# These shaped what the checkpoint holds, or have done all that they do.
_SET_AT_THE_START = (
    "seed",
    "init_from",
    "preset",
    "activation",
    "initial_log_std",
    "normalize_observations",
    "normalize_rewards",
    "normalize_rewards_by",
    "value_limit",
    "fixed_alpha",
    "share_params",
    "buffer_size",
    "frame_stack",
    "her",
    "handover_frames",
)


def stored_settings(settings: Any) -> dict[str, str]:
    """As a checkpoint keeps them."""
    return {field.name: repr(getattr(settings, field.name)) for field in dataclasses.fields(settings)}


class Edits:
    """How `settings` differ from those of a checkpoint. Early checkpoints hold none, and so show no edit."""

    def __init__(self, settings: Any, saved: Mapping[str, str]) -> None:
        now, self._settings = stored_settings(settings), settings
        self.earlier = {name: value for name, value in saved.items() if now.get(name, value) != value}
        fixed = list(_SET_AT_THE_START)
        if not getattr(settings, "fixed_alpha", True):
            fixed.append("alpha")
        for name in (name for name in fixed if name in self.earlier):
            raise self._refusal([name], "That is set when a run starts.")

    def reconciled(self, settings: Any) -> Any:
        """`settings`, refused if the edits contradict each other."""
        edited = {name: getattr(settings, name) for name in self.earlier}
        return settings._with_one_length(edited).reconciled(edited) if edited else settings

    def notes(self) -> list[str]:
        return [
            f"{name} was {earlier}, and is now {getattr(self._settings, name)!r}."
            for name, earlier in self.earlier.items()
        ]

    @contextlib.contextmanager
    def kept_in(self, algorithm: Algorithm) -> Iterator[None]:
        """Around the loading of the checkpoint, which would bring back old values or might no longer fit."""
        parts = [part for _, part, _ in algorithm._held()]
        optimizers = [part for part in parts if isinstance(part, torch.optim.Optimizer)]
        at_lr = [[group["lr"] == self._settings.lr for group in each.param_groups] for each in optimizers]
        alphas = {name: w.clone() for name, w in algorithm._weights().items() if name.endswith("log_alpha")}
        try:
            yield
        except (ValueError, KeyError, IndexError, RuntimeError) as error:
            if not (names := [name for name in self.earlier if name not in self._settings._LENGTHS]):
                raise
            cause = str(error) if isinstance(error, UsageError) else "The checkpoint does not fit."
            raise self._refusal(names, cause.partition(". ")[0].rstrip(".") + ".") from error
        if "alpha" in self.earlier:
            algorithm._load_weights(alphas)
        if "lr" in self.earlier:  # A user's own optimiser saves its rate, perhaps some way down a schedule.
            for optimizer, marks in zip(optimizers, at_lr, strict=True):
                for group in (
                    group for group, mark in zip(optimizer.param_groups, marks, strict=True) if mark
                ):
                    group["lr"] *= self._settings.lr / float(self.earlier["lr"])

    def _refusal(self, names: list[str], cause: str) -> UsageError:
        were = ", ".join(f"{name} was {self.earlier[name]}" for name in names)
        return UsageError(
            f"The run's config.toml was edited: {were}. {cause} Put it back, or start a new run with --init-from."
        )
