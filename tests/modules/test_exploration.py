import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import set_interaction_type

import canter.modules
from canter.core import specs
from canter.core.errors import UsageError
from canter.modules import AdditiveGaussianModule, EGreedyModule, OrnsteinUhlenbeckProcessModule
from tests.modules.oracle import assert_same_batch, compiled, torchrl

BOX = specs.Bounded(-1, 1, (2,))
ALL = [EGreedyModule, AdditiveGaussianModule, OrnsteinUhlenbeckProcessModule]
ROWS = 20_000


def actions(value, rows=ROWS, **entries):
    entries = {"action": value, "is_init": [False], **entries}
    return TensorDict({key: torch.as_tensor(x) for key, x in entries.items()}).expand(rows).clone()


def assert_shares(index, expected):
    shares = index.flatten().bincount(minlength=len(expected)) / index.numel()
    torch.testing.assert_close(shares, torch.tensor(expected), atol=0.015, rtol=0)


@pytest.mark.parametrize("family", ALL)
def test_the_schedule_counts_frames_and_resumes(family):
    module = family(BOX, 1.0, 0.0, 1000)
    for _ in range(3):
        for _ in range(10):
            module(actions([0.0, 0.0], 4))
        module.step(100)
    assert module.eps.item() == pytest.approx(0.7)
    resumed = family(BOX, 1.0, 0.0, 1000)
    resumed.load_state_dict(module.state_dict())
    resumed.step(100)
    module.step(100)
    assert resumed.eps.item() == module.eps.item() == pytest.approx(0.6)
    resumed.step(10**6)
    assert resumed.eps == 0


def test_steps_finer_than_float32_add_up():
    module = EGreedyModule(BOX, 1.0, 0.0, 10**8)
    for _ in range(2000):
        module.step()
    assert 1 - module.eps.item() == pytest.approx(2e-5, abs=6e-8)


def test_the_schedule_goes_on_from_an_eps_set_by_hand():
    module = EGreedyModule(BOX, 1.0, 0.0, 10)
    module.eps.fill_(0.5)
    module.step()
    assert module.eps.item() == pytest.approx(0.4)


@pytest.mark.parametrize("family", ALL)
@pytest.mark.parametrize("mode", ["deterministic", "mean", "mode", "random", None])
def test_explores_only_in_random_mode_or_in_none(family, mode):
    with set_interaction_type(mode):
        action = family(BOX)(actions([0.0, 0.0], 5))["action"]
    assert BOX.is_in(action)
    assert (action != 0).all() if mode in ("random", None) else (action == 0).all()


@pytest.mark.parametrize("spec_rows", [(), (ROWS,), (3,)])
def test_egreedy_replaces_a_share_eps_uniformly(spec_rows):
    expected = [0.7, 0.1, 0.1, 0.1]
    assert_shares(EGreedyModule(specs.Categorical(4, spec_rows), 0.4)(actions(0))["action"], expected)
    vectors = EGreedyModule(specs.OneHot(4, (*spec_rows, 4)), 0.4)(actions([1, 0, 0, 0]))["action"]
    assert vectors.dtype is torch.int64
    assert (vectors.sum(-1) == 1).all()
    assert_shares(vectors.argmax(-1), expected)


@pytest.mark.parametrize(
    ("spec", "action"),
    [(specs.Categorical(4), 0), (specs.Categorical(4, (1,)), [0]), (specs.OneHot(4), [1, 0, 0, 0])],
)
def test_egreedy_keeps_to_each_rows_mask(spec, action):
    data = actions(action, mask=[True, False, True, False])
    data["mask"][1::2] = torch.tensor([True, True, False, False])
    drawn = EGreedyModule(spec, action_mask_key="mask")(data)["action"]
    index = drawn.argmax(-1) if isinstance(spec, specs.OneHot) else drawn
    assert set(index[::2].flatten().tolist()) == {0, 2}
    assert set(index[1::2].flatten().tolist()) == {0, 1}
    assert_shares(index, [0.5, 0.25, 0.25, 0.0])


def test_egreedy_decides_for_each_agent_and_for_a_whole_action():
    agents = TensorDict(action=torch.zeros(ROWS, 2, 2), batch_size=[ROWS, 2])
    module = EGreedyModule(BOX, 0.5, action_key=("agents", "action"))
    moved = module(TensorDict(agents=agents, batch_size=[ROWS]))["agents", "action"] != 0
    assert torch.equal(moved[..., 0], moved[..., 1])
    assert_shares(moved[..., 0].sum(-1), [0.25, 0.5, 0.25])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdditiveGaussianModule", {}),
        ("AdditiveGaussianModule", {"sigma_init": 0.3, "mean": 1.0, "std": 2.0, "safe": True}),
        ("OrnsteinUhlenbeckProcessModule", {}),
        ("OrnsteinUhlenbeckProcessModule", {"sigma": 9.0, "safe": False}),
        ("OrnsteinUhlenbeckProcessModule", {"eps_init": 0.5, "mu": 1.0, "x0": torch.tensor([0.5, -0.5])}),
        ("OrnsteinUhlenbeckProcessModule", {"sigma": 2.0, "sigma_min": 0.1, "n_steps_annealing": 3}),
    ],
)
def test_noise_equals_torchrls(name, options):
    ours = getattr(canter.modules, name)(BOX, **options)
    theirs = getattr(torchrl(), name)(torchrl("data").Bounded(-1, 1, (2,)), **options)
    batches = [TensorDict(batch_size=[5]) for _ in range(2)]
    for time in range(8):
        action, is_init = torch.randn(5, 2), torch.rand(5, 1) < 0.2
        for module, data in zip((ours, theirs), batches, strict=True):
            torch.manual_seed(time)
            with set_interaction_type("deterministic" if time == 7 else "random"):
                module(data.update({"action": action.clone(), "is_init": is_init}))
            module.step(50)
        assert_same_batch(*batches, atol=1e-4, rtol=1e-4)


def test_ou_noise_has_its_stationary_spread_and_correlation():
    module = OrnsteinUhlenbeckProcessModule(specs.Unbounded(), theta=0.5, sigma=1.0, dt=1.0)
    data, history = actions([0.0]), []
    for _ in range(12):
        history.append(module(data.set("action", torch.zeros(ROWS, 1)))["action"][:, 0])
    assert history[-1].var().item() == pytest.approx(1 / (1 - 0.5**2), rel=0.05)
    assert torch.stack(history[-2:]).corrcoef()[0, 1].item() == pytest.approx(0.5, abs=0.03)


def test_two_ou_modules_keep_their_own_noise():
    data = actions([0.0, 0.0], 3, other=[0.0, 0.0])
    OrnsteinUhlenbeckProcessModule(BOX)(data)
    OrnsteinUhlenbeckProcessModule(BOX, action_key="other")(data)
    assert torch.equal(data["action"], data["_ou_prev_noise"])
    assert torch.equal(data["other"], data["_ou_other_prev_noise"])


def test_ou_says_when_it_cannot_see_episode_starts():
    with pytest.warns(UserWarning, match="InitTracker"):
        OrnsteinUhlenbeckProcessModule(BOX)(actions([0.0, 0.0], 3).exclude("is_init"))


def test_a_batched_envs_bounds_clip_any_batch():
    spec = specs.Bounded([0.0, -2.0], [1.0, 2.0]).expand(8, 2)
    action = AdditiveGaussianModule(spec, 50.0)(actions([0.0, 0.0], 100))["action"]
    assert (action.amin(0).tolist(), action.amax(0).tolist()) == ([0, -2], [1, 2])


@pytest.mark.parametrize("family", ALL)
def test_traces_as_one_graph_and_moves(family):
    spec, action = (specs.OneHot(2), [1, 0]) if family is EGreedyModule else (BOX, [0.0, 0.0])
    module, results = family(spec, 0.5), []
    for call in module, compiled(module):
        torch.manual_seed(1)
        results.append(call(actions(action, 9)))
    assert_same_batch(*results)
    assert module.to("meta")(actions(action, 9).to("meta"))["action"].is_meta


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: EGreedyModule(BOX, 0.05), "eps_end ≤ eps_init"),
        (lambda: EGreedyModule(BOX, 2.0), "probability"),
        (lambda: EGreedyModule(None), "canter's specs"),
        (lambda: EGreedyModule(BOX, annealing_num_steps=0), "at least 1"),
        (lambda: EGreedyModule(BOX).step(-1), "cannot go back"),
        (lambda: EGreedyModule(BOX, action_mask_key="mask"), "Categorical or OneHot"),
        (lambda: EGreedyModule(specs.OneHot(2), action_mask_key="mask")(actions([1, 0])), "needs 'mask'"),
        (lambda: EGreedyModule(specs.OneHot(2))(actions(0)), "same spec"),
        (lambda: EGreedyModule(specs.Categorical(2))(actions([1, 0])), "same spec"),
        (lambda: EGreedyModule(BOX)(actions([0.0])), "does not fit"),
        (lambda: EGreedyModule(specs.Composite(move=BOX)), "no entry 'action'"),
        (lambda: AdditiveGaussianModule(specs.Categorical(2)), "Use EGreedyModule"),
        (lambda: OrnsteinUhlenbeckProcessModule(BOX, dt=0), "positive"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


def test_egreedy_refuses_one_hot_actions_for_the_indices_of_a_batch_of_envs():
    with pytest.raises(UsageError, match="same spec"):
        EGreedyModule(specs.Categorical(2, (8,)))(TensorDict(action=torch.zeros(8, 2).long(), batch_size=[8]))
