"""The dataset on which the offline algorithms are measured, and behaviour cloning to compare them with."""

import statistics
import tempfile
import warnings
from pathlib import Path

import gymnasium
import minari
import numpy as np
import torch
from minari.data_collector import EpisodeBuffer

import canter

ENV = "Pendulum-v1"
_FIRST_TEST_SEED = 1_000_000


def make_dataset(dataset_id: str, episodes: int = 200, seed: int = 0) -> float:
    """Write episodes that are by turns random and a PPO agent's, and return that expert's mean return."""
    with tempfile.TemporaryDirectory() as folder:
        expert = canter.train("ppo", ENV, seed=seed, out=Path(folder, "expert"), progress=False)
    env = gymnasium.make(ENV)
    env.action_space.seed(seed)
    policies = [lambda _: env.action_space.sample(), expert.act]
    played = [_play(env, policies[index % 2], seed * episodes + index) for index in range(episodes)]
    with warnings.catch_warnings(action="ignore"):  # Of each optional field of the metadata.
        minari.create_dataset_from_buffers(dataset_id, played, env=ENV)
    return statistics.fmean(sum(episode.rewards) for episode in played[1::2])


def behaviour_cloning_return(dataset_id: str, seed: int, updates: int = 5000, episodes: int = 100) -> float:
    """The mean return of an MLP that is fitted to the dataset's actions by least squares."""
    dataset = list(minari.load_dataset(dataset_id))
    observations = torch.from_numpy(np.concatenate([episode.observations[:-1] for episode in dataset]))
    actions = torch.from_numpy(np.concatenate([episode.actions for episode in dataset]))
    mean, deviation = observations.mean(0), observations.std(0)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = canter.modules.MLP(3, 1, num_cells=[64, 64], activation_class=torch.nn.ReLU)
        optimizer = torch.optim.Adam(network.parameters(), 1e-3, fused=True)
        for update in range(updates):
            rows = torch.randint(len(actions), (256,))
            optimizer.param_groups[0]["lr"] = 1e-3 * (1 - update / updates)
            optimizer.zero_grad()
            (network((observations[rows] - mean) / deviation) - actions[rows]).square().mean().backward()
            optimizer.step()

    envs = gymnasium.make_vec(ENV, episodes, "sync")
    observation, _ = envs.reset(seed=_FIRST_TEST_SEED + seed * episodes)
    returns, ended = np.zeros(episodes), False
    while not ended:
        with torch.no_grad():
            action = network((torch.from_numpy(observation) - mean) / deviation).clamp(-2, 2)
        observation, reward, _, truncated, _ = envs.step(action.numpy())
        returns, ended = returns + reward, truncated.all()
    return float(returns.mean())


def _play(env, policy, seed: int) -> EpisodeBuffer:
    observations, steps, ended = [env.reset(seed=seed)[0]], [], False
    while not ended:
        action = policy(observations[-1])
        observation, reward, terminated, truncated, _ = env.step(action)
        observations.append(observation)
        steps.append((action, reward, terminated, truncated))
        ended = terminated or truncated
    names = ("actions", "rewards", "terminations", "truncations")
    columns = {name: np.array(column) for name, column in zip(names, zip(*steps, strict=True), strict=True)}
    return EpisodeBuffer(seed=seed, observations=np.array(observations), **columns)
