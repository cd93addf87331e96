"""`--init-from`: a new run begins with what another has learned."""

from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.options import flag
from canter.core.ranks import Ranks
from canter.runs.folder import LostCheckpointsError, RunFolder
from canter.training.algorithm import Algorithm


class Start:
    """A run's checkpoint, and its policy if that is newer or all that is left."""

    def __init__(self, run: str, ranks: Ranks) -> None:
        if not run.strip():
            raise UsageError("--init-from needs the folder of a run: got nothing.")
        self._settings, self._checkpoint, self._frames, self._policy = ranks.led(_read, RunFolder(run))

    def begin(self, algorithm: Algorithm) -> None:
        if self._checkpoint:
            algorithm._start_from(self._checkpoint)
        if self._policy:
            _take_policy(algorithm, self._policy, self._frames)
        self._checkpoint = self._policy = None  # The first maps a file, which its own run may want to delete.
        for name in "activation", "value_limit":  # The weights would fit, but compute something else.
            if (theirs := getattr(self._settings, name, None)) != getattr(algorithm.settings, name, None):
                raise UsageError(f"The saved networks do not fit: add {flag(name)} {theirs}.")


def _read(origin: RunFolder) -> tuple[Any, ...]:
    settings = origin.read_config().settings
    best = not origin.policy_frames() and origin.best_return() is not None
    frames = origin.policy_frames(best)
    try:
        checkpoint = origin.load_checkpoint()
    except LostCheckpointsError:
        if frames is None:
            raise
        checkpoint = None
    if checkpoint is None and frames is None:
        raise UsageError(f"--init-from {origin.path} has no checkpoint yet.")
    state = checkpoint and checkpoint["algorithm"]
    is_newer = frames is not None and (not state or frames > state["experience"]["frames"])
    return settings, state, frames, origin.read_policy(best)[1] if is_newer else None


@torch.no_grad()
def _take_policy(algorithm: Algorithm, weights: dict[str, torch.Tensor], frames: int) -> None:
    """Into the actors, their targets and the normalisers. A policy holds no critic."""
    experience = algorithm.experience
    policy = experience._policy(algorithm)  # On the algorithm's own weights.
    ours = policy.state_dict(keep_vars=True)
    for name in sorted(ours.keys() | weights.keys()):
        shapes = [list(side[name].shape) if name in side else "missing" for side in (weights, ours)]
        if shapes[0] != shapes[1]:
            raise UsageError(
                f"The saved policy does not fit: {name} is {shapes[0]} there and {shapes[1]} here. Use the "
                "same kind of algorithm, env, --hidden and --normalize-observations as the saved run."
            )
    policy.load_state_dict(weights)
    held, loaded = algorithm._weights(), set(map(id, ours.values()))
    for name, weight in held.items():
        if id(weight) in loaded and f"targets.{name}" in held:
            held[f"targets.{name}"].copy_(weight)
    groups = zip(policy.interface.groups, policy.groups, strict=True) if hasattr(policy, "groups") else None
    parts = {f"observation/{group.name}": own for group, own in groups} if groups else {"observation": policy}
    for name in parts.keys() & experience._moments.keys():
        mean, deviation = parts[name].mean.cpu().numpy(), parts[name].deviation.cpu().numpy()
        experience._moments[name].unpack(np.concatenate([[max(frames, 1)], mean, deviation**2]))
