"""One call of the wrapped app: its reply goes into the composer, and from there to the client."""

from collections.abc import Awaitable, Callable

import anyio

from ..asgi import BODY, START, Message, header
from ..wire import sse
from ..wire.codings import Decompress, UnknownCoding, decompressed, decompressor
from ..wire.framing import TooLarge
from ..wire.values import UNREADABLE, Object, parse
from .apis.base import stated_error
from .apis.composer import Composer


class Round:
    """`forward` takes a stream's frames. `on_end` is called at the end marker, and `on_over` when the body ends."""

    def __init__(
        self,
        composer: Composer,
        limit: int,
        on_start: Callable[["Round"], Awaitable[None]],
        forward: Callable[[bytes], Awaitable[None]],
        on_end: Callable[["Round"], Awaitable[None]],
        on_over: Callable[[], Awaitable[None]],
    ) -> None:
        self.start: Message = {}
        self.is_stream = False
        self.held = bytearray()
        """A buffered body, as it came."""
        self.problem = ""
        self.said_all, self.is_over = anyio.Event(), anyio.Event()
        self.has_ended = False
        self._composer, self._limit = composer, limit
        self._on_start, self._forward, self._on_end, self._on_over = on_start, forward, on_end, on_over
        self._framing = sse.EventStream(limit)
        self._decompress: Decompress | None = None
        self._size = 0

    @property
    def status(self) -> int:
        return int(self.start.get("status", 0))

    @property
    def is_cut(self) -> bool:
        return self._size > self._limit

    @property
    def plain_body(self) -> bytes:
        return decompressed(bytes(self.held), header(self.start, b"content-encoding"))

    @property
    def error(self) -> Object:
        return stated_error(self.plain_body)

    async def send(self, message: Message) -> None:
        if message["type"] == START:
            self.start = message
            await self._on_start(self)
            try:
                self._decompress = decompressor(header(message, b"content-encoding") if self.is_stream else "")
            except UnknownCoding:
                self.problem = "The model's reply has a Content-Encoding that this gateway cannot read."
        if message["type"] != BODY:
            return
        more = message.get("more_body")
        if not self.has_ended:
            chunk = message.get("body", b"")
            self._size += len(chunk)
            if self._size > self._limit:
                self.problem = "The model's reply is over this gateway's limit (max_body_bytes)."
            elif not self.is_stream:
                self.held += chunk
            elif frames := self._compose(chunk, more):
                await self._forward(frames)
            composer = self._composer
            if not more or composer.ended or composer.failed or self.problem:
                self.has_ended = True
                self._take_end()
                await self._on_end(self)
                self.said_all.set()
        if not more:
            await self._on_over()
            self.is_over.set()

    def abandon(self) -> None:
        self.said_all.set()
        self.is_over.set()

    def _compose(self, chunk: bytes, more: object) -> bytes:
        composer, out = self._composer, []
        try:
            run = self._framing.feed(self._decompress(chunk) if self._decompress else chunk)
            if not more and (rest := self._framing.rest()).strip():
                run += rest + b"\n\n"
            for frame, payload in self._framing.frames(run):
                if payload and frame[-2:] != b"\n\n":
                    frame = sse.with_blank_line(frame)
                out.append(composer.take_frame(frame, payload) if payload else frame)
                if composer.ended or composer.failed:
                    break
        except (*UNREADABLE, TooLarge):
            self.problem = "The model's stream is malformed."
        return b"".join(out)

    def _take_end(self) -> None:
        composer = self._composer
        if self.status != 200 or self.problem or composer.ended:
            return
        try:
            composer.take_end_of_body() if self.is_stream else composer.take_document(parse(self.plain_body))
        except UNREADABLE:
            self.problem = "The model's reply is malformed."
