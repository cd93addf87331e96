"""`--init-from` for a policy that brings no critics which fit: it becomes the teacher of the new actor."""

import math
from typing import Any

import numpy as np
import torch

from canter.core.errors import UsageError
from canter.core.process_streams import private_streams
from canter.core.record import Record, to_array, to_tensor
from canter.core.seeding import derive_seed
from canter.sources.envs.evaluation import collector_of, evaluation_env, require_same_observations
from canter.sources.instances import as_many_as_possible, same_directory
from canter.training.experience.dataset import Dataset
from canter.training.networks.imitation import SPREAD
from canter.training.networks.policy import Policy

MOST_EXAMPLES = 20_000
_MOST_BYTES, _FEWEST_EXAMPLES = 2**27, 256
_ENVS, _STEPS_AT_ONCE, _ROWS_AT_ONCE = 16, 25, 256
_MOST_NOISE = 0.4  # As a deviation, or as the chance of a random choice.
_SPREADS = 0.2, 0.6  # A cloned expert would hardly explore, and the least change would look large to PPO.


class Teacher:
    """A trained policy, as it acts in the spaces of the `student`."""

    def __init__(self, policy: Policy, student: Policy, source: Any) -> None:
        require_same_observations(policy.interface, source)
        self._policy, self._student, self._source = policy, student, source
        self._theirs, self._ours = theirs, ours = policy.interface.actions, student.interface.actions
        is_alike = list(theirs._specs) == list(ours._specs) and theirs.numbers == ours.numbers
        fewer = np.less_equal if policy.interface.from_data else np.equal
        if not (
            is_alike and len(theirs.counts) == len(ours.counts) and fewer(theirs.counts, ours.counts).all()
        ):
            remedy = (
                " Train it with --eval-env, which gives it that env's spaces." * policy.interface.from_data
            )
            raise UsageError(
                f"The saved policy acts in {policy.interface.action_space}, but {source.name} takes "
                f"{student.interface.action_space}.{remedy}"
            )

    def examples(self, experience: Any, count: int) -> Record:
        """`Features` with the teacher's "action": states of the dataset, or of its own play with some noise."""
        count = max(min(count, _MOST_BYTES // self._student.interface.features.nbytes), _FEWEST_EXAMPLES)
        steps = (
            experience._buffer.sample_flat(count)
            if isinstance(experience, Dataset)
            else self._play(experience, count)
        )
        seen = {
            key: steps[key] for key in (*self._student.interface.features.keys, "action_mask") if key in steps
        }
        rows = np.arange(len(steps["action"]))
        chunks = np.array_split(rows, math.ceil(len(rows) / _ROWS_AT_ONCE))
        action = np.concatenate(
            [self._act({key: each[chunk] for key, each in seen.items()}) for chunk in chunks]
        )
        if self._ours.discrete and not self._ours.in_parts and "action_mask" in seen:
            rows = rows[seen["action_mask"][rows, action]]  # It may have learned without the mask.
        return {key: array[rows] for key, array in (seen | {"action": action}).items()}

    @torch.no_grad()
    def _act(self, step: Record) -> np.ndarray:
        features = {key: step[key] for key in self._student.interface.features.keys}
        if "action_mask" in step and self._theirs.counts == self._ours.counts:
            features["action_mask"] = self._theirs.legal(self._ours.options(step["action_mask"]))
        own = to_array(self._policy.act({key: to_tensor(array) for key, array in features.items()})["action"])
        return self._ours.inverse(self._theirs(own))

    def _play(self, experience: Any, count: int) -> Record:
        settings, ours = experience._settings, self._ours
        rng = np.random.default_rng(seed := derive_seed(settings.seed, "teacher"))

        def act(step: Record) -> Record:
            action = self._act(step)
            if ours.in_parts:
                return {"action": action}
            if not ours.discrete:
                return {
                    "action": (action + noise[:, None] * rng.standard_normal(action.shape)).astype(np.float32)
                }
            legal = step.get("action_mask", np.ones((len(action), ours.size), bool))
            strays = (rng.random(len(action)) < noise) | ~legal[np.arange(len(action)), action]
            return {"action": np.where(strays, (rng.random(legal.shape) + legal).argmax(1), action)}

        with private_streams(seed), same_directory(), self._envs() as base:
            collector, chunks = collector_of(evaluation_env(base, self._student, self._source, seed)), []
            for _ in range(math.ceil(count / (base._batch_rows * _STEPS_AT_ONCE))):
                noise = _MOST_NOISE * rng.random(base._batch_rows) ** 2
                steps = collector.collect(act, _STEPS_AT_ONCE)
                chunks.append(
                    {k: v.reshape(-1, *v.shape[2:]).copy() for k, v in steps.items() if type(k) is str}
                )
        return {key: np.concatenate([chunk[key] for chunk in chunks]) for key in chunks[0]}

    def _envs(self) -> Any:
        try:
            return as_many_as_possible(self._source.make_batch, _ENVS)
        except UsageError as error:
            raise UsageError(
                f"The saved policy must first play in a second env. {error} "
                "Give the training env a process of its own with --workers 1."
            ) from error


@torch.no_grad()
def set_spread(actor: Any, was_copied: bool) -> None:
    """Of a Gaussian actor, which learns it apart from the state."""
    if (log_std := getattr(actor, "log_std", None)) is not None:
        log_std.clamp_(*np.log(_SPREADS if was_copied else [SPREAD] * 2))
