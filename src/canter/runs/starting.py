"""`--init-from`: a new run begins with what another has learned."""

import contextlib
import functools
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.options import flag
from canter.core.ranks import Ranks
from canter.runs.catalogue import algorithm_class
from canter.runs.folder import LostCheckpointsError, RunFolder
from canter.runs.inheriting import acts_in_one_env, is_same_algorithm
from canter.runs.loading import load
from canter.runs.teaching import MOST_EXAMPLES, Teacher, set_spread
from canter.sources.tables.cells import is_table
from canter.training import Envs
from canter.training.algorithm import Algorithm
from canter.training.handover import Handover

# With another of these, weights would fit but compute something else.
_OF_MEANING = "activation", "value_limit"
# A normaliser stands for at least so many observations, so that the first new ones do not upset it.
_LEAST_COUNT = 10_000


class Start:
    """A run's checkpoint, and its policy if that is newer or all that is left."""

    def __init__(self, run: str, ranks: Ranks) -> None:
        if not run.strip():
            raise UsageError("--init-from needs the folder of a run: got nothing.")
        self._folder, self._ranks = RunFolder(run), ranks
        self._config, self._best, self._checkpoint, self._frames, self._policy = ranks.led(
            _read, self._folder
        )

    def begin(self, algorithm: Algorithm, source: Any) -> str:
        """Returns a note on what was carried over."""
        ours, theirs = type(algorithm), algorithm_class(self._config.algorithm)
        can_teach = acts_in_one_env(ours) and acts_in_one_env(theirs)
        self._network = getattr(algorithm.settings, "network", None)
        if not can_teach or (is_same_algorithm(ours, theirs) and not self._would_rescale(algorithm)):
            self._take_all(algorithm)
            is_whole, was_copied = bool(self._checkpoint) or not can_teach, True
        else:
            was_copied = self._can_copy(algorithm)
            is_whole = was_copied and self._copy(algorithm) and ours.Experience is theirs.Experience
        self._checkpoint = self._policy = None  # The first maps a file, which its own run may want to delete.
        if is_whole:
            unused = " That needs no handover." * hasattr(algorithm.settings, "handover_frames")
            return f"Starting from the networks of {self._folder.path}.{unused}"
        held_for, unit = self._hand_over(algorithm, source, was_copied, theirs), ours.Experience._unit
        how = "has the weights" if was_copied else "was taught the actions"
        held = f" It is held near those for {held_for:,} {unit}s, which --handover-frames sets." * bool(
            held_for
        )
        return f"The actor {how} of {self._folder.path}.{held}"

    def _would_rescale(self, algorithm: Algorithm) -> bool:
        """Bounds that were read off one table hardly ever are those of another."""
        ours = algorithm.experience.interface
        if self._frames is None or not (ours.from_data or is_table(self._config.env)):
            return False
        return ours.action_space != self._teacher.interface.action_space

    def _take_all(self, algorithm: Algorithm) -> None:
        if self._checkpoint:
            algorithm._start_from(self._checkpoint)
        if self._policy:
            _take_policy(algorithm, self._policy, self._frames)
        for name in self._misread(algorithm):
            raise UsageError(
                f"The saved networks do not fit: add {flag(name)} {getattr(self._config.settings, name)}."
            )

    def _misread(self, algorithm: Algorithm) -> list[str]:
        sides = self._config.settings, algorithm.settings
        return [name for name in _OF_MEANING if len({getattr(side, name, None) for side in sides}) > 1]

    @functools.cached_property
    def _teacher(self) -> Any:
        network = self._network if self._config.settings.network else None
        return self._ranks.led(lambda: load(self._folder.path, best=self._best, network=network).policy)

    def _can_copy(self, algorithm: Algorithm) -> bool:
        outlines = [
            (
                type(policy.actor.head),
                policy.actor._rms_norm,
                policy.interface.action_space,
                {name: weight.shape for name, weight in policy.state_dict().items()},
            )
            for policy in (self._teacher, algorithm.experience._policy(algorithm))
        ]
        return outlines[0] == outlines[1] and not self._misread(algorithm)

    def _copy(self, algorithm: Algorithm) -> bool:
        """The actor, and the critics too if they fit. Returns whether they did."""
        with contextlib.suppress(UsageError):
            self._take_all(algorithm)
            return bool(self._checkpoint)
        _take_policy(algorithm, self._teacher.state_dict(), max(self._frames, _LEAST_COUNT))
        return False

    def _hand_over(self, algorithm: Algorithm, source: Any, was_copied: bool, theirs: Any) -> int:
        """Returns for how long the actor is held."""
        settings, experience, teacher = algorithm.settings, algorithm.experience, self._teacher
        if teacher.actor.memory or algorithm.actor.memory:
            if was_copied:
                return 0
            raise UsageError(
                "A recurrent policy goes only to another recurrent one of its size: use ppo, a2c or reinforce with "
                "the saved run's --recurrent, --memory-size and --hidden."
            )
        keeps_spread = was_copied and theirs.Experience is Envs
        if not (keeps_spread or getattr(settings, "initial_log_std", None)):
            set_spread(algorithm.actor, was_copied)
        held_for = min(settings.handover_frames, experience._length or settings.handover_frames)
        if was_copied and not held_for:
            return 0
        is_dear = was_copied and isinstance(experience, Envs)  # Each example then costs a step of the env.
        count = min(held_for, MOST_EXAMPLES) if is_dear else MOST_EXAMPLES
        examples = self._ranks.led(
            Teacher(teacher, experience._policy(algorithm), source).examples, experience, count
        )
        handover = Handover(algorithm, examples)
        if not was_copied:
            if (moments := experience._moments.get("observation")) and not moments.count:
                moments.update(examples["observation"])
            _take_torso(algorithm.actor, teacher.actor)
            handover.teach()
            _copy_to_targets(algorithm)
        return settings.handover_frames


def _read(origin: RunFolder) -> tuple[Any, ...]:
    config = origin.read_config()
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
    return config, best, state, frames, origin.read_policy(best)[1] if is_newer else None


def _take_policy(algorithm: Algorithm, weights: dict[str, torch.Tensor], frames: int) -> None:
    """Into the actors, their targets and the normalisers. A policy holds no critic."""
    experience = algorithm.experience
    policy = experience._policy(algorithm)  # On the algorithm's own weights.
    ours = policy.state_dict()
    for name in sorted(ours.keys() | weights.keys()):
        shapes = [list(side[name].shape) if name in side else "missing" for side in (weights, ours)]
        if shapes[0] != shapes[1]:
            raise UsageError(
                f"The saved policy does not fit: {name} is {shapes[0]} there and {shapes[1]} here. Use the "
                "same env, --hidden and --normalize-observations as the saved run."
            )
    policy.load_state_dict(weights)
    _copy_to_targets(algorithm)
    groups = zip(policy.interface.groups, policy.groups, strict=True) if hasattr(policy, "groups") else None
    parts = {f"observation/{group.name}": own for group, own in groups} if groups else {"observation": policy}
    for name in parts.keys() & experience._moments.keys():
        mean, deviation = parts[name].mean.cpu().numpy(), parts[name].deviation.cpu().numpy()
        experience._moments[name].unpack(np.concatenate([[max(frames, 1)], mean, deviation**2]))


def _take_torso(actor: Any, teacher: Any) -> None:
    """Where it fits, it saves learning to see again."""
    if actor.torso and teacher.torso:
        sides = [{name: w.shape for name, w in each.torso.state_dict().items()} for each in (actor, teacher)]
        if sides[0] == sides[1]:
            actor.torso.load_state_dict(teacher.torso.state_dict())


@torch.no_grad()
def _copy_to_targets(algorithm: Algorithm) -> None:
    """The weights of the policy."""
    held = algorithm._weights()
    of_policy = set(map(id, algorithm.experience._policy(algorithm).state_dict(keep_vars=True).values()))
    for name, weight in held.items():
        if id(weight) in of_policy and f"targets.{name}" in held:
            held[f"targets.{name}"].copy_(weight)
