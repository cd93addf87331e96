"""Where machine code is kept from one process to the next."""

import os
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("CANTER_CACHE") or platformdirs.user_cache_dir("canter"))
