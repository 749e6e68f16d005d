"""Edge 4, for one call of the wrapped app."""

from collections.abc import Awaitable

import anyio

from ..asgi import BODY, DESCRIBES_BODY, START, Message, Send, body_message, for_body, header, without
from ..background import Background
from ..dialects.reader import ClientEditor
from ..events import EventKind
from ..ledger.attempts import RETRIED_AT_EDGE_1
from ..ledger.records import Kind
from ..wire.codings import Decompress, UnknownCoding, decompressed, decompressor
from ..wire.framing import TooLarge
from .driver import ModelCall
from .shown import ShownRecording, correct_records

_REFUSAL_SECONDS = 0.5
"""How long the client waits for the status of a refusal whose body is slow."""


class ClientReply:
    """Two kinds of reply are held to their end: a refusal that we may remedy, and JSON whose length we may change."""

    def __init__(self, call: ModelCall, send: Send) -> None:
        self.is_withdrawn = False
        """The app refused the request, the client saw nothing, and there is another request to try."""
        self._call, self._context, self._send = call, call.context, send
        self._status = 0
        self._held_start: Message | None = None
        self._held: list[bytes] = []
        self._held_bytes = 0
        self._timer: Background | None = None
        self._is_read = False
        """The body is a model's reply that we can read."""
        self._decompress: Decompress | None = None
        self._editor: ClientEditor | None = None
        self._shown: ShownRecording | None = None

    def send(self, message: Message) -> Awaitable[None]:
        # Most frames of a stream need nothing, and are spared a coroutine.
        if (shown := self._shown) and message.get("more_body"):
            editor, chunk = self._editor, message.get("body", b"")
            if editor is None or editor.takes_unchanged(chunk):
                return self._save_and_send(shown, message) if shown.feed(chunk) else self._send(message)
        return self._handle(message)

    async def _save_and_send(self, shown: ShownRecording, message: Message) -> None:
        await shown.save()
        await self._send(message)

    async def _handle(self, message: Message) -> None:
        if self._timer and not self._held_start:
            await self._timer.wait()  # it is sending what was held
        if self.is_withdrawn:
            return
        if message["type"] != BODY:
            await (self._start(message) if message["type"] == START else self._send(message))
        elif self._held_start:
            await self._hold(self._held_start, message)
        else:
            chunk, more = message.get("body", b""), bool(message.get("more_body"))
            edited = await self._pass(chunk, is_last=not more) if self._is_read else chunk
            await self._send(message if edited is chunk else body_message(edited, more=more))

    async def _start(self, message: Message) -> None:
        context, call = self._context, self._call
        status = self._status = message["status"]
        message = {**message, "headers": list(message.get("headers", ()))}
        # If a tapped call was refused, edge 2 has already tried all that we could.
        is_the_apps_own = not context.upstream_status or (context.upstream_status < 400 and call.has_additions)
        if call.wants_error(status) and is_the_apps_own:
            self._held_start, self._timer = message, Background(self._release_in_time)
            return
        await call.conclude(status)
        if status == 500:
            await call.note_crash()
        if 200 <= status < 300 and call.makes_turn:
            self._watch(header(message, b"content-encoding"))
        if self._editor:
            if header(message, b"content-length") and "/json" in header(message, b"content-type").lower():
                self._held_start = message
                return
            message["headers"] = without(message["headers"], DESCRIBES_BODY)
        await self._send(message)

    def _watch(self, coding: str) -> None:
        context = self._context
        try:
            self._decompress, self._is_read = decompressor(coding), True
        except UnknownCoding as error:
            if not context.upstream_status:
                context.report_unread(error)
            return
        if not (self._decompress or context.worker.observe):
            dialect = self._call.history.dialect
            self._editor = dialect.client_editor(context.vendor_replies, context.worker.max_body_bytes)

    async def _hold(self, start: Message, message: Message) -> None:
        if chunk := message.get("body"):
            self._held.append(chunk)
            self._held_bytes += len(chunk)
        if message.get("more_body"):
            if self._held_bytes > self._context.worker.max_body_bytes:
                self._editor, self._is_read = None, False
                self._context.report_unread(TooLarge())
                await self._release()
            return
        self._held_start, self._held, body = None, [], b"".join(self._held)
        await self._stop_timer()
        if self._editor:
            if (edited := await self._pass(body, is_last=True)) != body:
                body, start["headers"] = edited, for_body(start["headers"], edited)
        elif await self._call.retry(start["status"], error := decompressed(body, header(start, b"content-encoding"))):
            self.is_withdrawn = True
            return
        elif start["status"] in RETRIED_AT_EDGE_1 or not await self._call.note_late_refusal(error):
            await self._call.conclude(start["status"])
        await self._send(start)
        await self._send(body_message(body, more=False))

    async def _release_in_time(self) -> None:
        await anyio.sleep(_REFUSAL_SECONDS)
        await self._release()

    async def _release(self) -> None:
        """Send what is held, as it is."""
        if start := self._held_start:
            self._held_start = None
            await self._send(start)
            await self._send(body_message(b"".join(self._held), more=True))

    async def on_exception(self) -> None:
        if self._status < 300:
            await self._call.note_crash()
        await self.flush()

    async def flush(self) -> None:
        """The app is done. If it has left its reply unfinished, the client still gets all that it has sent."""
        await self._release()
        if self._editor and (rest := self._editor.abandon()):
            await self._send(body_message(rest, more=True))

    async def close(self) -> None:
        """The app has returned, or has been cancelled."""
        await self._stop_timer()
        if self._context.issued:
            try:
                await (self._shown.settle() if self._shown else correct_records(self._call))
            except Exception as error:
                self._context.report_fault(error, "recording")
            self._context.issued = []

    async def _stop_timer(self) -> None:
        if timer := self._timer:
            self._timer = None
            await timer.cancel()

    async def _pass(self, chunk: bytes, *, is_last: bool) -> bytes:
        """Edit a piece of the body, and store what must be stored before the client has it."""
        if not self._shown and ((chunk and not chunk.isspace()) or is_last):
            self._shown = ShownRecording(self._call, self._decompress)
        if editor := self._editor:
            chunk = editor.feed(chunk) + editor.close() if is_last else editor.feed(chunk)
            if editor.has_news:
                await self._note_edits(editor)
        if shown := self._shown:
            try:
                if shown.feed(chunk):
                    await shown.save()
                if is_last:
                    await shown.finish()
            except Exception as error:
                self._context.report_fault(error, "recording")
        return chunk

    async def _note_edits(self, editor: ClientEditor) -> None:
        call, context = self._call, self._context
        added, editor.added, editor.has_news = editor.added, [], False
        if editor.fault:
            self._editor = None
            context.report_unread(editor.fault)
        if not added:
            return
        if self._shown:
            self._shown.added |= {field.slot for turn in added for field in turn.fields}
        try:
            await context.records.save([call.new_record(Kind.ADDED, turn) for turn in added], Kind.SHOWN)
            context.report(EventKind.FORWARDED, len(added), call.history.dialect.name)
        except Exception as error:
            context.report_fault(error, "recording")
