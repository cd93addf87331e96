"""The `canter` command."""

from canter.cli.entry import main

__all__ = ["main"]
