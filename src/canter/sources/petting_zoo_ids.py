"""From what a user calls a PettingZoo env to its id in the registry."""

import importlib.util
import re
import warnings
from typing import Any

from canter.core.errors import UsageError, import_extra, suggest

_SPELLING = re.compile(r"(?:pettingzoo[./])?(?:(?P<family>.+)[./])?(?P<name>.*?)(?:[-_]v(?P<version>\d+))?")


def registered_id(given: str) -> str:
    """The family and the version may be left out. A version that the packages no longer have means the newest."""
    pettingzoo, parts = _with_all_envs(), _SPELLING.fullmatch(given.strip())
    family, name, version = parts.groups() if parts else (None, given, None)
    families = (family, "mpe") if family == "mpe2" else (family,)
    specs = [
        spec
        for spec in pettingzoo.parallel_registry.values()
        if spec.name == name and (family is None or spec.namespace in families)
    ]
    if not specs:
        if any(spec.name == name for spec in pettingzoo.aec_registry.values()) and not any(
            spec.name == name for spec in pettingzoo.parallel_registry.values()
        ):
            raise UsageError(
                f"In {given} the agents take turns. mappo needs a parallel env, where all act at once."
            )
        hint = suggest(given, pettingzoo.parallel_registry)
        raise UsageError(
            f"PettingZoo has no env {given!r}.{hint} Name an env of your own as module:callable."
        )
    if len({spec.namespace for spec in specs}) > 1:
        raise UsageError(f"{given} could be any of {', '.join(spec.id for spec in specs)}. Name one in full.")
    spec = max(specs, key=lambda spec: (str(spec.version) == version, spec.version or 0))
    if version is not None and int(version) > (spec.version or 0):
        raise UsageError(f"There is no {given} here, only {spec.id}. Upgrade the package that has it.")
    if version not in (None, str(spec.version)):
        warnings.warn(f"The installed packages no longer have {given}, so {spec.id} is used.", stacklevel=2)
    return spec.id


def make_registered(env_id: str, /, **env_args: Any) -> Any:
    return _with_all_envs().make("parallel", env_id, **env_args)


def _with_all_envs() -> Any:
    pettingzoo = import_extra("pettingzoo", "multiagent")
    if importlib.util.find_spec("mpe2"):
        import_extra("mpe2", "multiagent")  # Which registers its envs.
    return pettingzoo
