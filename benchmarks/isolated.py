"""Runs a command where it can reach nothing but itself: `python -m benchmarks.isolated COMMAND...`.

Whatever starts Ray in the tests and benchmarks goes through here. Even with its reports off, Ray asks cloud
metadata addresses where it runs, and its servers take work from whoever reaches them.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

_LOOPBACK_ONLY = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_SKIPS_THE_CLOUD_QUERY = "ray_bootstrap_config.yaml"


@functools.cache
def why_not() -> str | None:
    """What keeps this machine from isolating a command, if anything."""
    try:
        tried = subprocess.run([*_LOOPBACK_ONLY, "true"], capture_output=True, text=True)
    except OSError as error:
        return f"no network namespace can be made here: {error}"
    return f"no network namespace can be made here: {tried.stderr.strip()}" if tried.returncode else None


def require_isolation() -> None:
    """Raise unless this process was started by `started`."""
    if not (
        [name for _, name in socket.if_nameindex()] == ["lo"]
        and _SETTINGS.items() <= os.environ.items()
        and (Path.home() / _SKIPS_THE_CLOUD_QUERY).exists()
    ):
        raise RuntimeError("This starts Ray. Run it under `python -m benchmarks.isolated`.")


@contextlib.contextmanager
def started(command: Sequence[Any], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """The running command, which is ended when the block is. `options` are those of `subprocess.Popen`."""
    if reason := why_not():
        raise RuntimeError(f"The command cannot be isolated: {reason}")
    # A short path, since Ray's sockets lie under it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, _SKIPS_THE_CLOUD_QUERY).write_text("{}")
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= _SETTINGS | {"HOME": home, "RAY_TMPDIR": home, "GLOO_SOCKET_IFNAME": "lo"}
        with subprocess.Popen([*_LOOPBACK_ONLY, *map(str, command)], env=environment, **options) as process:
            try:
                yield process
            finally:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(40)
                process.kill()


def run(
    command: Sequence[Any], timeout: float | None = None, **options: Any
) -> subprocess.CompletedProcess[str]:
    """Run the command to its end, and keep what it printed."""
    with started(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options) as process:
        output, errors = process.communicate(timeout=timeout)
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that the command ends with us.
    with started(sys.argv[1:]) as running:
        sys.exit(running.wait())
