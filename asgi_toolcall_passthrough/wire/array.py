"""Take the elements out of a JSON array that arrives in pieces."""

import ijson

from .sse import TooLarge
from .values import encode


class ArraySplitter:
    def __init__(self, limit: int) -> None:
        self._elements = ijson.sendable_list()
        self._parser = ijson.items_coro(self._elements, "item")
        self._held = bytearray()
        self._unfinished = 0
        self._limit = limit

    def feed(self, chunk: bytes) -> list[bytes]:
        self._held += chunk
        self._unfinished += len(chunk)
        if self._unfinished > self._limit:
            raise TooLarge
        # The parser rereads an unfinished string on every call, so call it only when an object may have ended.
        if b"}" not in chunk:
            return []
        try:
            self._parser.send(bytes(self._held))
        except ijson.JSONError:
            raise ValueError("not a JSON array") from None
        self._held.clear()
        elements = [encode(element) for element in self._elements]
        if elements:
            self._elements.clear()
            self._unfinished = 0
        return elements
