"""Edge 4, for one call of the wrapped app."""

from collections.abc import Awaitable

from ..asgi import BODY, DESCRIBES_BODY, START, Message, Send, body_message, for_body, header, without
from ..dialects.reader import ClientEditor
from ..events import EventKind
from ..ledger.records import Kind
from ..wire.codings import UnknownCoding, decompressed, decompressor
from ..wire.framing import TooLarge
from .driver import ModelCall
from .recording import Recording


class ClientReply:
    """Two kinds of reply are held to their end: a refusal that we may remedy, and JSON whose length we may change."""

    def __init__(self, call: ModelCall, send: Send) -> None:
        self.is_withdrawn = False
        """The app refused the request, the client saw nothing, and there is another request to try."""
        self._call, self._context, self._send = call, call.context, send
        self._held_start: Message | None = None
        self._held = bytearray()
        self._is_passing = False
        self._editor: ClientEditor | None = None
        self._recording: Recording | None = None

    def send(self, message: Message) -> Awaitable[None]:
        # Most frames of a stream need nothing, and are spared a coroutine.
        if self._is_passing and message.get("more_body"):
            editor = self._editor
            if editor is None or editor.passes(message.get("body", b"")):
                return self._send(message)
        return self._handle(message)

    async def _handle(self, message: Message) -> None:
        if self.is_withdrawn:
            return
        if message["type"] != BODY:
            await (self._start(message) if message["type"] == START else self._send(message))
        elif self._held_start:
            await self._hold(self._held_start, message)
        else:
            chunk, more = message.get("body", b""), bool(message.get("more_body"))
            edited = await self._pass(chunk, is_last=not more)
            self._is_passing = self._recording is None
            await self._send(message if edited is chunk else body_message(edited, more=more))

    async def _start(self, message: Message) -> None:
        context, call, status = self._context, self._call, message["status"]
        message = {**message, "headers": list(message.get("headers", ()))}
        if call.wants_error(status) and (not context.upstream_calls or call.has_additions):
            self._held_start = message
            return
        await call.conclude(status)
        if 200 <= status < 300:
            self._watch(header(message, b"content-encoding"))
        if self._editor:
            if header(message, b"content-length") and "/json" in header(message, b"content-type").lower():
                self._held_start = message
                return
            message["headers"] = without(message["headers"], DESCRIBES_BODY)
        await self._send(message)

    def _watch(self, coding: str) -> None:
        context, call = self._context, self._call
        try:
            decompress = decompressor(coding)
        except UnknownCoding as error:
            if context.needs_fallback:
                context.report_unread(error)
            return
        if context.needs_fallback:
            self._recording = Recording(call, decompress, edits=False)
        if not (decompress or context.worker.observe):
            self._editor = call.history.dialect.client_editor(context.vendor_replies, context.worker.max_body_bytes)

    async def _hold(self, start: Message, message: Message) -> None:
        self._held += message.get("body", b"")
        if message.get("more_body"):
            if len(self._held) > self._context.worker.max_body_bytes:
                self._editor = self._recording = None
                self._context.report_unread(TooLarge())
                await self.release()
            return
        body = bytes(self._held)
        if self._editor:
            if (edited := await self._pass(body, is_last=True)) != body:
                self._held[:], start["headers"] = edited, for_body(start["headers"], edited)
        elif self._call.retry(start["status"], decompressed(body, header(start, b"content-encoding"))):
            self.is_withdrawn, self._held_start = True, None
            return
        else:
            await self._call.conclude(start["status"])
        await self.release(more=False)

    async def release(self, *, more: bool = True) -> None:
        """Send what is held, as it is."""
        if start := self._held_start:
            self._held_start = None
            await self._send(start)
            await self._send(body_message(bytes(self._held), more=more))
            self._held.clear()

    async def _pass(self, chunk: bytes, *, is_last: bool) -> bytes:
        """Edit a piece of the body, and store what must be stored before the client has it."""
        if editor := self._editor:
            chunk = editor.feed(chunk) + editor.close() if is_last else editor.feed(chunk)
            if editor.has_news:
                await self._note_edits(editor)
        if self._recording and not self._context.needs_fallback:  # a proxy can answer before it calls upstream
            self._recording = None
        if recording := self._recording:
            recording.feed(chunk)
            if is_last:
                await recording.finish()
                if not recording.reader.fault:
                    self._context.report(EventKind.UPSTREAM_NOT_SEEN, 1, self._call.history.dialect.name)
            elif recording.reader.has_news:
                await recording.save()
        return chunk

    async def _note_edits(self, editor: ClientEditor) -> None:
        added, editor.added, editor.has_news = editor.added, [], False
        if editor.fault:
            self._editor = None
            self._context.report_unread(editor.fault)
        try:
            await self._call.record(added, Kind.ADDED)
        except Exception as error:
            self._context.report_fault(error, "recording")
