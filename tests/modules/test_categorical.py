import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions as dist

from canter.core.errors import UsageError
from canter.modules import MaskedCategorical, OneHotCategorical
from canter.modules.categorical import IndexCategorical
from tests.modules.oracle import compiled, torchrl


def random_mask(*shape):
    return (torch.rand(shape) < 0.5).scatter(-1, torch.randint(shape[-1], (*shape[:-1], 1)), True)


def summary(distribution, parameter, sample_shape=()):
    torch.manual_seed(1)
    sample = distribution.sample(sample_shape)
    scores = distribution.log_prob(sample), distribution.entropy()
    gradients = [torch.autograd.grad(score.sum(), parameter, retain_graph=True) for score in scores]
    return sample, scores, gradients, distribution.mode, distribution.probs, distribution.batch_shape


@pytest.mark.parametrize("batch", [(), (5,), (2, 5)])
@pytest.mark.parametrize("sample_shape", [(), (3, 2)])
@pytest.mark.parametrize("given_as", ["logits", "probs"])
def test_equals_torchs_categorical(batch, sample_shape, given_as):
    x = (torch.rand(*batch, 4) + 0.1).requires_grad_()
    ours, theirs = IndexCategorical(**{given_as: x}), dist.Categorical(**{given_as: x})
    torch.testing.assert_close(summary(ours, x, sample_shape), summary(theirs, x, sample_shape))


def test_equals_torchrl():
    x, mask = torch.randn(2, 5, 4, requires_grad=True), random_mask(2, 5, 4)
    torch.testing.assert_close(summary(OneHotCategorical(x), x), summary(torchrl().OneHotCategorical(x), x))
    ours, theirs = MaskedCategorical(x, mask=mask), torchrl().MaskedCategorical(x, mask=mask)
    torch.testing.assert_close(summary(ours, x), summary(theirs, x))
    torch.testing.assert_close(ours.logits, theirs.logits)


@given(n=st.integers(1, 6), spread=st.sampled_from([1.0, 1e3]), seed=st.integers(0, 1000))
def test_a_mask_is_the_same_as_leaving_choices_out(n, spread, seed):
    torch.manual_seed(seed)
    x, mask = (torch.randn(n) * spread).requires_grad_(), random_mask(n)
    y = torch.randn(n)
    ours, theirs = MaskedCategorical(x, mask=mask), dist.Categorical(logits=x[mask])
    divergence = dist.kl_divergence(ours, MaskedCategorical(y, mask=mask))
    expected = (theirs.probs * (theirs.logits - y[mask].log_softmax(-1))).sum()
    for actual, wanted in (ours.entropy(), theirs.entropy()), (divergence, expected):
        gradients = [torch.autograd.grad(100 * v, x, retain_graph=True) for v in (actual, wanted)]
        torch.testing.assert_close((actual, gradients[0]), (wanted, gradients[1]), atol=1e-3, rtol=1e-3)
    assert mask[ours.sample((50,))].all()
    assert mask[ours.mode]
    assert (ours.log_prob(torch.arange(n))[~mask] == -math.inf).all()


def test_a_row_with_no_legal_choice_is_unmasked():
    x, mask = torch.zeros(2, 3), torch.tensor([[False, False, False], [True, True, False]])
    torch.testing.assert_close(MaskedCategorical(x, mask=mask).entropy(), torch.tensor([3.0, 2.0]).log())


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_one_hot_values_of_any_dtype(dtype):
    distribution = OneHotCategorical(probs=torch.tensor([0.25, 0.0, 0.75]))
    assert distribution.log_prob(torch.tensor([0, 0, 1]).to(dtype)).exp() == pytest.approx(0.75)


def test_the_mode_of_a_tie_is_one_choice():
    assert OneHotCategorical(torch.zeros(3)).mode.tolist() == [1, 0, 0]


def test_one_hot_rsample_is_straight_through():
    x = torch.randn(3, requires_grad=True)
    sample = OneHotCategorical(x).rsample()
    assert sorted(sample.tolist()) == [0, 0, 1]
    torch.testing.assert_close(torch.autograd.grad(sample[0], x), torch.autograd.grad(x.softmax(0)[0], x))


def test_traces_as_one_graph_and_reads_nothing_back():
    def scores(x, mask):
        pairs = [(OneHotCategorical(x), OneHotCategorical(-x))]
        pairs += [(MaskedCategorical(x, mask=mask), MaskedCategorical(-x, mask=mask))]
        return [(p.log_prob(p.sample()), p.entropy(), p.mode, dist.kl_divergence(p, q)) for p, q in pairs]

    x, mask = torch.randn(5, 4), random_mask(5, 4)
    torch.manual_seed(1)
    expected = scores(x, mask)
    torch.manual_seed(1)
    torch.testing.assert_close(compiled(scores)(x, mask), expected)
    assert scores(x.to("meta"), mask.to("meta"))[0][0].is_meta


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: OneHotCategorical(), "either logits or probs"),
        (lambda x: OneHotCategorical(x, x), "either logits or probs"),
        (lambda x: OneHotCategorical(x).log_prob(torch.zeros(5)), "one-hot values"),
        (lambda x: MaskedCategorical(x), "got no mask"),
        (lambda x: MaskedCategorical(x, mask=x), "must be boolean"),
        (lambda x: MaskedCategorical(x, mask=x[:, :1] == 0), "one entry for each choice"),
        (lambda x: MaskedCategorical(x, mask=x == 0).log_prob(x[:, :1]), "Drop their last dimension"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(UsageError, match=message):
        build(torch.zeros(5, 3))


def test_as_many_samples_as_rows_are_scored():
    logits = torch.randn(5, 3)
    distribution = OneHotCategorical(logits)
    samples = distribution.sample((5,))
    torch.testing.assert_close(distribution.log_prob(samples), (logits.log_softmax(-1) * samples).sum(-1))
