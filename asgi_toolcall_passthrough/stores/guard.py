"""A store that cannot fail or stall a request."""

import contextlib
import os
import sqlite3
import time
from bisect import bisect
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from itertools import accumulate
from typing import Any, TypeVar

import anyio
import anyio.lowlevel

from ..events import EventKind, describe, logger
from .base import Entry, Store, WouldBlock

T = TypeVar("T")
DEADLINE = 0.25
_REST = 1.0
"""Seconds for which a failing store is left alone."""
_BACKLOG_BYTES = 4 * 1024 * 1024
_BACKLOG_ENTRIES = 200
_FAILED = object()


class GuardedStore:
    """With `blocking`, the methods never suspend, so a synchronous HTTP client can drive them."""

    def __init__(self, store: Store, report: Callable[..., None]) -> None:
        self.store = store
        self._report = report
        self._pools: dict[int, ThreadPoolExecutor] = {}
        self._resting_until: dict[str, float] = {}
        """By operation, while it is failing: a full disk still reads."""
        self._unwritten: list[Entry] = []

    @property
    def is_failing(self) -> bool:
        return bool(self._resting_until)

    async def read(self, keys: Sequence[bytes], *, blocking: bool) -> list[list[bytes]] | None:
        """None if the store did not answer."""
        store = self.store
        found = await self._call("read", lambda: store.read_nowait(keys), lambda: store.read(keys), blocking)
        return None if found is _FAILED else found

    async def write(self, entries: Sequence[Entry], *, blocking: bool) -> None:
        """What cannot be written now goes along with a later write."""
        store, batch = self.store, entries
        if self._unwritten and time.monotonic() >= self._resting_until.get("write", 0):
            batch, self._unwritten = [*self._unwritten, *entries], []
        written = await self._call("write", lambda: store.write_nowait(batch), lambda: store.write(batch), blocking)
        if written is _FAILED:
            newest_first = [*self._unwritten, *batch][: -_BACKLOG_ENTRIES - 1 : -1]
            fitting = bisect(list(accumulate(len(entry.value) for entry in newest_first)), _BACKLOG_BYTES)
            self._unwritten = newest_first[:fitting][::-1]

    async def _call(self, operation: str, now: Callable[[], T], slowly: Callable[[], T], blocking: bool) -> Any:
        resting = self._resting_until
        if operation in resting:
            if time.monotonic() < resting[operation]:
                return _FAILED
            resting[operation] = time.monotonic() + _REST  # this call finds out; the others go on without
        try:
            try:
                result = now()
            except WouldBlock:
                result = await self._in_thread(operation, slowly, blocking)
        except Exception as error:
            self._fail(operation, error)
            return _FAILED
        if resting.pop(operation, 0):
            if operation == "read" and "write" in resting:
                resting["write"] = -1.0
            if not resting:
                logger.info("the store answers again")
        return result

    async def _in_thread(self, operation: str, job: Callable[[], T], blocking: bool) -> T:
        # Our own pool starts the job at once, so a busy event loop is not taken for a slow store.
        pool = self._pools.get(os.getpid())
        if pool is None:
            pool = self._pools[os.getpid()] = ThreadPoolExecutor(8, "toolcall-passthrough-store")
        future = pool.submit(job)
        if blocking:
            wait([future], DEADLINE)
        else:
            await _wait(future)
        if not future.done():
            future.cancel()
            raise TimeoutError
        return future.result()

    def _fail(self, operation: str, error: Exception) -> None:
        if not self._resting_until:
            cause = f"no answer in {DEADLINE} s" if isinstance(error, TimeoutError) else describe(error)
            cause = str(error) if isinstance(error, sqlite3.Error) else cause
            self._report(EventKind.STORE_FAULT, detail=f"{operation} failed ({cause}); using this process's cache")
        for each in {operation, "write"}:
            self._resting_until[each] = time.monotonic() + _REST

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.shutdown(wait=False)
        self.store.close()


async def _wait(future: Future[Any]) -> None:
    done = anyio.Event()
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # asyncio, trio

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    future.add_done_callback(wake)
    # Shielded: a client that hangs up on the last frame must not cost us the record.
    with anyio.move_on_after(DEADLINE, shield=True):
        await done.wait()
