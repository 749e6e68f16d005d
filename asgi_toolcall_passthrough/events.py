"""One typed stream for all that the middleware does. An event never holds a field's value or a credential."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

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
    EventKind.REVERTED: logging.WARNING,
    EventKind.REFUSED: logging.WARNING,
    EventKind.SKIPPED: logging.WARNING,
    EventKind.STORE_FAULT: logging.WARNING,
    EventKind.TOOL_FAILED: logging.WARNING,
    EventKind.FAULT: logging.ERROR,
}
# What happens on a route once happens on each of its requests.
_RECURRING = frozenset({EventKind.SKIPPED, EventKind.UPSTREAM_NOT_SEEN})


@dataclass(frozen=True, slots=True)
class Event:
    kind: EventKind
    count: int = 1
    """How many turns (or rounds, or tool calls) of one request this stands for."""
    dialect: str = ""
    detail: str = ""

    def __str__(self) -> str:
        dialect = f" [{self.dialect}]" if self.dialect else ""
        return f"{self.kind}={self.count}{dialect}" + (f": {self.detail}" if self.detail else "")


Listener = Callable[[Event], object]


class Reporter:
    """Sends each event to the log and to the listeners."""

    def __init__(self, listeners: Sequence[Listener] = ()) -> None:
        self._listeners = listeners
        self._logged: set[tuple[str, str]] = set()

    def __call__(self, kind: EventKind, count: int = 1, dialect: str = "", detail: str = "") -> None:
        level = _LOG_LEVELS[kind]
        if kind in _RECURRING:
            level = logging.DEBUG if (dialect, detail) in self._logged else level
            self._logged.add((dialect, detail))
        if not self._listeners and not logger.isEnabledFor(level):
            return
        event = Event(kind, count, dialect, detail)
        logger.log(level, "%s", event)
        for listener in self._listeners:
            try:
                listener(event)
            except Exception as error:
                logger.error("on_event raised %s", describe(error))


def describe(error: BaseException) -> str:
    """Name an exception and where it was raised. Its message is left out, as it may quote a body."""
    trace = error.__traceback__
    if trace is None:
        return type(error).__name__
    while trace.tb_next:
        trace = trace.tb_next
    return f"{type(error).__name__} at {trace.tb_frame.f_globals.get('__name__')}:{trace.tb_lineno}"
