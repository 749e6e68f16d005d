"""Undo a Content-Encoding, chunk by chunk."""

import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

Decompress = Callable[[bytes], bytes]


class UnknownCoding(Exception):
    """No installed library reads it."""


def _library(*names: str) -> Any:
    """A server sends a coding only to a client that asked for it, and HTTP clients ask if one of these is installed."""
    for name in names:
        try:
            return import_module(name)
        except ImportError:
            continue
    raise UnknownCoding


def _zlib() -> Decompress:
    return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress


def _brotli() -> Any:
    return _library("brotli", "brotlicffi").Decompressor().process


def _zstd() -> Any:
    decompressor = _library("compression.zstd", "backports.zstd", "zstandard").ZstdDecompressor()
    return getattr(decompressor, "decompressobj", lambda: decompressor)().decompress


_CODINGS: dict[str, Callable[[], Decompress]] = {"gzip": _zlib, "deflate": _zlib, "br": _brotli, "zstd": _zstd}


def decompressor(coding: str) -> Decompress | None:
    """None if the body is not compressed."""
    coding = coding.strip().lower()
    if coding in ("", "identity"):
        return None
    if coding not in _CODINGS:
        raise UnknownCoding
    return _CODINGS[coding]()


def decompressed(body: bytes, coding: str) -> bytes:
    """A whole body, or nothing if it cannot be read."""
    try:
        decompress = decompressor(coding)
        return decompress(body) if decompress else body
    except Exception:  # each library has its own error
        return b""
