"""SAC on Pendulum, from canter's parts. Run it as `python examples/sac.py`."""

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

import canter
from canter.collectors import Collector
from canter.data import LazyTensorStorage, TensorDictReplayBuffer
from canter.envs import GymEnv
from canter.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from canter.objectives import SACLoss, SoftUpdate


def main(frames: int = 10_000, warmup_frames: int = 1000) -> float:
    """Train, and return the score of one deterministic episode. Random actions get about −1,200."""
    torch.manual_seed(0)
    env = GymEnv("Pendulum-v1")
    network = nn.Sequential(MLP(3, 2, num_cells=[64, 64], activation_class=nn.ReLU), NormalParamExtractor())
    policy = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=env.action_spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": env.action_spec.space.low, "high": env.action_spec.space.high},
    )
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64], activation_class=nn.ReLU), ["observation", "action"])

    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(frames), batch_size=128)
    loss = SACLoss(policy, critic, loss_function="l2").make_value_estimator(gamma=0.98)
    targets = SoftUpdate(loss, tau=0.02)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-3)  # The actor, both critics and α.

    @canter.capture
    def update(sample):
        terms = loss(sample)
        optimizer.zero_grad()
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        optimizer.step()
        targets.step()

    with Collector(
        env, policy, frames_per_batch=20, total_frames=frames, init_random_frames=warmup_frames
    ) as collector:
        collector.set_seed(0)
        for batch in collector:
            buffer.extend(batch)
            for _ in range(batch.numel() if len(buffer) >= warmup_frames else 0):
                update(buffer.sample())

    with GymEnv("Pendulum-v1") as env:
        env.set_seed(1)
        return env.rollout(200, policy)["next", "reward"].sum().item()


if __name__ == "__main__":
    print(f"return: {main():.0f}")
