"""A body of JSON objects: one document, or an array that is streamed."""

import re
from collections.abc import Iterator

from .framing import Frame, Framing
from .values import is_object

_IN_STRING = rb'(?:[^"\\]++|\\.)*+'
_TO_END_OF_STRING = re.compile(_IN_STRING, re.DOTALL)
_TO_NEXT_BRACE = re.compile(rb'(?:[^{}"]++|"%s")*+' % _IN_STRING, re.DOTALL)
_QUOTE, _OPEN = b'"{'


class _Scanner:
    """Finds the outermost objects of a text that grows. No byte is searched more than twice."""

    def __init__(self) -> None:
        self.position = 0
        self.depth = 0
        self.start = 0
        """Where the object that is open began."""
        self._is_in_string = False

    def objects(self, text: bytes | bytearray) -> Iterator[tuple[int, int]]:
        while True:
            skipped = (_TO_END_OF_STRING if self._is_in_string else _TO_NEXT_BRACE).match(text, self.position)
            self.position = skipped.end() if skipped else self.position
            if self.position == len(text) or (self._is_in_string and text[self.position] != _QUOTE):
                return
            byte = text[self.position]
            self.position += 1
            if byte == _QUOTE:
                self._is_in_string = not self._is_in_string
            elif byte == _OPEN:
                self.start = self.start if self.depth else self.position - 1
                self.depth += 1
            elif self.depth:
                self.depth -= 1
                if not self.depth:
                    yield self.start, self.position


class JsonObjects(Framing):
    """Each outermost object is a frame."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self._scanner = _Scanner()

    def feed(self, chunk: bytes) -> bytes:
        if not self.held and len(chunk) <= self._limit and is_object(chunk):
            return chunk
        scanner = self._scanner
        self.held += chunk
        for _ in scanner.objects(self.held):
            pass
        if not scanner.depth:
            self._scanner = _Scanner()
            return self.rest()
        run = self._release(scanner.start)
        scanner.position, scanner.start = scanner.position - len(run), 0
        return run

    def frames(self, run: bytes) -> list[Frame]:
        if is_object(run):
            return [(run, run)]
        frames, end = [], 0
        for start, stop in _Scanner().objects(run):
            frames += [(run[end:start], b""), (run[start:stop], run[start:stop])]
            end = stop
        return [*frames, (run[end:], b"")]

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        return payload
