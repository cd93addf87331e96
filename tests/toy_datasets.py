"""Small Minari datasets, written by Minari itself."""

import warnings

import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array


@pytest.fixture(autouse=True)
def minari(tmp_path, monkeypatch):
    """Minari, with an empty root of this test's own."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return pytest.importorskip("minari")


def write(episodes, dataset_id="toy/data-v0", **description):
    """Each episode is a dict of Minari's columns. Returns the dataset's name as an ENV."""
    import minari

    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    with warnings.catch_warnings(action="ignore"):
        minari.create_dataset_from_buffers(dataset_id, buffers, jpeg_encoding=False, **description)
    return f"minari:{dataset_id}"


def random_steps(env, count, dataset_id="toy/data-v0"):
    """Random one-step episodes, joined into one long one that each step terminates. It names no env."""
    env.action_space.seed(0)
    observation, info = env.reset(seed=0)
    seen, masks, actions, rewards = [observation], [info.get("action_mask")], [], []
    for _ in range(count):
        actions.append(env.action_space.sample(masks[-1]))
        rewards.append(env.step(actions[-1])[1])
        observation, info = env.reset()
        seen.append(observation)
        masks.append(info.get("action_mask"))
    episode = {
        "observations": stacked(env.observation_space, seen),
        "actions": stacked(env.action_space, actions),
        "rewards": np.array(rewards),
        "terminations": np.ones(count, bool),
        "truncations": np.zeros(count, bool),
        "infos": {} if masks[0] is None else {"action_mask": np.array(masks)},
    }
    return write(
        [episode], dataset_id, observation_space=env.observation_space, action_space=env.action_space
    )


def stacked(space, values):
    return concatenate(space, values, create_empty_array(space, len(values)))
