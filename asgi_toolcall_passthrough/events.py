"""One typed stream for all that the middleware does. An event never holds a field's value or a credential."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple
from urllib.parse import quote

logger = logging.getLogger("asgi_toolcall_passthrough")


class EventKind(StrEnum):
    RECORDED = "recorded"
    INTACT = "intact"
    RESTORED = "restored"
    CARRIED = "carried"
    REPLACED = "replaced"
    REMOVED = "removed"
    WITHHELD = "withheld"
    RECOVERED = "recovered"
    REVERTED = "reverted"
    REFUSED = "refused"
    LOST = "lost"
    AMBIGUOUS = "ambiguous"
    NOT_FOUND = "not_found"
    FORWARDED = "forwarded"
    UPSTREAM_NOT_SEEN = "upstream_not_seen"
    SKIPPED = "skipped"
    STORE_FAULT = "store_fault"
    STORE_RECOVERED = "store_recovered"
    FAULT = "fault"
    GATEWAY_ROUND = "gateway_round"
    TOOL_CALL = "tool_call"
    TOOL_FAILED = "tool_failed"


_LOG_LEVELS = dict.fromkeys(EventKind, logging.DEBUG) | {
    EventKind.AMBIGUOUS: logging.INFO,
    EventKind.UPSTREAM_NOT_SEEN: logging.INFO,
    EventKind.STORE_RECOVERED: logging.INFO,
    EventKind.RECOVERED: logging.WARNING,
    EventKind.LOST: logging.WARNING,
    EventKind.REVERTED: logging.WARNING,
    EventKind.REFUSED: logging.WARNING,
    EventKind.SKIPPED: logging.WARNING,
    EventKind.STORE_FAULT: logging.WARNING,
    EventKind.TOOL_FAILED: logging.WARNING,
    EventKind.FAULT: logging.ERROR,
}
# What happens on a route once happens on each of its requests.
_RECURRING = frozenset({EventKind.SKIPPED, EventKind.UPSTREAM_NOT_SEEN})
_LONGEST_NAME = 128


class Source(NamedTuple):
    """The request that an event is about. What is not known is empty."""

    request_id: str = ""
    tenant: str = ""
    model: str = ""
    host: str = ""

    def __str__(self) -> str:
        return " ".join(f"{name}={printable(value)}" for name, value in self._asdict().items() if value)


_NO_REQUEST = Source()


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    count: int = 1
    """How many turns (or rounds, or tool calls) of one request this stands for."""
    dialect: str = ""
    detail: str = ""
    request_id: str = ""
    tenant: str = ""
    """A short label, from which neither the tenant's name nor its credential can be read."""
    model: str = ""
    """As the vendor was asked for it, or until then as the client named it."""
    host: str = ""
    """The upstream's, with its port."""

    def __str__(self) -> str:
        source = str(Source(self.request_id, self.tenant, self.model, self.host))
        return (
            f"{self.kind}={self.count}"
            + (f" [{self.dialect}]" if self.dialect else "")
            + (f": {self.detail}" if self.detail else "")
            + (f" ({source})" if source else "")
        )


Listener = Callable[[Event], object]


class Reporter:
    """Sends each event to the log and to the listeners."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self._listeners = listeners
        self._logged: set[tuple[str, str]] = set()

    def __call__(
        self,
        kind: EventKind,
        count: int = 1,
        dialect: str = "",
        detail: str = "",
        source: Source = _NO_REQUEST,
        *,
        is_repeat: bool = False,
    ) -> None:
        level = logging.DEBUG if is_repeat else _LOG_LEVELS[kind]
        if kind in _RECURRING:
            level = logging.DEBUG if (dialect, detail) in self._logged else level
            self._logged.add((dialect, detail))
        if not self._listeners and not logger.isEnabledFor(level):
            return
        event = Event(kind, count, dialect, detail, *source)
        logger.log(level, "%s", event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:
                logger.error("on_event raised %s", describe(error))


def printable(text: str) -> str:
    """A name that a client chose, as one word of a log line."""
    return quote(text[:_LONGEST_NAME], safe="/:@+=[]", errors="replace")


def describe(error: BaseException) -> str:
    """Name an exception and where it was raised. Its message is left out, as it may quote a body."""
    trace = error.__traceback__
    if trace is None:
        return type(error).__name__
    while trace.tb_next:
        trace = trace.tb_next
    return f"{type(error).__name__} at {trace.tb_frame.f_globals.get('__name__')}:{trace.tb_lineno}"
