"""Edges 2 and 3, for every HTTP client.

The logic is written once, as coroutines. A synchronous client gives them methods that block and never suspend,
and drives them with `run_blocking`.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from ..dialects import model_in_path
from ..dialects.base import Dialect
from ..events import EventKind
from ..ledger.recording import Recording
from ..ledger.records import Kind
from ..ledger.repair import Repair
from ..ledger.visit import Visit
from .context import current

T = TypeVar("T")
R = TypeVar("R")

_BODY_SEALS = frozenset(
    {"content-digest", "content-md5", "digest", "repr-digest", "signature", "x-amz-content-sha256", "x-content-sha256"}
)


class Target(NamedTuple):
    method: str
    scheme: str
    host: str
    port: int | None
    path: str


class Call(ABC, Generic[R]):
    """One request of one HTTP client, whose responses are of type `R`."""

    blocking: bool

    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """With names in lower case."""

    @abstractmethod
    async def body(self) -> bytes | None:
        """None for a body that is streamed."""

    @abstractmethod
    async def send(self, body: bytes | None) -> tuple[int, R]:
        """Send the request with this body, or with None as it is."""

    @abstractmethod
    async def error_body(self, response: R) -> bytes:
        """Read the body, free the connection, and leave the response as readable as it was."""

    def coding(self, response: R) -> str:
        """The Content-Encoding of the bytes that `watch` sees."""
        return ""

    @abstractmethod
    async def watch(self, response: R, recording: Recording) -> None:
        """Pass the body through the recording as the proxy reads it."""


def active_visit() -> Visit | None:
    visit = current.get()
    return visit if visit and not visit.is_closed else None


async def exchange(visit: Visit, call: Call[R]) -> R:
    # A client that runs on top of another tapped one is handled here, and not again below.
    token = current.set(None)
    try:
        repair = await _prepare(visit, call)
        if repair is None:
            return (await call.send(None))[1]
        visit.upstream_calls += 1
        status, response = await _send_until_settled(repair, call)
        if 200 <= status < 300:
            recording = Recording(repair, call.coding(response))
            if recording.reader:
                visit.add_reply(recording.reader, repair.history)
            await call.watch(response, recording)
        return response
    finally:
        current.reset(token)


async def _send_until_settled(repair: Repair, call: Call[R]) -> tuple[int, R]:
    while True:
        try:
            status, response = await call.send(repair.body if repair.is_edited else None)
        except Exception as error:
            # A response hook that calls `raise_for_status` raises inside `send`.
            refused = getattr(error, "response", None)
            if not isinstance(status := getattr(refused, "status_code", 0), int) or not status:
                raise
            if repair.wants_error(status) and repair.retry(status, _content_if_read(refused)):
                continue
            await repair.conclude(status, blocking=call.blocking)
            raise
        if not (repair.wants_error(status) and repair.retry(status, await call.error_body(response))):
            await repair.conclude(status, blocking=call.blocking)
            return status, response


def _content_if_read(response: Any) -> bytes:
    try:
        return bytes(response.content)
    except Exception:  # httpx has closed it
        return b""


async def _prepare(visit: Visit, call: Call[R]) -> Repair | None:
    ledger = visit.ledger
    try:
        method, scheme, host, port, path = call.target()
        dialect = ledger.dialects.for_path(path) if method == "POST" else None
        if dialect is None:
            return None
        if _is_signed(visit, dialect, call.headers()) or not (body := await call.body()):
            visit.missed_a_call = True
            return None
        if len(body) > ledger.max_body_bytes:
            visit.report(EventKind.SKIPPED, 1, dialect.name, "an upstream request is over max_body_bytes")
            return None
        if (history := visit.history(dialect, body)) is None:
            return None
        model = history.document.view.model or model_in_path(path)
        origin = ledger.origins.of(host, port or (443 if scheme == "https" else 80), model)
    except Exception as error:
        visit.report_fault(error, "reading an upstream request")
        return None
    repair = Repair(visit, history, origin, Kind.ISSUED)
    await repair.prepare(blocking=call.blocking)
    return repair


def _is_signed(visit: Visit, dialect: Dialect, headers: Mapping[str, str]) -> bool:
    signed = not _BODY_SEALS.isdisjoint(headers) or headers.get("authorization", "")[:5] in ("AWS4-", b"AWS4-")
    if signed:
        visit.report(
            EventKind.SKIPPED,
            1,
            dialect.name,
            "an upstream request is signed (SigV4 or a digest), so it was not edited",
        )
    return signed


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise RuntimeError("a blocking call was suspended")


async def record_whole(body: bytes, recording: Recording, *, blocking: bool) -> None:
    recording.feed(body)
    await recording.save(at_end=True, blocking=blocking)


def recorded(chunks: Iterable[bytes], recording: Recording) -> Iterator[bytes]:
    for chunk in chunks:
        if recording.feed(chunk):
            run_blocking(recording.save(blocking=True))
        yield chunk
    run_blocking(recording.save(at_end=True, blocking=True))


async def arecorded(chunks: AsyncIterator[bytes], recording: Recording) -> AsyncIterator[bytes]:
    async for chunk in chunks:
        if recording.feed(chunk):
            await recording.save(blocking=False)
        yield chunk
    await recording.save(at_end=True, blocking=False)
