"""A store that cannot fail or stall a request."""

import contextlib
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel

from ..events import EventKind, describe
from .base import Entry, Store, WouldBlock

T = TypeVar("T")
DEADLINE = 0.25
_KEYS_PER_DEADLINE = 1000
"""A very long history must not fail for its length alone, on every request."""
_REST = 1.0
"""Seconds between reads of a failing store."""
_RETRY = 0.1
"""Seconds between tries to write the backlog."""
_BACKLOG_BYTES = 4 * 1024 * 1024
_BACKLOG_ENTRIES = 1000
_is_blocking = ContextVar("toolcall_passthrough_is_blocking", default=False)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only a `GuardedStore`, and methods that block."""
    token = _is_blocking.set(True)
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        _is_blocking.reset(token)
    raise RuntimeError("a blocking call was suspended")


class GuardedStore:
    """Under `run_blocking` its methods never suspend, so a synchronous HTTP client can drive them."""

    def __init__(self, store: Store, report: Callable[..., None]) -> None:
        self.store = store
        self._report = report
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._failing: set[str] = set()
        """By operation: a full disk still reads."""
        self._next_read = 0.0
        self._backlog: list[Entry] = []
        self._backlog_writer: threading.Thread | None = None
        self._lock = threading.Lock()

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
                deadline = DEADLINE * (1 + len(keys) // _KEYS_PER_DEADLINE)
                found = await self._in_thread(lambda: self.store.read(keys), deadline)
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
                    await self._in_thread(lambda: self.store.write(entries))
                return
            except Exception as error:
                self._note_failure("write", error)
        with self._lock:
            self._backlog = _what_fits([*self._backlog, *entries])
            if not (self._backlog_writer and self._backlog_writer.is_alive()):
                self._backlog_writer = threading.Thread(target=self._write_backlog, daemon=True)
                self._backlog_writer.start()

    def _write_backlog(self) -> None:
        while True:
            with self._lock:
                entries, self._backlog = self._backlog, []
                if not entries:
                    self._backlog_writer = None
                    return
            start = time.monotonic()
            try:
                self.store.write(entries)
            except Exception as error:
                self._note_failure("write", error)
                with self._lock:
                    self._backlog = _what_fits(entries + self._backlog)
                time.sleep(_RETRY)
                continue
            if time.monotonic() - start < DEADLINE:
                self._note_success("write")
                self._probe_read()

    def _probe_read(self) -> None:
        """A worker that has no need to read would never find out that it can."""
        with contextlib.suppress(Exception):
            start = time.monotonic()
            self.store.read([b"probe"])
            if time.monotonic() - start < DEADLINE:
                self._note_success("read")

    async def _in_thread(self, job: Callable[[], T], deadline: float = DEADLINE) -> T:
        # Our own pool starts the job at once, so a busy event loop is not taken for a slow store.
        pool = self._pools.get(os.getpid())
        if pool is None:
            pool = self._pools[os.getpid()] = ThreadPoolExecutor(8, "toolcall-passthrough-store")
        future = pool.submit(job)
        if _is_blocking.get():
            wait([future], deadline)
        else:
            await _wait(future, deadline)
        if not future.done():
            future.cancel()
            raise TimeoutError
        return future.result()

    def _note_failure(self, operation: str, error: Exception) -> None:
        is_news = not self._failing
        self._failing.add(operation)
        if is_news:
            cause = "no answer in time" if isinstance(error, TimeoutError) else describe(error)
            cause = str(error) if isinstance(error, sqlite3.Error) else cause
            self._report(EventKind.STORE_FAULT, detail=f"{operation} failed ({cause}); using this process's cache")

    def _note_success(self, operation: str) -> None:
        if operation in self._failing:
            self._failing.discard(operation)
            if not self._failing:
                self._report(EventKind.STORE_RECOVERED, detail="the store answers again")

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)
        self._backlog = []
        self.store.close()


def _what_fits(entries: list[Entry]) -> list[Entry]:
    """The newest, but the largest go first: one large record must not push out many small ones."""
    entries = entries[-_BACKLOG_ENTRIES:]
    excess = sum(len(entry.value) for entry in entries) - _BACKLOG_BYTES
    dropped = set()
    for position in sorted(range(len(entries)), key=lambda at: -len(entries[at].value)) if excess > 0 else ():
        if excess <= 0:
            break
        dropped.add(position)
        excess -= len(entries[position].value)
    return [entry for position, entry in enumerate(entries) if position not in dropped]


async def _wait(future: Future[Any], deadline: float) -> None:
    done = anyio.Event()
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # asyncio, trio

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    future.add_done_callback(wake)
    # Shielded: a client that hangs up on the last frame must not cost us the record.
    with anyio.move_on_after(deadline, shield=True):
        await done.wait()
