"""The process's one cache, bounded in bytes. Records, `incremental/` and a few notes of the edges share it."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Cache:
    """Drops what was used longest ago. A request uses it dozens of times, and cachetools' LRU costs four times more."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._max_bytes, self._bytes = max_bytes, 0
        self._lock = threading.Lock()  # synchronous HTTP clients call from their own threads

    def get(self, key: Hashable) -> Any:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            self._bytes -= self._entries.pop(key, (None, 0))[1]
            if size <= self._max_bytes:
                self._entries[key] = value, size
                self._bytes += size
            while self._bytes > self._max_bytes:
                self._bytes -= self._entries.popitem(last=False)[1][1]
