"""Who is asking, which vendor is asked, and the keys under which a turn is filed."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from hashlib import blake2b
from typing import NamedTuple

from msgspec import msgpack

from ..dialects.ids import Strength, strength
from ..dialects.turns import Call, Turn

KEY_NAME_BYTES = 16
_LEADING_LETTERS = re.compile(r"[^\W\d_]*")
_pack = msgpack.Encoder().encode


class Origin(NamedTuple):
    host: str
    family: str

    def __str__(self) -> str:
        return f"{self.host} ({repr(self.family[:40])[1:-1]})"  # a client may choose the model's name


class Origins:
    """Names an upstream. Each group lists the hosts, or patterns of hosts, that count as one."""

    def __init__(self, groups: Iterable[Iterable[str]]) -> None:
        self._groups = [sorted(host.strip().lower() for host in group) for group in groups]

    def of(self, host: str, port: int, model: str) -> Origin:
        host = host.lower()
        address = f"{host}:{port}"
        for group in self._groups:
            if any(fnmatchcase(address, pattern) or fnmatchcase(host, pattern) for pattern in group):
                address = group[0]
                break
        family = _LEADING_LETTERS.match(model.rpartition("/")[2].lower())
        return Origin(address, family[0] if family else "")

    def current_name(self, origin: Origin) -> Origin:
        """The name of an origin that may have been recorded before its group was declared."""
        host, _, port = origin.host.rpartition(":")
        if not self._groups or not port.isdigit():
            return origin
        return self.of(host, int(port), origin.family)


class Row(NamedTuple):
    """One way to find a turn's record."""

    key: bytes
    """The stored name, followed by the secret that opens what is stored under it."""
    strength: Strength


class Setting(NamedTuple):
    """What came before a turn, as digests."""

    conversation: bytes
    system: bytes


def tenant_digest(names: Iterable[bytes]) -> bytes:
    return blake2b(_pack(sorted(set(names))), digest_size=32, person=b"tenant").digest()


def id_rows(tenant: bytes, calls: Sequence[Call]) -> list[Row]:
    rows = []
    for call in calls:
        level = strength(call)
        if level is Strength.UNIQUE:
            rows.append(Row(_key(tenant, "id", call.id, call.name), level))
        elif level is Strength.SHORT:
            rows.append(Row(_key(tenant, "short id", call.id, call.name, call.arguments), level))
    return rows


def exact_key(tenant: bytes, turn: Turn, setting: Setting) -> bytes:
    return _key(tenant, "content", turn.content, *setting)


def content_rows(tenant: bytes, turn: Turn, setting: Setting) -> list[Row]:
    """With the system prompt and without, since clients put the time in it."""
    loose_key = _key(tenant, "content", turn.content, setting.conversation)
    return [Row(exact_key(tenant, turn, setting), Strength.POSITIONAL), Row(loose_key, Strength.POSITIONAL)]


def reply_key(tenant: bytes, reply_id: str) -> bytes:
    return _key(tenant, "reply", reply_id)


def _key(tenant: bytes, *identity: object) -> bytes:
    return blake2b(_pack(identity), digest_size=KEY_NAME_BYTES + 32, key=tenant).digest()
