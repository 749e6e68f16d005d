"""A body of JSON objects: one document, or an array that is streamed."""

import re

from .framing import Frame, Framing
from .values import is_object

_IN_STRING = rb'(?:[^"\\]++|\\.)*+'
_TO_END_OF_STRING = re.compile(_IN_STRING, re.DOTALL)
_TO_NEXT_BRACE = re.compile(rb'(?:[^{}"]++|"%s")*+' % _IN_STRING, re.DOTALL)
_QUOTE, _OPEN, _CLOSE = b'"{}'


class Scanner:
    """Finds the outermost objects of a text that comes in chunks. No byte is searched more than twice."""

    def __init__(self) -> None:
        self.depth = 0
        self._is_in_string = False
        self._is_escaped = False
        """The last chunk ended with a backslash."""

    def bounds(self, chunk: bytes) -> list[int]:
        """The offsets in this chunk at which such an object starts or has ended."""
        bounds, position = [], int(self._is_escaped)
        self._is_escaped &= not chunk
        while position < len(chunk):
            skipped = (_TO_END_OF_STRING if self._is_in_string else _TO_NEXT_BRACE).match(chunk, position)
            position = skipped.end() if skipped else position
            if position == len(chunk):
                break
            byte = chunk[position]
            if byte == _QUOTE:
                self._is_in_string = not self._is_in_string
            elif byte == _OPEN:
                bounds += [] if self.depth else [position]
                self.depth += 1
            elif byte != _CLOSE:
                self._is_escaped = True
            elif self.depth:
                self.depth -= 1
                bounds += [] if self.depth else [position + 1]
            position += 1
        return bounds


class JsonObjects(Framing):
    """Each outermost object is a frame."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._scanner = Scanner()
        self._was_one_object = False
        """The last run was, so `frames` need not parse it again."""

    def feed(self, chunk: bytes) -> bytes:
        self._was_one_object = not self.held and len(chunk) <= self._limit and is_object(chunk)
        if self._was_one_object:
            return chunk
        bounds = self._scanner.bounds(chunk)
        if self._scanner.depth:
            end = len(self.held) + bounds[-1] if bounds else 0
            self.held += chunk
            return self._release(end)
        self._scanner = Scanner()
        self.has_met_its_end |= chunk[-16:].rstrip().endswith(b"]")
        if not self.held:
            return chunk
        self.held += chunk
        return self.rest()

    def frames(self, run: bytes) -> list[Frame]:
        if self._was_one_object or is_object(run):
            return [(run, run)]
        frames, end, bounds = [], 0, Scanner().bounds(run)
        for start, stop in zip(bounds[::2], bounds[1::2], strict=False):
            found = run[start:stop]
            frames += [(run[end:start], b""), (found, found)]
            end = stop
        return [*frames, (run[end:], b"")]

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        return payload
