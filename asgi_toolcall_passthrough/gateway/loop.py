"""Call the app, run the tools, feed the results back, and repeat: the one driver for every API."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence

import anyio
import anyio.lowlevel

from ..asgi import BODY, DESCRIBES_BODY, Message, Receive, Send, body_message, header, send_json, without
from ..background import helper_tasks
from ..edges.context import RequestContext
from ..events import EventKind
from ..wire.values import Object
from .calls import Limits, ToolCall, run_calls
from .links import KnownUrls, canonical, urls_known_from
from .request import LoopRequest
from .round import Round
from .tools import Outcome

CallApp = Callable[[bytes, set[int], Receive, Send], Awaitable[None]]
"""Sends one round through the four edges, given its body and the marks of the thinking blocks that we put in it."""
_GRACE = 2.0
"""Seconds for an app to end its body after the end marker. Proxies bill there."""


class Loop:
    def __init__(
        self, context: RequestContext, request: LoopRequest, limits: Limits, call_app: CallApp, send: Send
    ) -> None:
        self._context, self._request, self._limits = context, request, limits
        self._call_app, self._send = call_app, send
        self._api = request.api
        self._composer = self._api.composer(self._api, request.declared)
        self._round: Round | None = None
        self._tools = anyio.CancelScope()
        self._is_streaming = self._is_finished = self._is_closed = self._must_resend = False
        self._was_quiet = self._client_left = self._ran_tools = False
        self._found_texts: list[str] = []
        """What this loop's searches and fetches have returned."""
        self._known_urls: KnownUrls | None = None

    async def run(self, receive: Receive) -> None:
        try:
            await self._run_rounds(receive)
        except Exception:
            if self._composer.rounds > 1 or self._is_streaming:
                with contextlib.suppress(OSError):
                    await self._fail(500, {"message": "The gateway's upstream call failed."})
                    await self._close_stream()
            raise
        await self._close_stream()

    async def _run_rounds(self, receive: Receive) -> None:
        async with helper_tasks() as tasks:
            tasks.start_soon(self._watch_client, receive)
            if self._request.is_streamed:
                tasks.start_soon(self._keep_alive)
            try:
                while not (self._is_finished or self._client_left):
                    await self._run_round()
            finally:
                tasks.cancel_scope.cancel()

    async def _watch_client(self, receive: Receive) -> None:
        """The one reader of the real `receive`. While tools run, nobody else would notice a disconnect."""
        while (await receive())["type"] != "http.disconnect":
            await anyio.lowlevel.checkpoint()
        self._leave()

    def _leave(self) -> None:
        self._client_left = True
        self._tools.cancel()
        if self._round:
            self._round.abandon()

    async def _keep_alive(self) -> None:
        while True:
            self._was_quiet = True
            await anyio.sleep(self._limits.ping_interval)
            if self._was_quiet and self._is_streaming and not self._is_finished:
                try:
                    await self._send(body_message(self._composer.ping, more=True))
                except OSError:
                    return self._leave()

    async def _run_round(self) -> None:
        composer, request = self._composer, self._request
        if not self._must_resend:
            composer.begin_round()
        self._must_resend = False
        self._context.report(EventKind.GATEWAY_ROUND, 1, request.dialect.name)
        limit = self._context.worker.max_body_bytes
        this = self._round = Round(composer, limit, self._on_start, self._forward, self._on_end, self._close_stream)

        async def receive() -> Message:
            await this.said_all.wait()
            # An upstream may keep its stream open after the end marker, and the next round must not wait for that.
            with anyio.move_on_after(None if self._is_finished else _GRACE):
                await this.is_over.wait()
            return {"type": "http.disconnect"}

        # Tools run only once this has returned: an app that crashes can still end its stream cleanly.
        await self._call_app(
            request.body(is_last=self._is_last), request.hidden_rounds.our_thinking, receive, this.send
        )
        if self._is_finished or self._client_left or self._must_resend:
            return
        if not this.has_ended:
            await self._fail(502, {"message": "The model's reply ended early."})
            return
        with anyio.CancelScope() as self._tools:
            await self._run_tools(this)

    @property
    def _is_last(self) -> bool:
        return self._composer.rounds >= self._limits.max_rounds

    async def _on_start(self, this: Round) -> None:
        kind = header(this.start, b"content-type").lower()
        this.is_stream = this.status == 200 and (
            "event-stream" in kind or (self._request.is_streamed and "json" not in kind)
        )
        if self._composer.rounds == 1 and this.is_stream:
            self._is_streaming = True
            headers = without(this.start.get("headers", ()), DESCRIBES_BODY | {b"content-encoding"})
            await self._send({**this.start, "headers": headers, "trailers": False})
        elif this.status == 200 and this.is_stream != self._is_streaming:
            this.is_stream, this.problem = False, "The model's reply changed between streamed and buffered."

    async def _forward(self, frames: bytes) -> None:
        if frames and self._is_streaming:
            self._was_quiet = False
            await self._send({"type": BODY, "body": frames, "more_body": True})

    async def _on_end(self, this: Round) -> None:
        """Answer now unless there are tools to run. The app returns only after its background tasks."""
        composer = self._composer
        is_first = composer.rounds == 1 and not this.is_stream
        if this.status != 200 and await self._request.amend(this.status, this.error, is_last=self._is_last):
            self._must_resend = True
        elif is_first and not this.is_cut and (this.status != 200 or this.problem):
            await self._pass_on(this)
        elif this.status != 200 or (this.problem and not this.is_stream and not this.is_cut):
            await self._fail(this.status, this.error or {"message": this.problem}, this)
        elif composer.failed:
            await self._end_stream(b"")
        elif this.problem or not composer.ended:
            await self._fail(502, {"message": this.problem or "The model's stream ended early."})
        elif not self._has_calls_to_run():
            parts = composer.visible_parts()
            await self._finish(this, parts, self._api.standing(parts), [])

    def _has_calls_to_run(self) -> bool:
        composer = self._composer
        may_run = composer.is_whole and not (self._is_last or self._request.forbids_tools)
        return may_run and composer.hides_calls and bool(composer.our_calls())

    async def _pass_on(self, this: Round) -> None:
        self._is_finished = True
        await self._send({**this.start, "trailers": False})
        await self._send(body_message(bytes(this.held), more=False))

    async def _run_tools(self, this: Round) -> None:
        composer, api, declared = self._composer, self._api, self._request.declared
        parts, visible, calls = api.standing(composer.parts()), composer.visible_parts(), composer.our_calls()
        native = [at for at, call in enumerate(calls) if declared[call.name].is_native]
        before = len(composer.earlier)
        composer.earlier += visible
        composer.shows_native_calls |= bool(native)
        await self._forward(b"".join([composer.native_call_begins(calls[at]) for at in native[:1]]) + composer.ping)
        self._ran_tools = True
        outcomes = await run_calls(calls, declared, self._limits, self._context.report)
        self._note_sources(calls, outcomes)
        await self._show_native_calls([(calls[at], outcomes[at]) for at in native])
        results = [api.result(call.id, outcome) for call, outcome in zip(calls, outcomes, strict=True)]
        parts = [api.with_empty_input(part) if self._is_malformed(part) else part for part in parts]
        if composer.has_client_calls():
            composer.earlier, shown = composer.earlier[:before], composer.earlier[before:]
            await self._finish(this, shown, parts, results)
        else:
            self._request.extend(composer, parts, calls, results)

    def _note_sources(self, calls: Sequence[ToolCall], outcomes: Sequence[Outcome]) -> None:
        self._known_urls = None
        for call, outcome in zip(calls, outcomes, strict=True):
            if not outcome.error_code and (found := self._request.declared[call.name].tool.sources(outcome.value)):
                self._composer.sources |= {canonical(source.url): source for source in found}
                self._found_texts.append(outcome.text)

    def known_urls(self) -> KnownUrls:
        """Only a fetch asks, so no other loop pays for reading the history."""
        if self._known_urls is None:
            self._known_urls = urls_known_from(self._request.dialect, self._request.entries_so_far())
            self._known_urls.add_trusted("\n".join(self._found_texts))
        return self._known_urls

    def _is_malformed(self, part: Object) -> bool:
        call = self._api.call_of(part)
        if call is None or call.name not in self._request.declared:
            return False
        return call.arguments == "" or not isinstance(call.parsed(), dict)

    async def _show_native_calls(self, native: Sequence[tuple[ToolCall, Outcome]]) -> None:
        """Each call with its result. The first call was shown before the tools ran."""
        for position, (call, outcome) in enumerate(native):
            begin = self._composer.native_call_begins(call) if position else b""
            await self._forward(begin + self._composer.native_call_ends(outcome))

    async def _finish(self, this: Round, shown: list[Object], last: list[Object], pending: list[Object]) -> None:
        composer, request = self._composer, self._request
        if self._is_streaming or composer.shows_native_calls:
            shown = composer.earlier + shown
        try:
            ids = composer.reply_ids() if request.can_be_continued else None
            await request.hidden_rounds.remember(shown, request.hidden, last, pending, ids)
        except Exception as error:
            self._context.report_fault(error, "remembering hidden rounds")
        if self._is_streaming:
            await self._end_stream(composer.last_frames(shown))
        elif composer.is_untouched:
            await self._pass_on(this)
        else:
            document = composer.document(shown)
            self._is_finished = True
            await send_json(self._send, 200, document, this.start.get("headers", ()))

    async def _end_stream(self, frames: bytes) -> None:
        self._is_finished = True
        await self._forward(frames)

    async def _close_stream(self) -> None:
        """Not before the app's own body ends: the server would tell it that the client has gone."""
        if self._is_streaming and self._is_finished and not self._is_closed:
            self._is_closed = True
            await self._send(body_message(b"", more=False))

    async def _fail(self, status: int, stated: Object, this: Round | None = None) -> None:
        if self._is_finished or self._client_left:
            return
        status = status if status >= 400 else 502
        error = self._request.dialect.error(status, f"The model's call failed with status {status}.")
        error["error"] |= {key: value for key, value in stated.items() if key in error["error"]}
        if self._is_streaming:
            await self._end_stream(self._composer.error_frames(error))
        else:
            self._is_finished = True
            headers = list(this.start.get("headers", ())) if this else []
            if self._ran_tools:  # or the SDKs would send the request again by themselves, and the tools would run twice
                headers = [*without(headers, (b"x-should-retry",)), (b"x-should-retry", b"false")]
            await send_json(self._send, status, error, headers)
