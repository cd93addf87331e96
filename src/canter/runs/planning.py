"""Chooses every setting of a new run, and refuses a run that cannot work before anything is built."""

from collections.abc import Mapping
from typing import Any

import torch

from canter.core.errors import import_extra
from canter.runs.config import RunConfig, presets
from canter.runs.machine import is_available
from canter.runs.source import Source


def plan_run(algorithm: str, source: Source, given: Mapping[str, Any]) -> tuple[RunConfig, list[str]]:
    """The run's whole config, and notes on what was chosen. `given` beats the preset, which beats defaults."""
    preset = presets(algorithm).get(source.preset_name, {}) if given.get("preset", True) else {}
    settings, notes = source.plan(algorithm, preset | dict(given), given)
    _require_extras(settings)
    config = RunConfig(algorithm, source.name, settings)
    config.to_toml()  # Refuses what it could not store.
    return config, notes + [f"Using the preset for {source.preset_name}."] * bool(preset)


def fit_to_this_machine(config: RunConfig) -> tuple[RunConfig, list[str]]:
    """A stored run's config, on the CPU if its device is not here."""
    _require_extras(config.settings)
    if is_available(torch.device(config.settings.device)):
        return config, []
    return config.changed(device="cpu"), [
        f"There is no {config.settings.device} here: going on with the CPU."
    ]


def _require_extras(settings: Any) -> None:
    if settings.tensorboard:
        import_extra("tensorboard", "tensorboard")
