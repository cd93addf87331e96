"""Each module here has a list `GROUPS`, and is measured in a process of its own.

A module may also have `LAUNCHER`, a list of words to put before that process's command. Importing a module must
start nothing.
"""

import pkgutil


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]
