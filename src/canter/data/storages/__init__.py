"""Where a buffer keeps its rows."""
