import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter import data as replay
from canter.core.errors import UsageError
from canter.envs import CatFrames, TransformedEnv
from tests.envs.transforms.scenes import fixed_policy, parts, run, scene
from tests.toy_envs import Counter, assert_same

BOTH = ["observation", ("next", "observation")]
STACKS = [[0, 0, 1], [0, 1, 2], [1, 2, 3], [0, 0, 7], [0, 7, 8]]


class TwoEpisodes(Counter):
    """Observes 1, 2, 3, and then 7, 8."""

    def __init__(self):
        super().__init__()
        self.episodes = [(1, 3), (7, 8)]

    def _reset(self, tensordict):
        first = super()._reset(tensordict)
        self.count[:], self.lengths[:] = self.episodes.pop(0)
        return first


def two_episodes(transform=None):
    return run(TransformedEnv(TwoEpisodes(), transform), fixed_policy([0.0]), 5)


def zero_padded(keys=BOTH):
    return CatFrames(3, -1, keys, padding="constant")


def test_stacks_never_reach_across_an_episodes_end():
    live = two_episodes(zero_padded())
    assert live["observation"].tolist() == STACKS
    assert live["next", "observation"][2].tolist() == [2, 3, 4]
    assert_same(zero_padded()(two_episodes()), live)
    assert_same(zero_padded(BOTH[1:])(two_episodes())["next"], live["next"])


def make_buffer(sampler):
    storage = replay.LazyTensorStorage(5)
    buffer = replay.TensorDictReplayBuffer(storage=storage, sampler=sampler, transform=zero_padded())
    buffer.extend(two_episodes())
    return buffer


def test_slices_from_a_buffer_do_not_run_into_each_other():
    buffer = make_buffer(replay.SliceSampler(slice_len=2))
    assert buffer[:]["observation"].tolist() == STACKS
    slices = {str(pair) for pair in buffer.sample(80)["observation"].int().view(-1, 2, 3).tolist()}
    assert slices == {"[[0, 0, 1], [0, 1, 2]]", "[[0, 0, 2], [0, 2, 3]]", "[[0, 0, 7], [0, 7, 8]]"}


def test_shuffled_steps_are_refused():
    with pytest.raises(UsageError, match="SliceSampler"):
        make_buffer(replay.RandomSampler()).sample(64)


@given(
    st.lists(st.booleans(), min_size=12, max_size=12),
    st.integers(1, 5),
    st.sampled_from([-1, -2]),
    st.sampled_from(["same", "constant"]),
    st.booleans(),
)
def test_stored_stacks_equal_a_loop(ends, count, dim, padding, time_first):
    frames, done = torch.rand(2, 6, 2, 3), torch.tensor(ends).view(2, 6, 1)
    expected = []
    for row in range(2):
        for time, frame in enumerate(frames[row]):
            if time == 0 or done[row, time - 1]:
                history = [frame if padding == "same" else torch.full_like(frame, 5)] * count
            history.append(frame)
            expected.append(torch.cat(history[-count:], dim))
    data = TensorDict({"x": frames, ("next", "done"): done}, [2, 6], names=[None, "time"])
    transform = CatFrames(count, dim, "x", padding=padding, padding_value=5)
    result = transform(data.transpose(0, 1)).transpose(0, 1) if time_first else transform(data)
    assert torch.equal(result["x"].flatten(0, 1), torch.stack(expected))


@pytest.mark.parametrize("padding", ["same", "constant"])
def test_stored_stacks_equal_torchrls(padding):
    raw = run(scene())
    ours, theirs = (parts(name)[0].CatFrames(3, -1, BOTH, padding=padding) for name in ("canter", "torchrl"))
    assert_same(ours(raw.clone()), theirs(raw.clone()))


@pytest.mark.parametrize(
    ("key", "marks"), [("is_init", [False] * 3 + [True, False]), (("collector", "traj_ids"), [4, 4, 4, 9, 9])]
)
def test_other_marks_of_a_new_episode_count(key, marks):
    data = two_episodes().set(key, torch.tensor(marks))
    data["next", "done"].zero_()
    assert zero_padded()(data)["observation"].tolist() == STACKS


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: CatFrames(0, -1), "at least 1"),
        (lambda: CatFrames(2, 0), "from the end"),
        (lambda: CatFrames(2, -1, padding="zeros"), "constant"),
        (lambda: TransformedEnv(Counter([2, 2]), CatFrames(2, -2, "observation")), "last 2 dimensions"),
        (lambda: TransformedEnv(Counter(), zero_padded()).rand_step(), "reset the env"),
        (lambda: zero_padded()(two_episodes()[0]), "no batch dimension"),
        (lambda: zero_padded()(two_episodes().exclude(("next", "done"))), "which the data lacks"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(UsageError, match=message):
        make()
