"""How a tap finds the request that a call is made for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .context import RequestContext


class Binding(NamedTuple):
    context: RequestContext
    is_explicit: bool = False
    """The proxy has said so with `bind`, and has not just inherited it."""
    is_socket: bool = False
    """A WebSocket carries many requests, so each of its calls stands alone."""


current: ContextVar[Binding | None] = ContextVar("toolcall_passthrough", default=None)


def active_binding() -> Binding | None:
    """None if no call made here can be a request's."""
    binding = current.get()
    if binding is None or (
        binding.context.is_closed and not (binding.is_explicit or binding.context.claim.is_possible)
    ):
        return None
    return binding


class RequestHandle:
    """The request being served, for a proxy that calls upstream from a queue or a thread of its own."""

    def __init__(self, context: RequestContext | None) -> None:
        self._context = context

    @contextmanager
    def bind(self) -> Iterator[None]:
        """Count the upstream calls that are sent inside this block as that request's, even after its reply."""
        token = current.set(Binding(self._context, is_explicit=True) if self._context else None)
        try:
            yield
        finally:
            current.reset(token)


def current_request() -> RequestHandle:
    """Call it in the request's handler. Outside a request, the handle binds to none."""
    binding = current.get()
    return RequestHandle(binding.context if binding else None)
