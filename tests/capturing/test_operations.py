"""Each operation in the table, and its gradient, against eager torch. None of them may be left to torch."""

import math

import pytest
import torch
from torch import distributions as d
from torch import nn
from torch.nn import functional as f

import canter
from tests.capturing.twins import check, left_to_torch, run_twins, with_gradients


def matrix():
    return torch.randn(6, 10)


def positive():
    return torch.rand(6, 10) * 0.98 + 0.01


def labels():
    return torch.randint(10, (6,))


def integers():
    return torch.randint(-9, 10, (6, 10))


def each(*functions):
    return pytest.mark.parametrize("function", functions, ids=lambda it: f"line {it.__code__.co_firstlineno}")


SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    2.0,
    -2.0,
    math.inf,
    -math.inf,
    math.nan,
    1e-40,
    -1e-40,
    88.7,
    89.0,
    -103.0,
    3e38,
]
ELEMENTARY = """exp expm1 log log1p log2 log10 exp2 tanh atanh sigmoid erf erfc sqrt rsqrt reciprocal sin cos tan asin
acos atan sinh cosh asinh acosh abs neg sign floor ceil round trunc relu lgamma isnan isinf isfinite nan_to_num"""


@pytest.mark.parametrize("name", ELEMENTARY.split())
def test_a_function_has_a_small_relative_error_everywhere_and_torchs_special_values(name):
    sizes = torch.cat(
        [torch.logspace(-37, 38, 3000), torch.linspace(0, 12, 3000), 1 - torch.logspace(-7, 0, 200)]
    )
    x = torch.cat([sizes, -sizes, torch.tensor(SPECIAL)])
    function = getattr(torch, name)
    captured, eager = canter.capture(lambda x: function(x), strict=True), function(x)
    actual = captured(x)
    exact = function(x.double()).to(eager.dtype) if name != "nan_to_num" else eager
    atol = {"sigmoid": 1e-38, "lgamma": 1e-6}.get(name, 3e-45)
    torch.testing.assert_close(actual, exact, rtol=6e-7, atol=atol, equal_nan=True)
    assert not left_to_torch(captured)


@each(
    lambda a, b: torch.maximum(a, b),
    lambda a, b: torch.minimum(a, b),
    lambda a, b: (a.clamp(min=b), a.clamp(max=b), a.clamp(-1, 1), a.clamp(b, -b)),
    lambda a, b: (a < b, a <= b, a > b, a >= b, a == b, a != b, torch.logical_and(a, b), a.bool()),
    lambda a, b: (a / b, a * b, a - b, torch.copysign(a, b), torch.xlogy(a, b), a.lerp(b, 0.3), a % b),
    lambda a, b: (a.pow(b), a**2, a**0, a**-1, a**0.5, 2**a, a**1.5),
    lambda a, b: [
        getattr(a + b, name)(1) for name in ("sum", "amax", "amin", "argmax", "argmin", "max", "logsumexp")
    ],
    lambda a, b: ((a + b).softmax(1), (a - b).log_softmax(0), torch.logaddexp(a, b)),
    lambda a, b: (
        f.softplus(a),
        f.elu(a),
        f.silu(a),
        f.leaky_relu(a),
        f.threshold(a, 0.5, 2),
        f.logsigmoid(a),
    ),
    lambda a, b: torch.ops.aten.threshold_backward(a, b, 0),
)
def test_nan_and_infinity_go_where_torch_sends_them(function):
    values = torch.tensor(SPECIAL[:10])
    assert not left_to_torch(check(function, lambda: values[:, None].clone(), values.clone))


@each(
    lambda a, b: torch.add(a, b, alpha=2) - torch.sub(a, b[0], alpha=0.5) * (3 - a) / (b.abs() + 1),
    lambda a, b: torch.addcmul(a, a, b, value=0.5) + torch.addcdiv(a, b, a.exp()) + a.lerp(b, b.sigmoid()),
    lambda a, b: a.where(b > 0, 0.5) + a.masked_fill(b < 0, 2) + a.clamp(-b.abs(), b.abs()) + torch.max(a, b),
    lambda a, b: torch.atan2(a, b) + torch.hypot(a, b) + a.abs().pow(b) + a.frac() + a.sigmoid().logit(),
    lambda a, b: (
        a.sum(0) * b.mean((0, 1)) + a.prod(0) + a.amax(0) - a.min(0).values + b.max() + a.logsumexp(0)
    ),
    lambda a, b: a.var(1) + a.std(1, correction=0) + b.std() + sum(torch.var_mean(b, 1)),
    lambda a, b: a.norm(dim=1) + a.norm(1, 1) + a.norm(math.inf, 1) + b.norm(3) + f.cosine_similarity(a, b),
    lambda a, b: (
        f.normalize(a) + a.cumsum(1) + b.cumprod(0) + a.flip(0, 1) + a.roll((1, -3), (0, 1)) + b.roll(7)
    ),
    lambda a, b: torch.cat([a[:, ::2], b.T[2:8, :3], a[:, :0]], 1),
    lambda a, b: torch.stack([*a.unbind(0), *b.split(1)[0]], -1).repeat(2, 1, 3),
    lambda a, b: a.diagonal() + torch.diag_embed(b[0, :6]).sum(0) + a.tril(1).sum(1) + b.triu().sum(1),
    lambda a, b: f.pad(a, (1, 2), value=3.0)[:, 2:12] * b.double().tanh().float(),
    lambda a, b: a @ b.T + torch.addmm(a[0, :6], a, b.T, beta=0.5, alpha=2) + a @ b[0] + a[0] @ b[1],
    lambda a, b: (
        torch.baddbmm(a[0, :3], a.view(2, 3, 10), b.view(2, 3, 10).mT) + torch.outer(a[0, :3], b[0, :3])
    ),
    lambda a, b: torch.einsum("ij,kj->ik", a, b) + torch.addmv(a[:, 0], a, b[0]),
    lambda a, b: (a.abs() + 0.1).lgamma() + (b * 3).clamp(min=-2.9).add(0.003).digamma().tanh(),
    lambda a, b: (
        f.mse_loss(a, b) + f.l1_loss(a, b) + f.smooth_l1_loss(a, b, beta=0.5) + f.huber_loss(a, b.detach())
    ),
    lambda a, b: f.binary_cross_entropy(a.sigmoid(), b.detach().sigmoid(), reduction="none"),
    lambda a, b: f.binary_cross_entropy_with_logits(a, b.sigmoid(), pos_weight=b[0].detach().abs()),
    lambda a, b: (
        f.kl_div(a.log_softmax(1), b.softmax(1), reduction="batchmean") + f.cross_entropy(a, b.softmax(1))
    ),
    lambda a, b: f.gaussian_nll_loss(a, b, b.exp()) + f.poisson_nll_loss(a, b.abs()),
    lambda a, b: f.soft_margin_loss(a, b.detach().sign()) + f.margin_ranking_loss(a, b, b.detach().sign()),
    lambda a, b: f.triplet_margin_loss(a, b, -b) + f.cosine_embedding_loss(a, b, b[:, 0].detach().sign()),
    lambda a, b: f.gumbel_softmax(a, hard=True) + f.dropout(b) + f.alpha_dropout(b, training=True),
)
def test_operations_on_floats_and_their_gradients(function):
    assert not left_to_torch(check(with_gradients(function), matrix, matrix))


@each(
    lambda a, i: a.gather(1, i[:, None]) + a.gather(0, i.view(2, 3) % 6).sum(),
    lambda a, i: (
        a[torch.arange(6), i] + a[:, i].sum(0) + a[i % 6 - 6].sum(1) + a.view(6, 2, 5)[i % 6, :, i % 5].sum(1)
    ),
    lambda a, i: a.index_select(1, i) + f.embedding(i, a.T, padding_idx=3) + a.take_along_dim(i[None], 1),
    lambda a, i: (
        a.scatter(1, i[:, None], 2.0)
        + a.scatter(1, i[:, None], a[:, :1] * 2)
        + a.scatter_add(1, i[None], a[:1, :6])
    ),
    lambda a, i: a.index_add(1, i, a[:, :6]) + a.index_copy(0, torch.tensor([2, 0]), a[3:5]),
    lambda a, i: a.index_put((i % 6,), a * 3, accumulate=True) + a.index_put((a > 0,), torch.tensor(1.0)),
    lambda a, i: (
        f.cross_entropy(a, i)
        + f.cross_entropy(a, i, a[0].detach().abs(), ignore_index=3, label_smoothing=0.1)
    ),
    lambda a, i: f.nll_loss(a.view(2, 10, 3), i.view(2, 3), reduction="none") * (f.one_hot(i, 10) * a).sum(),
)
def test_indexing_and_its_gradients(function):
    assert not left_to_torch(check(with_gradients(function), matrix, labels))


@each(
    lambda a, b: (
        a + b,
        a * b,
        -a,
        a.abs(),
        a**2,
        a.sign(),
        a / (b + 0.5),
        a.clamp(-3, 4),
        a.maximum(b),
        a * 1.5,
    ),
    lambda a, b: (
        a // (b | 1),
        a % (b | 1),
        a.fmod(b | 1),
        a.div(b | 1, rounding_mode="trunc"),
        ~a,
        a & b,
        a ^ b,
    ),
    lambda a, b: (
        a.sum(),
        a.amax(0),
        a.argmin(1),
        a.cumsum(1),
        (a > 0).sum(0),
        (a > 8).any(1),
        (a > -9).all(),
    ),
    lambda a, b: (
        a.byte() + b.byte(),
        a.byte() > b.byte(),
        a.int().float(),
        (a * 0.7).long(),
        a.byte().max(1),
    ),
    lambda a, b: (
        (a > 0) + (b > 0),
        (a > 0) * (b > 0),
        (a > 0) == (b > 0),
        ~(a > 0),
        (a > 0) > (b > 0),
        a < 0.5,
    ),
    lambda a, b: (a.add_(b), a.T.mul_(2), a[1:].zero_(), b[:, 2].fill_(7), torch.add(a, 1, out=b), b.lt_(1)),
    lambda a, b: (a.float().view(torch.int32), torch.eye(3), torch.full((2,), 3), a.new_ones(2), a[:0] + 1),
)
def test_operations_on_integers_and_flags(function):
    assert not left_to_torch(check(function, integers, integers, rtol=1e-6, atol=0))


LAYERS = [
    *(
        getattr(nn, name)
        for name in "ReLU ReLU6 LeakyReLU PReLU ELU SELU CELU GELU SiLU Mish Tanh Sigmoid".split()
    ),
    *(
        getattr(nn, name)
        for name in [
            "Softplus",
            "Softsign",
            "Hardtanh",
            "Hardsigmoid",
            "Hardswish",
            "Hardshrink",
            "Softshrink",
        ]
    ),
    *(nn.Tanhshrink, nn.LogSigmoid, nn.Dropout, nn.AlphaDropout, nn.Identity),
    lambda: nn.GELU("tanh"),
    lambda: nn.Sequential(
        nn.ELU(inplace=True), nn.Linear(12, 12), nn.SiLU(True), nn.Linear(12, 12), nn.LeakyReLU(0.1, True)
    ),
    lambda: nn.Sequential(nn.Softmax(-1), nn.LogSoftmax(0), nn.Softmin(1)),
    lambda: nn.Sequential(nn.Linear(12, 24, bias=False), nn.GLU()),
    lambda: nn.LayerNorm(12),
    lambda: nn.LayerNorm(12, elementwise_affine=False),
    lambda: nn.RMSNorm(12),
    lambda: nn.GroupNorm(3, 12),
    lambda: nn.BatchNorm1d(12),
    lambda: nn.BatchNorm1d(12).eval(),
    lambda: nn.Sequential(nn.Unflatten(1, (2, 6)), nn.InstanceNorm1d(2, affine=True), nn.Flatten()),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(12, 12)),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(12, 12)),
    lambda: nn.utils.spectral_norm(nn.Linear(12, 12)),
    lambda: nn.GRUCell(12, 12),
    lambda: First(nn.LSTMCell(12, 12)),
    lambda: First(nn.GRU(12, 12)),
    lambda: First(nn.LSTM(12, 12)),
]


class First(nn.Sequential):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_of_torch_trains_whole(layer):
    def make(wrap):
        net = nn.Sequential(nn.Linear(5, 12), layer(), nn.Linear(12, 2))
        optimizer = torch.optim.SGD(net.parameters(), 0.1)

        @wrap
        def update(x):
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()

        return update, lambda _: (
            update(3 * torch.randn(4, 5)),
            net.state_dict(),
            [w.grad for w in net.parameters()],
        )

    assert not left_to_torch(run_twins(make, 5))


@each(
    lambda a, b: d.Normal(a, b),
    lambda a, b: d.Independent(d.Normal(a, b), 1),
    lambda a, b: d.Categorical(logits=a),
    lambda a, b: d.Categorical(probs=b),
    lambda a, b: d.OneHotCategoricalStraightThrough(logits=a),
    lambda a, b: d.Bernoulli(logits=a),
    lambda a, b: d.Bernoulli(probs=b),
    lambda a, b: d.Beta(a.exp() + 1, b + 1),
    lambda a, b: d.Gamma(a.exp() + 1, b),
    lambda a, b: d.Dirichlet(b + 1),
    lambda a, b: d.Uniform(a, a + b),
    lambda a, b: d.Laplace(a, b),
    lambda a, b: d.Exponential(b),
    lambda a, b: d.LogNormal(a, b),
    lambda a, b: d.TransformedDistribution(d.Normal(a / 3, b / 2), d.TanhTransform(cache_size=1)),
    lambda a, b: d.MixtureSameFamily(d.Categorical(b), d.Normal(a, b)),
)
def test_a_distribution_of_torch_with_its_argument_checks(function):
    def terms(a, b):
        policy = function(a, b)
        total = policy.log_prob(policy.rsample() if policy.has_rsample else policy.sample())
        if not isinstance(policy, d.MixtureSameFamily) and type(policy) is not d.TransformedDistribution:
            total = (
                total
                + policy.entropy()
                + d.kl_divergence(policy, function(a + 0.1, b * 0.9 + 0.05)).clamp(max=9)
            )
        return total

    assert not left_to_torch(check(with_gradients(terms), matrix, positive, rtol=2e-3, atol=2e-4))


@each(
    lambda a, b: f.max_pool2d(f.conv2d(a[None, None], b[:3, :3][None, None]).relu(), 2),
    lambda a, b: (a * 2).sort(1).values + b.topk(1).values + a.median(1, True).values,
    lambda a, b: (a.double() @ b.double().T).float() + (a.bfloat16() * b.bfloat16()).sum(1),
    lambda a, b: torch.linalg.solve(a @ a.T + torch.eye(6), b) + torch.fft.rfft(a).abs().sum(),
)
def test_any_other_operation_runs_in_torch_between_two_pieces(function):
    captured = check(with_gradients(function), matrix, matrix, calls=5)
    assert left_to_torch(captured)
    assert "machine code" in captured.explain()


def test_a_long_sum_does_not_drift():
    x = torch.rand(1_000_000, 2) + 100
    captured = canter.capture(lambda x: (x.sum(), x.sum(0), x.var(0), x.norm()), strict=True)
    for actual, exact in zip(captured(x), captured.__wrapped__(x.double()), strict=True):
        torch.testing.assert_close(actual, exact.float(), rtol=1e-6, atol=0)
