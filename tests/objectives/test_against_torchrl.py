"""With the same weights and batch, values, priorities and gradients equal TorchRL's."""

import pytest
import torch
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch.testing import assert_close

from canter.core.errors import UsageError
from canter.objectives import CQLLoss, DQNLoss, TD3Loss, ValueEstimators
from tests.objectives.cases import (
    ACTIONS,
    OFF_POLICY,
    ON_POLICY,
    FixedNoise,
    batch_for,
    build,
    gradients,
    networks,
    perturb,
)

torchrl_objectives = pytest.importorskip("torchrl.objectives")
pytestmark = pytest.mark.filterwarnings("ignore")

SOFT = {"target_entropy": -float(ACTIONS), "alpha_init": 0.3}
CASES = [
    ("A2CLoss", {}),
    ("A2CLoss", {"clip_value": 0.1, "critic_coeff": 0.5, "entropy_coeff": 0.2, "reduction": "sum"}),
    ("ClipPPOLoss", {}),
    ("ClipPPOLoss", {"clip_epsilon": 0.4, "clip_value": True, "normalize_advantage": True}),
    (
        "ClipPPOLoss",
        {"normalize_advantage": True, "normalize_advantage_exclude_dims": (0,), "reduction": "none"},
    ),
    ("KLPENPPOLoss", {"beta": 0.7, "increment": 1, "decrement": 1, "loss_critic_type": "l2"}),
    ("ReinforceLoss", {"loss_critic_type": "l1"}),
    ("ReinforceLoss", {"delay_value": True}),
    ("DQNLoss", {}),
    ("DQNLoss", {"double_dqn": True, "loss_function": "smooth_l1", "reduction": "none"}),
    ("DQNLoss", {"delay_value": False}),
    ("DiscreteCQLLoss", {"delay_value": False}),
    ("DDPGLoss", {}),
    ("DDPGLoss", {"delay_actor": True, "reduction": "none"}),
    ("TD3Loss", {}),
    ("SACLoss", SOFT),
    ("SACLoss", {**SOFT, "delay_qvalue": False, "max_alpha": 0.2, "min_alpha": 0.1, "reduction": "none"}),
    ("DiscreteSACLoss", {"alpha_init": 0.3}),
    ("REDQLoss", {**SOFT, "num_qvalue_nets": 2}),
    ("CQLLoss", SOFT),
    ("CQLLoss", {**SOFT, "deterministic_backup": False, "temperature": 2.0, "min_q_weight": 3.0}),
    ("CQLLoss", {**SOFT, "max_q_backup": True}),
    ("IQLLoss", {"expectile": 0.7, "temperature": 3.0}),
]
# These are random, or differ on purpose; test_papers.py holds them to their papers.
NOT_COMPARED = {
    "CQLLoss": {"loss_cql"},
    "REDQLoss": {"loss_alpha", "entropy"},
    "DiscreteCQLLoss": {"td_error", "pred_value"},
}
NOT_COMPARED |= dict.fromkeys(ON_POLICY, frozenset({"ESS", "explained_variance"}))
NOT_COMPARED["TD3Loss"] = {"state_action_value_actor"}


def pair(name, options):
    """Both losses, and for each of our weights, the weight of theirs and the member that equals it."""
    ours, theirs = (
        build(name, networks(name, library, distribution=FixedNoise, critics=2), library, **options)
        for library in ("canter", "torchrl")
    )
    matches = []
    for attribute, network in ours.named_children():
        perturb(network)
        members = getattr(network, "members", None)
        if name == "REDQLoss" and attribute == "target_qvalue_network":  # So that any pick gives the same.
            members[1].load_state_dict(members[0].state_dict())
        for i, member in enumerate(members or [network]):
            their_weights = getattr(theirs, f"{attribute}_params").values(True, True)
            their_weights = sorted(their_weights, key=lambda weight: weight.shape)
            our_weights = sorted(member.parameters(), key=lambda weight: weight.shape)
            if members:
                assert [w.shape[1:] for w in their_weights] == [w.shape for w in our_weights]
            for weight, other in zip(our_weights, their_weights, strict=True):
                index = i if members else ...
                other.data[index] = weight.data
                matches += [(weight, other, index)] if weight.requires_grad else []
    if hasattr(ours, "log_alpha"):
        matches.append((ours.log_alpha, theirs.log_alpha, ...))
    return ours, theirs, matches


def assert_same(name, ours, theirs, matches, batch):
    batches, outputs = (batch.clone(), batch.clone()), []
    for loss, own in zip((ours, theirs), batches, strict=True):
        torch.manual_seed(1)
        outputs.append(loss(own))
    assert set(outputs[1].keys()) - {"td_error"} <= set(outputs[0].keys())
    for key in set(outputs[1].keys()) - NOT_COMPARED.get(name, set()):
        mine, other = (output[key] for output in outputs)
        assert_close(mine, other, atol=1e-5, rtol=1e-4, msg=lambda text, key=key: f"{key}: {text}")
        if key.startswith("loss"):
            expected = gradients(other, [weight for _, weight, _ in matches])
            expected = [gradient[index] for gradient, (*_, index) in zip(expected, matches, strict=True)]
            found = gradients(mine, [weight for weight, *_ in matches])
            assert_close(list(found), expected, atol=1e-5, rtol=1e-4, msg=lambda t, key=key: f"∇{key}: {t}")
    if name in OFF_POLICY:
        assert_close(batches[0]["td_error"], batches[1]["td_error"])


@pytest.mark.parametrize(("name", "options"), CASES)
def test_values_and_gradients(name, options):
    batch = batch_for(name)
    if "clip_value" in options:
        batch.update({key: torch.randn(5, 6, 1) for key in ("state_value", "advantage", "value_target")})
    assert_same(name, *pair(name, options), batch)


@pytest.mark.parametrize(
    ("name", "options", "estimator"),
    [
        ("DQNLoss", {}, "TDLambda"),
        ("SACLoss", SOFT, "TD1"),
        ("A2CLoss", {}, "TD0"),
        ("A2CLoss", {}, "TDLambda"),
    ],
)
def test_other_estimators(name, options, estimator):
    ours, theirs, matches = pair(name, options)
    ours.make_value_estimator(ValueEstimators[estimator], gamma=0.8)
    theirs.make_value_estimator(torchrl_objectives.ValueEstimators[estimator], gamma=0.8)
    batch = batch_for(name)
    assert_same(name, ours, theirs, matches, batch)


@pytest.mark.parametrize(("name", "options"), [("DQNLoss", {}), ("ClipPPOLoss", {}), ("IQLLoss", {})])
def test_padding_is_left_out(name, options):
    ours, theirs, _ = pair(name, options)
    batch = batch_for(name).set(("collector", "mask"), torch.rand(5, 6) < 0.7)
    batch.update({key: torch.randn(5, 6, 1) for key in ("advantage", "value_target")})
    for key, expected in theirs(batch.clone()).items():
        if key.startswith("loss"):
            assert_close(ours(batch)[key], expected)


def test_the_specs_of_torchrls_actors_are_read():
    from torchrl.data import Bounded
    from torchrl.modules import Actor, ProbabilisticActor, TanhNormal

    (actor, critic), spec = networks("CQLLoss"), Bounded(-2, 2, (ACTIONS,))
    loss = CQLLoss(
        ProbabilisticActor(actor[0], ["loc", "scale"], spec=spec, distribution_class=TanhNormal), critic
    )
    assert (loss.target_entropy, loss.max_action) == (-ACTIONS, 2)
    assert TD3Loss(Actor(torch.nn.Linear(4, ACTIONS), spec=spec), critic).min_action == -2


def test_torchrls_recurrent_modules_are_refused_since_they_would_forget():
    from torchrl.modules import GRUModule

    head = TensorDictModule(torch.nn.Linear(4, ACTIONS), ["hidden"], ["action_value"])
    loss = DQNLoss(TensorDictSequential(GRUModule(4, 4, in_key="observation", out_key="hidden"), head))
    with pytest.raises(UsageError, match="unrolled"):
        loss(batch_for("DQNLoss"))
