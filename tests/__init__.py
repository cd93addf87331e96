"""A package, so that one of this name that a dependency installs does not hide it."""
