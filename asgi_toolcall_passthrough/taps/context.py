"""Which request an upstream call is made for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..ledger.visit import Visit

current: ContextVar[Visit | None] = ContextVar("toolcall_passthrough", default=None)


class RequestHandle:
    """The request being served, for a proxy that calls upstream from a queue or a thread of its own."""

    def __init__(self, visit: Visit | None) -> None:
        self._visit = visit

    @contextmanager
    def bind(self) -> Iterator[None]:
        """Count the upstream calls that are sent inside this block as that request's."""
        token = current.set(self._visit)
        try:
            yield
        finally:
            current.reset(token)


def current_request() -> RequestHandle:
    """Call it in the request's handler. Outside a request, the handle binds to none."""
    return RequestHandle(current.get())
