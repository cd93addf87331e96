"""The names under which losses and estimators find their inputs."""

from types import SimpleNamespace
from typing import Any, ClassVar, Self

from torch import nn

from canter.core.errors import UsageError, suggest
from canter.core.record import Key, as_key

# These three are read under "next".
TRANSITION_KEYS: dict[str, Key] = {"reward": "reward", "done": "done", "terminated": "terminated"}
# A collector that splits trajectories marks the steps that are not padding here.
MASK_KEY = ("collector", "mask")


class KeyedModule(nn.Module):
    """A module that finds each of its inputs under the key that `tensor_keys` gives for it."""

    default_keys: ClassVar[dict[str, Key]]

    def __init__(self) -> None:
        super().__init__()
        self.tensor_keys = SimpleNamespace(**self.default_keys)

    def set_keys(self, **keys: Any) -> Self:
        """Rename entries, as in `set_keys(action=("agents", "action"))`. None restores the default."""
        for name in keys:
            if name not in self.default_keys:
                raise UsageError(
                    f"{type(self).__name__} has no key called {name!r}, only {', '.join(self.default_keys)}."
                    + suggest(name, self.default_keys)
                )
        for name, key in keys.items():
            setattr(self.tensor_keys, name, self.default_keys[name] if key is None else _spelled(key))
        return self


def _spelled(key: Any) -> Key | list[Key]:
    return [as_key(each) for each in key] if isinstance(key, list) else as_key(key)
