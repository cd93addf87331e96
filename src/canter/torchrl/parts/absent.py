"""Names that scripts import for options which are off by default. They can be imported, and raise on use."""

from typing import Any, NoReturn

from canter.core.errors import UsageError

__all__ = [
    "Checkpoint",
    "CheckpointFormat",
    "D4RLExperienceReplay",
    "GlobalRNGState",
    "MinariExperienceReplay",
    "save_render_checkpoint",
]

_SAVE_YOURSELF = "Turn the script's checkpoints off, or save each part's state_dict() with torch.save."

CheckpointFormat = str


def _refuse(name: str, remedy: str) -> NoReturn:
    raise UsageError(f"canter does not have TorchRL's {name}. {remedy}")


def D4RLExperienceReplay(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("D4RLExperienceReplay", "The nearest is a Minari dataset, as in: canter train iql minari:DATASET")


def MinariExperienceReplay(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse("MinariExperienceReplay", "The nearest is: canter train iql minari:DATASET")


def save_render_checkpoint(path: Any, *args: Any, **kwargs: Any) -> None:
    """Without a path there is nothing to save."""
    if path:
        _refuse("save_render_checkpoint", _SAVE_YOURSELF)


class Checkpoint:
    """Scripts build one even if they never save."""

    def __init__(self, **components: Any) -> None:
        pass

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        _refuse(f"{type(self).__name__}.{name}", _SAVE_YOURSELF)


class GlobalRNGState(Checkpoint):
    pass
