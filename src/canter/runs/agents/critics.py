"""Finds an agent's critics in its run's checkpoint, where the run has no file of them."""

import contextlib
from typing import Any

from canter.core.errors import UsageError
from canter.core.terminal import shell_word
from canter.runs.config import RunConfig
from canter.runs.folder import RunFolder
from canter.training.networks.estimates import CriticWeights


def critics_in_checkpoint(folder: RunFolder, config: RunConfig, frames: int) -> CriticWeights:
    from canter.training.experience.episodes import PeakScaler, RewardScaler

    state = None
    with contextlib.suppress(UsageError):
        state = (folder.load_checkpoint() or {}).get("algorithm")
    scalers: dict[str, Any] = {"reward": RewardScaler(0, 1.0), "peak": PeakScaler(0, 1.0)}
    saved = [name for name in scalers if state and name in state["normalizers"]]
    # A dataset's scale is in no checkpoint.
    if (
        not state
        or state["experience"]["frames"] != frames
        or (config.settings.normalize_rewards and not saved)
    ):
        raise UsageError(
            f"{folder.path} holds no critics for this policy. "
            f"`canter resume {shell_word(folder.path)}` writes those of the last one."
        )
    scale = 1.0
    for name in saved:
        scalers[name].moments.load_state_dict(state["normalizers"][name])
        scale = scalers[name].divisor
    # Copies, since the checkpoint maps its file.
    weights = {name: weight.clone() for name, weight in state["networks"].items()}
    critic = "value" if any(name.startswith("value.") for name in weights) else "critic"
    return CriticWeights.of(weights, {"critic": critic, "critics": "critics"}, scale)
