"""Every setting and its kind, laid out as in the file. `docs/options.md` describes each one."""

import logging
from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import urlsplit

from msgspec import Meta

from ..gateway.backends import Brave, Tavily, YouCom
from ..gateway.search import SearchBackend
from ..kinds import AMOUNT, COUNT, NAMES, SWITCH, TEXT, Kind
from ..options import PLAIN_OPTIONS

Table = dict[str, Any]
"""For each key, a `Kind` or another table."""
ANY_NAME = "NAME"
"""As a table's key, it stands for any name that the operator chooses."""

HOSTED_SEARCH: dict[str, Callable[..., SearchBackend]] = {"brave": Brave, "tavily": Tavily, "youcom": YouCom}


def _url(text: str) -> str | None:
    parts = urlsplit(text)
    return text if parts.scheme in ("http", "https") and parts.hostname else None


def _backend(text: str) -> str | None:
    return text.lower() if text.lower() in HOSTED_SEARCH else _url(text)


_URL = Kind(str, "a URL that starts with http:// or https://", _url)
_PORT = Kind(Annotated[int, Meta(ge=0, le=65535)], "a number from 0 to 65535", int)
_LEVEL = Kind(int, "debug, info, warning or error", lambda text: logging.getLevelNamesMapping().get(text.upper()))
_TEXTS = Kind(dict[str, str], 'a table of texts, such as { NAME = "value" }')

MIDDLEWARE: Table = {"store": TEXT, "tenant": TEXT, **PLAIN_OPTIONS}
KEYS: Table = {
    **MIDDLEWARE,
    "metrics": SWITCH,
    "log_level": _LEVEL,
    "app": TEXT,
    "upstream": TEXT,
    "timeout": AMOUNT,
    "host": Kind(Annotated[str, Meta(min_length=1)], "an address, such as 127.0.0.1"),
    "port": _PORT,
    "workers": COUNT,
    "metrics_port": _PORT,
    "search": {
        "backend": Kind(str, f"the URL of a SearXNG server, or one of {', '.join(HOSTED_SEARCH)}", _backend),
        "api_key": TEXT,
        "url": _URL,
        "name": TEXT,
        "max_results": COUNT,
        "allowed_domains": NAMES,
        "blocked_domains": NAMES,
    },
    "fetch": {
        "name": TEXT,
        "allowed_domains": NAMES,
        "blocked_domains": NAMES,
        "allowed_networks": NAMES,
        "timeout": AMOUNT,
        "max_bytes": COUNT,
        "max_characters": COUNT,
    },
    "mcp": {
        ANY_NAME: {
            "url": _URL,
            "headers": _TEXTS,
            "command": Kind(Annotated[list[str], Meta(min_length=1)], 'a list of words, such as ["npx", "a-server"]'),
            "env": _TEXTS,
            "cwd": TEXT,
            "only": NAMES,
            "prefix": TEXT,
            "label": TEXT,
        }
    },
}
