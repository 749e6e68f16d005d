"""The assistant turns of a request.

A request is mostly the one before it plus a step. So a scan is kept with a hash of the bytes that it covered, and
the next request that holds those bytes is read only around them.
"""

from collections.abc import Sequence
from copy import copy
from typing import Any

from msgspec import DecodeError, Raw, Struct
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from ..dialects.base import Dialect, Role
from ..dialects.turns import content_pieces
from ..wire.document import Document, Patches, Span
from ..wire.values import elements, mask
from .cache import Cache
from .identity import Setting
from .plan import Plan
from .records import Kind
from .scan import TURN_BYTES, Placed, Scan, digest, read_entry

_UNSETTLED = 12
"""Clients move cache markers among this many last entries."""
_BRANCHES = 4
"""How many histories that begin alike are kept apart."""
_SMALLEST_LEVEL = 7


class _Kept(Struct, eq=False):
    scan: Scan
    lead_in: int
    """How far before the anchor its bytes start."""
    length: int
    digest: bytes
    continues: str
    plans: dict[Kind, Plan]
    size: int = 0


class History:
    def __init__(self, dialect: Dialect, body: bytes, tenant: bytes, cache: Cache) -> None:
        """Raises one of `UNREADABLE` if the body is not a request of this dialect."""
        self.dialect, self._tenant, self._cache = dialect, tenant, cache
        self._seed = int.from_bytes(tenant[:8])
        self.plans: dict[Kind, Plan] = {}
        """What was last decided for this conversation, at edge 2 and at edge 1."""
        try:
            self._read(dialect.open(body, body))
        except DecodeError:
            self._read(dialect.open(body, mask(body)))

    def _read(self, document: Document) -> None:
        self.document, text = document, document.text
        # Some point that stays put from one request to the next, and comes after a system prompt that may not.
        self._anchor = max(0, text.find(b'"user"', max(0, text.find(b'"%s"' % self.dialect.history_key.encode()))))
        self._resumed: tuple[object, _Kept] | None = None
        self._kept: _Kept | None = None
        self.offset: int | None = None
        """Where the first entry that is not a system message starts, if that is known."""
        scan = self._resume() or self._scan_all()
        self.turns, self.question, self.has_fields = scan.turns, scan.question, scan.has_fields
        self.setting = Setting(scan.conversation, self.system + scan.later_system)
        """What comes before the reply."""

    def setting_of(self, placed: Placed) -> Setting:
        return Setting(placed.conversation, self.system + placed.later_system)

    def entries_of(self, placed: Placed) -> list[Raw]:
        if self.offset is None:
            return self.document.entries[self.lead + placed.start : self.lead + placed.stop]
        text = self.document.text[self.offset + placed.span[0] : self.offset + placed.span[1]]
        return [Raw(text)] if placed.stop - placed.start == 1 else elements(b"[%s]" % text)

    def edited(self, patches: Patches) -> bytes:
        """The body with other entries, or none, in the places of some turns."""
        if self.offset is not None and all(patches.texts):
            return self.document.patched(self.offset, patches)
        entries: list[Any] = list(self.document.entries)
        by_start = {placed.span[0]: placed for placed in self.turns}
        for gap, text in zip(reversed(patches.gaps), reversed(patches.texts), strict=True):
            placed = by_start[gap.stop]
            entries[self.lead + placed.start : self.lead + placed.stop] = [text] if text else []
        return self.document.with_entries(entries)

    @property
    def settled(self) -> int:
        """How many turns the next request is likely to share."""
        return len(self._kept.scan.turns) if self._kept else 0

    def weigh(self, more_bytes: int) -> None:
        """Count something that was noted on a turn."""
        if self._kept:
            self._kept.scan.size += more_bytes

    def keep(self) -> None:
        """Keep the scan for the next request, with what has been decided for it."""
        if not (kept := self._kept):
            return
        kept.plans = self.plans.copy()
        kept.size = TURN_BYTES + kept.scan.size + sum([plan.size for plan in self.plans.values()])
        level = (kept.length - kept.lead_in).bit_length() - 1
        key, outgrown = self._key(level), None
        if self._resumed:
            old_key, outgrown = self._resumed
            if old_key != key:
                self._put(old_key, [each for each in self._cache.get(old_key) or () if each is not outgrown])
        others = [each for each in self._cache.get(key) or () if each is not outgrown and each.digest != kept.digest]
        self._put(key, [kept, *others[: _BRANCHES - 1]])

    def _put(self, key: object, branches: list[_Kept]) -> None:
        if branches:
            self._cache.put(key, branches, sum([each.size for each in branches]))
        else:
            self._cache.discard(key)

    def _key(self, level: int) -> object:
        """A scan is filed under the longest run of 2**level bytes from the anchor that it covers."""
        run = memoryview(self.document.text)[self._anchor : self._anchor + (1 << level)]
        return self._tenant, self.dialect.name, xxh3_64_intdigest(run)

    def _digest(self, start: int, length: int) -> bytes:
        return xxh3_128_digest(memoryview(self.document.text)[start : start + length], self._seed)

    def _resume(self) -> Scan | None:
        document = self.document
        for level in range((len(document.text) - self._anchor).bit_length() - 1, _SMALLEST_LEVEL - 1, -1):
            key = self._key(level)
            for kept in self._cache.get(key) or ():
                start = self._anchor - kept.lead_in
                if start < 0 or self._digest(start, kept.length) != kept.digest:
                    continue
                before, after = document.around(start, start + kept.length) or (None, [])
                if before is None or self._take_system(before) < len(before) or self._continues != kept.continues:
                    continue
                self._resumed, self._kept, self.offset, self.plans = (key, kept), kept, start, kept.plans.copy()
                spans = document.spans_after(start + kept.length, after)
                return self._advance(_copy(kept.scan), after, [(a - start, b - start) for a, b in spans])
        return None

    def _scan_all(self) -> Scan:
        entries = self.document.entries
        entries = entries[self._take_system(entries) :]
        # A first request has no turn to edit or to keep.
        spans = (self.document.locate() or [])[self.lead :] if len(entries) > 1 else []
        if spans:
            self.offset = start = spans[0][0]
            spans = [(a - start, b - start) for a, b in spans]
        scan = Scan(self._seed, self._continues.encode(), [])
        return self._advance(scan, entries, spans or [(at, at) for at in range(len(entries))])

    def _take_system(self, entries: Sequence[Raw]) -> int:
        request = self.document.view
        pieces, self.lead, self._continues = content_pieces(request.system), 0, str(request.continues)
        for entry in entries:
            role, content = read_entry(self.dialect, entry)
            if role is not Role.SYSTEM:
                break
            pieces += content
            self.lead += 1
        self.system = digest(pieces, self._seed)
        return self.lead

    def _advance(self, scan: Scan, entries: list[Raw], spans: list[Span]) -> Scan:
        """Scan to the end, and note the furthest state that the next request is likely to share."""
        dialect, settled = self.dialect, len(entries)
        read = [read_entry(dialect, entry) for entry in entries]
        for at in range(max(0, settled - _UNSETTLED), settled):
            if b'"cache_control"' in bytes(entries[at]):
                settled = at
                break
        while settled and read[settled - 1][0] is Role.ASSISTANT:  # the next entry may join it
            settled -= 1
        scan.take(dialect, entries, read[:settled], spans)
        if settled and scan.turns and (start := self.offset) is not None:
            length, lead_in = spans[settled - 1][1], self._anchor - start
            if length - lead_in >= 1 << _SMALLEST_LEVEL:
                self._kept = _Kept(scan, lead_in, length, self._digest(start, length), self._continues, {})
        if settled < len(entries):
            scan = _copy(scan)
            scan.take(dialect, entries[settled:], read[settled:], spans[settled:])
        return scan


def _copy(scan: Scan) -> Scan:
    scan = copy(scan)
    scan.turns = scan.turns.copy()
    return scan
