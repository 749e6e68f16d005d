"""Tenants without code: what a `tenant` such as "header:x-user", "jwt" or "fixed:team" stands for."""

import base64
import re
from dataclasses import dataclass
from functools import cache
from urllib.parse import quote

import msgspec

from .asgi import Scope
from .events import logger

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_JWT = re.compile(r"(?:bearer\s+)?[\w-]+\.(?P<claims>[\w-]+)=*\.[\w=-]+", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class TenantRule:
    """Gives a request's tenant, or None to leave that to its credential."""

    header: str = ""
    """The header that it reads, if any."""

    def __call__(self, scope: Scope) -> str | None:
        return None

    def _value(self, scope: Scope) -> str:
        """A repeated header counts as a whole, so that a client cannot put its own before a gateway's."""
        wanted = self.header.encode()
        values = [value.strip() for name, value in scope.get("headers", ()) if name.lower() == wanted]
        return b", ".join(dict.fromkeys(values)).decode("latin-1")


class _Header(TenantRule):
    def __call__(self, scope: Scope) -> str | None:
        return self._value(scope) or _warn_of_missing(self.header)


@cache  # so once
def _warn_of_missing(header: str) -> None:
    logger.warning("a request has no %s header, which is to name its tenant; its API key stands in", header)


class _Claims(msgspec.Struct):
    iss: str = ""
    sub: str | int = ""


class _Jwt(TenantRule):
    """It does not verify the token. So it reads one header only: the one that something else has verified."""

    def __call__(self, scope: Scope) -> str | None:
        token = _JWT.fullmatch(self._value(scope))
        if not token:
            return None
        try:
            claims = msgspec.json.decode(base64.urlsafe_b64decode(token["claims"] + "=="), type=_Claims)
        except (ValueError, RecursionError):
            return None
        if claims.sub == "":  # the issuer alone would make all of its users one tenant
            return None
        # Quoting keeps `#` out of the issuer, so no two pairs give one name.
        return f"{quote(claims.iss, safe=':/')}#{claims.sub}"


@dataclass(frozen=True)
class _Fixed(TenantRule):
    name: str = ""

    def __call__(self, scope: Scope) -> str:
        return self.name


def tenant_rule(text: str) -> TenantRule:
    way, _, argument = text.partition(":")
    match way.strip().lower(), argument.strip():
        case "credential", "":
            return TenantRule()
        case "header", name if _HEADER_NAME.fullmatch(name):
            return _Header(name.lower())
        case "jwt", "":
            return _Jwt("authorization")
        case "jwt", name if _HEADER_NAME.fullmatch(name):
            return _Jwt(name.lower())
        case "fixed", name if name:
            return _Fixed(name=name)
    raise ValueError("tenant must be credential, header:NAME, jwt, jwt:HEADER or fixed:NAME")
