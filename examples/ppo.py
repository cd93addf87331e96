"""PPO on CartPole, from canter's parts. Run it as `python examples/ppo.py`."""

import torch
from tensordict.nn import TensorDictModule

import canter
from canter.collectors import Collector
from canter.envs import GymEnv, SerialEnv
from canter.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE


def main(frames: int = 40_960) -> float:
    """Train, and return the score of one deterministic episode, which is at most 500."""
    torch.manual_seed(0)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    policy = ProbabilisticActor(
        logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))

    advantage = GAE(gamma=0.98, lmbda=0.95, value_network=critic)
    loss = ClipPPOLoss(policy, critic, normalize_advantage=True)
    # The critic has returns of up to 50 to reach, so it needs the higher rate.
    optimizer = torch.optim.Adam(
        [{"params": policy.parameters(), "lr": 3e-4}, {"params": critic.parameters(), "lr": 3e-3}]
    )

    @canter.capture
    def update(steps):
        terms = loss(steps)
        optimizer.zero_grad()
        (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
        optimizer.step()

    envs = SerialEnv(8, lambda: GymEnv("CartPole-v1"))
    with Collector(envs, policy, frames_per_batch=1024, total_frames=frames) as collector:
        collector.set_seed(0)
        for batch in collector:
            steps = advantage(batch).reshape(-1)
            for _ in range(8):
                for rows in torch.randperm(len(steps)).split(256):
                    update(steps[rows])

    with GymEnv("CartPole-v1") as env:
        env.set_seed(1)
        return env.rollout(500, policy)["next", "reward"].sum().item()


if __name__ == "__main__":
    print(f"return: {main():.0f}")
