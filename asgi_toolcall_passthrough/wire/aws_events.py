"""AWS's binary event stream.

A frame is a prelude (its length, its headers' length, and a CRC32 of those), headers, a payload, and a CRC32 of it all.
"""

import re
import struct
import zlib
from base64 import b64encode
from binascii import a2b_base64

from .framing import Frame, Framing, Unreadable
from .values import encode, parse, splice

_PRELUDE = struct.Struct(">III")
_CRC_BYTES = 4
_BAD_CHECKSUM = "a frame has a bad checksum"
# A header is its name's length, its name, 7 for a string, the string's length in two bytes, and the string.
_IS_FAILURE = re.compile(rb"\x0d:message-type\x07(?!\x00\x05event)").search
_ERROR_MESSAGE = b"\x0e:error-message\x07"


def is_aws_stream(opening: bytes) -> bool:
    """A frame is under 32 MiB, so its length starts with a byte that no text does."""
    return opening[:1] in (b"\0", b"\1")


class AwsEvents(Framing):
    """The payload of a frame that reports a failure is given as `{"error": ...}`, the way other streams do it."""

    can_batch = True
    is_text = False

    def feed(self, chunk: bytes) -> bytes:
        if not self.held and int.from_bytes(chunk[:4]) == len(chunk):
            return chunk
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
        frames, start = [], 0
        while start < len(run):
            length = int.from_bytes(run[start : start + 4])
            frame = run[start : start + length]
            if len(frame) < max(length, _PRELUDE.size + _CRC_BYTES):
                raise Unreadable("a stream ended inside a frame")
            frames.append((frame, self._payload(frame)))
            start += length
        return frames

    def _payload(self, frame: bytes) -> bytes:
        if zlib.crc32(frame[:-_CRC_BYTES]) != int.from_bytes(frame[-_CRC_BYTES:]):
            raise Unreadable(_BAD_CHECKSUM)
        start = _payload_start(frame)
        payload = frame[start:-_CRC_BYTES]
        if not _IS_FAILURE(frame, _PRELUDE.size, start):
            return self._unwrapped(payload)
        rest = frame[:start].partition(_ERROR_MESSAGE)[2]
        message = rest[2 : 2 + int.from_bytes(rest[:2])]
        return encode({"error": [message.decode(errors="replace"), payload.decode(errors="replace")]})

    def _unwrapped(self, payload: bytes) -> bytes:
        return payload

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        headers = frame[_PRELUDE.size : _payload_start(frame)]
        lengths = struct.pack(">II", _PRELUDE.size + len(headers) + len(payload) + _CRC_BYTES, len(headers))
        return _with_checksum(_with_checksum(lengths) + headers + payload)


class AwsChunks(AwsEvents):
    """Each frame holds another API's event, as `{"bytes": base64}`."""

    def _unwrapped(self, payload: bytes) -> bytes:
        return a2b_base64(parse(payload).get("bytes") or "")

    def with_payload(self, frame: bytes, payload: bytes) -> bytes:
        wrapper = frame[_payload_start(frame) : -_CRC_BYTES]
        return super().with_payload(frame, splice(wrapper, {"bytes": b64encode(payload).decode()}))


def _payload_start(frame: bytes) -> int:
    return _PRELUDE.size + int.from_bytes(frame[4:8])


def _with_checksum(data: bytes) -> bytes:
    return data + zlib.crc32(data).to_bytes(_CRC_BYTES)
