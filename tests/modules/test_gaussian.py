import math

import pytest
import torch
from torch import distributions as dist

from canter.core.errors import UsageError
from canter.modules import IndependentNormal, TanhNormal
from tests.modules.oracle import compiled, torchrl

BOUNDS = [{}, {"low": 0, "high": 4.0}, {"low": torch.tensor([-2.0, 0, 1]), "high": torch.tensor([2.0, 5, 3])}]


def parameters(dtype=torch.float32):
    loc, scale = torch.randn(6, 3, dtype=dtype), torch.rand(6, 3, dtype=dtype) * 0.5 + 0.2
    return loc.requires_grad_(), scale.requires_grad_()


def squashed_by_torch(loc, scale, low=-1.0, high=1.0):
    steps = [dist.TanhTransform(cache_size=1), dist.AffineTransform((high + low) / 2, (high - low) / 2, 0, 1)]
    return dist.TransformedDistribution(dist.Independent(dist.Normal(loc, scale), 1), steps)


def draw_and_score(distribution, inputs):
    torch.manual_seed(1)
    sample = distribution.rsample((2,))
    fresh, stored = distribution.log_prob(sample), distribution.log_prob(sample.detach())
    gradients = [torch.autograd.grad(x.sum(), inputs, retain_graph=True) for x in (sample, stored)]
    return sample, fresh, stored, gradients, torch.autograd.grad(fresh.sum() + sample.sum(), inputs)


@pytest.mark.parametrize("bounds", BOUNDS)
def test_tanh_normal_equals_torchs_transformed_normal(bounds):
    inputs = parameters(torch.float64)
    ours, theirs = TanhNormal(*inputs, **bounds), squashed_by_torch(*inputs, **bounds)
    torch.testing.assert_close(draw_and_score(ours, inputs), draw_and_score(theirs, inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [("IndependentNormal", {}), ("TanhNormal", {"tanh_loc": True, "upscale": 2.0})]
    + [("TanhNormal", bounds) for bounds in BOUNDS],
)
def test_equals_torchrl(name, options):
    inputs = parameters()
    ours, theirs = globals()[name](*inputs, **options), getattr(torchrl(), name)(*inputs, **options)
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    torch.testing.assert_close(ours.deterministic_sample, theirs.deterministic_sample)
    results = draw_and_score(ours, inputs), draw_and_score(theirs, inputs)
    torch.testing.assert_close(*results, atol=2e-3, rtol=1e-4)


@pytest.mark.parametrize("event_dim", [0, 1, 2])
def test_independent_normal_equals_torchs(event_dim):
    inputs, others = parameters(), parameters()
    ours, our_other = (IndependentNormal(*x, event_dim=event_dim) for x in (inputs, others))
    theirs, their_other = (dist.Independent(dist.Normal(*x), event_dim) for x in (inputs, others))
    torch.testing.assert_close(draw_and_score(ours, inputs), draw_and_score(theirs, inputs))
    for name in "mean", "mode", "stddev", "variance", "batch_shape", "event_shape":
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(dist.kl_divergence(ours, our_other), dist.kl_divergence(theirs, their_other))


def test_tanh_normal_density_integrates_to_one():
    grid = torch.linspace(2, 7, 20001, dtype=torch.float64)
    density = TanhNormal(torch.tensor([0.3]).double(), 0.6, low=2, high=7).log_prob(grid[:, None]).exp()
    assert torch.trapezoid(density, grid) == pytest.approx(1, abs=1e-6)


def test_tanh_normal_divergence_equals_its_sampled_estimate():
    p, q = (TanhNormal(torch.tensor(loc), scale) for loc, scale in [([0.2, -0.5], 0.5), ([0.0, 0.1], 0.8)])
    samples = p.sample((50_000,))
    estimate = (p.log_prob(samples) - q.log_prob(samples)).mean()
    torch.testing.assert_close(dist.kl_divergence(p, q), estimate, atol=0, rtol=0.02)


@pytest.mark.parametrize("centre", [-300.0, -12.0, 12.0, 300.0])
def test_a_saturated_draw_keeps_its_true_density_and_gradient(centre):
    loc = torch.tensor([centre], requires_grad=True)
    distribution = TanhNormal(loc, 1e-6)
    torch.manual_seed(1)
    z = torch.randn(()).item()
    torch.manual_seed(1)
    sample = distribution.rsample()
    log_prob = distribution.log_prob(sample)
    gaussian = -z * z / 2 - math.log(1e-6 * math.sqrt(2 * math.pi))
    assert sample.abs() < 1
    assert log_prob.item() == pytest.approx(gaussian + 2 * abs(centre) - math.log(4), rel=1e-5)
    assert torch.autograd.grad(log_prob, loc)[0].item() == pytest.approx(math.copysign(2, centre))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_values_on_the_bounds_have_finite_scores_and_gradients(dtype):
    inputs = parameters(dtype)
    log_prob = TanhNormal(*inputs, low=-2, high=3).log_prob(torch.tensor([-2, 3, 3], dtype=dtype))
    assert log_prob.dtype == dtype
    assert all(x.isfinite().all() for x in (log_prob, *torch.autograd.grad(log_prob.sum(), inputs)))


def test_samples_never_leave_awkward_bounds():
    low = torch.randn(2000) * 100
    high = low + torch.rand(2000) + 0.01
    samples = TanhNormal(torch.zeros(2000), 50.0, low=low, high=high).sample((20,))
    assert ((samples >= low) & (samples <= high)).all()


def test_a_draw_made_without_gradients_is_scored_as_a_constant():
    inputs = parameters(torch.float64)
    distribution = TanhNormal(*inputs)
    with torch.no_grad():
        sample = distribution.rsample()
    scores = distribution.log_prob(sample), squashed_by_torch(*inputs).log_prob(sample)
    torch.testing.assert_close(*(torch.autograd.grad(score.sum(), inputs) for score in scores))


def test_tanh_loc_limits_the_mean_and_does_not_shift_it():
    assert TanhNormal(torch.zeros(1), 1.0, low=0, high=4, tanh_loc=True).deterministic_sample == 2
    assert IndependentNormal(torch.tensor([100.0]), 1.0, tanh_loc=True).mean == 5


def test_one_scale_serves_the_whole_batch():
    distribution = IndependentNormal(torch.zeros(5, 2), torch.ones(2))
    assert distribution.entropy().shape == (5,)
    assert distribution.sample().unique().numel() == 10


def test_traces_as_one_graph():
    def scores(loc, scale, action):
        results = []
        for p in TanhNormal(loc, scale), TanhNormal(loc, scale, **BOUNDS[2]), IndependentNormal(loc, scale):
            results += [p.log_prob(p.rsample()), p.log_prob(action), p.sample(), p.deterministic_sample]
        return results, p.entropy(), dist.kl_divergence(p, IndependentNormal(loc + 1, scale))

    loc, scale = parameters()
    inputs = loc * 20, scale, torch.rand(6, 3)
    torch.manual_seed(1)
    expected = scores(*inputs)
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(scores)(*inputs), expected)


@pytest.mark.parametrize("family", [TanhNormal, IndependentNormal])
def test_reads_nothing_back_from_the_device(family):
    distribution = family(torch.zeros(4, 3, device="meta"), 1.0, **BOUNDS[2] if family is TanhNormal else {})
    assert distribution.log_prob(distribution.rsample()).is_meta
    assert distribution.log_prob(distribution.sample()).shape == (4,)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: TanhNormal(torch.zeros(2), 1.0, high=math.inf), "finite bounds"),
        (lambda: TanhNormal(torch.zeros(2), 1.0, low=1, high=1), "low < high"),
        (lambda: TanhNormal(torch.zeros(2), None), "no scale"),
        (lambda: IndependentNormal(torch.zeros(2), 1.0, event_dim=2), "cannot span 2"),
        (lambda: IndependentNormal(torch.zeros(4, 1), 1.0).log_prob(torch.zeros(4)), "event shape"),
        (lambda: TanhNormal(torch.zeros(4, 2), 1.0).log_prob(torch.zeros(4, 1)), "event shape"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build()


@pytest.mark.slow
def test_compiled_scores_and_gradients_equal_eager_ones_at_saturation():
    def score(loc, scale):
        distribution = TanhNormal(loc, scale, low=0, high=3)
        return distribution.log_prob(distribution.rsample())

    inputs = torch.linspace(-200, 200, 81).view(-1, 1).requires_grad_(), torch.ones(1, requires_grad=True)
    results = []
    for function in score, torch.compile(score, fullgraph=True, options={"fallback_random": True}):
        torch.manual_seed(1)
        value = function(*inputs)
        results.append((value, torch.autograd.grad(value.sum(), inputs)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
