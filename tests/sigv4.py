"""AWS Signature Version 4, from its specification. It uses no botocore, so that it can catch a wrong use of botocore."""

import hashlib
import hmac
import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote

from asgi_toolcall_passthrough.asgi import replay, send_json

from .support import body_of

REGION = "us-east-1"
_ALGORITHM = "AWS4-HMAC-SHA256"
_AUTHORIZATION = re.compile(rf"{_ALGORITHM} Credential=\S+, ?SignedHeaders=(\S+), ?Signature=[0-9a-f]{{64}}")


class Keys(NamedTuple):
    access: str
    secret: str
    token: str | None = None


LASTING = Keys("DUMMYLASTINGKEYID", "dummy-lasting-secret")
TEMPORARY = Keys("DUMMYTEMPORARYKEYID", "dummy-temporary-secret", "dummy/session+token==")


def authorization(keys, service, path, headers, body, query=""):
    """The header for a POST. `path` is as it is sent, and `headers` are those to sign, named in lower case."""
    names, moment = sorted(headers), headers["x-amz-date"]
    pairs = sorted((quote(k, safe=""), quote(v, safe="")) for k, v in parse_qsl(query, keep_blank_values=True))
    canonical = [
        "POST",
        quote(path),  # escaped a second time, as for every service but S3
        "&".join(f"{key}={value}" for key, value in pairs),
        "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names),
        ";".join(names),
        _sha256(body),
    ]
    scope = [moment[:8], REGION, service, "aws4_request"]
    digest = f"AWS4{keys.secret}".encode()
    for text in (*scope, "\n".join([_ALGORITHM, moment, "/".join(scope), _sha256("\n".join(canonical).encode())])):
        digest = hmac.digest(digest, text.encode(), "sha256")
    credential = "/".join([keys.access, *scope])
    return f"{_ALGORITHM} Credential={credential}, SignedHeaders={';'.join(names)}, Signature={digest.hex()}"


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


class Signed(NamedTuple):
    path: str
    headers: dict
    body: bytes
    is_valid: bool


class RequireSigV4:
    """Answers 403 unless a request is signed with these keys. `requests` has all that came."""

    def __init__(self, app, keys=TEMPORARY, service="bedrock"):
        self.app, self.keys, self.service = app, keys, service
        self.requests = []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return
        path, body, headers = scope["raw_path"].decode(), await body_of(receive), {}
        for name, value in ((name.decode(), value.decode()) for name, value in scope["headers"]):
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        is_valid = self._is_valid(path, scope["query_string"].decode(), headers, body)
        self.requests.append(Signed(path, headers, body, is_valid))
        if is_valid:
            await self.app(scope, replay(body, receive), send)
        else:
            await send_json(send, 403, {"message": "The request signature we calculated does not match yours."})

    def _is_valid(self, path, query, headers, body):
        if not (given := _AUTHORIZATION.fullmatch(headers.get("authorization", ""))):
            return False
        names = set(given[1].split(";"))
        required = {"host", "x-amz-date", *(["x-amz-security-token"] if self.keys.token else [])}
        if not required <= names <= headers.keys() or headers.get("x-amz-security-token") != self.keys.token:
            return False
        if headers.get("x-amz-content-sha256", _sha256(body)) != _sha256(body):
            return False
        expected = authorization(self.keys, self.service, path, {name: headers[name] for name in names}, body, query)
        return given[0].replace(" ", "") == expected.replace(" ", "")
