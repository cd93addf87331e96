"""Envs that are spread over the ranks of `torchrun`."""

from typing import Any

import numpy as np

from canter.core.ranks import Ranks
from canter.core.record import FlatPolicy, Record
from canter.envs import EnvBase
from canter.training.experience.envs import Envs


class RankEnvs(Envs):
    """One rank's envs. Frames, episodes and, after each batch, normalisers are those of all ranks."""

    def __init__(self, env: EnvBase, interface: Any, settings: Any, ranks: Ranks) -> None:
        super().__init__(env, interface, settings)
        self._ranks = ranks

    def _roll_out(self, options: dict[str, Any], policy: FlatPolicy | None = None) -> Record:
        before = {name: moments.packed() for name, moments in self._moments.items() if name != "peak"}
        batch = super()._roll_out(options, policy)
        if peak := self._moments.get("peak"):
            peak.size = float(self._ranks.stack(np.array(peak.size)).max())  # type: ignore[attr-defined]
        for name, moments in ((name, self._moments[name]) for name in before):
            added = self._ranks.stack(moments.since(before[name]))
            moments.unpack(before[name])
            for part in added:  # In one order on every rank, so that they stay the same.
                moments.absorb(part)
        return batch

    def _drain_figures(self) -> dict[str, float]:
        for figures in self._ranks.gather(self._episodes.drain()):
            self._episodes.absorb(figures)
        self._gather_infos()
        for rank, infos in enumerate(self._ranks.gather(self._infos.state_dict())):
            if rank != self._ranks.rank:
                self._infos.absorb(infos)
        return super()._drain_figures()
