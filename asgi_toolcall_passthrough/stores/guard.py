"""A store that cannot fail or stall a request."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from ..blocking import wait_for
from ..events import Event, EventKind, describe
from .backlog import Backlog
from .base import Entry, Store, StoreFailure, StoreRefusal, WouldBlock

T = TypeVar("T")
DEADLINE = 0.25
_START_DEADLINE = _DRAIN_SECONDS = 2.0
_REST = 1.0
"""Seconds between reads of a failing store, and between probes."""
_RETRY = 0.1
"""Seconds between tries to write the backlog."""
_PROBE = b"probe"
_DURING_AN_OUTAGE = "using this process's cache"
_guards: "weakref.WeakSet[GuardedStore]" = weakref.WeakSet()


def is_outage(event: Event) -> bool:
    """Whether the event says that the store is failing. A `store_fault` can also be about one damaged record."""
    return event.kind is EventKind.STORE_FAULT and _DURING_AN_OUTAGE in event.detail


class GuardedStore:
    """Under `run_blocking` its methods never suspend, so a synchronous HTTP client can drive them.

    While the store is failing, a thread (the *watcher*) writes what it missed and finds out when it is back.
    """

    def __init__(self, store: Store, report: Callable[..., None]) -> None:
        """Raises ValueError if the store refuses our settings."""
        self.store = store
        self._report = report
        self._failing: set[str] = set()
        """By operation: a full disk still reads."""
        self._has_reported_refusal = False
        self._next_read = 0.0
        self._start_in_this_process()
        _guards.add(self)
        self._check_access()

    def _start_in_this_process(self) -> None:
        """A forked worker has none of its parent's threads, and one of them may have held the lock."""
        self._lock = threading.RLock()
        self._threads: dict[str, ThreadPoolExecutor] = {}
        """By operation: writes that wait for the disk must not take the threads of reads."""
        self._backlog = Backlog()
        self._watcher: threading.Thread | None = None
        self._wake_watcher = threading.Event()
        if self._failing:
            self._watch()

    def _check_access(self) -> None:
        # In a thread, since no socket timeout covers the look-up of a host name.
        pool = ThreadPoolExecutor(1, "toolcall-passthrough-check")
        check = pool.submit(self.store.check_access)
        try:
            check.result(_START_DEADLINE)
        except StoreRefusal as refusal:
            self.store.close()
            raise ValueError(f"store: {refusal}") from None
        except Exception as error:
            self._note_failure("start-up check", error)
        finally:
            pool.shutdown(wait=check.done())

    @property
    def is_failing(self) -> bool:
        return bool(self._failing)

    async def read(self, keys: Sequence[bytes]) -> list[list[bytes]] | None:
        """None if the store did not answer."""
        if "read" in self._failing:
            if time.monotonic() < self._next_read:
                return None
            self._next_read = time.monotonic() + _REST  # this call finds out; the others go on without
        try:
            try:
                found = self.store.read_nowait(keys)
            except WouldBlock:
                found = await self._in_thread("read", lambda: self.store.read(keys))
        except Exception as error:
            self._next_read = time.monotonic() + _REST
            self._note_failure("read", error)
            return None
        self._note_success("read")
        return found

    async def write(self, entries: Sequence[Entry]) -> None:
        """While the store is failing, no request waits for a write: a thread keeps trying instead."""
        if not self._failing:
            try:
                try:
                    self.store.write_nowait(entries)
                except WouldBlock:
                    await self._in_thread("write", lambda: self.store.write(entries))
                return
            except Exception as error:
                self._note_failure("write", error)
        with self._lock:
            self._backlog.add(entries)
            self._watch()
            self._wake_watcher.set()

    def _watch(self) -> None:
        with self._lock:
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._keep_trying, name="toolcall-passthrough-watcher")
                self._watcher.daemon = True
                self._watcher.start()

    def _keep_trying(self) -> None:
        while True:
            self._wake_watcher.wait(_REST)
            self._wake_watcher.clear()
            if self._write_backlog():
                self._probe()
            with self._lock:
                if not self._is_watcher():
                    return
                if not (self._failing or self._backlog):
                    self._watcher = None
                    return

    def _is_watcher(self) -> bool:
        """False in a watcher that `close` has dismissed."""
        return self._watcher is threading.current_thread()

    def _write_backlog(self) -> bool:
        """Keep at it until the backlog is empty. False if the watcher was dismissed first."""
        while self._is_watcher():
            with self._lock:
                backlog = self._backlog
                entries = backlog.next_batch()
            if not entries:
                return True
            if self._try("write", partial(self.store.write, entries)):
                with self._lock:
                    backlog.drop_batch()
                self._probe()  # under steady traffic, the backlog may never be empty
            else:
                time.sleep(_RETRY)
        return False

    def _probe(self) -> None:
        """Try each failing operation. A worker with no traffic would never find out that it works again."""
        probes: dict[str, Callable[[], object]] = {
            "start-up check": self.store.check_access,
            "write": partial(self.store.write, [Entry([_PROBE], _PROBE)]),
            "read": partial(self.store.read, [_PROBE]),
        }
        for operation, probe in probes.items():
            if operation in self._failing:
                self._try(operation, probe)

    def _try(self, operation: str, job: Callable[[], object]) -> bool:
        """Whether the job was done. If it was too slow for a request, the operation still counts as failing."""
        start = time.monotonic()
        try:
            job()
        except Exception as error:
            if self._is_watcher():
                self._note_failure(operation, error)
            return False
        if time.monotonic() - start < self._deadline(operation):
            self._note_success(operation)
        return True

    def _deadline(self, operation: str) -> float:
        return DEADLINE + (self.store.extra_write_seconds if operation == "write" else 0)

    async def _in_thread(self, operation: str, job: Callable[[], T]) -> T:
        # Our own pool starts the job at once, so a busy event loop is not taken for a slow store.
        pool = self._threads.get(operation)
        if pool is None:
            pool = self._threads[operation] = ThreadPoolExecutor(8, "toolcall-passthrough-store")
        future = pool.submit(job)
        await wait_for(future, self._deadline(operation))
        if not future.done():
            future.cancel()
            raise TimeoutError
        return future.result()

    def _note_failure(self, operation: str, error: Exception) -> None:
        is_refusal = isinstance(error, StoreRefusal)
        # Reports are made under the lock, so that a listener hears of an outage and its end in that order.
        with self._lock:
            # A store that was away may come back with another password. The operator has to act, so that is news.
            is_news = not self._failing or (is_refusal and not self._has_reported_refusal)
            self._failing.add(operation)
            if is_news:
                self._has_reported_refusal = is_refusal
                self._report(EventKind.STORE_FAULT, detail=f"{operation} failed ({_cause(error)}); {_DURING_AN_OUTAGE}")
            self._watch()

    def _note_success(self, operation: str) -> None:
        if operation not in self._failing:  # the usual case, which needs no lock
            return
        with self._lock:
            was_last = self._failing == {operation}
            self._failing.discard(operation)
            if was_last:
                self._report(EventKind.STORE_RECOVERED, detail="the store answers again")

    def drain(self) -> None:
        """The process is about to end. Block while the missed writes have a last chance."""
        with self._lock:
            watcher = self._watcher if self._backlog else None
        if watcher:
            self._wake_watcher.set()
            watcher.join(_DRAIN_SECONDS)
        if missed := len(self._backlog):
            self._report(
                EventKind.STORE_FAULT, missed, detail="this process ends with writes that the store has missed"
            )

    def close(self) -> None:
        self.drain()
        pools, self._threads = self._threads, {}
        for pool in pools.values():
            pool.shutdown(wait=False)
        with self._lock:
            self._backlog, self._watcher = Backlog(), None
        self.store.close()


def _after_fork() -> None:
    for guard in _guards:
        guard._start_in_this_process()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_after_fork)


def _cause(error: Exception) -> str:
    if isinstance(error, StoreFailure | sqlite3.Error):
        return str(error)
    return "no answer in time" if isinstance(error, TimeoutError) else describe(error)
