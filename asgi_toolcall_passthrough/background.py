"""Tasks of our own, on asyncio or trio."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib import import_module

import anyio
import anyio.lowlevel
from anyio.abc import TaskGroup

_running: set[object] = set()
"""asyncio keeps only weak references to its tasks."""


@asynccontextmanager
async def helper_tasks() -> AsyncIterator[TaskGroup]:
    """A task group that lets an error of the block out as it is, since servers know their own errors by type."""
    error = None
    async with anyio.create_task_group() as tasks:
        try:
            yield tasks
        except Exception as raised:
            error = raised
    if error:
        raise error


class Background:
    """For a wait that may have to be given up without cancelling it."""

    def __init__(self, job: Callable[[], Awaitable[None]]) -> None:
        self.error: Exception | None = None
        self._job, self._done, self._scope = job, anyio.Event(), anyio.CancelScope()
        loop = anyio.lowlevel.current_token().native_token
        if isinstance(loop, asyncio.AbstractEventLoop):
            _running.add(task := loop.create_task(self._run()))
            task.add_done_callback(_running.discard)
        else:
            import_module("trio").lowlevel.spawn_system_task(self._run)

    async def _run(self) -> None:
        try:
            with self._scope:
                await self._job()
        except Exception as error:
            self.error = error
        finally:
            self._done.set()

    async def wait(self, seconds: float | None = None) -> None:
        with anyio.move_on_after(seconds):
            await self._done.wait()

    async def cancel(self) -> None:
        self._scope.cancel()
        with anyio.CancelScope(shield=True):
            await self._done.wait()
