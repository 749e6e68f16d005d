"""One string can be nearly all of a frame: an image, or a huge signature. Each copy of it costs megabytes.

So a large run is read and edited with a short *stand-in* for each long string, and the string itself is parsed once.
"""

import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict
from xxhash import xxh3_128_hexdigest

from .values import IN_STRING, UNREADABLE, Json, decoder, encode, parse

LONG = 256 * 1024

_PREFIX = "~long string~"
_STAND_IN = re.compile(rb'("%s[0-9a-f]{32}")' % _PREFIX.encode())
_STRING = re.compile(rb'"%s"?' % IN_STRING)
_ONE_STRING = decoder(str)


class LongStrings:
    """Those of the latest large run of one reply."""

    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        """By stand-in, which is made from the string's hash."""
        self.total_size = 0
        """Of those of all its runs."""
        self._spellings: dict[bytes, memoryview] = {}

    def edit(self, run: bytes, edit: Callable[[bytes], bytes], others: Sequence["LongStrings"]) -> bytes:
        """Call `edit` on the run with stand-ins. A string that one of the `others` has parsed is not parsed again."""
        self.values = {}
        try:
            short = self._shortened(run, {name: text for other in others for name, text in other.values.items()})
            edited = edit(short)
            return run if edited == short else self.spelled_out(edited)
        finally:
            self._spellings = {}  # they keep the run alive

    def _shortened(self, run: bytes, known: dict[str, str]) -> bytes:
        pieces, end = [], 0
        for start, stop in (found.span() for found in _STRING.finditer(run)):
            if stop - start < LONG:
                continue
            spelling = memoryview(run)[start:stop]
            stand_in = _PREFIX + xxh3_128_hexdigest(spelling)
            with suppress(*UNREADABLE):  # what is not JSON stays
                self.values[stand_in] = known.get(stand_in) or _parsed_string(run, start, stop)
                self._spellings[encode(stand_in)] = spelling
                pieces += [run[end:start], encode(stand_in)]
                self.total_size += stop - start
                end = stop
        return b"".join([*pieces, run[end:]])

    def spelled_out(self, text: bytes) -> bytes:
        """During an edit: JSON with the strings, as they came, in place of their stand-ins."""
        return b"".join([self._spellings.get(part, part) for part in _STAND_IN.split(text)])

    def filled_in(self, value: Any) -> Any:
        """A parsed value with the strings in place of their stand-ins."""
        return _with_strings(value, lambda text: self.values.get(text, text)) if self.values else value


def has_stand_in(text: Json) -> bool:
    return _STAND_IN.search(memoryview(text)) is not None


def has_long_string(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) >= LONG
    if isinstance(value, dict):
        return any(map(has_long_string, value.values()))
    return isinstance(value, list) and any(map(has_long_string, value))


def encoded_in_slices(value: Any) -> Iterator[bytes]:
    """What `encode` gives, with no long string in one piece."""
    taken: dict[bytes, str] = {}

    def take_out(text: str) -> str:
        if len(text) < LONG:
            return text
        stand_in = _PREFIX + secrets.token_hex(16)
        taken[encode(stand_in)] = text
        return stand_in

    for part in _STAND_IN.split(encode(_with_strings(value, take_out))):
        if part in taken:
            yield b'"'
            yield from (encode(each)[1:-1] for each in slices(taken[part]))
            yield b'"'
        else:
            yield part


def slices(text: str) -> Iterator[str]:
    return (text[at : at + LONG] for at in range(0, len(text), LONG))


def _parsed_string(run: bytes, start: int, stop: int) -> str:
    """The parser needs a copy of all that has an escape, so it gets a slice at a time. No escape holds a space."""
    view, parts = memoryview(run), []
    if run.find(b"\\", start, stop) < 0:
        return _ONE_STRING.decode(view[start:stop])
    start += 1
    while (space := run.find(b" ", start + LONG, stop)) > 0:
        parts.append(parse(b'"%s"' % view[start:space]))
        start = space
    return "".join([*parts, parse(b'"%s' % view[start:stop])])


def _with_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_with_strings(key, change): _with_strings(member, change) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_with_strings(each, change) for each in value)
    if isinstance(value, Struct):
        return type(value)(**_with_strings(asdict(value), change))
    return value
