"""Read a reply as it passes: one JSON document, an event stream or a streamed JSON array."""

from collections.abc import Callable

from ..wire import sse
from ..wire.array import ArraySplitter
from ..wire.values import BOM
from .base import Dialect
from .turns import Turn

_BATCH_BYTES = 32 * 1024


class ReplyReader:
    """`feed` returns True when a turn has ended, and must be recorded before that chunk is released."""

    feed: Callable[[bytes], bool]

    def __init__(self, dialect: Dialect, limit: int) -> None:
        self.dialect = dialect
        self._assembler = dialect.assembler()
        self._ends_turn = self._assembler.ending.search
        self._limit = limit
        self._splitter = sse.Splitter(limit)
        self._waiting = bytearray()
        self._bytes_tried = 0
        self._closed = False
        self.given: dict[int, Turn] = {}
        self._latest: list[bytes] = []
        """The events of the last batch."""
        self.feed = self._feed_first

    @property
    def has_begun(self) -> bool:
        return self.feed != self._feed_first

    def _feed_first(self, chunk: bytes) -> bool:
        # The first byte tells the format. Content-Type does not: Gemini's streamed array is `application/json` too.
        self._waiting += chunk
        if BOM.startswith(self._waiting):
            return False
        start = bytes(self._waiting).removeprefix(BOM).lstrip()
        self._waiting.clear()
        if not start:
            return False
        if start.startswith(b"["):
            self._array = ArraySplitter(self._limit)
        self.feed = {b"{": self._feed_document, b"[": self._feed_array}.get(start[:1], self._feed_events)
        return self.feed(start)

    def _feed_events(self, chunk: bytes) -> bool:
        # Nearly every chunk is whole frames that end in JSON, and needs no splitting.
        if chunk[-3:] == b"}\n\n" and not self._splitter.held:
            may_end = self._ends_turn(chunk) or self._assembler.ended
        else:
            chunk = self._splitter.feed(chunk)
            may_end = bool(chunk and (self._ends_turn(chunk) or self._assembler.ended or b"[DONE]" in chunk))
        waiting = self._waiting
        waiting += chunk
        if may_end or len(waiting) > _BATCH_BYTES:
            self._catch_up()
            return bool(may_end)
        return False

    def _feed_array(self, chunk: bytes) -> bool:
        elements = self._array.feed(chunk)
        self._assembler.add(elements)
        return any(self._assembler.ended or self._ends_turn(element) for element in elements)

    def _feed_document(self, chunk: bytes) -> bool:
        waiting = self._waiting
        waiting += chunk
        if len(waiting) > self._limit:
            raise sse.TooLarge
        # A client that knows the length needs no end of stream, so try each chunk that may be the last.
        if chunk.rstrip()[-1:] == b"}" and self._bytes_tried <= 8 * len(waiting) + _BATCH_BYTES:
            self._bytes_tried += len(waiting)
            self._merge_document()
        return self._assembler.ended

    def _merge_document(self) -> None:
        self._latest = [bytes(self._waiting)]
        self._assembler.add(self._latest)
        if self._assembler.ended or self._assembler.turns(unfinished=True):
            self._assembler.ended = self._closed = True
            self._waiting.clear()

    def _catch_up(self) -> None:
        if self._waiting:
            self._latest = sse.payloads(bytes(self._waiting))
            self._assembler.add(self._latest)
            self._waiting.clear()

    def close(self) -> None:
        """The body has ended in good order."""
        if self.feed == self._feed_events:
            self._waiting += self._splitter.rest()
            self._catch_up()
        elif self._waiting:
            self._merge_document()
        self._closed = True

    def new_turns(self) -> list[Turn]:
        """The turns that ended, or changed after their end, since the last call."""
        turns = self._assembler.turns(unfinished=self._closed)
        given = self.given
        # Some vendors put a finish on every frame. A turn without fields is not worth a write for each.
        new = {
            index: turn
            for index, turn in turns.items()
            if index not in given or (given[index] != turn and (turn.fields or self._closed))
        }
        given |= new
        return list(new.values())

    def has_sent(self, payload: bytes) -> bool:
        """Whether this is one of the vendor's last events, byte for byte."""
        if payload not in self._latest and self.feed == self._feed_events:
            self._catch_up()
        return payload in self._latest

    def turns_so_far(self) -> dict[int, Turn]:
        if self.feed == self._feed_events:
            self._catch_up()
        return self._assembler.turns(unfinished=True)
