"""A store for one process."""

import threading
from collections.abc import Sequence

from cachetools import TTLCache

from .base import MAX_AGE, VALUES_PER_KEY, Entry, Store, positive

_KEY_OVERHEAD = 500


class MemoryStore(Store):
    def __init__(self, *, max_bytes: int = 64 * 1024 * 1024, max_age: float = MAX_AGE) -> None:
        positive("max_bytes", max_bytes)
        positive("max_age", max_age)
        self.max_age = max_age
        self._values: TTLCache[bytes, list[bytes]] = TTLCache(max_bytes, max_age, getsizeof=_weigh)
        self._lock = threading.Lock()

    def read(self, keys: Sequence[bytes]) -> list[list[bytes]]:
        with self._lock:
            found = [self._values.get(key, []) for key in keys]
            self._values.update((key, values) for key, values in zip(keys, found, strict=True) if values)
        return found

    def write(self, entries: Sequence[Entry]) -> None:
        with self._lock:
            for keys, value in entries:
                for key in keys:
                    values = [value, *self._values.pop(key, ())][:VALUES_PER_KEY]
                    if _weigh(values) <= self._values.maxsize:
                        self._values[key] = values

    def purge(self) -> None:
        with self._lock:
            self._values.clear()

    read_nowait = read
    write_nowait = write


def _weigh(values: list[bytes]) -> int:
    return _KEY_OVERHEAD + sum(map(len, values))
