"""The writes that a failing store has missed."""

from collections import deque
from collections.abc import Sequence

from .base import Entry

_MAX_BYTES = 64 * 1024 * 1024
_LARGE_BYTES = 1024 * 1024
_BATCH_BYTES = 256 * 1024
"""Little enough that a sound store writes it within the deadline of a call."""
_KEY_OVERHEAD = 200


class Backlog:
    """When it is full the oldest go, but large entries first: one of them must not push out many small ones."""

    def __init__(self) -> None:
        self._small: deque[Entry] = deque()
        self._large: deque[Entry] = deque()
        self._bytes = 0

    def __bool__(self) -> bool:
        return bool(self._small or self._large)

    def add(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._queue_for(entry).append(entry)
        self._count_in(entries)

    def take_batch(self) -> list[Entry]:
        """The oldest entries."""
        batch, bytes_before = [], self._bytes
        while self and bytes_before - self._bytes < _BATCH_BYTES:
            batch.append(self._pop(self._small or self._large))
        return batch

    def put_back(self, batch: Sequence[Entry]) -> None:
        for entry in reversed(batch):
            self._queue_for(entry).appendleft(entry)
        self._count_in(batch)

    def _queue_for(self, entry: Entry) -> deque[Entry]:
        return self._large if len(entry.value) > _LARGE_BYTES else self._small

    def _count_in(self, entries: Sequence[Entry]) -> None:
        self._bytes += sum(map(_size, entries))
        while self._bytes > _MAX_BYTES:
            self._pop(self._large or self._small)

    def _pop(self, queue: deque[Entry]) -> Entry:
        entry = queue.popleft()
        self._bytes -= _size(entry)
        return entry


def _size(entry: Entry) -> int:
    return len(entry.value) + _KEY_OVERHEAD * len(entry.keys)
