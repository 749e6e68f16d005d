"""Run our coroutines without an event loop: for a synchronous HTTP client, and in a thread for a long history."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent import futures
from contextvars import ContextVar, copy_context
from functools import cache
from typing import Any, TypeVar, cast

import anyio
import anyio.lowlevel

T = TypeVar("T")

_SLICE_SECONDS = 0.0002
"""Threads take turns at Python's interpreter, 5 ms each by default. The loop needs several to pass a frame on."""
_is_blocking = ContextVar("toolcall_passthrough_is_blocking", default=False)


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that awaits only `wait_for`, and methods that block."""
    token = _is_blocking.set(True)
    try:
        coroutine.send(None)
    except StopIteration as done:
        return cast(T, done.value)
    finally:
        _is_blocking.reset(token)
    raise RuntimeError("a blocking call was suspended")


async def wait_for(future: futures.Future[Any], seconds: float | None) -> None:
    """Until it is done, or the time is up. Under `run_blocking` this blocks instead of suspending."""
    if _is_blocking.get():
        futures.wait([future], seconds)
        return
    done = anyio.Event()
    loop: Any = anyio.lowlevel.current_token().native_token
    call_soon = getattr(loop, "call_soon_threadsafe", None) or loop.run_sync_soon  # asyncio, trio

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has ended
            call_soon(done.set)

    future.add_done_callback(wake)
    # A short wait is shielded: a client that hangs up on the last frame must not cost us the record.
    with anyio.move_on_after(seconds, shield=seconds is not None):
        await done.wait()


async def off_the_loop(job: Callable[[], Coroutine[Any, Any, T]], *, is_huge: bool = False) -> T:
    """Run it in a thread, in short slices, so that other users' streams go on. A cancelled wait does not stop it."""
    if _is_blocking.get():
        return await job()

    def run() -> T:
        with _short_slices():
            return run_blocking(job())

    future = _lane(os.getpid(), is_huge).submit(copy_context().run, run)
    await wait_for(future, None)
    return future.result()


@cache
def _lane(process: int, is_huge: bool) -> futures.ThreadPoolExecutor:
    """One thread for huge jobs and one for the rest, so that those do not wait. Threads do not survive a fork.

    More would finish no sooner, and each one that runs delays the loop and the store by another slice.
    """
    return futures.ThreadPoolExecutor(1, "toolcall-passthrough-history")


class _ShortSlices:
    """Lowers the interpreter's switch interval for as long as any of our jobs runs."""

    def __init__(self) -> None:
        self._lock, self._jobs, self._usual = threading.Lock(), 0, 0.0

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._jobs:
                self._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(self._usual, _SLICE_SECONDS))
            self._jobs += 1
        try:
            yield
        finally:
            with self._lock:
                self._jobs -= 1
                if not self._jobs:
                    sys.setswitchinterval(self._usual)


_short_slices = _ShortSlices()
