"""Brings a checkpoint of an earlier format to the present one. `docs/runs.md` describes both."""

import re
from typing import Any

import torch

CHECKPOINT_FORMAT = 2

_RENAMED = {
    r"^actor_(\d+)\.": r"actors.\1.",
    r"^policy\.": "actor.",
    r"^model\.": "actor.model.",
    r"^(log_alpha\w*)\.0$": r"loss.base.\1",
    r"^targets\.(torso|head)\.": r"targets.actor.\1.",
}
_UNUSED_BUFFER_PARTS: dict[str, Any] = {"transforms": [], "prefetched": []}


def migrated(checkpoint: dict[str, Any]) -> dict[str, Any]:
    old = checkpoint["algorithm"]
    if "task" not in old:
        return checkpoint
    networks, parts = old["networks"], old["parts"]
    moments = {name: part["state"] for name, part in parts.items() if "optimizer" in name}
    if "critic_optimizer" in moments:
        networks = _with_ensemble(networks, moments["critic_optimizer"])
        moments["optimizer"] = moments.pop("critic_optimizer")
    elif "optimizer_0" in moments:
        networks = {re.sub(r"^critic_", "critics.", name): weight for name, weight in networks.items()}
    elif next(iter(networks)).startswith("model."):
        networks = {name.replace("/", "."): weight for name, weight in networks.items()}
    for pattern, new in _RENAMED.items():
        networks = {re.sub(pattern, new, name): weight for name, weight in networks.items()}

    new_parts: dict[str, Any] = {}
    for name, state in moments.items():
        group, _, index = name.partition("optimizer")
        learner = new_parts.setdefault(
            f"learners.{index[1:]}" if index else "learner", {"count": old["updates"], "moments": {}}
        )
        learner["moments"][group[:-1] or "main"] = state
    experience = _experience(old) | {name: old[name] for name in ("seconds",) if name in old}
    if "buffer" in old:
        experience["buffer"] = old["buffer"] | _UNUSED_BUFFER_PARTS
    if replay := parts.get("replay"):
        new_parts["replay"] = {"buffer": replay["buffer"] | _UNUSED_BUFFER_PARTS, "given": old["updates"]}
        experience["restarts"] = replay["restarts"]
    if "noise" in old and experience["collector"]["step"]:
        experience["collector"]["step"].append([["noise"], torch.tensor(old["noise"])])
    state = {"networks": networks, "normalizers": old.get("normalizers", {}), "experience": experience}
    state |= {"parts": new_parts, "attributes": {"updates": ["scalar", old["updates"]]}}
    others = [
        {"experience": _experience(rank), "streams": rank["streams"]}
        for rank in checkpoint.get("other_ranks", [])
    ]
    return checkpoint | {"algorithm": state, "other_ranks": others}


def _experience(old: dict[str, Any]) -> dict[str, Any]:
    state = {"frames": old.get("updates"), "rng": old["rng"], "restarts": 0} | old["task"]
    if "episodes" in state:
        state["sums"] = [sums for sums in (state.pop("episodes"), state.pop("rewards")) if sums]
    return state


def _with_ensemble(networks: dict[str, Any], moments: dict[int, Any]) -> dict[str, Any]:
    """`networks` with its separate critics and their targets as ensembles. Adam's `moments` are changed to match."""
    layers = [name.removeprefix("critic_0.") for name in networks if name.startswith("critic_0.")]
    count = sum(name.startswith("critic_") for name in networks) // max(len(layers), 1)
    result = {name: weight for name, weight in networks.items() if "critic_" not in name[:16]}
    if count <= 1:
        member = (
            "members.0." + "module.1." * any(name.startswith("actor.torso.") for name in networks) + "module"
        )
        return {name.replace("critic_0", f"critics.ensemble.{member}", 1): w for name, w in networks.items()}
    order = [*range(0, len(layers), 2), *range(1, len(layers), 2)]  # All weights, and then all biases.
    for side in ("", "targets."):
        for place in order:
            name = f"{side}critics.ensemble.{'biases' if place % 2 else 'weights'}.{place // 2}"
            result[name] = _stacked(
                [networks[f"{side}critic_{member}.{layers[place]}"] for member in range(count)]
            )
    if moments:  # They lie in the order of the weights: the torso's, the critics', and IQL's value network's.
        after = sum(name.startswith("value.") for name in networks)
        first = max(moments) + 1 - after - count * len(layers)
        rest = [moments.pop(index) for index in sorted(moments) if index >= first]
        for index, place in enumerate(order, first):
            members = rest[place : count * len(layers) : len(layers)]
            moments[index] = members[0] | {
                key: _stacked([m[key] for m in members]) for key in ("exp_avg", "exp_avg_sq")
            }
        moments.update(enumerate(rest[count * len(layers) :], first + len(layers)))
    return result


def _stacked(tensors: list[torch.Tensor]) -> torch.Tensor:
    """As `StackedEnsemble` holds the weights or the biases of `nn.Linear` layers."""
    return torch.stack([tensor.T if tensor.ndim == 2 else tensor[None] for tensor in tensors])
