"""Edges 1 and 4 of one request."""

from collections.abc import Awaitable

from xxhash import xxh3_64_hexdigest

from .asgi import (
    BODY,
    DESCRIBES_BODY,
    START,
    App,
    Message,
    Receive,
    Scope,
    Send,
    body_message,
    for_body,
    header,
    inner_scope,
    replay,
    share_routing,
    without,
)
from .dialects import model_in_path
from .dialects.base import Dialect
from .dialects.chat import Chat
from .dialects.chat.client import ClientEditor
from .events import EventKind
from .ledger.identity import Origin
from .ledger.recording import Recording
from .ledger.records import Kind
from .ledger.repair import Repair
from .ledger.visit import Visit
from .taps.context import current
from .wire.codings import decompressed
from .wire.sse import TooLarge

WRAPPED = "asgi_toolcall_passthrough.wrapped"
"""A scope key: an outer middleware of ours has this request already."""


async def respond(
    app: App,
    visit: Visit,
    dialect: Dialect,
    body: bytes,
    scope: Scope,
    receive: Receive,
    send: Send,
    *,
    is_rewritten: bool = False,
) -> None:
    """`is_rewritten`: the body is not the one that the scope's headers describe."""
    repair = await _open(visit, dialect, body, scope["path"])
    token = current.set(visit)
    try:
        while True:
            edited = repair.body if repair and repair.is_edited else body if is_rewritten else None
            inner = (dict(scope) if visit.ledger.observe else inner_scope(scope, edited)) | {WRAPPED: True}
            reply = _Reply(visit, repair, send) if repair else None
            try:
                await app(inner, replay(edited or body, receive), reply.send if reply else send)
            except Exception:
                if reply:
                    await reply.release()
                if not (reply and reply.is_withdrawn):  # Starlette raises after it has sent its 500
                    raise
            finally:
                del inner[WRAPPED]
                if not (reply and reply.is_withdrawn):
                    share_routing(inner, scope)
            if not (reply and reply.is_withdrawn):
                return
    finally:
        # A task that the app started keeps this context, and may go on to serve other requests.
        visit.close()
        current.reset(token)


async def _open(visit: Visit, dialect: Dialect, body: bytes, path: str) -> Repair | None:
    try:
        history = visit.client = visit.history(dialect, body)
    except Exception as error:
        visit.report_fault(error, "reading a request")
        return None
    if history is None:
        return None
    model = history.document.view.model or model_in_path(path)
    route = xxh3_64_hexdigest(path.rstrip("/").partition(":")[0].encode(errors="replace"))  # a path can hold a key
    repair = Repair(visit, history, Origin(f"route {route}", model), Kind.SHOWN)
    await repair.prepare(blocking=False)
    return repair


class _Reply:
    """Edge 4, for one call of the app."""

    def __init__(self, visit: Visit, repair: Repair, send: Send) -> None:
        self.is_withdrawn = False
        """The app refused the request, the client saw nothing, and there is another request to try."""
        self._visit, self._repair, self._send = visit, repair, send
        self._held_start: Message | None = None
        self._held: list[bytes] = []
        self._held_bytes = 0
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
            return
        if self._held_start:
            await self._hold(self._held_start, message)
            return
        more = message.get("more_body")
        if editor := self._editor:
            chunk = message.get("body", b"")
            try:
                edited = editor.feed(chunk) if more else editor.feed(chunk) + editor.close()
            except Exception as error:
                edited = self._stop_editing(error, editor.unsent)
            if edited is not chunk:
                if editor.added:
                    await self._note_added(editor)
                message = body_message(edited, more=bool(more))
        if self._recording:
            await self._record(self._recording, message.get("body", b""), at_end=not more)
        self._is_passing = self._recording is None
        await self._send(message)

    async def _start(self, message: Message) -> None:
        visit, repair, status = self._visit, self._repair, message["status"]
        message = {**message, "headers": list(message.get("headers", ()))}
        if repair.wants_error(status) and (not visit.upstream_calls or repair.has_restored):
            self._held_start = message
            return
        await repair.conclude(status, blocking=False)
        if 200 <= status < 300:
            coding, dialect = header(message, b"content-encoding"), repair.history.dialect
            if visit.needs_fallback:
                self._recording = Recording(repair, coding)
            if isinstance(dialect, Chat) and coding in ("", "identity") and not visit.ledger.observe:
                kind, length = header(message, b"content-type").lower(), header(message, b"content-length")
                is_whole = "/json" in kind and bool(length or not repair.history.document.view.stream)
                self._editor = ClientEditor(dialect, visit.replies, visit.ledger.max_body_bytes, is_whole=is_whole)
                if is_whole and length:
                    self._held_start = message
                    return
                message["headers"] = without(message["headers"], DESCRIBES_BODY)
        await self._send(message)

    async def _hold(self, start: Message, message: Message) -> None:
        self._held.append(message.get("body", b""))
        self._held_bytes += len(self._held[-1])
        if message.get("more_body"):
            if self._held_bytes > self._visit.ledger.max_body_bytes:
                self._recording = None
                self._stop_editing(TooLarge(), b"")
                await self.release()
            return
        body = b"".join(self._held)
        if editor := self._editor:
            try:
                edited = editor.document(body)
            except Exception as error:
                edited = self._stop_editing(error, body)
            await self._note_added(editor)
            if edited is not body:
                body, start["headers"] = edited, for_body(start["headers"], edited)
            if self._recording:
                await self._record(self._recording, body, at_end=True)
        elif self._repair.retry(start["status"], decompressed(body, header(start, b"content-encoding"))):
            self.is_withdrawn, self._held_start = True, None
            return
        else:
            await self._repair.conclude(start["status"], blocking=False)
        self._held = [body]
        await self.release(more=False)

    async def release(self, *, more: bool = True) -> None:
        """Send what is held, as it is."""
        if start := self._held_start:
            self._held_start = None
            await self._send(start)
            await self._send(body_message(b"".join(self._held), more=more))
            self._held = []

    def _stop_editing(self, error: Exception, unsent: bytes) -> bytes:
        self._editor = None
        self._visit.report_unread(error)
        return unsent

    async def _note_added(self, editor: ClientEditor) -> None:
        added, editor.added = editor.added, []
        try:
            await self._repair.record(added, kind=Kind.ADDED, blocking=False)
        except Exception as error:
            self._visit.report_fault(error, "recording")

    async def _record(self, recording: Recording, chunk: bytes, *, at_end: bool) -> None:
        if not self._visit.needs_fallback:  # a streaming proxy can answer before it calls upstream
            self._recording = None
        elif recording.feed(chunk) or at_end:
            await recording.save(at_end=at_end, blocking=False)
            if at_end:
                self._visit.report(EventKind.UPSTREAM_NOT_SEEN, 1, self._repair.history.dialect.name)
