"""Edges 2 and 3, for every HTTP client.

The logic is written once, as coroutines. A synchronous client gives them methods that block and never suspend,
and drives them with `run_blocking`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import unquote, urlsplit

from ..asgi import DESCRIBES_BODY
from ..dialects import model_in_path
from ..dialects.traffic import Opening, is_someones_items
from ..events import EventKind
from ..wire.codings import UnknownCoding, decompressor
from .binding import Binding, current
from .driver import ModelCall
from .recording import Recording
from .signers import Sign, is_signed

R = TypeVar("R")

STALE_AFTER_EDIT = frozenset(name.decode() for name in DESCRIBES_BODY) - {"transfer-encoding"}
"""Headers of a reply that would be wrong once its body is edited."""
_PATIENT_SECONDS, _HURRIED_SECONDS = 0.5, 0.05
"""How long an error's body may take. It normally comes with the status, on which a router may be waiting to act."""
_NO_ANSWER = 599
_SIGNER_NOT_SEEN = "an upstream request has a digest, or a signature that botocore did not make here; it was not edited"


class Target(NamedTuple):
    method: str
    scheme: str
    host: str
    port: int | None
    path: str

    @classmethod
    def of(cls, method: str, url: str) -> "Target":
        parts = urlsplit(url)
        return cls(method, parts.scheme, parts.hostname or "", parts.port, unquote(parts.path))


class ClientRequest(ABC, Generic[R]):
    """One request of one HTTP client, whose responses are of type `R`."""

    @abstractmethod
    def target(self) -> Target: ...

    @abstractmethod
    def headers(self) -> Mapping[str, str]:
        """With names in lower case."""

    @abstractmethod
    async def body(self) -> bytes | None:
        """None for a body that is streamed."""

    @abstractmethod
    async def send(self, body: bytes | None, headers: Mapping[str, str]) -> tuple[int, R]:
        """Send the request with this body, and these headers over its own. With None, send it as it came."""

    @abstractmethod
    async def error_body(self, response: R, seconds: float) -> bytes:
        """As much of the body as comes in that time. The response stays as readable as it was."""

    @abstractmethod
    async def discard(self, response: R) -> None:
        """The proxy will not get this response."""

    def coding(self, response: R) -> str:
        """The Content-Encoding of the bytes that `through` sees."""
        return ""

    @abstractmethod
    async def through(self, response: R, recording: Recording) -> R:
        """The response, with a body that passes through the recording as the proxy reads it.

        If the recording `edits`, the headers must be true of what comes out of it.
        """


async def exchange(binding: Binding, request: ClientRequest[R]) -> R:
    # A client that runs on top of another tapped one is handled here, and not again below.
    token = current.set(None)
    try:
        prepared = await _prepare(binding, request)
        if prepared is None:
            return (await request.send(None, {}))[1]
        call, sign = prepared
        status, response = await _send_until_settled(call, request, sign)
        return await _record(call, request, response) if 200 <= status < 300 and call.makes_turn else response
    finally:
        current.reset(token)


async def _prepare(binding: Binding, request: ClientRequest[R]) -> tuple[ModelCall, Sign | None] | None:
    """Edge 2. None for a request that we leave alone."""
    is_late = binding.context.is_closed
    context = binding.context.for_late_call() if is_late or binding.is_socket else binding.context
    worker = context.worker
    try:
        method, scheme, host, port, path = request.target()
        dialect = worker.dialects.for_path(path) if method == "POST" and not is_someones_items(path) else None
        if dialect is None:
            return None
        if (body := await request.body()) is None:
            context.missed_a_call = True
            return None
        if len(body) > worker.max_body_bytes:
            if Opening.of(body).is_for_a_model:
                context.report(EventKind.SKIPPED, 1, dialect.name, "an upstream request is over max_body_bytes")
            return None
        history = await context.read(dialect, body, is_upstream=True)
        if history is None or (is_late and not (binding.is_explicit or context.claim.accepts(history))):
            return None
        headers, sign = request.headers(), None
        if is_signed(headers) and not (sign := binding.context.signers.find(headers)):
            context.report(EventKind.SKIPPED, 1, dialect.name, _SIGNER_NOT_SEEN)
            context.missed_a_call = True
            return None
        if context.is_clients_own(history) or (context.client and context.client.last_words == history.last_words):
            context.claim.has_had_first_call = True
        model, port = history.document.view.model or model_in_path(path), port or (443 if scheme == "https" else 80)
        origin = worker.origins.of(host, port, model)
        context.set_destination(model, f"{host}:{port}")
        call = ModelCall(context, history, body, origin, is_upstream=True, makes_turn=dialect.makes_turn(path))
    except Exception as error:
        context.report_fault(error, "reading an upstream request")
        return None
    await call.prepare()
    return call, sign


def _next_attempt(call: ModelCall, sign: Sign | None) -> tuple[bytes | None, Mapping[str, str]]:
    try:
        return call.body, sign(call.body) if sign and call.body else {}
    except Exception as error:
        call.give_up(error, "signing")
        return None, {}


async def _send_until_settled(call: ModelCall, request: ClientRequest[R], sign: Sign | None) -> tuple[int, R]:
    context = call.context
    while True:
        try:
            context.upstream_status = _NO_ANSWER
            status, response = await request.send(*_next_attempt(call, sign))
        except Exception as error:
            # A response hook that calls `raise_for_status` raises inside `send`.
            refused = getattr(error, "response", None)
            if not isinstance(status := getattr(refused, "status_code", 0), int) or not status:
                raise
            if call.wants_error(status) and await call.retry(status, _content_if_read(refused)):
                continue
            await call.conclude(status)
            raise
        seconds = _HURRIED_SECONDS if status in (429, 500) else _PATIENT_SECONDS
        if not (call.wants_error(status) and await call.retry(status, await request.error_body(response, seconds))):
            context.upstream_status = status
            await call.conclude(status)
            return status, response
        await request.discard(response)


def _content_if_read(response: Any) -> bytes:
    try:
        return bytes(response.content)
    except Exception:  # httpx has closed it
        return b""


async def _record(call: ModelCall, request: ClientRequest[R], response: R) -> R:
    """Edge 3."""
    context = call.context
    try:
        recording = Recording(
            call, decompressor(request.coding(response)), call.record, edits=not context.worker.observe
        )
    except UnknownCoding as error:
        context.report_unread(error)
        return response
    context.add_reply(recording.reader, call.history)
    return await request.through(response, recording)
