"""How keys and records look in a store.

    version (1 byte) | key count (2) | nonce (12) | a slot for each key | body

The body is the record as JSON, sealed with AES-256-GCM under a random data key. A slot is a key's name (16 bytes) and
the data key, sealed under that key's secret (48). So one copy serves all of a record's keys. For keys that a record
gains later, a second value holds their slots: it has the same nonce, and no body.
"""

import io
import os
from collections.abc import Sequence
from hashlib import blake2b

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import msgpack

from ..wire.long_strings import encoded_in_slices, has_long_string
from ..wire.values import decoder, encode
from .records import Record

_VERSION = b"\x01"
_HEADER = 15
_NAME = 16
_SLOT = _NAME + 48
_RECORD = decoder(Record)
_pack = msgpack.Encoder().encode


def secret_key(tenant: bytes, key: object) -> bytes:
    """The name under which a store knows the key, followed by the secret that opens what is stored there."""
    return blake2b(_pack(key), digest_size=_NAME + 32, key=tenant).digest()


def name_in(secret: bytes) -> bytes:
    return secret[:_NAME]


def nonce_of(sealed: bytes) -> bytes:
    return sealed[3:_HEADER]


def holds_only_slots(sealed: bytes) -> bool:
    return sealed[:1] == _VERSION and len(sealed) == _body_start(sealed)


def seal(record: Record, secrets: Sequence[bytes]) -> bytes:
    random = os.urandom(44)
    nonce, data_key = random[:12], random[12:]
    slots = _slots(nonce, data_key, secrets)
    if has_long_string([[field.value, field.also] for field in record.fields]):
        return _seal_in_slices(slots, nonce, data_key, record)
    return slots + AESGCM(data_key).encrypt(nonce, encode(record), _VERSION)


def _seal_in_slices(slots: bytes, nonce: bytes, data_key: bytes, record: Record) -> bytes:
    """The same bytes, with one copy of a huge value in memory instead of three. It is slower for a small record."""
    encryptor = Cipher(algorithms.AES(data_key), modes.GCM(nonce)).encryptor()
    encryptor.authenticate_additional_data(_VERSION)
    sealed = io.BytesIO()  # it hands over its buffer without a copy
    sealed.write(slots)
    sealed.writelines(map(encryptor.update, encoded_in_slices(record)))
    sealed.write(encryptor.finalize() + encryptor.tag)
    return sealed.getvalue()


def more_slots(sealed: bytes, secret: bytes, new_secrets: Sequence[bytes]) -> bytes:
    """A value that lets other keys open a record which this one opens."""
    return _slots(nonce_of(sealed), _data_key(sealed, secret), new_secrets)


def unseal(sealed: bytes, secret: bytes, slots: bytes) -> Record:
    """`slots` is the value with this key's slot. Raises ValueError for a damaged record, or one of a later format."""
    return _RECORD.decode(_decrypt(_data_key(slots, secret), sealed, sealed[_body_start(sealed) :]))


def _slots(nonce: bytes, data_key: bytes, secrets: Sequence[bytes]) -> bytes:
    slots = [secret[:_NAME] + AESGCM(secret[_NAME:]).encrypt(nonce, data_key, _VERSION) for secret in secrets]
    return b"".join((_VERSION, len(secrets).to_bytes(2), nonce, *slots))


def _body_start(sealed: bytes) -> int:
    return _HEADER + _SLOT * int.from_bytes(sealed[1:3])


def _data_key(sealed: bytes, secret: bytes) -> bytes:
    slot = sealed.index(secret[:_NAME], _HEADER, _body_start(sealed))
    return _decrypt(secret[_NAME:], sealed, sealed[slot + _NAME : slot + _SLOT])


def _decrypt(key: bytes, sealed: bytes, part: bytes) -> bytes:
    if sealed[:1] != _VERSION:
        raise ValueError("unknown record format")
    try:
        return AESGCM(key).decrypt(nonce_of(sealed), part, _VERSION)
    except InvalidTag:
        raise ValueError("damaged record") from None
