"""Give a urllib3 response another body. requests and botocore both hand such a response to the proxy."""

import threading
from collections.abc import Iterator
from io import RawIOBase
from typing import Any


class _File(RawIOBase):
    def __init__(self, chunks: Iterator[bytes], original: Any) -> None:
        self._chunks, self._original, self._rest = chunks, original, memoryview(b"")

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        length = min(len(buffer), len(self._rest))
        buffer[:length], self._rest = self._rest[:length], self._rest[length:]
        return length

    def close(self) -> None:
        super().close()
        if not getattr(self._original, "closed", False):
            # Closing waits for a read that is under way, and the proxy must not wait with it.
            threading.Thread(target=self._original.close, daemon=True).start()


def with_chunks(original: Any, chunks: Iterator[bytes], coding: str = "") -> Any:
    """A response whose every read gives one chunk at most, so that none waits for the next."""
    from urllib3 import HTTPResponse

    file: Any = _File(chunks, original)
    return HTTPResponse(file, {"content-encoding": coding}, preload_content=False, decode_content=False)
