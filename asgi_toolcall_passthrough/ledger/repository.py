"""All reading and writing of records.

The store is the truth. This process's cache stands in for it in two cases only: while the store fails, and for a
turn that was recorded under a long id that no other turn can have. (Another worker can add a remedy
for such a turn. Its next record says so, and until then we pay for one refusal ourselves.) That a key had *no* record
is never remembered beyond one request.
"""

import time
from collections.abc import Callable, Sequence, Set
from typing import NamedTuple

from ..dialects.turns import Turn
from ..events import EventKind
from ..stores.base import VALUES_PER_KEY, Entry
from ..stores.guard import GuardedStore
from . import format_1
from .cache import Cache
from .keys import Conversation, Key, Lookup, NewRecord, id_key
from .matching import Found, has_current_record, is_enough
from .records import Kind, Record
from .sealing import holds_only_slots, more_slots, name_in, nonce_of, seal, secret_key, unseal

_KEY_OVERHEAD, _RECORD_OVERHEAD = 700, 1500
_KEYS_PER_READ = 800
"""A very long history must neither miss the deadline of a read, nor keep others from the store."""
_REMEMBERED_KEYS = 10_000
"""By one request. More would lengthen the pauses of Python's garbage collector, which stop every stream."""
_CACHED_KEYS = 4
"""How many of a new record's keys the cache takes: as many as a lookup uses."""


class _Opened(NamedTuple):
    record: Record
    nonce: bytes
    """It tells, with no need to unseal, that a stored value is this record."""
    size: int
    is_unconfirmed: bool = False
    """We wrote it, and have not seen it in the store."""


class _Cached(NamedTuple):
    opened: Sequence[_Opened]
    trusted_until: float
    """After this, ask the store again. That also keeps the records alive there."""


class Repository:
    """One for each process."""

    def __init__(self, store: GuardedStore, cache: Cache, report: Callable[..., None]) -> None:
        self.store, self.cache, self.report = store, cache, report
        self.trust_seconds = min(3600.0, store.store.refresh_after)


class Records:
    """One request's use of the repository. It reads each key once.

    A *marker* is a stored note that a tenant has records, on the client's side or the vendor's, for the model that the
    client names. Where there is none, there is nothing to find.
    """

    def __init__(self, repository: Repository, tenant: bytes) -> None:
        self.model = ""
        self.has_missed_a_read = False
        self.has_met_damage = False
        self._repository, self._tenant = repository, tenant
        self._read: dict[Key, Sequence[Record]] = {}
        self._sealed: dict[int, tuple[bytes, bytes]] = {}
        """For a record's stamp: the record as it is stored, and a secret key that opens it."""
        self._markers: dict[Kind, bool] = {}

    async def look_up(
        self,
        conversation: Conversation,
        positions: Sequence[int],
        kinds: Set[Kind],
        *,
        trusts_cache: bool,
        rereads_last: bool = False,
    ) -> tuple[list[Lookup], Found]:
        """The records of some turns, in one read as a rule."""
        now, reread = time.monotonic(), len(conversation.ids) - 1 if rereads_last else None
        lookups: list[Lookup] = []
        found = Found()
        wanted: list[Key] = []
        # Format 1's keys are for turns that have no other record. Asking for them at once spares a second read.
        reads_ahead = bool(positions) and format_1.are_cheap(conversation.history, positions[-1])
        for position in positions:
            ids = conversation.ids[position]
            cached = self._cached(key := id_key(ids[0])) if ids else None
            records = [each.record for each in cached.opened] if cached else []
            if cached and is_enough(records, conversation, position, kinds):
                lookups.append(Lookup(position, (key,)))
                if trusts_cache and position != reread and cached.trusted_until > now:
                    found[key] = records
                    continue
            else:
                lookups.append(lookup := conversation.lookup(position))
                if reads_ahead and self._may_be_of_format_1(conversation, lookup):
                    lookup.by_format_1_rules = conversation.format_1_keys(position)
            wanted += lookups[-1].all_keys()
        if not wanted:
            return lookups, found
        found |= await self.read(wanted)
        old_keys: list[Key] = []
        for lookup in lookups:
            if not lookup.by_input or has_current_record(conversation, lookup, found):
                lookup.by_format_1_rules = ()
            elif not reads_ahead and self._may_be_of_format_1(conversation, lookup):
                lookup.by_format_1_rules = conversation.format_1_keys(lookup.position)
                old_keys += lookup.by_format_1_rules
        found |= await self.read(old_keys)
        return lookups, found

    def note_unrecorded(self, turn: Turn) -> None:
        """It has just been issued, and needs no record."""
        if turn.calls:
            self._repository.cache.put(self._unrecorded_key(turn), True, _KEY_OVERHEAD)

    def _unrecorded_key(self, turn: Turn) -> Key:
        return self._tenant, "unrecorded", self.model, hash(turn.calls)

    def _may_be_of_format_1(self, conversation: Conversation, lookup: Lookup) -> bool:
        """A tagged turn is not, nor is one that this process has seen issued."""
        turn = conversation.history.turns[lookup.position].turn
        return bool(lookup.by_input) and not self._repository.cache.get(self._unrecorded_key(turn))

    async def read(self, keys: Sequence[Key]) -> Found:
        found = Found()
        for start in range(0, len(keys), _KEYS_PER_READ):
            batch = {key: self._read.get(key) for key in keys[start : start + _KEYS_PER_READ]}
            if unread := [key for key, records in batch.items() if records is None]:
                batch |= (fresh := await self._read_store(unread))
                if len(self._read) < _REMEMBERED_KEYS:
                    self._read |= fresh
            found |= {key: records for key, records in batch.items() if records}
        return found

    async def _read_store(self, keys: Sequence[Key]) -> dict[Key, Sequence[Record]]:
        repository, now = self._repository, time.monotonic()
        secrets = [secret_key(self._tenant, key) for key in keys]
        markers = [kind for kind in (Kind.ISSUED, Kind.SHOWN) if self._must_read_marker(kind, now)]
        values = await repository.store.read([*map(name_in, secrets), *map(self._marker_name, markers)])

        self.has_missed_a_read |= values is None
        for kind, marker in zip(markers, values[len(keys) :] if values else [None] * len(markers), strict=True):
            self._markers[kind] = self.has_marker(kind) if marker is None else bool(marker)
            if marker:
                self._cache_marker(kind)
        opened: dict[bytes, _Opened | None] = {}
        found: dict[Key, Sequence[Record]] = {}
        oldest = now - repository.store.store.max_age
        for position, key in enumerate(keys):
            cached: _Cached | None = repository.cache.get((self._tenant, key))
            known = cached.opened if cached and cached.trusted_until > oldest else ()
            if values is not None and (known or values[position]):
                known = self._merge(key, secrets[position], values[position], known, opened)
            found[key] = [each.record for each in known] if known else ()
        if None in opened.values():
            self.has_met_damage = True
            repository.report(
                EventKind.STORE_FAULT, detail="a record is damaged, or from a later release; it is ignored"
            )
        return found

    def _merge(
        self,
        key: Key,
        secret: bytes,
        values: Sequence[bytes],
        known: Sequence[_Opened],
        opened: dict[bytes, _Opened | None],
    ) -> Sequence[_Opened]:
        """What the store has under a key, and our own writes that have not reached it. `opened` is by nonce."""
        cached = {each.nonce: each for each in known}
        slots = {nonce_of(value): value for value in values if holds_only_slots(value)}
        stored: dict[bytes, _Opened] = {}
        is_news = False
        for value in values:
            nonce = nonce_of(value)
            if slots.get(nonce) is value:
                continue
            if (each := opened.get(nonce)) is None:
                is_news = True
                record = cached[nonce].record if nonce in cached else _unsealed(value, secret, slots.get(nonce, value))
                each = opened[nonce] = _Opened(record, nonce, len(value)) if record else None
            if each:
                stored[nonce] = each
                if nonce not in slots:
                    self._sealed[each.record.stamp] = value, secret
        waiting = [each for each in known if each.is_unconfirmed and each.nonce not in stored]
        merged = sorted([*stored.values(), *waiting], key=lambda each: -each.record.stamp)[:VALUES_PER_KEY]
        if is_news or known:  # one key for a record is enough
            self._put(key, merged)
        return merged

    async def save(self, new_records: Sequence[NewRecord], marker: Kind | None = None) -> None:
        entries = []
        for new in new_records:
            secrets = [secret_key(self._tenant, key) for key in new.keys]
            sealed = seal(new.record, secrets)
            entries.append(Entry([name_in(secret) for secret in secrets], sealed))
            self._sealed[new.record.stamp] = sealed, secrets[0]
            opened = _Opened(new.record, nonce_of(sealed), len(sealed), is_unconfirmed=True)
            for key in new.keys[:_CACHED_KEYS]:
                cached = self._cached(key)
                self._put(key, [opened, *cached.opened[: VALUES_PER_KEY - 1]] if cached else [opened])
                self._read.pop(key, None)
        if marker is not None and not self.has_marker(marker):
            # It holds its own name, so that no two markers are one value.
            entries.append(Entry([self._marker_name(marker)], self._marker_name(marker)))
            self._markers[marker] = True
            self._cache_marker(marker)
        await self._repository.store.write(entries)

    async def add_keys(self, additions: Sequence[tuple[Record, Sequence[Key]]]) -> None:
        """Let more keys lead to records that this request has read or written."""
        entries = []
        for record, keys in additions:
            if record.stamp in self._sealed:
                sealed, secret = self._sealed[record.stamp]
                secrets = [secret_key(self._tenant, key) for key in keys]
                names = [name_in(each) for each in secrets]
                entries += [Entry(names, more_slots(sealed, secret, secrets)), Entry([name_in(secret), *names], sealed)]
                for key in keys:
                    self._read.pop(key, None)
        if entries:
            await self._repository.store.write(entries)

    def has_marker(self, kind: Kind) -> bool:
        """As far as is known, with no read."""
        if kind in self._markers:
            return self._markers[kind]
        return self._repository.cache.get((self._tenant, self._marker_key(kind))) is not None

    def has_any(self) -> bool:
        """Whether the tenant has records for this model, as far as is known with no read."""
        return self.has_marker(Kind.ISSUED) or self.has_marker(Kind.SHOWN)

    async def read_marker(self, kind: Kind) -> bool:
        if self._must_read_marker(kind, time.monotonic()):
            await self._read_store(())
        return self.has_marker(kind)

    def _must_read_marker(self, kind: Kind, now: float) -> bool:
        if kind in self._markers:
            return False
        cached = self._cached(self._marker_key(kind))
        if cached and cached.trusted_until > now:
            self._markers[kind] = True
        return kind not in self._markers

    def _marker_key(self, kind: Kind) -> Key:
        return "has records", self.model, int(kind)

    def _marker_name(self, kind: Kind) -> bytes:
        return name_in(secret_key(self._tenant, self._marker_key(kind)))

    def _cache_marker(self, kind: Kind) -> None:
        self._put(self._marker_key(kind), ())

    def _cached(self, key: Key) -> _Cached | None:
        cached: _Cached | None = self._repository.cache.get((self._tenant, key))
        return cached

    def _put(self, key: Key, opened: Sequence[_Opened]) -> None:
        size = _KEY_OVERHEAD + sum([_RECORD_OVERHEAD + each.size for each in opened])
        cached = _Cached(opened, time.monotonic() + self._repository.trust_seconds)
        self._repository.cache.put((self._tenant, key), cached, size)

    def forget_reads(self) -> None:
        self._read, self._sealed, self._markers = {}, {}, {}


def _unsealed(sealed: bytes, secret: bytes, slots: bytes) -> Record | None:
    try:
        return unseal(sealed, secret, slots)
    except (ValueError, TypeError):
        return None
