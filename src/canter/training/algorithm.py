"""What the training loop asks of an algorithm, and what it saves of one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from canter.core import snapshot
from canter.core.errors import UsageError
from canter.training.experience.envs import Envs
from canter.training.networks.modes import act_and_learn_alike
from canter.training.settings.base import EnvSettings
from canter.training.settings.on_policy import ClipSettings


class Algorithm(ABC):
    """Subclass it, build the parts in `__init__`, and write `advance`. `canter train module:Class ENV` runs it.

    A checkpoint takes in the algorithm's attributes, also inside lists, tuples and dicts: modules, tensors,
    arrays, generators, numbers that have changed, and whatever has a `state_dict` and a `load_state_dict`.

    Attributes:
        Settings: the dataclass whose fields are its flags.
        Experience: what it learns from: `Envs`, `Dataset`, `Team`, `SelfPlay` or `Prompts`.
        actions: the kinds of actions that it can take: "discrete", "continuous" and "unbounded continuous".
            With "multi-part", an action of several parts comes as those, for `policy_head`, and not as one choice.
        settings: those of this run, with one backend and one device. Its `network` is the torso itself.
        experience: an instance of `Experience`. Its `interface` describes the spaces.
        actor: the network that `make_actor` made, which becomes the agent. For a team, `actors` lists them.
        updates: the updates so far, which each `Learner` adds to.
    """

    Settings: ClassVar[Any] = EnvSettings
    Experience: ClassVar[Any] = Envs
    actions: ClassVar[tuple[str, ...]] = ("discrete", "continuous", "unbounded continuous")
    actor: Any

    def __init__(self, settings: Any, experience: Any) -> None:
        self.settings, self.experience, self.updates = settings, experience, 0
        self._as_built: dict[str, Any] = {}

    @classmethod
    def make_actor(cls, settings: Any, interface: Any) -> nn.Module:
        """The untrained network that acts. `canter.load` calls this too, so it must need nothing else."""
        raise UsageError(f"{cls.__name__} needs a class method make_actor(settings, interface).")

    @abstractmethod
    def advance(self) -> Mapping[str, float]:
        """Take the next batch from `experience`, learn from it, and return the figures to log."""

    def schedule(self, kind: str) -> float:
        """1 if `kind` is "constant". If "linear", the share of the run that was left when the last batch began."""
        return 1 - self.experience._progress if kind == "linear" else 1.0

    def _begin(self) -> None:
        """Called once all is built. Ranks start from the first one's weights."""
        if not hasattr(self, "experience") or not (hasattr(self, "actor") or hasattr(self, "actors")):
            raise UsageError(
                f"{type(self).__name__}.__init__ must call super().__init__, and set self.actor."
            )
        if isinstance(self.settings, ClipSettings):
            act_and_learn_alike(getattr(self, "actors", None) or [self.actor])
        self._as_built = {name: value for name, value, _ in self._held() if isinstance(value, int | float)}
        if (ranks := self.experience._ranks).size > 1:
            from canter.training.learner import Learner

            if not any(isinstance(part, Learner) for _, part, _ in self._held()):
                raise UsageError(
                    f"Under torchrun, {type(self).__name__} needs a Learner, which averages gradients."
                )
            self._load_weights(
                ranks.led(lambda: {name: w.detach().cpu() for name, w in self._weights().items()})
            )

    def _held(self) -> Iterator[tuple[str, Any, tuple[Any, Any]]]:
        """The name and the value of all that it holds, and the container and key under which that lies."""

        def walk(prefix: str, owner: Any) -> Iterator[tuple[str, Any, tuple[Any, Any]]]:
            for key, value in list(owner.items() if isinstance(owner, dict) else enumerate(owner)):
                if f"{prefix}{key}" not in ("experience", "_as_built"):
                    yield f"{prefix}{key}", value, (owner, key)
                    if type(value) in (list, tuple, dict):
                        yield from walk(f"{prefix}{key}.", value)

        return walk("", vars(self))

    def _weights(self) -> dict[str, Tensor]:
        """Each tensor once, under the first name that reaches it. A target is named after its source."""
        from canter.objectives.base import LossModule

        tensors: dict[str, Any] = {}
        sources: dict[int, int] = {}
        for name, part, _ in self._held():
            if isinstance(part, Tensor):
                tensors[name] = part
            elif isinstance(part, nn.Module):
                tensors |= part.state_dict(prefix=f"{name}.", keep_vars=True)
                losses = (module for module in part.modules() if isinstance(module, LossModule))
                for pair in (pair for loss in losses for pair in loss._target_pairs()):
                    online, target = (map(id, module.state_dict(keep_vars=True).values()) for module in pair)
                    sources |= dict(zip(target, online, strict=True))
        names: dict[int, str] = {}
        for name, tensor in tensors.items():
            names.setdefault(
                id(tensor), f"targets.{names[sources[id(tensor)]]}" if id(tensor) in sources else name
            )
        return {names[id(tensor)]: tensor for tensor in tensors.values() if isinstance(tensor, Tensor)}

    def _state(self) -> dict[str, Any]:
        parts, plain = {}, {}
        for name, value, _ in self._held():
            if hasattr(value, "load_state_dict") and not isinstance(value, nn.Module):
                parts[name] = value.state_dict()
            elif isinstance(value, np.ndarray | np.generic | np.random.Generator | torch.Generator) or (
                isinstance(value, int | float) and value != self._as_built.get(name)
            ):
                plain[name] = snapshot.freeze(value)
        return {
            "networks": {name: weight.detach() for name, weight in self._weights().items()},
            "normalizers": {name: moments.state_dict() for name, moments in self.experience._moments.items()},
            "experience": self.experience._state(),
            "parts": parts,
            "attributes": plain,
        }

    def _restore(self, state: dict[str, Any]) -> None:
        self._start_from(state, resuming=True)
        self.experience._restore(state["experience"])
        places = {name: (value, *place) for name, value, place in self._held()}
        for name, saved in state["parts"].items():
            places[name][0].load_state_dict(saved)
        for name, frozen in state["attributes"].items():
            value, owner, key = places.get(name) or (None, vars(self), name)
            if not isinstance(owner, tuple):
                owner[key] = snapshot.thaw(frozen, value)

    def _start_from(self, state: dict[str, Any], resuming: bool = False) -> None:
        """Take only what was learned. What a loss holds beside the networks, such as α, may be on one side alone."""
        ours, theirs = self._weights(), state["networks"]
        for name in sorted(ours.keys() | theirs.keys()):
            shapes = [list(side[name].shape) if name in side else "missing" for side in (theirs, ours)]
            is_optional = name.startswith("loss") or not isinstance(
                ours.get(name, nn.Parameter()), nn.Parameter
            )
            if shapes[0] != shapes[1] and not (is_optional and "missing" in shapes):
                raise UsageError(
                    f"The saved networks do not fit: {name} is {shapes[0]} there and {shapes[1]} here. "
                    "Use the same kind of algorithm, env and --hidden as the saved run."
                )
        # A loss's constants, such as a fixed α, come from the settings of the new run.
        constants = {name for name, w in ours.items() if name.startswith("loss") and not w.requires_grad}
        self._load_weights({name: w for name, w in theirs.items() if resuming or name not in constants})
        moments, saved = self.experience._moments, state["normalizers"]
        if any(name.startswith("observation") for name in moments.keys() ^ saved.keys()):
            raise UsageError(
                "The saved networks do not fit: set --normalize-observations as in the saved run, "
                "and use the same kind of env."
            )
        for name in moments.keys() & saved.keys():
            moments[name].load_state_dict(saved[name])

    @torch.no_grad()
    def _load_weights(self, saved: Mapping[str, Tensor]) -> None:
        for name, weight in self._weights().items():
            if name in saved:
                weight.copy_(saved[name])
