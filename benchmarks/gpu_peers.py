"""The peers' side of `benchmarks.gpu`. Each gives the seconds that it trained, and its deterministic policy."""

import time

import numpy as np
import torch
from torch import nn

from examples.torch_pendulum import TorchPendulum


def timed(train, device: str) -> float:
    start = time.perf_counter()
    train()
    torch.zeros((), device=device).item()  # Waits for the device.
    return time.perf_counter() - start


def train_sb3(algorithm: str, work: dict, device: str):
    from stable_baselines3 import PPO, SAC

    options = {"learning_rate": work["lr"], "gamma": work["gamma"], "device": device, "seed": 0}
    options["policy_kwargs"] = {"net_arch": list(work["hidden"])}
    env = _sb3_env(TorchPendulum(work["num_envs"], device))
    if algorithm == "ppo":
        sizes = {
            "n_steps": work["rollout_steps"],
            "n_epochs": work["epochs"],
            "batch_size": work["minibatch_size"],
        }
        model = PPO("MlpPolicy", env, **sizes, **options)
    else:
        sizes = {"batch_size": work["batch_size"], "learning_starts": work["warmup_frames"]}
        model = SAC("MlpPolicy", env, gradient_steps=_updates_per_step(work), **sizes, **options)
    seconds = timed(lambda: model.learn(work["frames"]), device)
    return seconds, lambda seen: torch.as_tensor(model.predict(seen.cpu().numpy(), deterministic=True)[0])


def _sb3_env(simulator):
    """It takes NumPy's arrays alone."""
    from stable_baselines3.common.vec_env import VecEnv

    class OnHost(VecEnv):
        def reset(self):
            return simulator.reset()[0].cpu().numpy()

        def step_async(self, actions):
            self.outcome = simulator.step(torch.as_tensor(actions, device=simulator.device))

        def step_wait(self):
            seen, reward, _, done = (tensor.cpu().numpy() for tensor in self.outcome[:4])
            infos = [{} for _ in done]
            if done.any():
                last = self.outcome[4]["final_observation"].cpu().numpy()
                for row in np.flatnonzero(done):
                    infos[row] = {"terminal_observation": last[row], "TimeLimit.truncated": True}
            return seen, reward, done, infos

        def get_attr(self, *arguments):
            return [None] * simulator.num_envs

        close = set_attr = env_method = env_is_wrapped = get_attr

    return OnHost(simulator.num_envs, simulator.single_observation_space, simulator.single_action_space)


def train_torchrl(algorithm: str, work: dict, device: str):
    from torchrl.collectors import Collector
    from torchrl.envs import ExplorationType, set_exploration_type

    env = _torchrl_env(TorchPendulum(work["num_envs"], device))
    actor, learn = (_torchrl_ppo if algorithm == "ppo" else _torchrl_sac)(work, env)
    collector = Collector(
        env,
        actor,
        frames_per_batch=work["num_envs"] * work["rollout_steps"],
        total_frames=work["frames"],
        init_random_frames=work.get("warmup_frames", 0),
        device=device,
    )
    seconds = timed(lambda: [learn(batch) for batch in collector], device)

    def act(seen):
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            return actor(_tensordict({"observation": seen}))["action"]

    return seconds, act


def _torchrl_env(simulator):
    from torchrl.data import Bounded, Categorical, Composite, Unbounded
    from torchrl.envs import EnvBase

    rows, device = simulator.num_envs, simulator.device

    class Wrapped(EnvBase):
        def _reset(self, tensordict, **options):
            is_partial = tensordict is not None and "_reset" in tensordict
            return _tensordict({"observation": self.seen if is_partial else simulator.reset()[0]})

        def _step(self, tensordict):
            self.seen, reward, terminated, truncated, info = simulator.step(tensordict["action"])
            columns = {"reward": reward, "terminated": terminated, "truncated": truncated, "done": truncated}
            columns = {name: column[:, None] for name, column in columns.items()}
            return _tensordict(columns | {"observation": info["final_observation"]})

        def _set_seed(self, seed):
            torch.manual_seed(seed)

    env, flag = Wrapped(device=device, batch_size=[rows]), Categorical(2, (rows, 1), dtype=torch.bool)
    env.observation_spec = Composite(observation=Unbounded((rows, 3)), shape=[rows])
    env.action_spec, env.reward_spec = Bounded(-2, 2, (rows, 1)), Unbounded((rows, 1))
    env.full_done_spec = Composite(dict.fromkeys(("done", "terminated", "truncated"), flag), shape=[rows])
    return env


def _torchrl_ppo(work: dict, env):
    from tensordict.nn import AddStateIndependentNormalScale
    from torchrl.modules import MLP, IndependentNormal, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    mean, value = (MLP(3, 1, num_cells=work["hidden"], activation_class=nn.Tanh) for _ in range(2))
    actor = _torchrl_actor(nn.Sequential(mean, AddStateIndependentNormalScale(1)), IndependentNormal, {}, env)
    critic = ValueOperator(value).to(env.device)
    options = {
        "entropy_bonus": False,
        "critic_coeff": 0.5,
        "loss_critic_type": "l2",
        "normalize_advantage": True,
    }
    loss = ClipPPOLoss(actor, critic, **options)
    gae = GAE(gamma=work["gamma"], lmbda=0.95, value_network=critic, device=env.device)
    optimizer = torch.optim.Adam(loss.parameters(), work["lr"], fused=True)

    def learn(batch):
        with torch.no_grad():
            steps = gae(batch).reshape(-1).exclude("next", "collector")
        for _ in range(work["epochs"]):
            for rows in torch.randperm(len(steps), device=env.device).split(work["minibatch_size"]):
                _descend(loss(steps[rows]), optimizer, max_norm=0.5)

    return actor, learn


def _torchrl_sac(work: dict, env):
    from tensordict.nn import NormalParamExtractor
    from torchrl.data import LazyTensorStorage, ReplayBuffer
    from torchrl.modules import MLP, TanhNormal, ValueOperator
    from torchrl.objectives import SACLoss, SoftUpdate

    body, value = (
        MLP(*sizes, num_cells=work["hidden"], activation_class=nn.ReLU) for sizes in ((3, 2), (4, 1))
    )
    actor = _torchrl_actor(
        nn.Sequential(body, NormalParamExtractor()), TanhNormal, {"low": -2.0, "high": 2.0}, env
    )
    critic = ValueOperator(value, in_keys=["observation", "action"]).to(env.device)
    loss = SACLoss(actor, critic, target_entropy=-1.0, loss_function="l2")
    loss.make_value_estimator(gamma=work["gamma"])
    targets, optimizer = (
        SoftUpdate(loss, tau=0.005),
        torch.optim.Adam(loss.parameters(), work["lr"], fused=True),
    )
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(work["frames"], device=env.device), batch_size=work["batch_size"]
    )

    def learn(batch):
        buffer.extend(batch.reshape(-1).select("observation", "action", "next"))
        for _ in range(_updates_per_step(work) * (len(buffer) > work["warmup_frames"])):
            _descend(loss(buffer.sample()), optimizer)
            targets.step()

    return actor, learn


def _torchrl_actor(network, distribution, options: dict, env):
    from tensordict.nn import TensorDictModule
    from torchrl.modules import ProbabilisticActor

    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=distribution,
        distribution_kwargs=options,
        return_log_prob=not options,
    ).to(env.device)


def _descend(terms, optimizer, max_norm: float | None = None) -> None:
    sum(term for name, term in terms.items() if name.startswith("loss")).backward()
    if max_norm:
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()
    optimizer.zero_grad()


def _tensordict(tensors: dict):
    from tensordict import TensorDict

    first = next(iter(tensors.values()))
    return TensorDict(tensors, first.shape[:1], first.device)


def _updates_per_step(work: dict) -> int:
    return round(work["updates_per_frame"] * work["num_envs"])
