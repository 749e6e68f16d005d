"""Where sealed records are kept, and the table that finds a store by URL."""

import os
import stat
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlencode

import platformdirs

from ..events import logger
from .base import Entry, Store, StoreFailure, StoreRefusal, WouldBlock
from .memory import MemoryStore
from .sqlite import SQLiteStore

__all__ = ["Entry", "MemoryStore", "SQLiteStore", "Store", "StoreFailure", "StoreRefusal", "WouldBlock", "open_store"]

_NAME = "asgi-toolcall-passthrough"
_TEMPORARY_BYTES = 64 * 1024 * 1024
"""A temporary folder is often in memory."""
_BOUNDS = {"max_bytes": int, "max_age": float}


def _memory(url: str, **bounds: Any) -> Store:
    if url != "memory://":
        raise ValueError("memory:// takes only max_bytes and max_age")
    return MemoryStore(**bounds)


def _sqlite(url: str, **bounds: Any) -> Store:
    path = url.removeprefix("sqlite:///")
    if path in (url, "", ":memory:") or "?" in path:
        raise ValueError("write sqlite:///relative/path or sqlite:////absolute/path, with only max_bytes and max_age")
    return SQLiteStore(Path(unquote(path)).expanduser(), **bounds)


def _redis(url: str, **bounds: Any) -> Store:
    from .redis import RedisStore

    if "max_bytes" in bounds:
        raise ValueError("Redis does not take max_bytes. Set maxmemory on the server.")
    return RedisStore(url, **bounds)


_SCHEMES: dict[str, Callable[..., Store]] = {
    "memory": _memory,
    "sqlite": _sqlite,
    "redis": _redis,
    "rediss": _redis,
    "unix": _redis,
}


def open_store(store: str | Store | None) -> Store:
    if store is None:
        return _default_store()
    if isinstance(store, Store):
        return store
    # A URL may hold a password, so no message repeats it.
    scheme, _, rest = store.strip().partition("://") if isinstance(store, str) else ("", "", "")
    if scheme.lower() not in _SCHEMES:
        raise ValueError(f"store must be a Store, or a URL that starts with one of {'://, '.join(_SCHEMES)}://")
    address, _, query = rest.partition("?")
    options = dict(parse_qsl(query))
    try:
        bounds = {name: _bound(name, options.pop(name)) for name in _BOUNDS if name in options}
        url = f"{scheme.lower()}://{address}" + (f"?{urlencode(options)}" if options else "")
        return _SCHEMES[scheme.lower()](url, **bounds)
    except (OSError, ValueError) as error:
        raise ValueError(f"store: {error}") from None


def _bound(name: str, text: str) -> object:
    try:
        return _BOUNDS[name](text)
    except ValueError:
        raise ValueError(f"{name} must be a number above 0") from None


def _default_store() -> Store:
    path = platformdirs.user_state_path(_NAME) / "records.db"
    with suppress(OSError):
        return SQLiteStore(path)
    try:
        store = SQLiteStore(_private_temporary_folder() / "records.db", max_bytes=_TEMPORARY_BYTES)
    except OSError as error:
        message = "cannot write to %s, nor to a temporary folder (%s): records stay in this process's memory. %s"
        logger.warning(message, path, error, "Set store= to share them.")
        return MemoryStore()
    logger.warning("cannot write to %s, so records go to %s, which may not outlive a restart.", path, store.path)
    return store


def _private_temporary_folder() -> Path:
    """The workers of a host must all find it, so its name is no secret, and someone else may have made it first."""
    user = os.getuid() if hasattr(os, "getuid") else None  # on Windows, each user has their own temporary folder
    folder = Path(tempfile.gettempdir(), _NAME if user is None else f"{_NAME}-{user}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or (user is not None and (status.st_uid != user or status.st_mode & 0o077)):
        raise PermissionError(f"{folder} is not a folder that is ours alone")
    return folder
