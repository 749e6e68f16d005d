"""Server-sent events.

A blank line ends a frame. Careless proxies leave it out, so a `data` line that is whole ends one too.
"""

import re
from collections.abc import Iterator
from itertools import pairwise

from .framing import Frame, Framing
from .values import BOM, is_object

DONE = b"[DONE]"

_EOL = rb"(?:\r\n|\n|\r)"
_BOM = rb"[%s]*+" % BOM  # or what is left of one that a chunk's end has cut
_BLANK_LINES = (b"\n\n", b"\n\r", b"\r\r")
_TO_BLANK_LINE = re.compile(rb"(?:[^\r\n]++(?:%s|\Z))*+(?:%s|\Z)" % (_EOL, _EOL))
_THROUGH_DATA_LINE = re.compile(rb"(?:(?!%sdata:)[^\r\n]++%s)*+%sdata:[ \t]*+([^\r\n]*+)%s" % (_BOM, _EOL, _BOM, _EOL))
_DATA_LINE = re.compile(rb"(?<![^\r\n])(%sdata: ?)[^\r\n]*+(%s?)" % (_BOM, _EOL))
_COMMENTS = re.compile(rb"(?::[^\r\n]*+%s)*+" % _EOL)
# A frame as nearly every sender writes it, with one `data` line at most, and its payload.
# Any other kind takes all the rest, and gives an empty frame.
_PLAIN_FRAME = rb"((?:[:ei].*\n)*+(?:data: ?(.*)%s)?%s)|(?s:.+)"
_PLAIN_LF_FRAMES = re.compile(_PLAIN_FRAME % (b"\n", b"\n")).findall
_PLAIN_CRLF_FRAMES = re.compile(_PLAIN_FRAME % (b"\r\n", b"\r\n")).findall
_FIELDS = (b"data:", b"event:", b"id:", b"retry:", b":")
_LF, _CR = b"\n\r"


class EventStream(Framing):
    can_batch = True
    _is_spread = False
    """The frame that is held goes on after its first `data` line, so only a blank line can end it."""

    def feed(self, chunk: bytes) -> bytes:
        held = self.held
        if not held and chunk.endswith((b"\n\n", b"\n\r\n")):
            return chunk
        start, text = len(held), held or chunk
        if held:
            held += chunk
        end = self._end_of_frames(text, start) if _LF in chunk or _CR in chunk else 0
        opening = text[end : end + 9].lstrip(BOM)
        if (end or start < 9) and not any(opening.startswith(each) or each.startswith(opening) for each in _FIELDS):
            end = len(text)  # this is no event stream, and has no blank line to wait for
        if not start:
            if end == len(chunk):
                return chunk
            held += chunk
        return self._release(end)

    def _end_of_frames(self, text: bytes | bytearray, start: int) -> int:
        """Where the whole frames end. The text is new from `start` on."""
        blank = max(text.rfind(each, max(0, start - 1)) for each in _BLANK_LINES)
        # Between frames we count as after a line end, so the LF of a split CRLF is released at once.
        end = blank + 2 if blank >= 0 else int(text[0] in (_LF, _CR))
        if end and text[end - 1 : end + 1] == b"\r\n":
            end += 1
        if end or not self._is_spread:
            end = max(_ends_of_one_line_frames(text, end), default=end)
            end = comments.end() if (comments := _COMMENTS.match(text, end)) else end
            self._is_spread = _THROUGH_DATA_LINE.match(text, end) is not None
        return end

    def frames(self, run: bytes) -> list[Frame]:
        plain: list[Frame] = _crlf_frames(run) if _CR in run else _PLAIN_LF_FRAMES(run)
        if plain and plain[-1][0]:
            return plain
        frames: list[Frame] = []
        for block in _TO_BLANK_LINE.findall(run):
            ends = _ends_of_one_line_frames(block, 0) if block.count(b"data:") > 1 else ()
            cut = [block[start:end] for start, end in pairwise([0, *ends, len(block)]) if end > start]
            frames += [(each, _data(each)) for each in cut]
        return frames

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        return with_data(frame, payload)


def _crlf_frames(run: bytes) -> list[Frame]:
    return _PLAIN_CRLF_FRAMES(run) if run.count(b"\r") == run.count(b"\r\n") else []


def _ends_of_one_line_frames(text: bytes | bytearray, position: int) -> Iterator[int]:
    """Of the frames from this position on that are whole at the end of their one `data` line."""
    while (found := _THROUGH_DATA_LINE.match(text, position)) and _is_whole(text, *found.span(1)):
        yield (position := found.end())


def _is_whole(text: bytes | bytearray, start: int, stop: int) -> bool:
    """Only the start of an object waits for more lines. Python writes some objects that are not JSON."""
    if not text.startswith(b"{", start, stop):
        return True
    is_closed = text.endswith(b"}", start, stop) and text.count(b"{", start, stop) == text.count(b"}", start, stop)
    return is_closed or is_object(bytes(text[start:stop]))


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
