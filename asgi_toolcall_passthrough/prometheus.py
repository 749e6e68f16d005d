"""Prometheus metrics: pass `on_event=count_event`. With PROMETHEUS_MULTIPROC_DIR set, they cover all workers."""

import os
from contextlib import suppress
from pathlib import Path

from .events import Event, EventKind
from .stores.guard import is_outage

try:
    from prometheus_client import Counter, Gauge, multiprocess
except ImportError as error:
    raise ImportError("metrics need this package's `prometheus` extra") from error

_EVENTS = Counter(
    "toolcall_passthrough_events", "What the middleware did, by turn, round or call.", ("kind", "dialect")
)
_STORE_FAILING = Gauge(
    "toolcall_passthrough_store_failing", "1 while the store is failing for any worker.", multiprocess_mode="livemax"
)


def count_event(event: Event) -> None:
    _EVENTS.labels(event.kind.value, event.dialect).inc(event.count)
    if is_outage(event):
        _STORE_FAILING.set(1)
    elif event.kind is EventKind.STORE_RECOVERED:
        _STORE_FAILING.set(0)
        _forget_dead_workers()


def _forget_dead_workers() -> None:
    """One that died in an outage would hold the gauge at 1 for good, and uvicorn has no hook for a worker's exit."""
    folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR")
    if not folder or os.name != "posix":  # on Windows, signal 0 is Ctrl-C
        return
    for file in Path(folder).glob("gauge_livemax_*.db"):
        worker = file.stem.removeprefix("gauge_livemax_")
        if worker.isdigit() and _is_dead(int(worker)):
            with suppress(FileNotFoundError):  # another worker was quicker
                multiprocess.mark_process_dead(worker, folder)  # type: ignore[no-untyped-call]


def _is_dead(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # sends nothing
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


_forget_dead_workers()  # this worker may be the replacement of one
