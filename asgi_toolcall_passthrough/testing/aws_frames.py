"""AWS's binary event stream, written and read with none of the middleware's code."""

import struct
import zlib
from collections.abc import Iterator

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_STRING = b"\x07"
_PRELUDE, _CHECKSUM = 12, 4


def encode(name: str, payload: bytes) -> bytes:
    pairs = {b":event-type": name.encode(), b":content-type": b"application/json", b":message-type": b"event"}
    headers = b"".join(
        bytes([len(key)]) + key + _STRING + len(value).to_bytes(2) + value for key, value in pairs.items()
    )
    prelude = _checked(struct.pack(">II", _PRELUDE + len(headers) + len(payload) + _CHECKSUM, len(headers)))
    return _checked(prelude + headers + payload)


def decode(body: bytes) -> Iterator[tuple[dict[str, str], bytes]]:
    """The headers and the payload of each frame. Raises ValueError for one that is damaged."""
    while body:
        size, payload_at = int.from_bytes(body[:4]), _PRELUDE + int.from_bytes(body[4:8])
        frame, body = body[:size], body[size:]
        if len(frame) < payload_at + _CHECKSUM or frame != _checked(frame[:-_CHECKSUM]):
            raise ValueError("an event-stream frame is damaged")
        yield dict(_headers(frame[_PRELUDE:payload_at])), frame[payload_at:-_CHECKSUM]


def _checked(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CHECKSUM)


def _headers(data: bytes) -> Iterator[tuple[str, str]]:
    while data:
        key, data = data[1 : 1 + data[0]], data[1 + data[0] :]
        if not data.startswith(_STRING):
            raise ValueError("an event-stream header is not a string")
        end = 3 + int.from_bytes(data[1:3])
        yield key.decode(), data[3:end].decode()
        data = data[end:]
