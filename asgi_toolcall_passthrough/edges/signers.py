"""Sign an edited call again, with the signer that signed the proxy's own. We never read its keys."""

from collections.abc import Callable, Mapping

from ..asgi import Scope, header

Sign = Callable[[bytes], Mapping[str, str]]
"""Gives the headers that change when the call has this body."""

_SIGV4 = "AWS4-"
_BODY_DIGESTS = frozenset({"content-digest", "content-md5", "digest", "repr-digest", "signature", "x-content-sha256"})
_ANY_DIGEST = _BODY_DIGESTS | {"x-amz-content-sha256"}
"""A signer makes the last one anew."""
_KEPT = 64


class Signers:
    """Those of one request, by the `Authorization` header that each has made. They go when the request ends."""

    def __init__(self) -> None:
        self._by_hash: dict[int, Sign] = {}

    def note(self, authorization: str, sign: Sign) -> None:
        self._by_hash[hash(authorization)] = sign
        for oldest in list(self._by_hash)[:-_KEPT]:
            self._by_hash.pop(oldest, None)

    def find(self, headers: Mapping[str, str]) -> Sign | None:
        return self._by_hash.get(hash(_authorization(headers))) if _BODY_DIGESTS.isdisjoint(headers) else None


def _authorization(headers: Mapping[str, str | bytes]) -> str:
    value = headers.get("authorization", "")
    return value if isinstance(value, str) else value.decode("latin-1")


def is_signed(headers: Mapping[str, str]) -> bool:
    """Whether a call's headers hold only for its present body."""
    return not _ANY_DIGEST.isdisjoint(headers) or _authorization(headers).startswith(_SIGV4)


def is_signed_by_client(scope: Scope) -> bool:
    """The proxy may check that signature, or pass it on, and we cannot make another."""
    return header(scope, b"authorization").startswith(_SIGV4)


def has_body_digest(scope: Scope) -> bool:
    return not _ANY_DIGEST.isdisjoint(name.decode("latin-1").lower() for name, _ in scope.get("headers", ()))
