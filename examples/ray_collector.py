"""Asynchronous PPO on CartPole: Ray actors collect while the learner updates, and V-trace corrects for their lag.

Run it as `python examples/ray_collector.py`. It starts a local Ray: see docs/scaling.md for what that does.
"""

import torch
from tensordict.nn import TensorDictModule

from canter.collectors import RayCollector
from canter.envs import GymEnv, SerialEnv
from canter.modules import MLP, OneHotCategorical, ProbabilisticActor, ValueOperator
from canter.objectives import ClipPPOLoss
from canter.objectives.value import VTrace


def make_envs() -> SerialEnv:
    return SerialEnv(8, lambda: GymEnv("CartPole-v1"))


def main(frames: int = 51_200, address: str = "local") -> float:
    """Train, and return the score of one deterministic episode, which is at most 500."""
    torch.manual_seed(0)
    logits = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    policy = ProbabilisticActor(
        logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))

    advantage = VTrace(gamma=0.98, actor_network=policy, value_network=critic)
    loss = ClipPPOLoss(policy, critic, normalize_advantage=True)
    # The critic has returns of up to 50 to reach, so it needs the higher rate.
    optimizer = torch.optim.Adam(
        [{"params": policy.parameters(), "lr": 3e-4}, {"params": critic.parameters(), "lr": 3e-3}]
    )

    with RayCollector(
        [make_envs] * 2, policy, frames_per_batch=1024, total_frames=frames, address=address
    ) as collector:
        collector.set_seed(0)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(collector))
        for batch in collector:
            steps = advantage(batch).reshape(-1)
            # V-trace has weighed the advantages by π/μ already. So that PPO does not again, its ratio starts at 1.
            steps["action_log_prob"] = policy.get_dist(steps.copy()).log_prob(steps["action"]).detach()
            for _ in range(6):
                for rows in torch.randperm(len(steps)).split(256):
                    terms = loss(steps[rows])
                    optimizer.zero_grad()
                    (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                    optimizer.step()
            schedule.step()

    with GymEnv("CartPole-v1") as env:
        env.set_seed(1)
        return env.rollout(500, policy)["next", "reward"].sum().item()


if __name__ == "__main__":
    print(f"return: {main():.0f}")
