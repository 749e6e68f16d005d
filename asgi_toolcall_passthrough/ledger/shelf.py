"""Records by key: the store, with the process's cache in front of it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ..events import EventKind
from ..stores.base import VALUES_PER_KEY, Entry
from ..stores.guard import GuardedStore
from .cache import Cache
from .identity import KEY_NAME_BYTES
from .records import Record, seal, unseal

_MISS_SECONDS = 60.0
_KEY_OVERHEAD, _RECORD_OVERHEAD = 700, 1200


class Filed(NamedTuple):
    """The records under one key, newest first."""

    records: tuple[Record, ...]
    trusted_until: float
    """After this, ask the store again. That also keeps the records alive there."""
    size: int = 0
    unconfirmed: bool = False
    """Holds a write of ours that the store has not been seen to have."""


class Shelf:
    def __init__(self, store: GuardedStore, cache: Cache, report: Callable[..., None]) -> None:
        self.store = store
        self._cache = cache
        self._report = report
        self._hit_seconds = min(3600.0, store.store.refresh_after)

    def cached(self, key: bytes) -> Filed | None:
        filed: Filed | None = self._cache.get(key)
        return filed

    async def read(self, keys: Sequence[bytes], *, blocking: bool) -> dict[bytes, Filed]:
        """One batched read. If the store does not answer, what this process knows, trusted no further."""
        values = await self.store.read([key[:KEY_NAME_BYTES] for key in keys], blocking=blocking)
        now = time.monotonic()
        found: dict[bytes, Filed] = {}
        opened: dict[bytes, Record | None] = {}
        for position, key in enumerate(keys):
            known = self.cached(key)
            if known and known.trusted_until + self.store.store.max_age < now:
                known = None
            if values is None:
                found[key] = Filed(known.records if known else (), 0)
                continue
            is_alias = bool(values[position]) and not known and all(map(opened.get, values[position]))
            for sealed in values[position]:
                if opened.get(sealed) is None:
                    opened[sealed] = self._open(sealed, key)
            records = [record for sealed in values[position] if (record := opened[sealed])]
            size = sum(map(len, values[position]))
            if known and known.unconfirmed and not {r.stamp for r in known.records} <= {r.stamp for r in records}:
                filed = known._replace(records=_newest((*records, *known.records)), size=max(size, known.size))
            else:
                filed = Filed(_newest(records), now + (self._hit_seconds if records else _MISS_SECONDS), size)
            found[key] = filed if is_alias else self._keep(key, filed)  # one key for a record is enough
        if None in opened.values():
            self._report(EventKind.STORE_FAULT, detail="a record is damaged, or from a later release; it is ignored")
        return found

    async def write(self, records: Sequence[tuple[Record, Sequence[bytes]]], *, blocking: bool) -> None:
        entries = []
        until = time.monotonic() + self._hit_seconds
        for record, keys in records:
            sealed = seal(record, keys)
            entries.append(Entry([key[:KEY_NAME_BYTES] for key in keys], sealed))
            for key in keys:
                known = self.cached(key)
                kept = (record, *known.records[: VALUES_PER_KEY - 1]) if known else (record,)
                # Sizes are not kept by record, so one that is pushed out counts as the average.
                size = known.size * (len(kept) - 1) // max(1, len(known.records)) if known else 0
                self._keep(key, Filed(kept, until, size + len(sealed), unconfirmed=True))
        await self.store.write(entries, blocking=blocking)

    def _keep(self, key: bytes, filed: Filed) -> Filed:
        self._cache.put(key, filed, _KEY_OVERHEAD + filed.size + _RECORD_OVERHEAD * len(filed.records))
        return filed

    @staticmethod
    def _open(sealed: bytes, key: bytes) -> Record | None:
        try:
            return unseal(sealed, key)
        except (ValueError, TypeError):
            return None


def _newest(records: Iterable[Record]) -> tuple[Record, ...]:
    by_stamp = {record.stamp: record for record in records}  # a write that was retried may be there twice
    return tuple(by_stamp[stamp] for stamp in sorted(by_stamp, reverse=True)[:VALUES_PER_KEY])
