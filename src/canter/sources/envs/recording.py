"""Writes evaluated episodes as a Minari dataset."""

import contextlib
import shutil
import uuid
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from canter.core import arrays
from canter.core.arguments import spelled_argument
from canter.core.errors import UsageError
from canter.core.masks import MASK
from canter.core.record import Record
from canter.envs import EnvBase
from canter.envs.transforms.on_arrays import EpisodeTransform
from canter.sources.base import PYTHON_CALLABLE, PYTHON_OBJECT
from canter.sources.envs.minari_data import ORIGIN_FORMAT, dataset_folder, import_minari
from canter.sources.envs.source import EnvSource
from canter.sources.instances import same_directory
from canter.sources.wrappers import wrapper_name


class Recorder(EpisodeTransform):
    """Holds what passes between a batch of envs and its policy, until `close_episode` writes or drops it."""

    def __init__(self, source: EnvSource, storage: Any) -> None:
        super().__init__()
        self._interface, self._storage = source.interface, storage
        self._observed = list(self._interface.observation_codec.keys)
        self._mask_beside = self._interface.mask_beside
        self._observed += [self._mask_beside] if self._mask_beside else []
        self._episodes: dict[int, deque[list[Record]]] = {}  # Each row's, as a start and then steps.

    def _reset_rows(self, env: EnvBase, mask: np.ndarray, given: Record, **options: Any) -> Record:
        start = env._reset_rows(mask, given, **options)
        seen = {key: arrays.to_host(start[key]) for key in self._observed}
        for row in mask.nonzero()[0].tolist():
            self._episodes.setdefault(row, deque()).append([_row(seen, row)])
        return start

    def _step_rows(self, env: EnvBase, record: Record) -> Record:
        step = {key: arrays.to_host(record[key]).copy() for key in self._interface.action_codec.keys}
        outcome = env._step_rows(record)
        step |= {
            key: arrays.to_host(outcome[key])
            for key in (*self._observed, "reward", "terminated", "truncated")
        }
        for row, episodes in self._episodes.items():
            episodes[-1].append(_row(step, row))
        return outcome

    def close_episode(self, row: int, keep: bool) -> None:
        """The oldest episode of this row has ended."""
        steps = self._episodes[row].popleft()
        if keep:
            self._storage.update_episodes([self._as_minari(steps)])

    def _as_minari(self, steps: list[Record]) -> Any:
        interface = self._interface
        columns = {key: np.stack([step[key] for step in steps if key in step]) for key in steps[-1]}
        if interface.one_hot_action:
            columns |= {key: columns[key].argmax(1) for key in interface.action_codec.keys}
        terminated, truncated = columns["terminated"][:, 0], columns["truncated"][:, 0]
        truncated[-1] |= not terminated[-1]  # Evaluation cuts off an episode that has no limit of its own.
        return import_minari().data_collector.EpisodeBuffer(
            observations=interface.observation_codec.decode_batch(columns),
            actions=interface.action_codec.decode_batch(columns),
            rewards=columns["reward"][:, 0].astype(np.float64),
            terminations=terminated,
            truncations=truncated,
            infos={MASK: columns[self._mask_beside]} if self._mask_beside else {},
        )


def new_dataset_folder(dataset_id: str) -> Path:
    """Where the dataset will be, if its id is well formed and free."""
    folder = dataset_folder(dataset_id)
    if folder.exists():
        raise UsageError(
            f"The dataset {dataset_id} already exists, in {folder}. "
            f"Choose another id or version, or remove it with `minari delete {dataset_id}`."
        )
    return folder


@contextlib.contextmanager
def recording(dataset_id: str, source: EnvSource, algorithm: str) -> Iterator[Recorder]:
    """A recorder whose dataset appears, whole, when the block ends without an error."""
    if source.interface.sequences:
        raise UsageError("A Minari dataset cannot hold a Sequence space. Leave out --record.")
    minari, folder = import_minari(), new_dataset_folder(dataset_id)
    partial = minari.storage.get_dataset_path(f".canter-{uuid.uuid4().hex[:8]}")  # Minari lists no such name.
    spec = _storable_spec(source)
    partial.mkdir()
    try:
        storage = minari.dataset.minari_storage.MinariStorage.new(
            partial / "data",
            source.interface.observation_space,
            source.interface.action_space,
            spec,
            jpeg_encoding=False,
        )
        storage.update_metadata(
            {
                "dataset_id": dataset_id,
                "minari_version": minari.__version__,
                "algorithm_name": algorithm,
                "description": f"Episodes of a canter {algorithm} agent in {source.name}.",
                **_origin(source, spec),
            }
        )
        yield Recorder(source, storage)
        namespace = dataset_id.rpartition("/")[0]
        if namespace and namespace not in minari.namespace.list_local_namespaces():
            minari.namespace.create_namespace(namespace)
        new_dataset_folder(dataset_id)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _storable_spec(source: EnvSource) -> Any:
    """The env's spec, if Gymnasium could make the env again from its JSON."""
    with same_directory(), contextlib.closing(source.make_raw()) as env:
        spec: Any = env.spec if isinstance(env, gymnasium.Env) else None
    try:
        spec.to_json()
    except (AttributeError, TypeError, ValueError):
        return None
    return None if any(wrapper.kwargs is None for wrapper in spec.additional_wrappers) else spec


def _origin(source: EnvSource, spec: Any) -> dict[str, Any]:
    """The env as a command names it, where that is no plain Gymnasium id."""
    wrappers = [wrapper_name(each) for each in source.wrappers]
    if source.name == PYTHON_CALLABLE or PYTHON_OBJECT in wrappers:
        return {}
    if spec and spec.id == source.preset_name and not wrappers:
        return {}
    arguments = [spelled_argument(key, value) for key, value in source.env_args.items()]
    origin = {"format": ORIGIN_FORMAT, "env": source.name, "env_args": arguments}
    return {"canter": origin | {"wrappers": wrappers} if wrappers else origin}


def _row(record: Record, row: int) -> Record:
    return {key: array[row].copy() for key, array in record.items()}
