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
        self._batch: list[Entry] = []
        """It is being written, and is outside the bound."""

    def __len__(self) -> int:
        return len(self._batch) + len(self._small) + len(self._large)

    def add(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            (self._large if len(entry.value) > _LARGE_BYTES else self._small).append(entry)
            self._bytes += _size(entry)
        while self._bytes > _MAX_BYTES:
            self._pop(self._large or self._small)

    def next_batch(self) -> list[Entry]:
        """The oldest entries. They stay the same until `drop_batch`."""
        if not self._batch:
            bytes_before = self._bytes
            while (queue := self._small or self._large) and bytes_before - self._bytes < _BATCH_BYTES:
                self._batch.append(self._pop(queue))
        return self._batch

    def drop_batch(self) -> None:
        self._batch = []

    def _pop(self, queue: deque[Entry]) -> Entry:
        entry = queue.popleft()
        self._bytes -= _size(entry)
        return entry


def _size(entry: Entry) -> int:
    return len(entry.value) + _KEY_OVERHEAD * len(entry.keys)
