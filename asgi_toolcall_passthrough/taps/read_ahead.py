"""Read an error's body before the proxy does, without making it wait for one that stalls.

The read goes on in the background, and the proxy gets the same chunks and the same exception that it would have had.
"""

import threading
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator

from ..background import Background

LIMIT = 1024 * 1024


class _Chunks:
    def __init__(self) -> None:
        self._unread: deque[bytes] = deque()
        self._size = 0
        self._is_wanted = True

    def _take(self, chunk: bytes) -> bool:
        """Whether to read on."""
        self._unread.append(chunk)
        self._size += len(chunk)
        return self._is_wanted and self._size <= LIMIT

    def _so_far(self) -> bytes:
        self._is_wanted = False
        return b"".join(self._unread.copy())

    def _hand_on(self) -> Iterator[bytes]:
        while self._unread:
            yield self._unread.popleft()


class ReadAhead(_Chunks):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        super().__init__()
        self._source = iter(chunks)
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._read, daemon=True)

    def _read(self) -> None:
        try:
            all(map(self._take, self._source))
        except Exception as error:
            self._error = error

    def within(self, seconds: float) -> bytes:
        self._thread.start()
        self._thread.join(seconds)
        return self._so_far()

    def __iter__(self) -> Iterator[bytes]:
        yield from self._hand_on()
        self._thread.join()
        yield from self._hand_on()
        if self._error:
            raise self._error
        yield from self._source


class AsyncReadAhead(_Chunks):
    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        super().__init__()
        self._source = aiter(chunks)
        self.task = Background(self._read)

    async def _read(self) -> None:
        async for chunk in self._source:
            if not self._take(chunk):
                return

    async def within(self, seconds: float) -> bytes:
        await self.task.wait(seconds)
        return self._so_far()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._hand_on():
            yield chunk
        await self.task.wait()
        for chunk in self._hand_on():
            yield chunk
        if self.task.error:
            raise self.task.error
        async for chunk in self._source:
            yield chunk
