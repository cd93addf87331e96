"""Messages between the parent and one worker: a number, or a pickled object."""

import contextlib
import io
import pickle
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any, Self

import cloudpickle

# What a message is. A reply repeats the tag of its request, so one that nobody waits for is recognised.
SIGNAL, CALL, PING, REPLY, FAILURE, BEAT = range(6)

_HEADER = struct.Struct("<BB?q")  # Kind, tag, whether a pickle follows, and its length or else the number.
_HAS_PICKLE = 2


class Hangup(BaseException):
    """The other end has gone. It is no `Exception`, so that a user's `except` in a worker lets it pass."""


class Channel:
    """One end of a line. Whenever a read or a write has waited out `set_timeout`, `stalled` is called.

    Each direction has its own socket pair. On a shared one, reading a reply wakes its sender for nothing.
    """

    def __init__(
        self, incoming: socket.socket, outgoing: socket.socket, stalled: Callable[[], None] = lambda: None
    ) -> None:
        self.incoming, self.outgoing, self._stalled = incoming, outgoing, stalled
        self._header = bytearray(_HEADER.size)
        self._is_sending = False
        incoming.set_inheritable(False)
        outgoing.set_inheritable(False)
        if outgoing.family in (socket.AF_INET, socket.AF_INET6):  # Windows makes its pairs of TCP sockets.
            outgoing.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def set_timeout(self, seconds: float | None) -> None:
        for end, option in ((self.incoming, socket.SO_RCVTIMEO), (self.outgoing, socket.SO_SNDTIMEO)):
            if seconds and sys.platform == "linux":  # Python's own timeout adds a poll to every call.
                end.settimeout(None)
                end.setsockopt(
                    socket.SOL_SOCKET, option, struct.pack("ll", *divmod(int(seconds * 1e6), 10**6))
                )
            else:
                end.settimeout(seconds)

    @property
    def is_torn(self) -> bool:
        """Whether an interrupt has cut a message in two, after which no other can be read."""
        return self._is_sending or bool(self._header[_HAS_PICKLE])

    def send(self, kind: int, tag: int, content: Any = 0) -> None:
        if type(content) is int and 0 <= content < 2**63:
            self._write(_HEADER.pack(kind, tag, False, content))
            return
        pickled = (content if type(content) is Pickled else Pickled.of(content)).data
        self._is_sending = True
        self._write(memoryview(_HEADER.pack(kind, tag, True, len(pickled)) + pickled))
        self._is_sending = False

    def receive(self) -> tuple[int, int, "int | Pickled"]:
        """The kind, tag and content of the next message."""
        self._fill(self._header)
        kind, tag, has_pickle, number = _HEADER.unpack(self._header)
        if not has_pickle:
            return kind, tag, number
        pickled = bytearray(number)
        self._fill(pickled)
        self._header[_HAS_PICKLE] = 0
        return kind, tag, Pickled(pickled)

    def close(self) -> None:
        for end in (self.incoming, self.outgoing):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)  # Hangs up even if a forked process holds a copy.
            end.close()

    def _write(self, data: Any) -> None:
        while data:
            try:
                data = data[self.outgoing.send(data) :]
            except (TimeoutError, BlockingIOError):
                self._stalled()
            except ConnectionError:
                raise Hangup from None

    def _fill(self, buffer: Any) -> None:
        while True:
            try:
                count = self.incoming.recv_into(buffer)
            except (TimeoutError, BlockingIOError):
                self._stalled()
                continue
            except ConnectionError:
                count = 0
            if count == len(buffer):
                return
            if not count:
                raise Hangup
            buffer = memoryview(buffer)[count:]


class Pickled:
    """An object in transit, which is sent as it is and unpickled only if it is wanted."""

    def __init__(self, data: bytes | bytearray) -> None:
        self.data = data

    @classmethod
    def of(cls, content: Any) -> Self:
        _Pickler(file := io.BytesIO()).dump(content)
        return cls(file.getvalue())

    def load(self) -> Any:
        return pickle.loads(self.data)


class _Pickler(cloudpickle.Pickler):
    """Sends plain tensors as arrays. torch's own way is slow, sends all of a view's base, and fails on uint32."""

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor and not vars(value):
            with contextlib.suppress(TypeError, RuntimeError):  # Another device or dtype, or a gradient.
                return torch.tensor, (value.numpy(),)
        return super().reducer_override(value)
