"""What is public stays. After adding to it, run `python -m tests.test_public_surface` and read the difference.

A callable has one line with the order of its positional arguments, and one for each default and each keyword.
Arguments that pass through `**options` are listed as its own. A `**` is left where canter does not name them.
"""

import argparse
import difflib
import enum
import importlib
import inspect
import typing
from pathlib import Path
from unittest import mock

LISTING = Path(__file__).with_name("public_surface.txt")
PACKAGES = ["canter", *(f"canter.{name}" for name in ("envs", "data", "collectors", "modules", "objectives"))]
PACKAGES += ["canter.objectives.value", "canter.objectives.value.functional", "canter.search"]
PACKAGES += ["canter.training", "canter.algorithms"]
# The classes whose further keywords go elsewhere than to their base class.
FORWARDED = {
    "DMControlEnv": ("canter.envs.adapters.dm_control", "make_dm_control"),
    "MultiAgentMLP": ("canter.modules", "MLP"),
}
# These have a `**`, but do not hand it to their base class.
NOT_FORWARDED = {
    "Composite",
    "EnvCreator",
    "GymEnv",
    "OpenSpielGame",
    "ProbabilisticActor",
    "TensorDictPrimer",
}
REFUSED = {"PrioritizedReplayBuffer": {"sampler"}, "TensorDictPrioritizedReplayBuffer": {"sampler"}}
# A run makes these and hands them to its algorithm, so their arguments are not public.
HANDED = {"Dataset", "Envs", "Prompts", "SelfPlay", "Team"}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith("canter.")


def spelled(value):
    """The same in every process, and wherever a class or a function is defined."""
    if isinstance(value, enum.Enum):
        return value.name
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return repr(value)


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [each for each in found if each.name not in ("self", "cls")]


def receivers(kind):
    """The parameters of each function that the further keywords of `kind(...)` go on to, in turn."""
    if kind.__name__ in FORWARDED:
        module, name = FORWARDED[kind.__name__]
        found = parameters(getattr(importlib.import_module(module), name))
        return [[each for each in found if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD)]]
    if kind.__name__ in NOT_FORWARDED:
        return []
    inits = [vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base)]
    return [parameters(init) for init in inits[1:] if is_ours(init)]


def arguments(path, function, further=(), refused=()):
    found = parameters(function)
    for receiver in further:
        if not (found and found[-1].kind is found[-1].VAR_KEYWORD):
            break
        taken = {*refused, *(each.name for each in found[:-1])}
        found[-1:] = [
            each if each.kind is each.VAR_KEYWORD else each.replace(kind=each.KEYWORD_ONLY)
            for each in receiver
            if each.name not in taken and each.kind not in (each.POSITIONAL_ONLY, each.VAR_POSITIONAL)
        ]
    stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    placed = [stars.get(each.kind, each.name) for each in found if each.kind is not each.KEYWORD_ONLY]
    yield f"{path}({', '.join(placed)})"
    for each in sorted(found, key=lambda each: each.name):
        if each.default is not each.empty:
            yield f"{path}: {each.name}={spelled(each.default)}"
        elif each.kind is each.KEYWORD_ONLY:
            yield f"{path}: {each.name}"


def members(path, kind):
    for name in sorted({name for base in kind.__mro__ if is_ours(base) for name in vars(base)}):
        if name.startswith("_") or (issubclass(kind, tuple) and name in ("count", "index")):
            continue
        member = getattr(kind, name)
        if inspect.isroutine(member):
            yield from arguments(f"{path}.{name}", member)
        elif name == "default_value_estimator":
            yield f"{path}.{name}={spelled(member)}"
        else:
            yield f"{path}.{name}"
        if name == "default_keys":  # The keywords of `set_keys`.
            yield from (f"{path}.{name}: {key}={value!r}" for key, value in sorted(member.items()))


def library():
    for package in map(importlib.import_module, PACKAGES):
        for name in sorted(package.__all__):
            thing, path = getattr(package, name), f"{package.__name__}.{name}"
            if inspect.isroutine(thing):
                yield from arguments(path, thing)
            elif path.startswith("canter.algorithms.") and name.endswith("Settings"):
                yield path  # Their fields are listed as flags.
            elif inspect.isclass(thing) and is_ours(thing):
                if is_ours(thing.__init__) and name not in HANDED:
                    yield from arguments(path, thing.__init__, receivers(thing), REFUSED.get(name, ()))
                else:
                    yield path
                yield from members(path, thing)
            else:
                yield path


def flags(parser):
    """The positional arguments in their order, and then the flags in none that matters."""
    for action in sorted(parser._actions, key=lambda action: action.option_strings):
        if isinstance(action, argparse._SubParsersAction):
            for _, command in sorted(action.choices.items()):
                yield from flags(command)
        elif action.dest != "help":
            words = [parser.prog, " ".join(action.option_strings) or action.metavar]
            words += [f"nargs={action.nargs}"] * (action.nargs is not None)
            if action.option_strings and action.default is not argparse.SUPPRESS:
                words.append("required" if action.required else f"default={action.default!r}")
            words += [f"of {'|'.join(action.choices)}"] if action.choices else []
            yield " ".join(words)


def commands():
    from canter.cli.parser import parse

    add = argparse.ArgumentParser.add_subparsers
    with mock.patch.object(
        argparse.ArgumentParser, "add_subparsers", autospec=True, side_effect=add
    ) as added:
        parse(["list"])
    return flags(added.call_args.args[0])


def settings():
    """They are the further flags of `canter train`, and the further keywords of `canter.train`."""
    from canter.algorithms import _BUILT_IN
    from canter.core.options import flag, options_of
    from canter.runs.catalogue import algorithm_class

    for algorithm in _BUILT_IN:
        for name, option in sorted(options_of(algorithm_class(algorithm).Settings).items()):
            line = f"canter train {algorithm} {flag(name)} default={option.default!r}"
            is_choice = typing.get_origin(option.type) is typing.Literal
            yield f"{line} of {'|'.join(typing.get_args(option.type))}" if is_choice else line


def surface():
    return [*library(), *commands(), *settings()]


def test_the_public_surface_is_the_listed_one():
    listed = LISTING.read_text("utf-8").splitlines()
    changes = list(difflib.unified_diff(listed, surface(), "listed", "found", n=0, lineterm=""))
    assert not changes, "\n".join(changes)


if __name__ == "__main__":
    LISTING.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
