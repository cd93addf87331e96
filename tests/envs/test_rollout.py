import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from canter.envs import rollout
from tests.toy_envs import ArrayCounter

VALUES = st.lists(
    st.sampled_from([None, np.int32(3), np.float32(0.5), np.float64(0.1)]), min_size=1, max_size=12
)


@pytest.mark.parametrize("width", [1, 100])
@pytest.mark.parametrize("stop_when_done", [False, True])
@given(VALUES)
def test_keys_that_come_go_and_widen_are_kept_in_uncleared_memory(width, stop_when_done, given_values):
    env, remaining = ArrayCounter((99, 99)), iter(given_values)
    _step_rows = env._step_rows

    def step_with_info(record):
        value = next(remaining)
        return _step_rows(record) | ({} if value is None else {"info": np.full((width, 2), value).T})

    env._step_rows = step_with_info
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollout, "_FIRST_CAPACITY", 2)
        record = rollout.run_steps(
            env,
            env._random_policy(),
            env._reset_rows(np.ones(2, bool), {}),
            len(given_values),
            stop_when_done=stop_when_done,
            allocate=lambda key, shape, example: np.full(shape, 77, example.dtype),
        )
    steps = len(given_values)
    info = record.get(("next", "info"), np.zeros((2, steps, width)))
    assert (info == np.array([float(value or 0) for value in given_values])[:, None]).all()
    assert record["observation"][..., 0].tolist() == [list(range(1, steps + 1))] * 2


@given(VALUES)
def test_many_steps_at_once_are_written_as_one_by_one(given_values):
    def uncleared(key, shape, example):
        return np.full(shape, 77, example.dtype)

    steps = 2 * len(given_values)
    singly, in_pairs = rollout.Columns(steps, uncleared), rollout.Columns(steps, uncleared)
    for pair, value in enumerate(given_values):
        stretch = {} if value is None else {"info": value + np.arange(6, dtype=value.dtype).reshape(2, 3, 1)}
        in_pairs.write_many(2 * pair, 2 * pair + 2, stretch)
        for time in range(2):
            singly.write(2 * pair + time, {key: array[:, time] for key, array in stretch.items()})
    np.testing.assert_equal(in_pairs.finish(steps), singly.finish(steps))


def test_large_arrays_are_reused_only_once_every_view_is_dropped():
    env = ArrayCounter((3,) * 2**16)

    def observations():
        return env.rollout(4, break_when_any_done=False)["observation"]

    kept = observations()[5:7].zero_()
    addresses = [(latest := observations()).data_ptr() for _ in range(6)]
    assert latest[0, :, 0].tolist() == [1, 2, 3, 1]
    assert len(set(addresses)) == 2
    assert not kept.any()
    assert copy.deepcopy(env).rollout(2).batch_size == (2**16, 2)
