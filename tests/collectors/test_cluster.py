"""What `RayCluster` asks of Ray, which is a mock here."""

import sys
from unittest import mock

import pytest

from canter.collectors.cluster import RayCluster
from canter.core.errors import UsageError


@pytest.fixture
def ray(monkeypatch):
    """It has two CPUs, of which one is free."""
    ray = mock.Mock()
    ray.is_initialized = lambda: ray.init.call_count > ray.shutdown.call_count
    ray.cluster_resources.return_value, ray.available_resources.return_value = {"CPU": 2}, {"CPU": 1}
    monkeypatch.setitem(sys.modules, "ray", ray)
    monkeypatch.setattr(RayCluster, "_shares", [])
    return ray


def test_actors_never_wait_for_a_cpu_of_a_local_ray_which_ends_with_its_last_user(ray):
    users = [RayCluster(address, 64) for address in ("local", None, "auto")]
    for user in users:
        user.spawn(object)
        ray.remote().options.assert_called_with(num_cpus=0)
        assert ray.is_initialized()
        user.close()
    assert (ray.init.call_count, ray.shutdown.call_count) == (1, 1)


@pytest.mark.parametrize("option", ["num_cpus", "num_gpus"])
def test_more_than_a_local_ray_has_is_refused(ray, option):
    with pytest.raises(UsageError, match=f"need 4 .* Lower {option}"):
        RayCluster("local", 2, {option: 2})
    assert not ray.is_initialized()


def test_waiting_for_a_cluster_whose_cpus_are_taken_is_announced(ray):
    with pytest.warns(UserWarning, match="need 2 CPUs, and Ray has 1 for them: waiting"):
        RayCluster("auto", 2)


def test_a_reply_on_another_machine_is_not_late(ray):
    ray.wait = lambda tickets, timeout, fetch_local: ([] if fetch_local else tickets[1:], [])
    assert RayCluster("auto", 1).first(["running", "ended"], timeout=0) == 1
