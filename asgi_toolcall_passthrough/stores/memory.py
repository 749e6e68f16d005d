"""A store for one process."""

import threading
from collections.abc import Sequence
from typing import Any

from cachetools import TTLCache

from ..kinds import AMOUNT
from .base import MAX_AGE, VALUES_PER_KEY, Entry, Store, name_of

_OVERHEAD = 450
"""About what one item of the cache weighs, besides a value's bytes."""


class MemoryStore(Store):
    """One bounded cache holds each value under its name, and each key with the names of its values."""

    def __init__(self, *, max_bytes: int = 64 * 1024 * 1024, max_age: float = MAX_AGE) -> None:
        AMOUNT.check("max_bytes", max_bytes)
        AMOUNT.check("max_age", max_age)
        self.max_age = max_age
        self._items: TTLCache[bytes | str, Any] = TTLCache(max_bytes, max_age, getsizeof=_weigh)
        self._lock = threading.Lock()

    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        with self._lock:
            return [[value for name in self._use(key) or () if (value := self._use(name))] for key in keys]

    def _use(self, key: bytes | str) -> Any:
        if (item := self._items.get(key)) is not None:
            self._items[key] = item  # starts its life anew
        return item

    def write(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            for keys, value in entries:
                if _weigh(value) > self._items.maxsize:
                    continue
                name = name_of(value)
                self._items[name] = value
                for key in keys:
                    if name not in (names := self._items.get(key, ())):
                        self._items[key] = (name, *names)[:VALUES_PER_KEY]

    def purge(self) -> None:
        with self._lock:
            self._items.clear()

    read_nowait = read
    write_nowait = write


def _weigh(item: bytes | tuple[str, ...]) -> int:
    return _OVERHEAD + len(item)
