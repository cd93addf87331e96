"""Double DQN with prioritized replay and five-step returns on CartPole. Run it as `python examples/dqn.py`."""

import torch
from tensordict.nn import TensorDictSequential

import canter
from canter.collectors import Collector
from canter.data import LazyTensorStorage, MultiStep, TensorDictPrioritizedReplayBuffer
from canter.envs import GymEnv
from canter.modules import MLP, EGreedyModule, QValueActor
from canter.objectives import DQNLoss, HardUpdate

GAMMA = 0.99


def main(frames: int = 50_000, warmup_frames: int = 1000) -> float:
    """Train, and return the score of one greedy episode, which is at most 500."""
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1")
    policy = QValueActor(MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU), spec=env.action_spec)
    exploration = EGreedyModule(env.action_spec, eps_init=1.0, eps_end=0.02, annealing_num_steps=frames // 5)

    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=LazyTensorStorage(frames), multi_step=MultiStep(GAMMA, 5), batch_size=128
    )
    loss = DQNLoss(policy, double_dqn=True).make_value_estimator(gamma=GAMMA)
    targets = HardUpdate(loss, value_network_update_interval=100)
    optimizer = torch.optim.Adam(loss.parameters(), lr=5e-3)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, frames // 4)

    @canter.capture
    def update(sample):
        optimizer.zero_grad()
        loss(sample)["loss"].backward()
        optimizer.step()
        decay.step()
        targets.step()

    explorer = TensorDictSequential(policy, exploration)
    with Collector(env, explorer, frames_per_batch=40, total_frames=frames) as collector:
        collector.set_seed(0)
        for batch in collector:
            buffer.extend(batch)
            exploration.step(batch.numel())
            for _ in range(10 if len(buffer) >= warmup_frames else 0):
                sample = buffer.sample()
                update(sample)
                buffer.update_priority(sample["index"], sample["td_error"].sqrt())  # The loss squares it.

    with GymEnv("CartPole-v1") as env:
        env.set_seed(1)
        return env.rollout(500, policy)["next", "reward"].sum().item()


if __name__ == "__main__":
    print(f"return: {main():.0f}")
