"""Server-sent events.

A blank line ends a frame. Careless proxies leave it out, so a `data` line that is whole ends one too.
"""

import re
from collections.abc import Iterator

from .framing import Frame, Framing
from .values import BOM, is_object

DONE = b"[DONE]"

_EOL = rb"(?:\r\n|\n|\r)"
_BOM = rb"[%s]*+" % BOM  # or what is left of one that a chunk's end has cut
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")
_TO_BLANK_LINE = re.compile(rb"(?:[^\r\n]++(?:%s|\Z))*+(?:%s|\Z)" % (_EOL, _EOL))
_THROUGH_DATA_LINE = re.compile(rb"(?:(?!%sdata:)[^\r\n]++%s)*+%sdata:([^\r\n]*+)%s" % (_BOM, _EOL, _BOM, _EOL))
_DATA_LINE = re.compile(rb"(?<![^\r\n])(%sdata: ?)[^\r\n]*+(%s?)" % (_BOM, _EOL))
_COMMENTS = re.compile(rb"(?::[^\r\n]*+%s)*+" % _EOL)
_PLAIN_DATA = re.compile(rb"data: (.*)\n\n")
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LF, _CR = b"\n\r"


class EventStream(Framing):
    can_batch = True

    def feed(self, chunk: bytes) -> bytes:
        held = self.held
        if not held and chunk.endswith((b"\n\n", b"\n\r\n")):
            return chunk
        # Between frames we count as after a line end, so the LF of a split CRLF is released at once.
        window = (held[-1:] or b"\n") + chunk
        end = max(window.rfind(blank) for blank in _BLANK_LINES) + 1
        if end and chunk[end - 1 : end + 1] == b"\r\n":
            end += 1
        has_line_end = _LF in chunk[end:] or _CR in chunk[end:]
        end += len(held) if end else 0
        held += chunk
        if has_line_end:
            end += sum(len(frame) for frame, _ in _one_line_frames(held, end))
            end = comments.end() if (comments := _COMMENTS.match(held, end)) else end
        opening = held[end : end + 9].lstrip(BOM)
        if not any(opening.startswith(field) or field.startswith(opening) for field in _FIELDS):
            end = len(held)  # this is no event stream, and has no blank line to wait for
        return self._release(end)

    def frames(self, run: bytes) -> list[Frame]:
        name, _, rest = run.partition(b"data: ")
        payload = rest[:-2]
        is_one = rest[-2:] == b"\n\n" and _LF not in payload and _CR not in run
        if is_one and (not name or (name[:6] == b"event:" and name.find(_LF) == len(name) - 1)):
            return [(run, payload)]
        frames: list[Frame] = []
        for block in _TO_BLANK_LINE.findall(run):
            leading = list(_one_line_frames(block, 0)) if block.count(b"data:") > 1 else []
            last = block[sum(len(frame) for frame, _ in leading) :]
            frames += [*leading, (last, _data(last))] if last else leading
        return frames

    def payloads(self, run: bytes) -> list[bytes]:
        if _CR in run:
            run = run.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        plain: list[bytes] = _PLAIN_DATA.findall(run)
        if len(plain) == run.count(b"\ndata:") + run.startswith(b"data:"):
            return plain
        return super().payloads(run)

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        return with_data(frame, payload)


def _one_line_frames(text: bytes | bytearray, position: int) -> Iterator[Frame]:
    """The frames from this position on that are whole at the end of their one `data` line."""
    while (found := _THROUGH_DATA_LINE.match(text, position)) and _is_whole(payload := bytes(found[1]).strip()):
        yield bytes(found[0]), payload
        position = found.end()


def _is_whole(payload: bytes) -> bool:
    """Only the start of an object waits for more lines. Python writes some objects that are not JSON."""
    is_closed = payload.endswith(b"}") and payload.count(b"{") == payload.count(b"}")
    return not payload.startswith(b"{") or is_closed or is_object(payload)


def _data(frame: bytes) -> bytes:
    lines = frame.lstrip(BOM).splitlines()
    return b"\n".join([line[5:].removeprefix(b" ") for line in lines if line.startswith(b"data:")])


def frame(payload: bytes, event: str = "") -> bytes:
    lines = b"data: %s\n\n" % payload.replace(b"\n", b"\ndata: ")
    return b"event: %s\n%s" % (event.encode(), lines) if event else lines


def with_data(old: bytes, payload: bytes) -> bytes:
    """The frame with other JSON as its data, and its event name, id, comments and line ends as they were."""
    pending = [payload.replace(b"\n", b" ")]
    return _DATA_LINE.sub(lambda line: line[1] + pending.pop() + line[2] if pending else b"", old)


def with_blank_line(frame: bytes) -> bytes:
    """For a frame that other frames will follow."""
    return frame if frame.endswith((b"\n\n", b"\n\r\n", b"\r\r")) else frame + b"\n\n"
