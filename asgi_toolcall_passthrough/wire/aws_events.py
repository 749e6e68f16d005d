"""AWS's binary event stream.

A frame is a prelude (its length, its headers' length, and a CRC32 of those), headers, a payload, and a CRC32 of it all.
"""

import struct
import zlib
from base64 import b64decode, b64encode
from typing import Any

from .framing import Frame, Framing, Unreadable
from .values import encode, parse, splice

_PRELUDE = struct.Struct(">III")
_CRC_BYTES = 4
_BAD_CHECKSUM = "a frame has a bad checksum"


def is_aws_stream(opening: bytes) -> bool:
    """A frame is under 32 MiB, so its length starts with a byte that no text does."""
    return opening[:1] in (b"\0", b"\1")


class AwsEvents(Framing):
    """The payload of a frame that reports a failure is given as `{"error": ...}`, the way other streams do it."""

    can_batch = True

    def feed(self, chunk: bytes) -> bytes:
        held, end = self.held, 0
        held += chunk
        while len(held) >= end + _PRELUDE.size:
            length, _, checksum = _PRELUDE.unpack_from(held, end)
            if checksum != zlib.crc32(held[end : end + 8]) or length < _PRELUDE.size + _CRC_BYTES:
                raise Unreadable(_BAD_CHECKSUM)  # we could wait for ever for so many bytes
            if len(held) < end + length:
                break
            end += length
        return self._release(end)

    def frames(self, run: bytes) -> list[Frame]:
        try:
            from botocore.eventstream import EventStreamBuffer, ParserError
        except ImportError:
            raise Unreadable("a Bedrock stream needs the `bedrock` extra") from None
        frames, start, parser = [], 0, EventStreamBuffer()
        while start < len(run):
            # One frame at a time: the parser copies all that it holds for each.
            frame = run[start : start + max(1, int.from_bytes(run[start : start + 4]))]
            parser.add_data(frame)
            try:
                frames.append((frame, self._payload(next(parser))))
            except ParserError:
                raise Unreadable(_BAD_CHECKSUM) from None
            except StopIteration:
                raise Unreadable("a stream ended inside a frame") from None
            start += len(frame)
        return frames

    def _payload(self, message: Any) -> bytes:
        if message.headers.get(":message-type", "event") == "event":
            return self._unwrapped(message.payload)
        return encode({"error": [message.headers.get(":error-message"), message.payload.decode(errors="replace")]})

    def _unwrapped(self, payload: bytes) -> bytes:
        return payload

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        _, headers_length, _ = _PRELUDE.unpack_from(frame)
        rest = frame[_PRELUDE.size : _PRELUDE.size + headers_length] + payload
        lengths = struct.pack(">II", _PRELUDE.size + len(rest) + _CRC_BYTES, headers_length)
        return _with_checksum(_with_checksum(lengths) + rest)


class AwsChunks(AwsEvents):
    """Each frame holds another API's event, as `{"bytes": base64}`."""

    can_batch = False

    def _unwrapped(self, payload: bytes) -> bytes:
        return b64decode(parse(payload).get("bytes") or "")

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        _, headers_length, _ = _PRELUDE.unpack_from(frame)
        wrapper = frame[_PRELUDE.size + headers_length : -_CRC_BYTES]
        return super().with_payload(frame, splice(wrapper, {"bytes": b64encode(payload).decode()}))


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES)
