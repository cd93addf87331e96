"""The modules that keep state, inside the collector, the estimators and a loss."""

import re
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter.collectors import Collector
from canter.core.specs import Categorical, Composite, Unbounded
from canter.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from canter.envs import EnvBase, GymEnv, InitTracker, SerialEnv
from canter.modules import (
    MLP,
    Actor,
    ActorValueOperator,
    AdditiveGaussianModule,
    EGreedyModule,
    GRUModule,
    LSTMModule,
    OneHotCategorical,
    OrnsteinUhlenbeckProcessModule,
    ProbabilisticActor,
    QValueActor,
    RandomPolicy,
    ValueOperator,
    set_recurrent_mode,
)
from canter.objectives import ClipPPOLoss
from canter.objectives.value import GAE
from tests.modules.oracle import assert_same_batch

both = pytest.mark.parametrize("family", [LSTMModule, GRUModule])
CLOSE = {"atol": 1e-5, "rtol": 1e-4}


def short_episodes(name):
    """Two envs, whose episodes are cut after 3 and after 5 steps."""
    env = SerialEnv(2, [lambda n=n: GymEnv(name, max_episode_steps=n) for n in (3, 5)])
    env.set_seed(0)
    return env


def collect(env, policy, steps=7, batches=2):
    frames = steps * env.batch_size.numel()
    with Collector(env, policy, frames_per_batch=frames, total_frames=frames * batches) as collector:
        return list(collector)


def actor_critic(trunk, width):
    logits = TensorDictModule(nn.Linear(width, 2), ["features"], ["logits"])
    head = ProbabilisticActor(logits, ["logits"], distribution_class=OneHotCategorical, return_log_prob=True)
    return ActorValueOperator(trunk, head, ValueOperator(nn.Linear(width, 1), ["features"]))


def cartpole_agent(family):
    return actor_critic(family(4, 6, 2, in_key="observation", out_key="features"), 6)


@both
def test_collected_states_are_those_of_whole_episodes(family):
    agent = cartpole_agent(family)
    memory = agent[0]
    data = torch.cat(collect(short_episodes("CartPole-v1"), agent.get_policy_operator()), 1)
    layers = next(memory.children())
    for row, length in zip(data, (3, 5), strict=True):
        expected = torch.cat([layers(episode)[0] for episode in row["observation"].split(length)])
        torch.testing.assert_close(row["features"], expected, **CLOSE)
    for key in memory.in_keys[1:-1]:
        carried = data["next", key][:, :-1] * ~data["next", "done"][:, :-1, None]
        assert torch.equal(data[key][:, 1:], carried)


@both
def test_both_modes_agree_on_collected_steps_and_on_what_followed(family):
    agent = cartpole_agent(family)
    batch = collect(short_episodes("CartPole-v1"), agent.get_policy_operator())[1]
    for part in batch, batch["next"], batch.reshape(-1)[:7]:
        stepped = agent(part.clone())
        with set_recurrent_mode():
            assert_same_batch(agent(part.clone()), stepped, **CLOSE)


@both
@pytest.mark.parametrize("mode", [None, False, True])
@pytest.mark.parametrize("shifted", [False, True])
def test_an_estimator_bootstraps_with_the_episodes_own_memory(family, mode, shifted):
    agent = cartpole_agent(family)
    batches = collect(short_episodes("CartPole-v1"), agent.get_policy_operator())
    with set_recurrent_mode(mode):
        estimator = GAE(gamma=0.9, lmbda=0.9, value_network=agent.get_value_operator(), shifted=shifted)
        data = torch.cat([estimator(batch) for batch in batches], 1)
    layers, head = next(agent[0].children()), agent.get_value_head().module
    for row, length in zip(data, (3, 5), strict=True):
        for episode in row.split(length):
            seen = torch.cat([episode["observation"][:1], episode["next", "observation"]])
            values = head(layers(seen)[0])
            torch.testing.assert_close(episode["state_value"], values[:-1], **CLOSE)
            torch.testing.assert_close(episode["next", "state_value"], values[1:], **CLOSE)


@both
@pytest.mark.parametrize("length", [1, 3])
def test_replayed_slices_start_from_their_stored_state(family, length):
    agent = cartpole_agent(family)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), sampler=SliceSampler(slice_len=length))
    buffer.extend(collect(GymEnv("CartPole-v1", max_episode_steps=6), agent, 30, 1)[0])
    sample = buffer.sample(8 * length)
    for slices in sample, sample.reshape(8, length):
        with set_recurrent_mode():
            torch.testing.assert_close(agent(slices.clone())["features"], slices["features"], **CLOSE)


@both
def test_a_critic_that_never_acted_remembers_within_the_batch(family):
    memory = family(4, 1, in_key="observation", out_key="state_value")
    env = short_episodes("CartPole-v1").append_transform(InitTracker())
    batch = GAE(gamma=0.9, lmbda=0.9, value_network=memory)(collect(env, None)[0])
    episode = batch[1, :5]
    values = next(memory.children())(torch.cat([episode["observation"][:1], episode["next", "observation"]]))[
        0
    ]
    torch.testing.assert_close(episode["state_value"], values[:-1], **CLOSE)
    torch.testing.assert_close(episode["next", "state_value"], values[1:], **CLOSE)


def test_a_primer_added_by_hand_gives_the_same_rollout():
    policy = cartpole_agent(LSTMModule).get_policy_operator()
    primed = short_episodes("CartPole-v1").append_transform(InitTracker())
    primed = primed.append_transform(policy[0].make_tensordict_primer())
    envs = primed, short_episodes("CartPole-v1")
    assert_same_batch(*(env.rollout(8, policy, break_when_any_done=False) for env in envs))


class Recall(EnvBase):
    """Shows a cue, then blanks, and pays 1 for naming the cue on the last of four steps."""

    def __init__(self, rows):
        super().__init__(batch_size=[rows])
        self.observation_spec = Composite(observation=Unbounded((rows, 1)), shape=(rows,))
        self.action_spec = Categorical(2, (rows,))
        self.reward_spec = Unbounded((rows, 1))

    def _reset(self, tensordict):
        self.cue, self.time = torch.randint(2, self.batch_size), 0
        return self.observation_spec.zero().set("observation", self.cue[:, None] * 2.0 - 1)

    def _step(self, tensordict):
        self.time += 1
        done = torch.full((*self.batch_size, 1), self.time == 4)
        reward = ((tensordict["action"] == self.cue)[:, None] & done).float()
        return self.observation_spec.zero().update({"reward": reward, "done": done})

    def _set_seed(self, seed):
        torch.manual_seed(seed)


@pytest.mark.slow
@pytest.mark.parametrize("family", [LSTMModule, GRUModule, None])
def test_ppo_recalls_a_cue_only_with_memory(family):
    if family is None:
        trunk = TensorDictModule(MLP(1, 16, depth=1), ["observation"], ["features"])
    else:
        trunk = family(1, 16, in_key="observation", out_key="features")
    logits = TensorDictModule(nn.Linear(16, 2), ["features"], ["logits"])
    options = {"distribution_class": torch.distributions.Categorical, "return_log_prob": True}
    head = ProbabilisticActor(logits, ["logits"], **options)
    agent = ActorValueOperator(trunk, head, ValueOperator(nn.Linear(16, 1), ["features"]))
    actor, critic = agent.get_policy_operator(), agent.get_value_operator()
    loss, estimator = ClipPPOLoss(actor, critic), GAE(gamma=0.9, lmbda=0.9, value_network=critic)
    optimiser = torch.optim.Adam(loss.parameters(), lr=0.02)
    with Collector(Recall(64), actor, frames_per_batch=64 * 6, total_frames=64 * 6 * 25) as collector:
        for batch in collector:
            estimator(batch)
            for _ in range(2):
                optimiser.zero_grad()
                sum(value for key, value in loss(batch).items() if key.startswith("loss")).backward()
                optimiser.step()
    score = Recall(500).rollout(4, actor)["next", "reward"].sum(1).mean()
    assert score < 0.6 if family is None else score > 0.95


def test_ou_noise_runs_on_across_batches_and_restarts_with_episodes():
    env = short_episodes("Pendulum-v1")
    # Without shocks, the noise after n steps is 1 − 0.5ⁿ.
    noise = OrnsteinUhlenbeckProcessModule(env.action_spec, theta=0.5, mu=1.0, sigma=0.0, dt=1.0)
    policy = TensorDictSequential(Actor(lambda x: x[..., :1] * 0), noise)
    action = torch.cat(collect(env, policy), 1)["action"][..., 0]
    torch.testing.assert_close(action, 1 - 0.5 ** (torch.arange(14) % torch.tensor([[3], [5]]) + 1))


@pytest.mark.parametrize("discrete", [True, False])
def test_a_collector_follows_the_schedule(discrete):
    env = short_episodes("CartPole-v1" if discrete else "Pendulum-v1")
    if discrete:
        greedy, family = QValueActor(MLP(4, 2), spec=env.action_spec), EGreedyModule
    else:
        greedy, family = Actor(MLP(3, 1, activate_last_layer=True)), AdditiveGaussianModule
    explore = family(env.action_spec, 1.0, 0.0, 100)
    policy, strayed = TensorDictSequential(greedy, explore), []
    with Collector(env, policy, frames_per_batch=100, total_frames=200) as collector:
        for batch in collector:
            strayed.append((batch["action"] - greedy(batch.clone())["action"]).abs().max().item() > 1e-4)
            explore.step(batch.numel())
    assert strayed == [True, False]


def test_random_policy_keeps_to_the_spec():
    env = short_episodes("Pendulum-v1")
    action = collect(env, RandomPolicy(env.action_spec))[0]["action"]
    assert env.action_spec.is_in(action.transpose(0, 1))
    assert action.unique().numel() == 14


def test_the_manuals_examples_run():
    manual = (Path(__file__).parents[2] / "docs" / "modules.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), names)
    assert names["explore"].eps.item() == pytest.approx(0.73)
    assert names["memory"].gru.weight_hh_l0.grad.any()
