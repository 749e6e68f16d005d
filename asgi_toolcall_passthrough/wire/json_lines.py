"""A body with one JSON object on each line."""

from .framing import Frame, Framing
from .values import is_object


class JsonLines(Framing):
    can_batch = True

    def feed(self, chunk: bytes) -> bytes:
        if not self.held and (chunk.endswith(b"\n") or (len(chunk) <= self._limit and is_object(chunk))):
            return chunk
        end = chunk.rfind(b"\n") + 1
        end += len(self.held) if end else 0
        self.held += chunk
        return self._release(end)

    def frames(self, run: bytes) -> list[Frame]:
        if is_object(run):  # a buffered reply may be spread over lines
            return [(run, run.rstrip())]
        return [(line, line.strip()) for line in run.splitlines(keepends=True)]

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        return payload + frame[len(frame.rstrip()) :]
