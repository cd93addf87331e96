"""Collectors hand out whole episodes, and mark a batch's end, as TorchRL's do."""

import functools

import pytest
import torch

import canter
from canter.torchrl import collectors, data
from tests.compat.oracle import agrees, ours, steady, walker


def uneven(rl):
    return rl.envs.SerialEnv(2, [functools.partial(walker, rl, length) for length in (2, 5)])


@agrees
def test_whole_episodes_padded_or_joined(rl):
    make = functools.partial(rl.collectors.Collector, policy=steady, total_frames=24, trajs_per_batch=2)
    return [
        [
            batch.exclude(("collector", "traj_ids"))
            for batch in make(env(rl), frames_per_batch=size, traj_format=layout)
        ]
        for env, size in ((walker, 3), (walker, 24), (uneven, 2))
        for layout in ("padded", "cat")
    ]


@agrees
def test_a_buffer_gets_only_whole_episodes(rl):
    buffer = rl.data.ReplayBuffer(storage=rl.data.LazyTensorStorage(50))
    options = {"frames_per_batch": 3, "total_frames": 9, "trajs_per_batch": 1, "replay_buffer": buffer}
    return [len(buffer) for _ in rl.collectors.Collector(walker(rl), steady, **options)], buffer[:]


@agrees
def test_set_truncated_marks_the_last_step_and_goes_on(rl):
    options = {"frames_per_batch": 3, "total_frames": 12, "set_truncated": True}
    return [batch.clone() for batch in rl.collectors.Collector(walker(rl), steady, **options)]


@agrees
def test_nested_trajectories(rl):
    steps = uneven(rl).rollout(6, steady, break_when_any_done=False)
    return rl.collectors.utils.split_trajectories(steps, as_nested=True)["observation"].unbind()


def test_episodes_that_a_reset_cut_are_let_go():
    options = {"frames_per_batch": 3, "total_frames": 9, "trajs_per_batch": 1, "reset_at_each_iter": True}
    collector = collectors.Collector(walker(ours), steady, **options)
    assert list(collector) == []
    assert not collector._episodes._running
    with pytest.raises(canter.UsageError, match="no state_dict"):
        collector.state_dict()


@pytest.mark.parametrize(
    "options",
    [
        {"trajs_per_batch": 0},
        {"traj_format": "cat"},
        {"trajs_per_batch": 1, "traj_format": "rows"},
        {"trajs_per_batch": 1, "postproc": torch.clone},
        {"trajs_per_batch": 1, "replay_buffer": data.ReplayBuffer(storage=data.LazyTensorStorage(8, ndim=2))},
        {"set_truncated": True, "split_trajs": True},
    ],
)
def test_what_does_not_go_together_is_refused(options):
    with pytest.raises(canter.UsageError, match="traj"):
        collectors.Collector(walker(ours), steady, frames_per_batch=2, **options)
