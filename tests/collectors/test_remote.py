"""`RayCollector` on a fake cluster. `tests/runs/test_real_scaling.py` has it on a real one."""

import itertools
import threading

import pytest
import torch

from canter.collectors import Collector, RayCollector
from canter.collectors.actors import ActorReplacedWarning
from canter.core.errors import UsageError
from canter.core.pool import WorkerError
from canter.envs import GymEnv
from tests.collectors.common import IDS, Sum, gaussian_actor, reloaded, take
from tests.fake_ray import clusters  # noqa: F401

pytestmark = pytest.mark.usefixtures("clusters")
VERSION = ("collector", "policy_version")


class Constant(Sum):
    def forward(self, observation):
        return super().forward(observation[..., :1])


class Drifting(Constant):
    def forward(self, observation):
        self.buffer += 0.25
        return super().forward(observation)


def pendulum():
    return GymEnv("Pendulum-v1")


@pytest.fixture
def cluster(request):
    return lambda: request.getfixturevalue("clusters")[-1]


def test_each_row_of_a_synchronous_batch_is_what_a_local_collector_gives():
    policy = gaussian_actor()
    with RayCollector([pendulum] * 2, policy, frames_per_batch=12, total_frames=24, sync=True) as remote:
        remote.set_seed(3)
        batches = torch.cat(list(remote), -1)
    seed = 3
    for row in batches:
        with Collector(pendulum, policy, frames_per_batch=12) as local:
            seed, expected = local.set_seed(seed), take(local)
        assert (row.exclude("collector") == expected.exclude("collector")).all()


@pytest.mark.parametrize("sync", [True, False])
def test_a_batch_has_one_version_and_says_which(sync, cluster):
    policy, lags = Constant(0), []
    with RayCollector([pendulum] * 3, policy, frames_per_batch=6, total_frames=120, sync=sync) as collector:
        for number, batch in enumerate(collector):
            assert torch.equal(batch["action"][..., 0], batch[VERSION] / 8)
            lags += [number // 2 - batch[VERSION].unique().item()]
            policy.become((number + 1) // 2 / 8, 0)
        assert cluster().most_queued == 1
    assert len(lags) == 20
    assert min(lags) == 0
    assert (max(lags) == 0) == sync
    assert len(cluster().stored) == 10
    assert cluster().sent_weights <= 3 * 10
    assert cluster().is_closed
    assert all(actor.is_dead for actor in cluster().actors)


@pytest.mark.parametrize("sync", [True, False])
def test_a_lost_actor_is_replaced_and_no_step_comes_twice(sync, cluster):
    policy = Constant(0)
    with RayCollector([pendulum] * 2, policy, frames_per_batch=4, total_frames=80, sync=sync) as collector:
        collector.set_seed(0)
        batches = list(itertools.islice(collector, 6))
        policy.become(0.5, 0)
        cluster().kill(cluster().actors[0])
        with pytest.warns(ActorReplacedWarning, match="Actor 0"):
            batches += list(collector)
    steps = torch.cat([batch.reshape(-1) for batch in batches])
    assert len(steps) == collector.frames == 80
    assert len(steps["observation"].unique(dim=0)) == 80
    episodes = [steps[steps[IDS] == number] for number in steps[IDS].unique()]
    assert len(episodes) == 3
    for episode in episodes:
        assert torch.equal(episode["observation"][1:], episode["next", "observation"][:-1])
    assert (episodes[-1]["action"] == 0.5).all()


def test_a_stuck_actor_is_replaced_after_the_timeout(cluster):
    with RayCollector([pendulum] * 2, frames_per_batch=4, sync=True, timeout=1) as collector:
        cluster().actors[1].is_stuck = True
        with pytest.warns(ActorReplacedWarning, match="Actor 1"):
            assert take(collector).shape == (2, 2)
        assert cluster().actors[1].is_dead


@pytest.mark.filterwarnings("ignore::canter.collectors.actors.ActorReplacedWarning")
def test_an_actor_that_always_dies_ends_the_collector(cluster):
    with RayCollector([pendulum], frames_per_batch=4) as collector:
        cluster().actors_die = cluster().actors[0].is_dead = True
        with pytest.raises(WorkerError, match="lost 3 times"):
            take(collector)
        with pytest.raises(WorkerError, match="stopped"):
            take(collector)
    assert len(cluster().actors) == 3


def test_ray_is_not_called_once_it_is_gone(cluster):
    policy = Constant(0)
    with RayCollector([pendulum], policy, frames_per_batch=4) as collector:
        take(collector)
        cluster().is_connected = False
        policy.become(1, 0)
        with pytest.raises(WorkerError, match="stopped"):
            take(collector)
    assert len(cluster().stored) == 1


def test_each_batch_begins_with_the_published_buffers():
    with RayCollector([pendulum], Drifting(0), frames_per_batch=2, total_frames=4) as collector:
        assert [batch["action"].flatten().tolist() for batch in collector] == [[0.25, 0.5]] * 2


def test_an_error_in_an_actor_is_raised_and_not_retried(cluster):
    with pytest.raises(WorkerError, match="Worker 1 raised ZeroDivisionError"):
        RayCollector([pendulum, lambda: 1 / 0], frames_per_batch=4)
    assert len(cluster().actors) == 2
    assert cluster().is_closed


@pytest.mark.parametrize("sync", [True, False])
def test_a_saved_collector_goes_on_exactly(sync):
    policy = gaussian_actor()
    with RayCollector([pendulum], policy, frames_per_batch=5, sync=sync) as first:
        take(first)
        torch.nn.init.normal_(next(policy.parameters()))
        take(first)
        state = reloaded(first.state_dict())
        expected = list(itertools.islice(first, 3))
    with RayCollector([pendulum], gaussian_actor(), frames_per_batch=5, sync=sync) as second:
        second.load_state_dict(state)
        assert all((batch == take(second)).all() for batch in expected)
    other = RayCollector([pendulum], policy, frames_per_batch=5, sync=not sync)
    with other, pytest.raises(UsageError, match="sync="):
        other.load_state_dict(state)


def test_bad_arguments_are_refused_before_a_cluster_is_used(request):
    lock = threading.Lock()
    with pytest.raises(UsageError, match="cannot be sent"):
        RayCollector([lambda: lock and pendulum()], frames_per_batch=4)
    with pytest.raises(UsageError, match="timeout"):
        RayCollector([pendulum], frames_per_batch=4, timeout=0)
    assert request.getfixturevalue("clusters") == []
