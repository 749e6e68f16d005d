"""What a tool can know and keep while one request's loop runs."""

from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import anyio
from anyio.abc import TaskGroup, TaskStatus

from ..background import helper_tasks
from .links import KnownUrls
from .tools import Tool

_CLOSING_SECONDS = 5
Opener = Callable[[], AbstractAsyncContextManager[Any]]


@dataclass(frozen=True)
class Caller:
    """Whom a gateway tool runs for."""

    tenant: str
    """What the `tenant` function returned. Without one, a digest of the credential."""
    model: str
    scope: Mapping[str, Any] = field(repr=False)  # it holds the credential


ChooseTools = Callable[[Caller], Iterable[Tool]]


class Run:
    def __init__(self, caller: Caller, known_urls: Callable[[], KnownUrls], tasks: TaskGroup) -> None:
        self.caller, self.known_urls = caller, known_urls
        self.is_over = anyio.Event()
        self._tasks = tasks
        self._open: dict[Opener, Any] = {}
        self._locks: dict[Opener, anyio.Lock] = {}

    async def keep_open(self, opener: Opener) -> Any:
        """What the opener gives, such as a session. It is opened once, and closed when the loop ends."""
        async with self._locks.setdefault(opener, anyio.Lock()):
            return self._open[opener] if opener in self._open else await self._tasks.start(self._hold, opener)

    def drop(self, opener: Opener) -> None:
        """It is broken, so the next call opens another."""
        self._open.pop(opener, None)

    async def _hold(self, opener: Opener, task_status: TaskStatus[Any]) -> None:
        # A task of its own, since the task that opens it must also close it.
        is_open = False
        try:
            async with opener() as self._open[opener]:
                task_status.started(self._open[opener])
                is_open = True
                await self.is_over.wait()
        except Exception:
            if not is_open:
                raise
            self.drop(opener)  # the calls that were using it have their own errors


_current: ContextVar[Run] = ContextVar("toolcall_passthrough_run")


@asynccontextmanager
async def running(caller: Caller, known_urls: Callable[[], KnownUrls]) -> AsyncIterator[None]:
    async with helper_tasks() as tasks:
        token = _current.set(run := Run(caller, known_urls, tasks))
        try:
            yield
        finally:
            _current.reset(token)
            run.is_over.set()
            tasks.cancel_scope.deadline = anyio.current_time() + _CLOSING_SECONDS


def current_run() -> Run | None:
    return _current.get(None)


def current_caller() -> Caller:
    """Call it inside a gateway tool."""
    if run := current_run():
        return run.caller
    raise RuntimeError("current_caller() works only inside a gateway tool")
