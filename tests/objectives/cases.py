"""One small instance of every loss, built from the parts of canter or of TorchRL."""

import importlib

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule, TensorDictSequential
from torch import nn

from canter.modules import MLP

OBSERVATIONS, ACTIONS = 4, 3
ON_POLICY = ["A2CLoss", "ClipPPOLoss", "KLPENPPOLoss", "ReinforceLoss"]
DISCRETE = ["DQNLoss", "DiscreteCQLLoss", "DiscreteSACLoss"]
OFF_POLICY = [*DISCRETE, "DDPGLoss", "TD3Loss", "SACLoss", "REDQLoss", "CQLLoss", "IQLLoss"]
LOSSES = [*ON_POLICY, *OFF_POLICY]


class FixedNoise(torch.distributions.Independent):
    """A Gaussian whose draws are all half a deviation above its mean, so that no loss is random."""

    def __init__(self, loc, scale):
        super().__init__(torch.distributions.Normal(loc, scale, validate_args=False), 1, validate_args=False)

    def rsample(self, sample_shape=()):
        return (self.mean + 0.5 * self.stddev).expand(*sample_shape, *self.mean.shape)

    def sample(self, sample_shape=()):
        return self.rsample(sample_shape).detach()


def networks(name, library="canter", *, trunk=None, distribution=None, critics=None, group=()):
    """The networks that the loss takes. They read "hidden" if a `trunk` writes it."""
    modules = importlib.import_module(f"{library}.modules")
    features = "hidden" if trunk else (*group, "observation")
    action = (*group, "action")

    def head(outputs, *out_keys, reads_action=False, then=None):
        mlp = MLP(OBSERVATIONS + ACTIONS * reads_action, outputs, num_cells=[8])
        in_keys = [features, action] if reads_action else [features]
        out_keys = [(*group, key) for key in out_keys]
        module = TensorDictModule(nn.Sequential(mlp, then) if then else mlp, in_keys, out_keys)
        return TensorDictSequential(trunk, module) if trunk else module

    def stochastic(module, family, *keys):
        in_keys = {key: (*group, key) for key in keys}
        return modules.ProbabilisticActor(module, in_keys, [action], distribution_class=family)

    def ensemble(*args, **options):
        return head(*args, **options) if critics is None else [head(*args, **options) for _ in range(critics)]

    if name in ("DQNLoss", "DiscreteCQLLoss"):
        keys = {"action_value_key": (*group, "action_value")} if group else {}
        return [modules.QValueActor(head(ACTIONS, "action_value"), action_space="one_hot", **keys)]
    if name == "DiscreteSACLoss":
        actor = stochastic(head(ACTIONS, "logits"), modules.OneHotCategorical, "logits")
        return [actor, ensemble(ACTIONS, "action_value")]
    if name == "DDPGLoss":
        return [head(ACTIONS, "action"), head(1, "state_action_value", reads_action=True)]
    if name == "TD3Loss":
        return [head(ACTIONS, "action"), ensemble(1, "state_action_value", reads_action=True)]
    parameters = head(2 * ACTIONS, "loc", "scale", then=NormalParamExtractor())
    actor = stochastic(parameters, distribution or modules.TanhNormal, "loc", "scale")
    if name in ON_POLICY:
        return [actor, head(1, "state_value")]
    q = ensemble(1, "state_action_value", reads_action=True)
    return [actor, q, head(1, "state_value")] if name == "IQLLoss" else [actor, q]


def build(name, parts=None, library="canter", **options):
    if name in DISCRETE:
        options.setdefault("action_space", "one_hot")
    if name == "DiscreteSACLoss":
        options["num_actions"] = ACTIONS
    if name == "TD3Loss":
        options.setdefault("bounds", (-1.0, 1.0))
    loss_class = getattr(importlib.import_module(f"{library}.objectives"), name)
    return loss_class(*(parts or networks(name, library)), **options)


def batch_for(name, shape=(5, 6)):
    done = torch.rand(*shape, 1) < 0.3
    following = {
        "observation": torch.randn(*shape, OBSERVATIONS),
        "reward": torch.randn(*shape, 1),
        "done": done,
        "terminated": done & (torch.rand(*shape, 1) < 0.5),
    }
    action = torch.rand(*shape, ACTIONS) * 2 - 1
    if name in DISCRETE:
        action = nn.functional.one_hot(action.argmax(-1), ACTIONS)
    entries = {"observation": torch.randn(*shape, OBSERVATIONS), "action": action, "next": following}
    if name in ON_POLICY:
        entries["action_log_prob"] = torch.randn(shape) * 0.3 - 3
        entries["loc"], entries["scale"] = torch.randn(*shape, ACTIONS), torch.rand(*shape, ACTIONS) + 0.5
    return TensorDict(entries, shape)


def terms(loss, batch):
    """The loss terms, always under the same noise."""
    torch.manual_seed(1)
    return {key: value for key, value in loss(batch).items() if key.startswith("loss")}


def gradients(term, weights):
    weights = list(weights)
    if not term.requires_grad:
        return [torch.zeros_like(weight) for weight in weights]
    return torch.autograd.grad(term.sum(), weights, retain_graph=True, materialize_grads=True)


@torch.no_grad()
def perturb(module):
    for weight in module.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
