"""From one step to the start of the following one."""

import functools
from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from tensordict.utils import is_non_tensor

from canter.core.record import as_keys, key_parts

# Keys as a tree: a name leads to the tree of a group, or to None for the whole entry.
_Tree = dict[str, Any]
_NO_KEYS: _Tree = {}


def step_mdp(
    tensordict: TensorDictBase,
    next_tensordict: TensorDictBase | None = None,
    keep_other: bool = True,
    exclude_reward: bool = True,
    exclude_done: bool = False,
    exclude_action: bool = True,
    reward_keys: Any = "reward",
    done_keys: Any = "done",
    action_keys: Any = "action",
) -> TensorDictBase:
    """What `tensordict["next"]` holds, as the start of the following step. Tensors are shared, groups are not.

    Args:
        tensordict: a step, as `env.step` returns it.
        next_tensordict: if given, it is updated with the result and returned.
        keep_other: also keep the entries that have no counterpart under `next`.
        exclude_reward: leave out `reward_keys`.
        exclude_done: leave out `done_keys`.
        exclude_action: leave out `action_keys`.
        reward_keys: one key or a list, nested or not.
        done_keys: one key or a list, nested or not.
        action_keys: one key or a list, nested or not.
    """
    try:
        following = tensordict["next"]
    except KeyError:
        raise KeyError("step_mdp needs a step with 'next' in it, as env.step returns.") from None
    dropped, actions = _key_trees(
        (exclude_reward, exclude_done, exclude_action),
        frozenset(reward_keys) if type(reward_keys) is list else reward_keys,
        frozenset(done_keys) if type(done_keys) is list else done_keys,
        frozenset(action_keys) if type(action_keys) is list else action_keys,
    )
    result = following.copy()  # Unlike a new TensorDict, a copy checks no shapes.
    _complete(result, tensordict, dropped, None if keep_other else actions)
    return result if next_tensordict is None else next_tensordict.update(result)


@functools.lru_cache(maxsize=256)
def _key_trees(excluded: tuple[bool, bool, bool], *groups: Any) -> tuple[_Tree, _Tree]:
    """The keys to drop, and the action keys to keep."""
    dropped: _Tree = {"next": None}
    actions: _Tree = {}
    for exclude, keys, kept in zip(excluded, groups, ({}, {}, actions), strict=True):
        for key in as_keys(keys):
            *path, name = key_parts(key)
            node = dropped if exclude else kept
            for part in path:
                node = node.setdefault(part, {})
                if node is None:
                    break
            else:
                node[name] = None
    return dropped, actions


def _complete(result: Any, old: Any, dropped: _Tree, kept: _Tree | None) -> None:
    """Give `result` what it lacks of `old`, and take out `dropped`. Of `old`, only `kept` counts, if given."""
    if type(result) is not TensorDict and isinstance(result, LazyStackedTensorDict):
        # Its members may differ in keys and shapes.
        for index, member in enumerate(result.tensordicts):
            part = None if old is None else old[(*[slice(None)] * result.stack_dim, index)]
            _complete(member, part, dropped, kept)
        return
    later = dict(result.items())
    earlier = _NO_KEYS if old is None or kept == _NO_KEYS else dict(old.items())
    for name, value in later.items():
        if (inner := dropped.get(name, _NO_KEYS)) is None:
            del result[name]
        elif type(value) is not torch.Tensor and _is_group(value):
            before = earlier.get(name)
            before = before if before is not None and _is_group(before) else None
            if inner or before is not None:
                _complete(value, before, inner, kept and kept.get(name, _NO_KEYS))
    for name in earlier if kept is None else kept:
        if name not in later and name in earlier and (inner := dropped.get(name, _NO_KEYS)) is not None:
            value = earlier[name]
            if type(value) is not torch.Tensor and _is_group(value):
                _complete(value := value.empty(), earlier[name], inner, kept and kept[name])
                if value.is_empty():
                    continue
            result.set(name, value)


def _is_group(value: Any) -> bool:
    return type(value) is TensorDict or (isinstance(value, TensorDictBase) and not is_non_tensor(value))
