"""The `TOOLCALL_PASSTHROUGH_*` variables."""

import os
import re
from difflib import get_close_matches

from ..events import logger
from ..kinds import Kind
from .keys import KEYS

PREFIX = "TOOLCALL_PASSTHROUGH_"
SEARCH_VARIABLES = {"backend": "search", "api_key": "search_key"}
"""The keys of `[search]` that have a variable. No other key in a table has one."""

_NAMES = [
    *(key for key, described in KEYS.items() if isinstance(described, Kind)),
    *SEARCH_VARIABLES.values(),
    "config",
    "tenant_header",
    "api_key",  # the doctor's
]
# Kubernetes gives each pod such variables for each Service, and one may well be called toolcall-passthrough.
_SERVICE_LINK = re.compile(r"\w+_(PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)|SERVICE_(HOST|PORT))")


def variable_for(name: str) -> str:
    return PREFIX + name.upper()


def read_variables() -> dict[str, str]:
    """By setting. An empty variable counts as one that is not set."""
    ours = _our_variables()
    return {name: text for name in _NAMES if (text := ours.get(variable_for(name), "").strip())}


def warn_of_unknown_variables() -> None:
    """Not an error, since other programs set variables too."""
    known = set(map(variable_for, _NAMES))
    for variable in sorted(_our_variables().keys() - known):
        close = get_close_matches(variable[len(PREFIX) :].lower(), _NAMES, n=1)
        advice = f" Did you mean {variable_for(close[0])}?" if close else ""
        logger.warning("%s is not a setting, and is ignored.%s", variable, advice)


def _our_variables() -> dict[str, str]:
    return {
        variable: text
        for variable, text in os.environ.items()
        if variable.upper().startswith(PREFIX) and not _SERVICE_LINK.match(f"{variable}={text}")
    }
