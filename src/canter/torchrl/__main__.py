"""Starts Python again, with a `torchrl` on its path that is ours. Every process that it starts inherits that."""

import os
import subprocess
import sys
from pathlib import Path

_USAGE = (
    "usage: python -m canter.torchrl SCRIPT.py [ARGS...]\n\nRuns a program written for TorchRL on canter."
)


def _python_options(arguments: int) -> list[str]:
    """What stood before "-m canter.torchrl", which may be written as one word, or end a group as in "-um"."""
    words = sys.orig_argv[1:-arguments]
    words[-1] = words[-1].removesuffix("canter.torchrl")
    *options, last = filter(None, words)
    return options if last == "-m" else [*options, last.removesuffix("m")]


def main(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help"):
        print(_USAGE, file=sys.stdout if arguments else sys.stderr)
        return 0 if arguments else 2
    # Python puts this folder before all others.
    first = Path() if arguments[0].startswith("-") else Path(arguments[0]).resolve().parent
    if sys.flags.ignore_environment or (first / "torchrl" / "__init__.py").exists():
        cause = "Python's -E or -I" if sys.flags.ignore_environment else f"the package {first / 'torchrl'}"
        print(
            f"error: with {cause}, the program would import another torchrl. Run it without.", file=sys.stderr
        )
        return 2
    path = [str(Path(__file__).with_name("shim")), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(path)
    command = [sys.executable, *_python_options(len(arguments)), *arguments]
    if os.name == "nt":  # Where exec returns to the shell at once.
        return subprocess.call(command)
    os.execv(sys.executable, command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
