"""What is public stays. After adding to it, run `python -m tests.test_public_surface` and read the difference."""

import importlib
import inspect
from pathlib import Path

LISTING = Path(__file__).with_name("public_surface.txt")
PACKAGES = ["canter", *(f"canter.{name}" for name in ("envs", "data", "collectors", "modules", "objectives"))]
PACKAGES += ["canter.objectives.value", "canter.objectives.value.functional", "canter.search"]


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("canter.")


def arguments(function):
    """Those that have no position come after a star, in no order that matters."""
    found = [
        each for each in inspect.signature(function).parameters.values() if each.name not in ("self", "cls")
    ]
    named = sorted(each.name for each in found if each.kind is each.KEYWORD_ONLY)
    placed = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
    return f"({', '.join(placed + ['*'] * bool(named) + named)})"


def members(kind):
    for name in sorted({name for base in kind.__mro__ if is_ours(base) for name in vars(base)}):
        if not name.startswith("_") and not (issubclass(kind, tuple) and name in ("count", "index")):
            member = getattr(kind, name)
            yield f".{name}{arguments(member) if inspect.isroutine(member) else ''}"


def surface():
    from canter.core.options import flag, options_of
    from canter.runs.catalogue import ALGORITHMS, algorithm_class

    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__):
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isroutine(thing):
                yield path + arguments(thing)
            elif inspect.isclass(thing) and is_ours(thing):
                yield " ".join(
                    [path + (arguments(thing.__init__) if is_ours(thing.__init__) else ""), *members(thing)]
                )
            else:
                yield path
    for name in ALGORITHMS:
        yield " ".join(
            [f"canter train {name}", *sorted(map(flag, options_of(algorithm_class(name).Settings)))]
        )


def test_the_public_surface_is_the_listed_one():
    assert list(surface()) == LISTING.read_text("utf-8").splitlines()


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
