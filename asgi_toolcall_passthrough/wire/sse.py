"""Split a server-sent event stream into frames, keeping every byte."""

import re

from .values import BOM

_FRAME = re.compile(rb"(?:[^\r\n]++(?:\r\n|\n|\r|\Z))*+(?:\r\n|\n|\r|\Z)")
_LF, _CR = b"\n\r"
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")


class TooLarge(Exception):
    """The peer sent more than we agreed to hold."""


class Splitter:
    """Holds the unfinished frame. Each byte is searched once, however the stream is chunked."""

    __slots__ = ("_limit", "held")

    def __init__(self, limit: int) -> None:
        self.held = bytearray()
        self._limit = limit

    def feed(self, chunk: bytes) -> bytes:
        """Return the frames that this chunk completes, as one run of bytes."""
        held = self.held
        if not held and chunk.endswith((b"\n\n", b"\n\r\n")):
            return chunk
        # Between frames we count as after a line end, so the LF of a split CRLF is released at once.
        window = (held[-1:] or b"\n") + chunk
        end = max(window.rfind(blank) for blank in _BLANK_LINES) + 1
        if end and chunk[end - 1 : end + 1] == b"\r\n":
            end += 1
        whole = b""
        if end:
            whole = b"".join((held, chunk[:end]))
            held.clear()
        held += chunk[end:]
        if len(held) > self._limit and not whole:
            raise TooLarge
        return whole

    def rest(self) -> bytes:
        rest = bytes(self.held)
        self.held.clear()
        return rest


def events(run: bytes) -> list[tuple[bytes, bytes]]:
    """Cut a run into frames that join back to it, each with its data."""
    name, _, rest = run.partition(b"data: ")
    payload = rest[:-2]
    is_one = rest[-2:] == b"\n\n" and _LF not in payload and _CR not in run
    if is_one and (not name or (name[:6] == b"event:" and name.find(_LF) == len(name) - 1)):
        return [(run, payload)]
    return [(each, _data(each)) for each in _FRAME.findall(run) if each]


def _data(frame: bytes) -> bytes:
    lines = frame.removeprefix(BOM).splitlines()
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")])


def payloads(run: bytes) -> list[bytes]:
    """The data of each frame in a run. Frames without data give an empty payload."""
    if _CR in run:
        run = run.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    plain = run[6:-2].split(b"\n\ndata: ")
    if run.startswith(b"data: ") and run.endswith(b"\n\n") and run.count(b"\n") == 2 * len(plain):
        return plain
    # A name, if there is one, stands on the line before the data.
    return [
        tail
        if (tail := each.partition(b"\ndata: ")[2]) and each[:6] == b"event:" and each.count(_LF) == 1
        else _data(each)
        for each in run.split(b"\n\n")
    ]


def frame(payload: bytes, event: str = "") -> bytes:
    lines = b"data: %s\n\n" % payload.replace(b"\n", b"\ndata: ")
    return b"event: %s\n%s" % (event.encode(), lines) if event else lines


def with_data(old: bytes, payload: bytes) -> bytes:
    """The frame with other data, and its event name, id and comments as they were."""
    kept = [line + b"\n" for line in old.removeprefix(BOM).splitlines() if line and not line.startswith(b"data:")]
    return b"".join(kept) + frame(payload)
