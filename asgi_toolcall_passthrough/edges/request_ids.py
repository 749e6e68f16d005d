"""The id that ties a response to its events."""

import os
import re

from ..asgi import Scope

_CLIENTS_HEADERS = frozenset({b"x-request-id", b"x-client-request-id", b"x-correlation-id"})
_IS_PLAIN = re.compile(rb"[\w.:/@+=-]{1,128}").fullmatch


def request_id(scope: Scope) -> str:
    """The client's own, if it is safe to repeat in a header and a log line. Otherwise a new one."""
    for name, value in scope.get("headers", ()):
        if name.lower() in _CLIENTS_HEADERS and _IS_PLAIN(value := value.strip()):
            return str(value.decode())
    return os.urandom(8).hex()
