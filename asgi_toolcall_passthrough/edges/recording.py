"""Record a reply as it passes, and at edge 3 hand on its edited bytes. A fault of ours never fails it."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence

from ..blocking import run_blocking
from ..dialects.reader import ReplyReader
from ..dialects.turns import Turn
from ..wire.codings import Decompress
from .driver import ModelCall

StoreTurns = Callable[[Sequence[Turn], str], Awaitable[None]]
"""Stores a reply's turns, given the model that it names."""


class Recording:
    """For each chunk: `feed` it, `save` if the reader has news, and only then pass on what `feed` returned."""

    def __init__(self, call: ModelCall, decompress: Decompress | None, record: StoreTurns, *, edits: bool) -> None:
        """With `edits`, what comes out is decompressed, has its tags and is mended. Without, it is what went in."""
        self.edits = edits
        context, history = call.context, call.history
        self.reader = ReplyReader(
            history.dialect,
            history.document.view,
            context.vendor_replies,
            context.worker.max_body_bytes,
            call.tagger() if edits else None,
        )
        self._call, self._decompress, self._record = call, decompress, record
        self._has_failed = False
        self.feed: Callable[[bytes], bytes] = self._feed if decompress or not edits else self.reader.feed

    def _feed(self, chunk: bytes) -> bytes:
        try:
            plain = self._decompress(chunk) if self._decompress else chunk
        except Exception as error:
            if self.edits and self.reader.framing:
                raise  # the proxy has had the start decompressed, so it cannot use the rest as it is
            self._decompress = None
            self.reader.fail(error)
            return chunk
        edited = self.reader.feed(plain)
        return edited if self.edits else chunk

    async def save(self) -> None:
        reader = self.reader
        if refusal := reader.refusal:
            reader.refusal = b""
            if not await self._call.note_late_refusal(refusal):
                await self._call.note_crash()
        if not reader.fault:
            try:
                await self._record(reader.new_turns(), reader.model)
            except Exception as error:
                self._call.context.report_fault(error, "recording")
        elif not self._has_failed:
            self._has_failed = True
            self._call.context.report_unread(reader.fault)
        reader.has_news = False

    async def finish(self) -> bytes:
        """The body has ended in good order. Returns what is still to be passed on."""
        rest = self.reader.close()
        if self.reader.has_news:
            await self.save()
        return rest if self.edits else b""

    async def abandon(self) -> bytes:
        """The body has broken off. Returns what is still to be passed on."""
        rest = self.reader.abandon()
        if self.reader.has_news:
            await self.save()
        return rest if self.edits else b""

    async def whole(self, body: bytes) -> bytes:
        return self.feed(body) + await self.finish()

    def passing(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        try:
            for chunk in chunks:
                edited = self.feed(chunk)
                if self.reader.has_news:
                    run_blocking(self.save())
                if edited:
                    yield edited
        except Exception:
            if rest := run_blocking(self.abandon()):
                yield rest
            raise
        if rest := run_blocking(self.finish()):
            yield rest

    async def passing_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        feed, reader = self.feed, self.reader
        try:
            async for chunk in chunks:
                edited = feed(chunk)
                if reader.has_news:
                    await self.save()
                if edited:
                    yield edited
        except Exception:
            if rest := await self.abandon():
                yield rest
            raise
        if rest := await self.finish():
            yield rest
