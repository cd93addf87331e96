import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

from canter.core.errors import UsageError
from canter.modules import GRUModule, LSTMModule, set_recurrent_mode
from tests.modules.oracle import assert_same_batch, torchrl

both = pytest.mark.parametrize("family", [LSTMModule, GRUModule])
KEYS = {"in_key": "observation", "out_key": "features"}
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def layers_of(module):
    return module.lstm if isinstance(module, LSTMModule) else module.gru


def state_keys(module):
    return module.in_keys[1:-1]


def sequences(module, *shape, start_rate=0.3):
    """Random steps whose stored states are noise, so that any wrong use of them shows."""
    layers = layers_of(module)
    dtype = layers.weight_hh_l0.dtype
    data = TensorDict(is_init=torch.rand(*shape, 1) < start_rate, batch_size=shape)
    data["observation"] = torch.randn(*shape, layers.input_size, dtype=dtype, requires_grad=True)
    for key in state_keys(module):
        data[key] = torch.randn(
            *shape, layers.num_layers, layers.hidden_size, dtype=dtype, requires_grad=True
        )
    return data


def by_torchs_layers(module, data):
    """The outputs for [rows, T] sequences, from nn.LSTM or nn.GRU on one step at a time."""
    state = [data[key][:, 0].transpose(0, 1) for key in state_keys(module)]
    steps = []
    for step in data.unbind(1):
        state = [(part * ~step["is_init"]).contiguous() for part in state]
        output, state = layers_of(module)(step["observation"][:, None], state if state[1:] else state[0])
        state = state if isinstance(state, tuple) else (state,)
        steps.append([output[:, 0], *(part.transpose(0, 1) for part in state)])
    return [torch.stack(part, 1) for part in zip(*steps, strict=True)]


def in_sequence(module, data):
    with set_recurrent_mode():
        result = module(data.copy())
    return [result[key] for key in module.out_keys]


@both
@given(
    rows=st.integers(1, 4),
    steps=st.integers(1, 7),
    width=st.sampled_from([1, 5, 40]),
    depth=st.integers(1, 3),
    bias=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.float64]),
    start_rate=st.sampled_from([0, 0.3, 1]),
    outputs_used=st.integers(1, 3),
)
def test_sequences_and_their_gradients_equal_torchs_layers(
    family, rows, steps, width, depth, bias, dtype, start_rate, outputs_used
):
    module = family(3, width, depth, bias, **KEYS).to(dtype)
    data = sequences(module, rows, steps, start_rate=start_rate)
    leaves = [*module.parameters(), data["observation"], *(data[key] for key in state_keys(module))]
    ours, theirs = in_sequence(module, data), by_torchs_layers(module, data)
    torch.testing.assert_close(ours, theirs, **CLOSE)
    weights = [torch.randn_like(x) for x in ours[:outputs_used]]
    gradients = [torch.autograd.grad(outputs[:outputs_used], leaves, weights) for outputs in (ours, theirs)]
    torch.testing.assert_close(*gradients, **CLOSE)


@both
def test_long_saturated_sequences_stay_close_and_nan_passes(family):
    module = family(3, 16, **KEYS)
    data = sequences(module, 2, 200, start_rate=0).detach()
    data["observation"] *= torch.tensor([1, 1000]).view(2, 1, 1)
    data["observation"][0, -1] = torch.nan
    expected = by_torchs_layers(module, data)
    torch.testing.assert_close(in_sequence(module, data), expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@both
@pytest.mark.parametrize("batch", [(), (4,), (2, 3)])
def test_steps_equal_sequences(family, batch):
    module = family(3, 5, 2, **KEYS)
    data = sequences(module, *batch, 6).detach()
    steps = [module(data[..., 0].clone())]
    for time in range(1, 6):
        steps.append(module(data[..., time].clone().update(steps[-1]["next"])))
    stepped = torch.stack(steps, -1)
    stepped["next", "done"] = data["is_init"].roll(-1, -2)
    for given_steps in data, stepped:
        expected = [stepped[key] for key in module.out_keys]
        torch.testing.assert_close(in_sequence(module, given_steps.clone()), expected, **CLOSE)


@both
def test_equals_torchrl(family):
    ours, theirs = family(3, 5, 2, **KEYS), getattr(torchrl(), family.__name__)(3, 5, 2, **KEYS)
    ours.load_state_dict(theirs.state_dict())
    assert (ours.in_keys, ours.out_keys) == (theirs.in_keys, theirs.out_keys)
    data = sequences(ours, 4, 6).detach()
    for key in state_keys(ours):
        data[key][data["is_init"][..., 0]] = 0
    for batch in data, data[0, 0], data.exclude(*state_keys(ours)):
        assert_same_batch(ours(batch.clone()), theirs(batch.clone()))

    with torchrl().set_recurrent_mode(True):
        expected = theirs(data.clone())
    features, *states = in_sequence(ours, data)
    torch.testing.assert_close(features, expected["features"], **CLOSE)
    for key, state in zip(ours.out_keys[1:], states, strict=True):
        torch.testing.assert_close(state[:, -1], expected[key][:, -1], **CLOSE)


@both
@pytest.mark.parametrize("done_key", ["done", ("next", "done")])
def test_the_step_after_a_done_takes_its_stored_state(family, done_key):
    module = family(3, 5, **KEYS)
    slices = sequences(module, 3, 4, start_rate=0).detach()
    joined = slices.reshape(12).set(done_key, (torch.arange(12) % 4 == 3).view(12, 1))
    expected = [x.flatten(0, 1) for x in by_torchs_layers(module, slices)]
    torch.testing.assert_close(in_sequence(module, joined), expected, **CLOSE)


@both
def test_each_agent_has_its_own_state(family):
    module = family(3, 5, in_key=("agents", "x"), out_key=("agents", "y"))
    x, is_init = torch.randn(2, 6, 4, 3), torch.rand(2, 6, 1) < 0.3

    def features(x):
        return in_sequence(module, TensorDict({("agents", "x"): x, "is_init": is_init}, [2, 6]))[0]

    torch.testing.assert_close(features(x), torch.stack([features(one) for one in x.unbind(2)], 2))


@both
def test_a_later_in_place_activation_spoils_neither_state_nor_gradient(family):
    module = family(3, 5, **KEYS)
    data = sequences(module, 1, 4)
    results = []
    for activate in torch.relu, torch.relu_:
        features, *states = in_sequence(module, data)
        results.append((torch.autograd.grad(activate(features).sum(), list(module.parameters())), states))
    torch.testing.assert_close(*results)


@both
def test_dropout_acts_between_layers_and_only_in_training(family):
    module = family(3, 20, 2, dropout=0.5, **KEYS)
    data = sequences(module, 2, 4)
    first, second = in_sequence(module, data), in_sequence(module, data)
    assert torch.equal(first[1][..., 0, :], second[1][..., 0, :])
    assert not torch.equal(first[0], second[0])
    torch.testing.assert_close(in_sequence(module.eval(), data), by_torchs_layers(module, data), **CLOSE)


@both
def test_copies_pickles_and_moves(family):
    module = family(3, 5, **KEYS)
    data = sequences(module, 2, 4).detach()
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        torch.testing.assert_close(in_sequence(twin, data), in_sequence(module, data))
    assert in_sequence(module.to("meta"), data.to("meta"))[0].shape == (2, 4, 5)


@both
@pytest.mark.slow
def test_runs_under_compile_in_both_modes(family):
    module = family(3, 5, **KEYS)
    data, fast = sequences(module, 2, 3).detach(), torch.compile(module, backend="aot_eager")
    for mode in False, True:
        with set_recurrent_mode(mode):
            assert_same_batch(fast(data.clone()), module(data.clone()), **CLOSE)


def test_the_mode_nests_and_belongs_to_one_thread():
    module, by_default = GRUModule(3, 5, **KEYS), GRUModule(3, 5, default_recurrent_mode=True, **KEYS)
    assert (module.recurrent_mode, by_default.recurrent_mode) == (False, True)
    with set_recurrent_mode("recurrent"), ThreadPoolExecutor(1) as pool:
        with set_recurrent_mode(False):
            assert not by_default.recurrent_mode
        assert module.recurrent_mode
        assert not pool.submit(lambda: module.recurrent_mode).result()
    assert set_recurrent_mode(True)(lambda: module.recurrent_mode)()
    assert not module.recurrent_mode


def test_state_keys_can_be_renamed():
    module = LSTMModule(3, 5, in_keys=["observation", "h", ("critic", "c")], out_key="features")
    assert module.out_keys == ["features", ("next", "h"), ("next", "critic", "c")]
    assert module.make_tensordict_primer().primers["critic", "c"].shape == (1, 5)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda module, data: module(data.exclude("is_init")), "InitTracker.*make_tensordict_primer"),
        (lambda module, data: module(data.exclude("observation")), "is missing"),
        (lambda module, data: GRUModule(4, 5, **KEYS)(data), "with 4 features"),
        (lambda module, data: GRUModule(3, 6, **KEYS)(data), "its own in_keys"),
        (lambda module, data: module(data.set("is_init", torch.ones(2, 3))), "does not fit"),
        (lambda module, data: GRUModule(3, 5, out_key="y"), "either in_key or in_keys"),
        (lambda module, data: LSTMModule(3, 5, in_keys=["x", "h"], out_key="y"), "then the state"),
        (
            lambda module, data: GRUModule(3, 5, in_key="x", out_keys=["y", "h"]).make_tensordict_primer(),
            "An env carries",
        ),
        (lambda module, data: set_recurrent_mode("on").__enter__(), "not 'on'"),
    ],
)
def test_mistakes_are_named(use, message):
    module = GRUModule(3, 5, **KEYS)
    with pytest.raises(UsageError, match=message):
        use(module, sequences(module, 2))
