"""Who is calling. Only a digest of the answer is kept."""

from collections.abc import Callable
from urllib.parse import parse_qs

from .asgi import Scope
from .ledger.identity import tenant_digest

TenantOf = Callable[[Scope], str | bytes | int | None]

_CREDENTIAL_HEADERS = frozenset({b"api-key", b"authorization", b"x-api-key", b"x-goog-api-key", b"x-litellm-api-key"})


def name_tenant(scope: Scope, tenant_of: TenantOf | None) -> bytes:
    name = tenant_of(scope) if tenant_of else None
    if name is None:
        return tenant_digest(filter(None, map(_bare, _credentials(scope))))
    if not isinstance(name, str | bytes | int):
        raise TypeError("tenant must return str, bytes, int or None")
    # The line break keeps a name apart from any credential that a caller could send in a header.
    return tenant_digest([b"\n", name if isinstance(name, bytes) else str(name).encode()])


def _credentials(scope: Scope) -> list[bytes]:
    found = [value for name, value in scope.get("headers", ()) if name.lower() in _CREDENTIAL_HEADERS]
    if query := scope.get("query_string"):
        found += [key.encode() for key in parse_qs(query.decode("latin-1")).get("key", ())]
    return found


def _bare(credential: bytes) -> bytes:
    """One key is one tenant, in whichever header it comes."""
    words = credential.split()
    return b" ".join(words[1:] if words and words[0].lower() == b"bearer" else words)
