"""Runs the `GROUPS` of the modules in `benchmarks/groups/`."""

import argparse
import importlib
import pkgutil

from benchmarks import groups


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(groups.__path__)]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="GROUP", help=f"any of {', '.join(names)}; default all")
    parser.add_argument("--only", default="", metavar="TEXT", help="time only the rows whose name holds TEXT")
    arguments = parser.parse_args()
    if unknown := set(arguments.modules) - set(names):
        parser.error(f"no group {', '.join(sorted(unknown))}; choose from {', '.join(names)}")
    for name in arguments.modules or names:
        for group in importlib.import_module(f"{groups.__name__}.{name}").GROUPS:
            group.run(arguments.only)


if __name__ == "__main__":
    main()
