"""Recognising the usual policies around a plain MLP, to run them on arrays without torch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict.nn import (
    InteractionType,
    NormalParamExtractor,
    ProbabilisticTensorDictModule,
    ProbabilisticTensorDictSequential,
    TensorDictModule,
    TensorDictModuleBase,
    TensorDictSequential,
    biased_softplus,
    skip_existing,
)
from tensordict.nn.probabilistic import interaction_type
from torch import nn

from canter.core.record import FlatPolicy, Key, Record, as_key, as_keys
from canter.modules import actors, categorical, gaussian, qvalue
from canter.modules.entries import without_repeats
from canter.modules.kernels import stages
from canter.modules.kernels.layers import NotFusableError, is_intercepted
from canter.modules.kernels.mlp import FusedMLP
from canter.modules.mlp import MLP

Stage: TypeAlias = Callable[[Record], None]

# Exact types: a subclass may change any of their methods.
_WRAPPERS = (TensorDictModule, actors.Actor, actors.ValueOperator)
_SAMPLERS = (ProbabilisticTensorDictModule, actors.Sampler)
_SEQUENCES = (
    TensorDictSequential,
    ProbabilisticTensorDictSequential,
    actors.StochasticPolicy,
    actors.ProbabilisticActor,
    actors.ActorValueOperator,
    qvalue.QValueActor,
)
_ONE_HOT_DTYPES: dict[Any, type | None] = {
    torch.distributions.Categorical: None,
    torch.distributions.OneHotCategorical: np.float32,
    categorical.IndexCategorical: None,
    categorical.MaskedCategorical: None,
    categorical.OneHotCategorical: np.int64,
}
# The values of a Gaussian's options that leave it as `GaussianDraw` has it.
_PLAIN_OPTIONS = {"tanh_loc": (False,), "event_dim": (1,), "event_dims": (1, None)}


def fuse_policy(
    policy: Any, *, observation_key: Key = "observation", action_key: Key = "action"
) -> FlatPolicy | None:
    """A flat policy that writes what `policy` would, without gradients; None if `policy` is not recognised.

    The result follows the weights as they change. The structure, the hooks and the interaction type are
    those of this moment, so call it again for each batch. The two keys are those of a bare `nn.Module`.
    """
    if not isinstance(policy, nn.Module) or skip_existing() or torch.is_autocast_enabled("cpu"):
        return None
    try:
        if not isinstance(policy, TensorDictModuleBase):
            return _StagedPolicy(
                [stages.Network(FusedMLP(policy), [observation_key], action_key)], [action_key]
            )
        found: list[Stage] = []
        written: list[Key] = []
        for module in list(_leaves(policy)):  # Most refusals then come before any network is bound.
            found += _stages(module, written)
            written += as_keys(module.out_keys)
    except NotFusableError:
        return None
    draws = sum(isinstance(stage, stages.CategoricalDraw | stages.GaussianDraw) for stage in found)
    # Fusing is for networks. With several samplers, the last may set the interaction type of the others.
    if draws > 1 or not found or not isinstance(found[0], stages.Network):
        return None
    return _StagedPolicy(found, written)


class _StagedPolicy:
    def __init__(self, steps: Sequence[Stage], out_keys: Sequence[Key]) -> None:
        self._stages = steps
        self._out_keys = [key for key in dict.fromkeys(out_keys) if key != "_"]

    def __call__(self, record: Record, /) -> Record:
        record = record.copy()
        for stage in self._stages:
            stage(record)
        return {key: record[key] for key in self._out_keys}


def _require(condition: Any) -> None:
    if not condition:
        raise NotFusableError("it is not one of the usual policies")


def _leaves(module: Any) -> Iterator[Any]:
    _require(isinstance(module, TensorDictModuleBase) and not is_intercepted(module))
    if type(module) not in _SEQUENCES:
        _require(type(module) in (*_WRAPPERS, *_SAMPLERS, qvalue.QValueModule))
        yield module
        return
    parts: Any = module.module
    children: list[Any] = list(parts.values() if isinstance(parts, nn.ModuleDict) else parts)
    _require(module.inplace in (None, True) and not module.partial_tolerant)
    for child in children:
        yield from _leaves(child)
    _require(set(module.out_keys) == {key for child in children for key in child.out_keys})


def _stages(module: Any, written: list[Key]) -> list[Stage]:
    if type(module) in _WRAPPERS:
        _require(module.inplace is True and module.method is None and not module.method_kwargs)
        return _wrapped(module.module, as_keys(module.in_keys), as_keys(module.out_keys))
    if type(module) in _SAMPLERS:
        return [_draw(module, written)]
    actions = None if module.spec is None else module.spec[module.action_key].n
    one_hot = np.int64 if module.action_space == "one_hot" else None
    return [stages.Greedy(module.action_value_key, module.action_mask_key, one_hot, actions, module.out_keys)]


def _wrapped(network: Any, in_keys: list[Key], out_keys: list[Key]) -> list[Stage]:
    """A network, a `NormalParamExtractor`, or an `nn.Sequential` of the one and then the other."""
    _require(len(in_keys) == 1 or (in_keys and type(network) is MLP))
    if len(out_keys) == 1:
        return [stages.Network(FusedMLP(network), in_keys, out_keys[0])]
    _require(len(out_keys) == 2)
    if type(network) is not nn.Sequential:
        return [_normal_parameters(network, in_keys[0], out_keys)]
    _require(len(network) > 1 and not is_intercepted(network))
    *body, extractor = network
    fused = FusedMLP(body[0] if len(body) == 1 else nn.Sequential(*body))
    return [stages.Network(fused, in_keys, out_keys[0]), _normal_parameters(extractor, out_keys[0], out_keys)]


def _normal_parameters(extractor: Any, in_key: Key, out_keys: list[Key]) -> Stage:
    _require(type(extractor) is NormalParamExtractor and not is_intercepted(extractor))
    mapping = extractor.scale_mapping
    _require(type(mapping) is biased_softplus and not is_intercepted(mapping))
    loc_key, scale_key = out_keys
    bias, offset, least = float(mapping.bias), float(mapping.min_val), float(extractor.scale_lb)
    return stages.NormalParameters(in_key, loc_key, scale_key, bias, offset, least)


def _draw(sampler: Any, written: list[Key]) -> Stage:
    family, options = sampler.distribution_class, dict(sampler.distribution_kwargs)
    _require(family in _ONE_HOT_DTYPES or family in (gaussian.IndependentNormal, gaussian.TanhNormal))
    _require(sampler.num_samples is None and len(sampler.dist_sample_keys) == 1)
    # No public attribute tells of a sampler's own generator. Should these names go, nothing is fused.
    _require(all(getattr(sampler, name, True) is None for name in ("_generator", "_generator_key")))
    action_key = as_key(sampler.dist_sample_keys[0])
    _require(action_key not in written)  # A sequence would then keep that action and draw none.
    log_prob_key = as_key(sampler.log_prob_key) if sampler.return_log_prob else None
    names = [name if isinstance(name, str) else name[-1] for name in sampler.dist_keys]
    keys = dict(zip(names, as_keys(sampler.in_keys), strict=True))
    mode = interaction_type() or sampler.default_interaction_type
    is_random = mode is InteractionType.RANDOM
    has_mode = family is not gaussian.TanhNormal
    _require(
        is_random or mode is InteractionType.DETERMINISTIC or (mode is InteractionType.MODE and has_mode)
    )

    if family in _ONE_HOT_DTYPES:
        logits_key, mask_key = keys.pop("logits", None), keys.pop("mask", None)
        _require(logits_key in written and not keys and not options)
        _require(
            issubclass(family, categorical.IndexCategorical)
            if mask_key
            else family is not categorical.MaskedCategorical
        )
        assert logits_key is not None
        one_hot = _ONE_HOT_DTYPES[family]
        return stages.CategoricalDraw(logits_key, mask_key, one_hot, action_key, log_prob_key, is_random)

    _require(keys.keys() == {"loc", "scale"} and all(key in written for key in keys.values()))
    bounds = None
    if family is gaussian.TanhNormal:
        bounds = _centre_and_radius(options.pop("low", -1.0), options.pop("high", 1.0))
    _require(all(value in _PLAIN_OPTIONS.get(name, ()) for name, value in options.items()))
    return stages.GaussianDraw(keys["loc"], keys["scale"], bounds, action_key, log_prob_key, is_random)


def _centre_and_radius(low: Any, high: Any) -> np.ndarray:
    """As float32 [2, n or 1], rounded as `TanhNormal` rounds them."""
    if not (isinstance(low, int | float) and isinstance(high, int | float)):
        low, high = (torch.as_tensor(bound, dtype=torch.float32, device="cpu") for bound in (low, high))
        low, high = ((without_repeats(b) if b.ndim > 1 else b.detach()).numpy() for b in (low, high))
        _require(low.ndim < 2 and high.ndim < 2)
    radius = (high - low) / 2
    bounds = np.array([low + radius, radius], np.float32).reshape(2, -1)
    _require(np.isfinite(bounds).all() and (bounds[1] > 0).all())
    return bounds
