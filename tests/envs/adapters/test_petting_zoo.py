import functools

import cloudpickle
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter.collectors import Collector, MultiSyncCollector
from canter.core.errors import EnvOutputError, UsageError
from canter.envs import ParallelEnv, PettingZooWrapper, RewardSum, SerialEnv, check_env_specs
from canter.sources.petting_zoo_ids import make_registered
from tests import toy_teams
from tests.toy_teams import Counters, Cues

DIES = {"red_1": (2, "terminated")}
TO_THE_END = {"use_mask": True, "done_on_any": False}


cloudpickle.register_pickle_by_value(toy_teams)  # A worker may find another package called tests.


def coming_and_going():
    return PettingZooWrapper(Counters(ends=DIES, joins={"blue": 1}, mask="inside"), **TO_THE_END)


class Lenient(Counters):
    """TorchRL also sends the actions of absent agents."""

    def step(self, actions):
        return super().step({agent: actions[agent] for agent in self.agents})


def leaves(data):
    return dict(data.items(True, True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (functools.partial(make_registered, "mpe/simple_adversary"), {"return_state": True, "seed": 3}),
        (
            functools.partial(make_registered, "mpe/simple_spread", continuous_actions=True),
            {
                "group_map": {"all": ["agent_2", "agent_0", "agent_1"]},
                "seed": 0,
                "categorical_actions": False,
            },
        ),
        (functools.partial(Counters, choice=True), {"categorical_actions": False}),
        (functools.partial(Counters, ends=DIES, mask="inside"), {}),
        (functools.partial(Counters, ends=DIES, mask="info"), {"use_mask": True}),
        (functools.partial(Lenient, ends=DIES), TO_THE_END),
    ],
)
def test_a_rollout_is_torchrls(make, options):
    theirs = pytest.importorskip("torchrl.envs").PettingZooWrapper(make(), **options)
    ours = PettingZooWrapper(make(), **options)
    data = ours.rollout(30)
    steps = iter(data.select(*ours.action_keys))
    expected = theirs.rollout(len(data), lambda tensordict: tensordict.update(next(steps)))
    assert ours.group_map == theirs.group_map
    assert [data[group].shape for group in ours.group_map] == [
        expected[group].shape for group in ours.group_map
    ]
    torch.testing.assert_close(leaves(data), leaves(expected))


def test_agents_that_die_or_join_late_keep_their_slots():
    env = coming_and_going()
    data = env.rollout(10)
    assert env.group_map == {"red": ["red_0", "red_1"], "blue": ["blue"]}
    assert data["red"].batch_size == data["next", "red"].batch_size == (4, 2)
    assert [list(actions) for actions in env.taken] == [
        ["red_0", "red_1"],
        ["red_0", "red_1", "blue"],
        ["red_0", "blue"],
        ["red_0", "blue"],
    ]
    dying, following = data["red"][:, 1], data["next", "red"][:, 1]
    assert dying["mask"].tolist() == [True, True, False, False]
    assert following["observation", "observation"][:, 0].tolist() == [2, 3, 0, 0]
    assert following["reward"].flatten().tolist() == [1, 1, 0, 0]
    assert following["terminated"].flatten().tolist() == [False, True, True, True]
    assert data["blue", "mask"].flatten().tolist() == [False, True, True, True]
    assert data["next", "truncated"].flatten().tolist() == [False, False, False, True]
    assert not data["next", "terminated"].any()


def test_by_default_the_first_death_ends_the_episode():
    data = PettingZooWrapper(Counters(ends=DIES)).rollout(10)
    assert data["next", "terminated"].flatten().tolist() == [False, True]


def test_an_absent_agent_stays_inside_its_spec():
    class Positive(Counters):
        def observation_space(self, agent):
            return spaces.Box(1, 9, (2,))

    check_env_specs(PettingZooWrapper(Positive(ends=DIES), **TO_THE_END), steps=10)
    check_env_specs(SerialEnv(2, coming_and_going).append_transform(RewardSum()), steps=10)
    check_env_specs(
        PettingZooWrapper(Counters(mask="info", choice=True), categorical_actions=False), steps=10
    )


def test_like_names_with_unlike_spaces_are_split():
    class Unlike(Counters):
        def action_space(self, agent):
            return spaces.Discrete(2 + (agent == "red_0"))

    assert list(PettingZooWrapper(Unlike()).group_map) == ["red_0", "red_1", "blue"]
    with pytest.raises(UsageError, match="equal spaces"):
        PettingZooWrapper(Unlike(), group_map={"all": ["red_0", "red_1", "blue"]})


def test_a_collector_goes_on_from_a_saved_state():
    def collector(seed):
        envs = SerialEnv(2, lambda: PettingZooWrapper(Cues(), **TO_THE_END))
        made = Collector(
            envs,
            lambda step: step.update(envs.full_action_spec.project(envs.full_action_spec.zero())),
            frames_per_batch=14,
        )
        made.set_seed(seed)
        return made

    with collector(0) as first, collector(1) as second:
        batches = iter(first)
        assert next(batches)["runner"].batch_size == (2, 7, 2)
        second.load_state_dict(first.state_dict())
        torch.testing.assert_close(leaves(next(iter(second))), leaves(next(batches)), equal_nan=True)


def test_an_episode_that_cannot_be_replayed_says_so():
    class Unseeded(Counters):
        def observe(self, agent):
            return np.random.rand(2).astype(np.float32)

    env = PettingZooWrapper(Unseeded())
    env.rollout(2)
    assert not PettingZooWrapper(Unseeded()).load_state_dict(env.state_dict())


@pytest.mark.slow
def test_workers_give_what_one_process_gives():
    rollouts = []

    def make():
        return PettingZooWrapper(Counters(ends=DIES, joins={"blue": 1}, mask="inside"), **TO_THE_END)

    for kind in (SerialEnv, ParallelEnv):
        with kind(1, make) as env:
            env.set_seed(0)
            rollouts.append(env.rollout(9, break_when_any_done=False))
    torch.testing.assert_close(*map(leaves, rollouts))
    with MultiSyncCollector([make], frames_per_batch=8, total_frames=8) as collector:
        assert next(iter(collector))["next", "red"].batch_size == (1, 8, 2)


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (Counters(joins={"blue": 1}), {}, "use_mask=True"),
        (Counters(ends=DIES), {"done_on_any": False}, "use_mask=True"),
        (Counters(), {"group_map": {"red": ["red_0", "red_1"]}}, "each of"),
        (Counters(agents=["done_0"]), {}, "another name"),
        (Counters(), {"return_state": True}, "no state"),
        ("simple_spread", {}, "parallel env"),
    ],
)
def test_mistakes_are_named(env, options, message):
    with pytest.raises(UsageError, match=message):
        PettingZooWrapper(env, **options).rollout(5)


def test_a_truncated_agent_needs_its_last_observation():
    class Forgetful(Counters):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {agent: observations[agent] for agent in self.agents}, *rest

    assert len(PettingZooWrapper(Forgetful(ends=DIES)).rollout(5)) == 2
    with pytest.raises(EnvOutputError, match="no observation"):
        PettingZooWrapper(Forgetful()).rollout(5)
