"""Carries a policy's own state from step to step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from canter.core.record import Key, Record, next_key
from canter.core.specs import Composite
from canter.envs.base import EnvBase
from canter.envs.transforms.base import Transform
from canter.envs.transforms.compose import Compose
from canter.envs.transforms.episodes import InitTracker, carried
from canter.envs.transforms.on_arrays import EpisodeTransform


class TensorDictPrimer(EpisodeTransform):
    """Adds entries that start each episode as zeros, and then take what the policy writes under `next`.

    The specs are those of one env, without batch dimensions.
    """

    def __init__(self, primers: Mapping[Any, Any] | Composite | None = None, **named_primers: Any) -> None:
        super().__init__()
        self.primers = Composite(**named_primers).update(primers or {})

    def _carried_keys(self) -> list[Key]:
        return list(self.primers.leaves())

    def _fit_to(self, env: EnvBase) -> None:
        batched = self.primers.expand(env.batch_size)
        env.observation_spec = env.observation_spec.update(batched)
        self._zeros = env._unpack_record(batched.zero())

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        return env._reset_rows(mask, given, **options) | self._zeros

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        outcome = env._step_rows(record)
        for key in self._zeros:
            written = record.get(next_key(key))
            outcome[key] = carried(self, record, key) if written is None else written
        return outcome


def with_policy_state(env: EnvBase, policy: Any) -> EnvBase:
    """`env`, wrapped in the primers and the `InitTracker` that `policy` needs and `env` lacks."""
    if not isinstance(policy, torch.nn.Module):
        return env
    known = env.observation_keys
    missing: list[Transform] = []
    for module in policy.modules():
        if "is_init" in (getattr(module, "in_keys", None) or ()) and "is_init" not in known:
            missing.append(InitTracker())
            known.append("is_init")
        if make_primer := getattr(module, "make_tensordict_primer", None):
            primer = make_primer()
            if isinstance(primer, TensorDictPrimer) and not set(primer.primers.leaves()) <= set(known):
                missing.append(primer)
                known += primer.primers.leaves()
    return env._transformed_kind(env, Compose(*missing), auto_unwrap=False) if missing else env
