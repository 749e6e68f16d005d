"""Undo a Content-Encoding, chunk by chunk."""

import zlib
from collections.abc import Callable
from importlib import import_module
from typing import Any

Decompress = Callable[[bytes], bytes]

_ANY_HEADER = zlib.MAX_WBITS | 32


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


class _Members:
    """A body can hold several gzip members or zstd frames, and a library's decompressor reads one."""

    def __init__(self, new_decompressor: Callable[[], Any]) -> None:
        self._new_decompressor, self._current = new_decompressor, new_decompressor()
        self._is_first = True

    def __call__(self, chunk: bytes) -> bytes:
        pieces = []
        while chunk:
            if self._current.eof:
                self._current, self._is_first = self._new_decompressor(), False
            try:
                pieces.append(self._current.decompress(chunk))
            except zlib.error:
                if self._is_first:
                    raise
                break  # HTTP clients ignore what trails the last member
            chunk = self._current.unused_data if self._current.eof else b""
        return b"".join(pieces)


class _Deflate:
    """It should have a zlib header, and some servers leave that out."""

    def __init__(self) -> None:
        self._current = zlib.decompressobj(_ANY_HEADER)
        self._opening: bytes | None = b""

    def __call__(self, chunk: bytes) -> bytes:
        if self._opening is not None:
            chunk = self._opening = self._opening + chunk
            if len(chunk) < 2:
                return b""
            self._opening = None
            try:
                return self._current.decompress(chunk)
            except zlib.error:
                self._current = zlib.decompressobj(-zlib.MAX_WBITS)
        return self._current.decompress(chunk)


def _gzip() -> Decompress:
    return _Members(lambda: zlib.decompressobj(_ANY_HEADER))


def _brotli() -> Any:
    return _library("brotli", "brotlicffi").Decompressor().process


def _zstd() -> Decompress:
    library = _library("compression.zstd", "backports.zstd", "zstandard")
    if hasattr(library.ZstdDecompressor, "decompressobj"):
        return _Members(library.ZstdDecompressor().decompressobj)
    return _Members(library.ZstdDecompressor)


_CODINGS: dict[str, Callable[[], Decompress]] = {"gzip": _gzip, "deflate": _Deflate, "br": _brotli, "zstd": _zstd}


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
