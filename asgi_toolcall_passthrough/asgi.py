"""Small pieces of the ASGI protocol."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from typing import Any, cast

from asgiref.compatibility import double_to_single_callable

from .wire.values import dump

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Headers = list[tuple[bytes, bytes]]

START, BODY = "http.response.start", "http.response.body"
DESCRIBES_BODY = frozenset(
    {
        b"content-digest",
        b"content-length",
        b"content-md5",
        b"digest",
        b"etag",
        b"repr-digest",
        b"transfer-encoding",
        b"x-amz-content-sha256",
    }
)
# These would carry a body past us.
_BYPASSES = ("http.response.pathsend", "http.response.zerocopysend")


def as_asgi3(app: Any) -> App:
    """By its signature: a plain function that returns the inner app's awaitable is ASGI 3 too."""
    try:
        inspect.signature(app).bind(None, None, None)
    except TypeError:
        if not inspect.signature(app).parameters:
            raise ValueError("app must be an ASGI application, and not a function that makes one") from None
        return cast(App, double_to_single_callable(app))  # type: ignore[no-untyped-call]
    except ValueError:  # compiled, and so without a signature
        pass
    return cast(App, app)


def header(message: Message, name: bytes) -> str:
    for key, value in message.get("headers", ()):
        if key.lower() == name:
            return str(value.decode("latin-1"))
    return ""


def without(headers: Iterable[tuple[bytes, bytes]], names: Iterable[bytes]) -> Headers:
    return [(key, value) for key, value in headers if key.lower() not in names]


def for_body(headers: Iterable[tuple[bytes, bytes]], body: bytes) -> Headers:
    """The headers of a message whose body we changed."""
    return [*without(headers, DESCRIBES_BODY), (b"content-length", b"%d" % len(body))]


def body_message(chunk: bytes, *, more: bool) -> Message:
    return {"type": BODY, "body": chunk, "more_body": more}


def inner_scope(scope: Scope, new_body: bytes | None = None) -> dict[str, Any]:
    """A scope of its own for one call of the app, which routing changes. It asks for a reply that we can read."""
    inner = dict(scope)
    headers = [*without(scope.get("headers", ()), (b"accept-encoding",)), (b"accept-encoding", b"identity")]
    inner["headers"] = headers if new_body is None else for_body(headers, new_body)
    if extensions := scope.get("extensions"):
        inner["extensions"] = {name: value for name, value in extensions.items() if name not in _BYPASSES}
    return inner


def share_routing(inner: Scope, outer: Scope) -> None:
    """Outer middleware reads what the app left in the scope, such as the route for a metric's label."""
    for key in inner.keys() - outer.keys():
        outer[key] = inner[key]


async def read_body(receive: Receive) -> bytes | None:
    """None if the client hung up."""
    chunks = []
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


def replay(body: bytes, receive: Receive, *, more: bool = False) -> Receive:
    """Give the body once, and then wait on the real `receive`, so that a disconnect arrives."""
    pending = [{"type": "http.request", "body": body, "more_body": more}]

    async def replayed() -> Message:
        return pending.pop() if pending else await receive()

    return replayed


async def send_json(send: Send, status: int, value: Any, headers: Iterable[tuple[bytes, bytes]] = ()) -> None:
    body = dump(value)
    kept = without(headers, (b"content-type", b"content-encoding"))
    await send(
        {"type": START, "status": status, "headers": for_body([*kept, (b"content-type", b"application/json")], body)}
    )
    await send(body_message(body, more=False))
