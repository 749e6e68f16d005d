"""Record a reply as it passes, without ever failing it."""

from ..dialects.reader import ReplyReader
from ..wire.codings import Decompress, UnknownCoding, decompressor
from .repair import Repair


class Recording:
    """For each chunk: `if recording.feed(chunk): await recording.save()`, and only then release the chunk."""

    __slots__ = ("_decompress", "_repair", "reader")

    def __init__(self, repair: Repair, coding: str = "") -> None:
        self._repair = repair
        self._decompress: Decompress | None = None
        self.reader: ReplyReader | None = ReplyReader(repair.history.dialect, repair.visit.ledger.max_body_bytes)
        try:
            self._decompress = decompressor(coding)
        except UnknownCoding as error:
            self._give_up(error)

    def feed(self, chunk: bytes) -> bool:
        if self.reader is None:
            return False
        try:
            return self.reader.feed(self._decompress(chunk) if self._decompress else chunk)
        except Exception as error:
            self._give_up(error)
            return False

    async def save(self, *, at_end: bool = False, blocking: bool) -> None:
        if reader := self.reader:
            try:
                if at_end:
                    reader.close()
                await self._repair.record(reader.new_turns(), blocking=blocking)
            except Exception as error:
                self._give_up(error)
        if at_end:
            self.reader = None

    def _give_up(self, error: Exception) -> None:
        visit = self._repair.visit
        if self.reader in visit.replies:
            visit.replies.remove(self.reader)
        self.reader = None
        visit.report_unread(error)
