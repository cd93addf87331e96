"""What is run, and the return that it must reach."""

from dataclasses import dataclass

DATASET, DATASET_ENV = "pendulum/half-expert-v0", "Pendulum-v1"


@dataclass(frozen=True)
class Row:
    table: str
    algorithm: str
    env: str
    at_least: float
    frames: int | None  # In the "presets" table a limit, and in the others what is run.
    seeds: int = 5
    published: float | None = None  # The RL Baselines3 Zoo's single run.

    @property
    def name(self) -> str:
        return f"{self.table} {self.algorithm} {self.env}"

    @property
    def settings(self) -> dict:
        """What is passed beside the seed. A run has one core, so it gets one thread."""
        if self.table == "defaults":
            return {"threads": 1, "preset": False, "frames": self.frames}
        if self.table == "auto":
            return {"threads": 1, "frames": self.frames}
        # Only evaluations give an offline run a curve. They do not change what it learns.
        return {"threads": 1} | ({"eval_every": 500, "eval_episodes": 10} if self.frames is None else {})


_PRESETS = [
    Row("presets", "ppo", "CartPole-v1", 490, 200_000, published=500),
    Row("presets", "ppo", "Pendulum-v1", -200, 300_000, published=-172),
    Row("presets", "ppo", "Acrobot-v1", -90, 500_000, published=-74),
    Row("presets", "ppo", "LunarLander-v3", 230, 1_000_000, published=242),
    Row("presets", "ppo", "HalfCheetah-v5", 3500, 1_000_000, 3, 5819),
    Row("presets", "ppo", "Hopper-v5", 2200, 1_000_000, 3, 2410),
    Row("presets", "a2c", "CartPole-v1", 475, 500_000, published=500),
    Row("presets", "reinforce", "CartPole-v1", 450, 1_000_000),
    Row("presets", "dqn", "CartPole-v1", 475, 100_000, published=500),
    Row("presets", "dqn", "Acrobot-v1", -90, 150_000, published=-77),
    Row("presets", "dqn", "MountainCar-v0", -120, 200_000, published=-101),
    Row("presets", "ddpg", "Pendulum-v1", -180, 20_000, published=-152),
    Row("presets", "td3", "Pendulum-v1", -180, 20_000, published=-152),
    Row("presets", "sac", "Pendulum-v1", -180, 20_000, published=-157),
    Row("presets", "sac", "HalfCheetah-v5", 4000, 100_000, 3, 9535),
    Row("presets", "redq", "Pendulum-v1", -180, 6000, 3),
    Row("presets", "cql", f"minari:{DATASET}", -250, None),
    Row("presets", "iql", f"minari:{DATASET}", -250, None),
]

# A return that takes real skill at the task, far above what random actions get.
_DISCRETE = {
    "FrozenLake-v1": 0.5,
    "Taxi-v4": 0,
    "CliffWalking-v1": -20,
    "Blackjack-v1": -0.2,
    "CartPole-v1": 400,
    "Acrobot-v1": -120,
    "MountainCar-v0": -160,
    "LunarLander-v3": 100,
}
_CONTINUOUS = {
    "Pendulum-v1": -400,
    "MountainCarContinuous-v0": 50,
    "LunarLanderContinuous-v3": 100,
    "InvertedPendulum-v5": 800,
    "InvertedDoublePendulum-v5": 5000,
    "Reacher-v5": -10,
}
_SAC = {"CartPole-v1": _DISCRETE["CartPole-v1"], "Acrobot-v1": _DISCRETE["Acrobot-v1"]} | _CONTINUOUS
_DEFAULTS = [
    Row("defaults", algorithm, env, at_least, frames, seeds=1)
    for algorithm, frames, envs in (
        ("ppo", 200_000, _DISCRETE | _CONTINUOUS),
        ("dqn", 60_000, _DISCRETE),
        ("sac", 20_000, _SAC),
    )
    for env, at_least in envs.items()
]

_AUTO = [
    Row("auto", "auto", env, at_least, frames, seeds=3)
    for env, frames, at_least in (
        ("Pendulum-v1", 5000, -180),
        ("MountainCarContinuous-v0", 20_000, 90),
        ("LunarLanderContinuous-v3", 50_000, 230),
        ("CartPole-v1", 50_000, 490),
        ("Acrobot-v1", 50_000, -90),
        ("MountainCar-v0", 100_000, -115),
        ("LunarLander-v3", 200_000, 240),
        ("CliffWalking-v1", 50_000, -17),
        ("Taxi-v4", 50_000, 7),
        ("benchmarks.learning.envs:door_key", 200_000, 0.9),
        ("HalfCheetah-v5", 100_000, 6500),
        ("Hopper-v5", 100_000, 3000),
        ("Walker2d-v5", 100_000, 4000),
        ("Ant-v5", 100_000, 2000),
        ("dm_control:walker/run", 100_000, 600),
        ("dm_control:cheetah/run", 100_000, 730),
        ("Humanoid-v5", 100_000, 2000),
    )
]

ROWS = _PRESETS + _DEFAULTS + _AUTO
