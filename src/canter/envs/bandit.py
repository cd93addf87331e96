"""A classification dataset as a contextual bandit."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from canter.core.errors import UsageError, import_extra, suggest
from canter.core.specs import Categorical, Unbounded
from canter.envs.array_env import ArrayEnv

_BUNDLED = ("breast_cancer", "digits", "iris", "wine")


class DatasetBanditEnv(ArrayEnv):
    """Shows a random row of a dataset, and pays 1 for the index of its class. Every episode is one step.

    Args:
        dataset: features `[rows, ...]`, a pair of features and labels, a scikit-learn Bunch, the name of a
            dataset that comes with scikit-learn, or `openml:NAME` or `openml:ID`, which it downloads.
        labels: one for each row, when `dataset` is the features alone.
        split: the rows to show. `test` is `test_fraction` of them, chosen by `split_seed` alone.

    Attributes:
        features, labels: the split's rows, and the index of each one's class.
        classes: the label that each action stands for.
    """

    def __init__(
        self,
        dataset: Any,
        labels: Any = None,
        *,
        num_envs: int = 1,
        split: Literal["train", "test", "all"] = "train",
        test_fraction: float = 0.2,
        split_seed: int = 0,
    ) -> None:
        if split not in ("train", "test", "all"):
            raise UsageError(f"split must be train, test or all: got {split!r}.")
        if not 0 <= test_fraction < 1:
            raise UsageError(f"test_fraction must be at least 0 and below 1: got {test_fraction}.")
        if not isinstance(split_seed, int | np.integer) or split_seed < 0:  # None would split anew each time.
            raise UsageError(f"split_seed must be a whole number, at least 0: got {split_seed!r}.")
        features, labels = _checked(*(_read(dataset) if labels is None else (dataset, labels)))
        order = np.random.default_rng(split_seed).permutation(len(labels))
        held_out = round(test_fraction * len(order))
        rows = np.sort({"train": order[held_out:], "test": order[:held_out], "all": order}[split])
        if not len(rows):
            raise UsageError(f"The {split} split of {len(order)} rows is empty. Change test_fraction.")
        # Set before the base's __init__, which keeps them out of state_dict.
        self.classes, indices = np.unique(labels, return_inverse=True)
        self.features, self.labels = features[rows], indices[rows]
        super().__init__(
            num_envs,
            observation_spec=Unbounded(features.shape[1:]),
            action_spec=Categorical(len(self.classes)),
        )
        self._shown = np.zeros(num_envs, np.int64)

    def reset_arrays(self, mask: np.ndarray) -> np.ndarray:
        self._shown[mask] = self.rng.integers(len(self.labels), size=np.count_nonzero(mask))
        return self.features.take(self._shown, 0)

    def step_arrays(self, action: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if action.min() < 0 or action.max() >= len(self.classes):
            raise UsageError(
                f"An action is an index below {len(self.classes)} into env.classes: got {action}."
            )
        shown = self._shown
        return self.features.take(shown, 0), action == self.labels[shown], np.ones(len(shown), bool)


def _read(dataset: Any) -> tuple[Any, Any]:
    if isinstance(dataset, str) and dataset.startswith("openml:"):
        return _from_openml(dataset.removeprefix("openml:"))
    if isinstance(dataset, str):
        if dataset not in _BUNDLED:
            raise UsageError(
                f"There is no dataset {dataset!r}.{suggest(dataset, _BUNDLED)} scikit-learn comes with "
                f"{', '.join(_BUNDLED)}; openml:{dataset} would download one from OpenML."
            )
        dataset = getattr(import_extra("sklearn.datasets", "bandit"), f"load_{dataset}")()
    if isinstance(dataset, Mapping) and {"data", "target"} <= dataset.keys():
        return dataset["data"], dataset["target"]
    if isinstance(dataset, tuple) and len(dataset) == 2:
        return dataset
    raise UsageError("Give the labels too: DatasetBanditEnv(features, labels), or a dataset that has both.")


@functools.lru_cache(maxsize=1)  # A run makes its env several times, and parsing is slow.
def _from_openml(name: str) -> tuple[np.ndarray, Any]:
    fetch = import_extra("sklearn.datasets", "bandit").fetch_openml
    try:  # This parser needs no pandas, and gives categories as indices.
        bunch = fetch(
            **{"data_id": int(name)} if name.isdigit() else {"name": name}, as_frame=False, parser="liac-arff"
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"scikit-learn could not fetch {name!r} from OpenML: {error}") from error
    categories = bunch.get("categories") or {}
    columns = [
        values[:, None] == np.arange(len(categories[feature])) if feature in categories else values[:, None]
        for feature, values in zip(bunch["feature_names"], _dense(bunch["data"]).T, strict=True)
    ]
    return np.concatenate(columns, 1, dtype=np.float32), bunch["target"]


def _dense(features: Any) -> np.ndarray:
    try:
        return np.asarray(features.toarray() if hasattr(features, "toarray") else features, np.float32)
    except (TypeError, ValueError) as error:
        raise UsageError(f"The features must be numbers, so encode the others first: {error}") from error


def _checked(features: Any, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    given = np.asarray(labels, object)  # Among text, NumPy would make a class of NaN.
    features, labels = _dense(features), np.asarray(labels)
    if features.ndim < 2 or not features.size or labels.shape != features.shape[:1]:
        raise UsageError(
            "A bandit needs features [rows, ...] and labels [rows]: "
            f"got {list(features.shape)} and {list(labels.shape)}."
        )
    if len(bad := np.argwhere(~np.isfinite(features))):
        raise UsageError(
            f"The feature at {bad[0].tolist()} is missing or infinite. Fill it in, or drop the row."
        )
    for row, label in enumerate(given.tolist()):
        if label is None or (isinstance(label, float | np.floating) and not label.is_integer()):
            raise UsageError(
                f"Row {row} has the label {label}, which is no class. Drop the row, or bin the labels."
            )
    return features, labels
