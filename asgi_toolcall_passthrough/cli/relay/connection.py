"""One connection of the relay to its upstream.

This builds on aiohttp's private parts. tests/test_relay_wire.py shows whether a new release of it still fits.
"""

import asyncio
import time

import aiohttp
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError


class WriteTimeout(aiohttp.ServerTimeoutError):
    """The upstream has stopped reading the request."""


class Connection(ResponseHandler):
    _write_timer: asyncio.TimerHandle | None = None
    _last_heard = 0.0

    # Silence while we read. aiohttp sets a new timer for each frame, and this keeps one running.

    def _reschedule_timeout(self) -> None:
        self._last_heard = time.monotonic()
        if not self._read_timeout_handle:
            super()._reschedule_timeout()

    def resume_reading(self, *arguments: bool, **options: bool) -> None:
        """aiohttp starts the timer even if the reply has ended, and it would fail the connection's next request."""
        was_running = self._read_timeout_handle
        super().resume_reading(*arguments, **options)
        if not was_running and self._payload and self._payload.is_eof():
            self._drop_timeout()

    def _on_read_timeout(self) -> None:
        left = self._last_heard + (self.read_timeout or 0) - time.monotonic()
        if left > 0:
            self._read_timeout_handle = self._loop.call_later(left, self._on_read_timeout)
        else:
            super()._on_read_timeout()

    # Silence while we write, for which aiohttp has no timeout

    def pause_writing(self) -> None:
        super().pause_writing()
        if self.read_timeout:
            self._write_timer = self._loop.call_later(self.read_timeout, self._give_up_writing)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_write_timer()

    def _stop_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _give_up_writing(self) -> None:
        self.set_exception(WriteTimeout())

    def close(self) -> None:
        if self.writing_paused:  # a plain close would first wait until the upstream had read the rest
            self.abort()
        else:
            super().close()

    # A reply that breaks off

    def set_exception(self, exc: BaseException, *cause: BaseException) -> None:
        super().set_exception(exc, *cause)
        if isinstance(exc, HttpProcessingError):  # or the reader of a body with a bad chunk waits for ever
            self._break_off_body(aiohttp.ClientPayloadError())

    def connection_lost(self, exc: BaseException | None) -> None:
        self._stop_write_timer()
        if exc:  # or a reset passes for the end of a reply that has neither a length nor chunks
            self._break_off_body(aiohttp.ClientOSError())
        super().connection_lost(exc)

    def _break_off_body(self, error: Exception) -> None:
        if self._payload and not self._payload.is_eof():
            self._payload.set_exception(error)
            self._parser = None
