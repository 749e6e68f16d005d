"""Prometheus counters: pass `on_event=count_event`. With PROMETHEUS_MULTIPROC_DIR set, they add up over workers."""

from .events import Event

try:
    from prometheus_client import Counter
except ImportError as error:
    raise ImportError("metrics need this package's `prometheus` extra") from error

_EVENTS = Counter(
    "toolcall_passthrough_events", "What the middleware did, by turn, round or call.", ("kind", "dialect")
)


def count_event(event: Event) -> None:
    _EVENTS.labels(event.kind.value, event.dialect).inc(event.count)
