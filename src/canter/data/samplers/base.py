"""What a buffer asks of a sampler."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from canter.core.errors import UsageError
from canter.data.batch import Batch
from canter.data.storages.base import Storage
from canter.data.stream import Stream


class Draw(NamedTuple):
    rows: np.ndarray
    weights: np.ndarray | None = None  # Importance weights, from prioritized samplers.
    slice_ends: np.ndarray | None = None  # True at the last row of each slice, from slice samplers.


class Sampler(ABC):
    """Chooses rows. The buffer alone calls the methods with an underscore, with the storage's lock held."""

    _follows_writes: ClassVar[bool] = False  # Whether it must see every write to its storage.
    ran_out = False  # Whether the last draw ended a pass over the storage.
    _attached = False

    @abstractmethod
    def _draw(self, storage: Storage, count: int, stream: Stream) -> Draw:
        """Choose `count` rows of a storage that is not empty."""

    def _attach(self, storage: Storage) -> None:
        """Called once, by the buffer that will use this sampler on `storage`."""
        if self._attached:
            raise UsageError(f"This {type(self).__name__} serves another buffer. Give each buffer its own.")
        kinds = [*storage._sampler_kinds, type(self)]
        if len(kinds) > 1 and any(issubclass(kind, Sampler) and kind._follows_writes for kind in kinds):
            raise UsageError(
                "This storage serves another buffer, and a prioritized or slice sampler must see every write. "
                "Give each buffer its own storage."
            )
        storage._sampler_kinds, self._attached = kinds, True

    def _prepare(self, batch: Batch, priorities: np.ndarray | None) -> Any:
        """Do all that can fail in a write, and return what `_commit` needs. Nothing changes."""
        return None

    def _commit(self, storage: Storage, count: int, prepared: Any) -> None:
        """Take note of the `count` rows that were just written."""
        return None

    def _update_priority(self, storage: Storage, rows: np.ndarray, priorities: np.ndarray) -> None:
        """Samplers without priorities ignore them, so that one training loop serves all."""
        return None

    def _clear(self) -> None:
        return None

    def _settings(self) -> dict[str, Any]:
        """What another sampler must share with this one to load its state."""
        return {"sampler": type(self).__name__}

    def _state(self, storage: Storage) -> dict[str, Any]:
        return {}

    def _restore(self, storage: Storage, state: dict[str, Any]) -> None:
        """Copy `state` in, after `storage` has been restored."""
        return None
