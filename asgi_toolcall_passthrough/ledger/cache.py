"""The process's one cache, bounded in bytes. The repository and `incremental.py` share it."""

import threading
from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from cachetools import LRUCache


class Cache:
    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(max_bytes, itemgetter(1))
        self._max_bytes = max_bytes
        self._lock = threading.Lock()  # synchronous HTTP clients call from their own threads

    def get(self, key: Hashable) -> Any:
        with self._lock:
            return self._entries[key][0] if key in self._entries else None

    def put(self, key: Hashable, value: object, size: int) -> None:
        with self._lock:
            if size <= self._max_bytes:
                self._entries[key] = value, size
            else:
                self._entries.pop(key, None)

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._entries.pop(key, None)
