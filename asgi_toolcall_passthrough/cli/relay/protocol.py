"""The relay's HTTP server: httptools for the usual request, since it is fast, and h11 for any other.

On httptools, uvicorn loses the body of a request that offers an upgrade, as Java's client and `curl --http2` do.
It also sends chunks to an HTTP/1.0 client, tidies an odd target, and takes headers of any size.
"""

import re

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_MAX_HEAD_BYTES = 64 * 1024  # as h11 has it
_USUAL_FIRST_LINE = re.compile(rb"(?:POST|GET|HEAD|PUT|PATCH|DELETE|OPTIONS) /[^ #]* HTTP/1\.1\r\n")


def _starts_a_usual_request(data: bytes) -> bool:
    end = data.find(b"\r\n\r\n", 0, _MAX_HEAD_BYTES)
    return end > 0 and bool(_USUAL_FIRST_LINE.match(data)) and b"\nupgrade:" not in data[:end].lower()


class RelayProtocol(HttpToolsProtocol):
    _is_between_requests = True
    _head_bytes: int | None = None
    """How much more has come of a head that is not yet whole."""

    def data_received(self, data: bytes | memoryview) -> None:
        data = bytes(data)
        is_idle = self._is_between_requests and (self.cycle is None or self.cycle.response_complete)
        if is_idle and not _starts_a_usual_request(data):
            self._hand_over_to_h11(data)
            return
        if self._head_bytes is not None:  # a request that was sent before the last one had its answer
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.close()
                return
            self._head_bytes += len(data)
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._is_between_requests, self._head_bytes = False, 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_between_requests = True
        super().on_message_complete()

    def _hand_over_to_h11(self, data: bytes) -> None:
        """For the rest of the connection. uvicorn hands one to a WebSocket protocol in the same way."""
        self._unset_keepalive_if_required()
        self.connections.discard(self)
        protocol = H11Protocol(self.config, self.server_state, self.app_state)
        protocol.connection_made(self.transport)
        self.transport.set_protocol(protocol)
        protocol.data_received(data)
