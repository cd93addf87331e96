"""Runs networks on a batch without writing to it, and computes what they share once."""

from typing import Any, NamedTuple, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, TensorDictModule, set_interaction_type
from torch import Tensor, nn
from torch.distributions import Distribution

from canter.core.errors import UsageError
from canter.core.record import Key
from canter.modules import MLP, GRUModule, LSTMModule, set_recurrent_mode
from canter.modules.hooks import has_hooks
from canter.objectives.layers import Frozen, call, call_layers, is_plain_sequence
from canter.objectives.recurrence import carry_state, mark_breaks, state_keys
from canter.objectives.stages import stages

# What stages have written. It hides the batch's entries of the same names.
Written: TypeAlias = dict[Key, Any]


class _Result(NamedTuple):
    """All that is written once `stage` has run, and the results of the stages that have been run on that."""

    stage: Any
    written: Written
    has_gradients: bool
    later: list["_Result"]


class Step:
    """One side of a batch of transitions: what was observed, or what followed `previous`.

    It keeps each stage's output, so networks that start with the same modules run those once.
    Recurrent stages take the batch's last dimension for time.
    """

    def __init__(self, data: TensorDictBase, previous: "Step | None" = None) -> None:
        self.data = data
        self.previous = previous
        self._results: list[_Result] = []

    def run(
        self, chain: list[Any], given: Written | None = None, frozen: nn.Module | bool = False
    ) -> Written:
        """What the stages of `chain` write, with the entries `given` in place of the batch's.

        No gradient reaches the weights of the module `frozen`, or any weights if it is true.
        """
        held = frozen if isinstance(frozen, bool) else {id(weight) for weight in frozen.parameters()}
        written: Written = {}
        results, depth = self._results, 0
        for stage in chain:
            if given and any(key in given for key in stage.in_keys):
                break
            if isinstance(held, set) and not all(id(weight) in held for weight in stage.parameters()):
                break
            depth += 1
            _, written, _, results = self._result(results, chain[:depth], written)
        if held is not False:
            written = {key: value.detach() for key, value in written.items()}
        written = {**written, **given} if given else written
        for end in range(depth + 1, len(chain) + 1):
            written = self._call(chain[:end], written, held)
        return written

    def output(
        self, network: Any, key: Key, given: Written | None = None, frozen: nn.Module | bool = False
    ) -> Tensor:
        """What `network`, or a list of its stages, writes under `key`."""
        chain = network if isinstance(network, list) else stages(network)
        written = self.run(chain, given, frozen)
        if key not in written:
            raise UsageError(
                f"The network writes {list(written)}, but {key!r} is wanted of it. "
                "Change its out_keys, or name its key with set_keys."
            )
        return written[key]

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
        return sampler.get_dist(self._as_tensordict(self.run(body)))

    def joined(self, keys: list[Key], written: Written) -> Tensor:
        """The entries `keys`, side by side."""
        inputs = [written[key] if key in written else read(self.data, key) for key in keys]
        return inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)

    def repeated(self, times: int) -> "Step":
        """This step with a new first dimension of size `times`."""
        previous = None if self.previous is None else self.previous.repeated(times)
        step = Step(self.data.expand(times, *self.data.shape), previous)
        step._results = _repeated(self._results, times)
        return step

    def _result(self, results: list[_Result], chain: list[Any], written: Written) -> _Result:
        wants_gradients = torch.is_grad_enabled()
        for result in results:
            if result.stage is chain[-1] and (result.has_gradients or not wants_gradients):
                return result
        results.append(_Result(chain[-1], self._call(chain, written, False), wants_gradients, []))
        return results[-1]

    def _call(self, chain: list[Any], written: Written, frozen: Frozen) -> Written:
        """`written`, and what the last stage of `chain` adds to it."""
        stage = chain[-1]
        if _only_wraps_layers(stage):
            outputs = call_layers(stage.module, self.joined(stage.in_keys, written), frozen)
            if isinstance(outputs, dict | TensorDictBase):
                return {**written, **{key: outputs[key] for key in stage.out_keys}}
            outputs = outputs if isinstance(outputs, tuple) else (outputs,)
            return {**written, **dict(zip(stage.out_keys, outputs, strict=False))}
        data = self._as_tensordict(written)
        data = self._call_recurrent(chain, data, frozen) if state_keys(stage) else call(stage, data, frozen)
        entries = {key: data.get(key, None) for key in stage.out_keys}
        return {**written, **{key: value for key, value in entries.items() if value is not None}}

    def _call_recurrent(self, chain: list[Any], data: TensorDictBase, frozen: Frozen) -> TensorDictBase:
        stage, previous = chain[-1], self.previous
        if hasattr(stage, "recurrent_mode") and not isinstance(stage, LSTMModule | GRUModule):
            raise UsageError(
                f"{type(stage).__module__}.{type(stage).__name__} would not be unrolled through time. "
                "Use canter.modules.LSTMModule or GRUModule, which load the same state_dict."
            )
        if previous is None:
            mark_breaks(data, chain, self.data)
        # After several steps at once, only the stored state fits the next observation.
        elif previous.data.get("steps_to_next_obs", None) is None:
            carry_state(data, stage, previous.run(chain), previous.data)
        with set_recurrent_mode(previous is None):
            return call(stage, data, frozen)

    def _as_tensordict(self, written: Written) -> TensorDictBase:
        data = self.data.copy()
        for key, value in written.items():
            data.set(key, value)
        return data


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


def _only_wraps_layers(stage: Any) -> bool:
    if type(stage).forward is not TensorDictModule.forward or stage.method is not None or has_hooks(stage):
        return False
    module = stage.module
    return is_plain_sequence(module) and (len(stage.in_keys) == 1 or type(module) is MLP)


def _repeated(results: list[_Result], times: int) -> list[_Result]:
    def expanded(written: Written) -> Written:
        return {key: value.expand(times, *value.shape) for key, value in written.items()}

    return [
        _Result(stage, expanded(written), has_gradients, _repeated(later, times))
        for stage, written, has_gradients, later in results
    ]
