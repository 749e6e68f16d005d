"""One thin adapter for each HTTP client, and the table that installs them."""

import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import wrapt

from ..events import describe, logger
from . import aiohttp, botocore, httpx, requests, sigv4

_TAPS: dict[str, Callable[[Any], None]] = {
    "aiohttp": aiohttp.install,
    "botocore.auth": sigv4.install,
    "botocore.crt.auth": sigv4.install_for_crt,
    "botocore.httpsession": botocore.install,
    "httpx": httpx.install,
    "httpx2": httpx.install,
    "requests": requests.install,
}
_lock = threading.RLock()
_tapped: list[object] = []


@cache
def install_taps() -> None:
    """Tap each library now if it is imported, or else when it is. We import none of them ourselves."""
    for name, install in _TAPS.items():
        wrapt.register_post_import_hook(partial(_install, install), name)


def _install(install: Callable[[Any], None], library: Any) -> None:
    with _lock:
        if library not in _tapped:  # httpx2 can stand in for httpx under both names
            _tapped.append(library)
            try:
                install(library)
            except Exception as error:  # this may run inside the proxy's own import statement
                logger.error("cannot tap %s: %s", library.__name__, describe(error))
