"""Runs networks on a batch without writing to it, and computes what they share once."""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.core.errors import UsageError
from canter.core.record import Key, key_parts, next_key, sibling_key
from canter.modules import set_recurrent_mode
from canter.objectives.stages import stages, state_keys


class _Result(NamedTuple):
    """What `stage` wrote, and the results of the stages that have been run on that in turn."""

    stage: Any
    data: TensorDictBase
    has_gradients: bool
    later: list["_Result"]


class Step:
    """One side of a batch of transitions: what was observed, or what followed.

    It keeps each stage's output, so networks that start with the same modules run those once.
    Recurrent stages take the batch's last dimension for time.
    """

    def __init__(self, data: TensorDictBase, previous: "Step | None" = None) -> None:
        self.data = data
        self.previous = previous
        self._results: list[_Result] = []

    def run(
        self, chain: list[Any], given: dict[Key, Tensor] | None = None, frozen: nn.Module | bool = False
    ) -> TensorDictBase:
        """The entries after the stages of `chain`, with those `given` in place of the batch's.

        No gradient reaches the weights of the module `frozen`, or any weights if it is true.
        """
        given = given or {}
        held = None if isinstance(frozen, bool) else {id(weight) for weight in frozen.parameters()}
        data, results, depth = self.data, self._results, 0
        for stage in chain:
            if given and any(key in given for key in stage.in_keys):
                break
            if held is not None and not all(id(weight) in held for weight in stage.parameters()):
                break
            depth += 1
            result = self._result(results, chain[:depth], data)
            data, results = result.data, result.later
        if depth and frozen is not False:
            data = data.detach()
        if depth == len(chain) and not given:
            return data
        data = data.copy()
        for key, value in given.items():
            data.set(key, value)
        for i in range(depth, len(chain)):
            weights = {} if frozen is False else _detached(chain[i], held)
            data = self._call(chain[: i + 1], data, weights)
        return data

    def output(
        self, network: Any, key: Key, given: dict[Key, Tensor] | None = None, frozen: nn.Module | bool = False
    ) -> Tensor:
        """What `network` writes under `key`."""
        if key not in network.out_keys:
            raise UsageError(
                f"{type(network).__name__} writes {list(network.out_keys)}, but {key!r} is wanted of it. "
                "Change its out_keys, or name its key with set_keys."
            )
        return self.run(stages(network), given, frozen).get(key)

    def action(self, actor: Any, key: Key) -> Tensor:
        """What `actor` does when it does not explore."""
        with set_interaction_type(InteractionType.DETERMINISTIC):
            return self.output(actor, key)

    def distribution(self, actor: Any) -> Distribution:
        *body, sampler = stages(actor)
        if not hasattr(sampler, "get_dist"):
            raise UsageError(
                f"This loss needs an actor that ends in a distribution, not in a {type(sampler).__name__}. "
                "Use a ProbabilisticActor."
            )
        return sampler.get_dist(self.run(body).copy())

    def repeated(self, times: int) -> "Step":
        """This step with a new first dimension of size `times`."""
        previous = None if self.previous is None else self.previous.repeated(times)
        step = Step(self.data.expand(times, *self.data.shape), previous)
        step._results = _repeated(self._results, times)
        return step

    def _result(self, results: list[_Result], chain: list[Any], data: TensorDictBase) -> _Result:
        wants_gradients = torch.is_grad_enabled()
        for result in results:
            if result.stage is chain[-1] and (result.has_gradients or not wants_gradients):
                return result
        results.append(_Result(chain[-1], self._call(chain, data.copy(), {}), wants_gradients, []))
        return results[-1]

    def _call(self, chain: list[Any], data: TensorDictBase, weights: dict[str, Tensor]) -> TensorDictBase:
        stage = chain[-1]
        if not (states := state_keys(stage)):
            return _call_with(stage, weights, data)
        if self.previous is None:
            _mark_breaks(data, stage, states)
        else:
            self._carry_state(self.previous, chain, states, data)
        with set_recurrent_mode(self.previous is None):
            return _call_with(stage, weights, data)

    @staticmethod
    def _carry_state(previous: "Step", chain: list[Any], states: list[Key], data: TensorDictBase) -> None:
        """Give each next observation the state that this very network had after the one before it.

        Running over the next observations as a sequence would forget each episode's first one.
        """
        if previous.data.get("steps_to_next_obs", None) is not None:
            return  # They lie several steps on, where only the stored state fits.
        before = previous.run(chain)
        for key in states:
            data.set(key, before.get(next_key(key)))
        if (is_init := _is_init_key(chain[-1])) is not None:
            data.set(is_init, torch.zeros_like(before.get(is_init)))


def steps_of(batch: TensorDictBase) -> tuple[Step, Step]:
    """The two sides of a batch of transitions."""
    now = Step(batch)
    return now, Step(read(batch, "next"), now)


def read(batch: TensorDictBase, key: Key) -> Any:
    value = batch.get(key, None)
    if value is None:
        raise KeyError(
            f"The batch has no entry {key!r}; it has {list(batch.keys(True, True))}. "
            "If it goes by another name, say so with set_keys."
        )
    return value


def _call_with(stage: nn.Module, weights: dict[str, Tensor], data: TensorDictBase) -> TensorDictBase:
    return torch.func.functional_call(stage, weights, (data,)) if weights else stage(data)


def _mark_breaks(data: TensorDictBase, stage: Any, states: list[Key]) -> None:
    """A flat batch may be a trajectory, slices or shuffled steps. The stored states show which rows go on."""
    state, after = data.get(states[0], None), data.get(next_key(states[0]), None)
    is_init = _is_init_key(stage)
    if data.ndim != 1 or state is None or after is None or is_init is None:
        return
    key = next_key(sibling_key(is_init, "done"))
    breaks = (state.roll(-1, 0) != after).flatten(1).any(1)
    done = data.get(key, None)
    data.set(key, breaks[:, None] if done is None else done | breaks.reshape((-1,) + (1,) * (done.ndim - 1)))


def _is_init_key(stage: Any) -> Key | None:
    return next((key for key in stage.in_keys if key_parts(key)[-1] == "is_init"), None)


def _detached(stage: nn.Module, held: set[int] | None) -> dict[str, Tensor]:
    weights = stage.named_parameters()
    return {name: weight.detach() for name, weight in weights if held is None or id(weight) in held}


def _repeated(results: list[_Result], times: int) -> list[_Result]:
    return [
        _Result(stage, data.expand(times, *data.shape), has_gradients, _repeated(later, times))
        for stage, data, has_gradients, later in results
    ]
