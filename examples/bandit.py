"""PPO learns to read digits from rewards alone. Run it as `python examples/bandit.py`."""

import tempfile
from functools import partial

import canter
from canter.envs import DatasetBanditEnv


def main(frames: int = 60_000) -> float:
    """Train, and return the share of the held-out rows that the agent gets right."""
    with tempfile.TemporaryDirectory() as folder:
        agent = canter.train("ppo", partial(DatasetBanditEnv, "digits"), frames=frames, out=folder)
    held_out = DatasetBanditEnv("digits", split="test")
    return float((agent.act(held_out.features) == held_out.labels).mean())


if __name__ == "__main__":
    print(f"accuracy: {main():.1%}")
