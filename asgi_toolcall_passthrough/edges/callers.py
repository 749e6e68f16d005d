"""Who is calling: the tenant, and the caller within it. Only digests of the answers are kept."""

import re
from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple
from urllib.parse import parse_qs

from msgspec import msgpack

from ..asgi import Scope
from ..wire.values import encode_sorted

TenantOf = Callable[[Scope], str | bytes | int | None]

CREDENTIAL_HEADERS = frozenset({b"api-key", b"authorization", b"x-api-key", b"x-goog-api-key", b"x-litellm-api-key"})
_KEY_IN_PROTOCOL = b"openai-insecure-api-key."
"""A browser cannot set a WebSocket's headers."""
_SIGV4_KEY_ID = re.compile(rb"AWS4-\S+\s+Credential=([^/,\s]+)")
_PERSONAL_WORDS = (b"auth", b"token", b"user")
_USER_ATTRIBUTES = ("identity", "id", "pk", "username", "email", "display_name")


class Tenant(NamedTuple):
    digest: bytes
    name: str = ""
    """Only if the operator's function gave one: a credential is no name to hand on."""

    @property
    def label(self) -> str:
        """Stands for the tenant where others can read it. The digest itself opens records."""
        return blake2b(self.digest, digest_size=8, person=b"label").hexdigest()


def name_tenant(scope: Scope, tenant_of: TenantOf | None, secret: str | None) -> Tenant:
    name = tenant_of(scope) if tenant_of else None
    if name is None:
        return Tenant(_tenant_digest(filter(None, map(_bare, _credentials(scope))), secret))
    if not isinstance(name, str | bytes | int):
        raise TypeError("tenant must return str, bytes, int or None")
    spelled = name if isinstance(name, bytes) else str(name).encode()
    # The line break keeps a name apart from any credential that a caller could send in a header.
    return Tenant(_tenant_digest([b"\n", spelled], secret), spelled.decode(errors="replace"))


def _tenant_digest(names: Iterable[bytes], secret: str | None) -> bytes:
    """Every key of the tenant's records is made with this, so whoever cannot work it out cannot open them."""
    key = blake2b(secret.encode()).digest() if secret else b""
    return blake2b(msgpack.encode(sorted(set(names))), digest_size=32, key=key, person=b"tenant").digest()


def _credentials(scope: Scope) -> list[bytes]:
    found = [value for name, value in scope.get("headers", ()) if name.lower() in CREDENTIAL_HEADERS]
    if query := scope.get("query_string"):
        found += [key.encode() for key in parse_qs(query.decode("latin-1")).get("key", ())]
    protocols = [each.encode() for each in scope.get("subprotocols") or ()]
    return found + [each.removeprefix(_KEY_IN_PROTOCOL) for each in protocols if each.startswith(_KEY_IN_PROTOCOL)]


def _bare(credential: bytes) -> bytes:
    """One key is one tenant, in whichever header it comes."""
    if signed := _SIGV4_KEY_ID.match(credential):  # the rest differs on every request
        return signed[1]
    words = credential.split()
    return b" ".join(words[1:] if words and words[0].lower() == b"bearer" else words)


def name_caller(scope: Scope, end_user: Any, tenant: bytes) -> bytes:
    """A digest of all that tells one person from another. `end_user` is whom the body names."""
    headers = {(b"credential", _bare(each)) for each in _credentials(scope)}  # `tenant` may have joined several
    for spelled, value in scope.get("headers", ()):
        name = spelled.lower()
        if name == b"cookie":
            headers |= {(name, cookie.strip()) for cookie in value.split(b";")}
        elif (
            name not in CREDENTIAL_HEADERS
            and any(word in name for word in _PERSONAL_WORDS)
            and not name.endswith(b"user-agent")
        ):
            headers.add((name, value))
    signs = msgpack.encode([encode_sorted(end_user), _describe_user(scope.get("user")), sorted(headers)])
    return blake2b(signs, digest_size=16, key=tenant, person=b"caller").digest()


def _describe_user(user: Any) -> str:
    """Frameworks put an object of their own in the scope, and make a new one for each request."""
    if user is None or isinstance(user, str | bytes | int | Mapping):
        return ascii(user)
    names = []
    for attribute in _USER_ATTRIBUTES:
        try:
            names.append((attribute, getattr(user, attribute)))
        except (AttributeError, NotImplementedError):  # Starlette's base class raises the second
            continue
    return ascii(names or getattr(user, "__dict__", user))
