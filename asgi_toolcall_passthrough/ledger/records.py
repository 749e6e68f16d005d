"""A record, and its sealed form.

    version (1 byte) | key count (2) | nonce (12) | for each key: its name (16), the sealed data key (48) | body

The body is the record as JSON, sealed with AES-256-GCM under a random data key. So one copy serves all of its keys.
"""

import os
from collections.abc import Sequence
from enum import IntEnum

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from ..dialects.turns import Call, Field
from ..wire.values import decoder, encode
from .identity import KEY_NAME_BYTES, Origin, Setting

_VERSION = b"\x01"
_HEADER = 15
_SLOT = KEY_NAME_BYTES + 48


class Kind(IntEnum):
    ISSUED = 0
    """Seen at edge 3, and restored at edge 2."""
    SHOWN = 1
    """Seen at edge 4 for want of a tapped call, and restored at edge 1."""
    ADDED = 2
    """Names the fields that edge 4 gave the client."""
    REMEDY = 3
    """The fields with which the vendor took a turn that it had refused."""
    ROUNDS = 4
    """The gateway loop's rounds that the client did not see."""


class Record(Struct, frozen=True, omit_defaults=True, gc=False):
    kind: Kind
    stamp: int
    """When it was made, in nanoseconds. It also names the record."""
    origin: Origin
    dialect: str
    setting: Setting
    calls: tuple[Call, ...]
    fields: tuple[Field, ...]
    parent: int = 0
    """The stamp of the record before it in its conversation."""
    after_remedy: bool = False
    subject: bytes = b""
    """For a remedy, a digest of the fields that were refused."""
    thinking_off: bool = False


_RECORD = decoder(Record)


def seal(record: Record, keys: Sequence[bytes]) -> bytes:
    random = os.urandom(44)
    nonce, data_key = random[:12], random[12:]
    slots = [key[:KEY_NAME_BYTES] + AESGCM(key[KEY_NAME_BYTES:]).encrypt(nonce, data_key, _VERSION) for key in keys]
    body = AESGCM(data_key).encrypt(nonce, encode(record), _VERSION)
    return b"".join((_VERSION, len(keys).to_bytes(2), nonce, *slots, body))


def unseal(sealed: bytes, key: bytes) -> Record:
    """Raises ValueError for a record that is damaged, or of a later format."""
    body = _HEADER + _SLOT * int.from_bytes(sealed[1:3])
    slot = sealed.index(key[:KEY_NAME_BYTES], _HEADER, body)
    version, nonce = sealed[:1], sealed[3:_HEADER]
    if version != _VERSION:
        raise ValueError("unknown record format")
    try:
        data_key = AESGCM(key[KEY_NAME_BYTES:]).decrypt(nonce, sealed[slot + KEY_NAME_BYTES : slot + _SLOT], version)
        return _RECORD.decode(AESGCM(data_key).decrypt(nonce, sealed[body:], version))
    except InvalidTag:
        raise ValueError("damaged record") from None
