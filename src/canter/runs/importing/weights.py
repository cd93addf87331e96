"""Stable-Baselines3's layers, as those of canter's networks."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.runs.importing.archive import Model

Layers = list[tuple[Tensor, Tensor]]  # Weights [out, in] and biases.


def actor_layers(model: Model) -> Layers:
    if model.algorithm == "sac":
        *hidden, mean, log_std = model.layers("actor.latent_pi", "actor.mu", "actor.log_std")
        return [*hidden, (torch.cat([mean[0], log_std[0]]), torch.cat([mean[1], log_std[1]]))]
    prefixes = {"dqn": ["q_net.q_net"], "td3": ["actor.mu"], "ddpg": ["actor.mu"]}
    return model.layers(*prefixes.get(model.algorithm, ["mlp_extractor.policy_net", "action_net"]))


def critic_layers(model: Model) -> list[Layers]:
    if model.algorithm in ("ppo", "a2c"):
        return [model.layers("mlp_extractor.value_net", "value_net")]
    count = len({name.split(".")[1] for name in model.weights if name.startswith("critic.qf")})
    return [model.layers(f"critic.qf{index}") for index in range(count)]


def hidden_widths(model: Model) -> tuple[list[int], bool]:
    """Ours serve the actor and the critics alike, so each is the widest of theirs. Also whether the critics fit."""
    actor, critics = actor_layers(model), critic_layers(model)
    fit = all(len(critic) == len(actor) for critic in critics)
    return [max(len(bias) for _, bias in same) for same in zip(actor, *critics * fit, strict=True)][:-1], fit


@torch.no_grad()
def load_weights(model: Model, algorithm: Any) -> None:
    actor, interface = algorithm.actor, algorithm.experience.interface
    *hidden, (weight, bias) = actor_layers(model)
    if isinstance(interface.action_space, spaces.MultiBinary):  # One logit for each bit, and we have two.
        weight, bias = (
            torch.stack([torch.zeros_like(each), each], 1).flatten(0, 1) for each in (weight, bias)
        )
    ours = _linears(actor.head)
    sizes = {
        "takes": ((hidden[0][0] if hidden else weight).shape[1], ours[0][0].shape[1]),
        "gives": (len(bias), len(ours[-1][1])),
    }
    for verb, (theirs, wanted) in sizes.items():
        if theirs != wanted or actor.torso:
            raise model.refusal(
                f"its network {verb} {theirs} numbers, which do not fit an env that observes "
                f"{interface.observation_space} and takes {interface.action_space}. Give the env, the --wrappers and "
                "the --env-args that it was trained with, and any VecFrameStack as --frame-stack"
            )
    if "log_std" in model.weights:  # Their mean is in the env's units, and ours between ±1.
        radius, centre = (torch.tensor(np.float32(each)) for each in interface.actions._stretch[:2])
        radius = radius.where(radius > 0, 1)
        weight, bias = weight / radius[:, None], (bias - centre) / radius
        actor.log_std.copy_(model.weights["log_std"] - radius.log())
    _fill(ours, [*hidden, (weight, bias)])
    for own, theirs_ in (
        zip(_critics_of(algorithm), critic_layers(model), strict=True) if hidden_widths(model)[1] else ()
    ):
        _fill(own, theirs_)
    held = algorithm._weights()
    for name in (name for name in held if f"targets.{name}" in held):
        held[f"targets.{name}"].copy_(held[name])


def _critics_of(algorithm: Any) -> list[Layers]:
    if hasattr(algorithm, "critic"):
        return [_linears(algorithm.critic)]
    if not hasattr(algorithm, "critics"):
        return []
    ensemble = algorithm.critics.ensemble
    if ensemble.size == 1:
        return [_linears(ensemble)]
    stacked = list(zip(ensemble.weights, ensemble.biases, strict=True))
    return [
        [(weight[member].T, bias[member, 0]) for weight, bias in stacked] for member in range(ensemble.size)
    ]


def _linears(network: nn.Module) -> Layers:
    return [(layer.weight, layer.bias) for layer in network.modules() if isinstance(layer, nn.Linear)]


def _fill(ours: Layers, theirs: Layers) -> None:
    """Units that they lack keep their random inputs, and feed nothing until they are trained."""
    for (weight, bias), (their_weight, their_bias) in zip(ours, theirs, strict=True):
        outputs, inputs = their_weight.shape
        weight[:outputs] = 0
        weight[:outputs, :inputs], bias[:outputs] = their_weight, their_bias
