"""How much a tool-call id says about which call it is, and the tags that make a weak id say enough.

A tag is `_tp`, 14 random letters and digits (83 bits), and 3 more that are a checksum of those. The checksum tells a
tag from a vendor's own id, with no record.
"""

import re
import secrets
import string
import zlib
from collections.abc import Callable, Sequence
from functools import lru_cache

from xxhash import xxh3_64_intdigest

_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)
_RUN = re.compile(r"[A-Za-z0-9]{16,}")
_COUNTED = re.compile(r"(?:(?i:call|tool|functions?|use)+|(?:[A-Z]?[a-z]{3,}+){0,3})0*\d{0,4}")
"""Words and a counter, such as `toolCall12`."""
_PUNCTUATION = re.compile(r"[\W_]+")
_PORTABLE = re.compile(r"[A-Za-z0-9_-]{1,40}")

_TAG_START, _TAG_START_BYTES, _TAG_LENGTH = "_tp", b"_tp", 20
_TAG = re.compile(_TAG_START + r"([A-Za-z0-9]{14})([A-Za-z0-9]{3})")
_ID_KEY_ENDINGS = (b'id":', b'id": ', b'Id":', b'Id": ')
_DIGITS = string.digits + string.ascii_letters
_BASE = len(_DIGITS)


def long_id(call_id: str, name: str) -> str:
    """The part of an id that no other call has: its tag, or all of it if it is long and random. Otherwise empty."""
    return tag_in(call_id) or (call_id if _is_long_and_random(call_id[:256], name[:256]) else "")


@lru_cache(1024)  # each id is asked about several times
def _is_long_and_random(text: str, name: str) -> bool:
    # Kimi writes the tool's name into a positional id.
    if len(name) > 3:
        text = text.replace(name, "_").replace(name.replace("_", ""), "_")
    for run in _RUN.findall(text):
        # Now and then, a random run is all digits or has few kinds of character. The longer, the less that says.
        variety = len(set(run))
        is_varied = variety >= 6 if len(run) >= 24 else variety >= 8 and not run.isdigit()
        if is_varied and "0000000" not in run and not _COUNTED.fullmatch(run):
            return True
    uuid = _UUID.search(text) if "-" in text else None
    return bool(uuid and len(set(uuid[0])) >= 8)


def tag_in(call_id: str) -> str:
    """Not only at the end: LiteLLM appends a signature to an id."""
    if _TAG_START not in call_id:
        return ""
    return _remembered_tag(call_id) if len(call_id) < 256 else _first_tag(call_id)


def _first_tag(text: str) -> str:
    return next((found[0] for found in _TAG.finditer(text) if found[2] == _checksum(found[1])), "")


_remembered_tag = lru_cache(1024)(_first_tag)


def tag_spans(text: bytes, tagged_ids: Sequence[str]) -> list[tuple[int, int]]:
    """Where these ids' tags stand in the JSON that holds the ids. Empty if unsure, as when a tag is also quoted."""
    ids, spans = {tag_in(each).encode(): each.encode() for each in tagged_ids}, []
    start = text.find(_TAG_START_BYTES)
    while start >= 0:
        if call_id := ids.get(tag := text[start : start + _TAG_LENGTH]):
            quote = start - call_id.index(tag) - 1
            if not (text.startswith(b'"%s"' % call_id, quote) and text.endswith(_ID_KEY_ENDINGS, 0, quote)):
                return []
            spans.append((start, start + _TAG_LENGTH))
        start = text.find(_TAG_START_BYTES, start + 1)
    return spans if len(spans) == len(tagged_ids) else []


def without_tag(call_id: str) -> str:
    tag = tag_in(call_id)
    return call_id.replace(tag, "") if tag else call_id


def is_read_by_model(call_id: str, name: str) -> bool:
    """Kimi finds its own ids in its prompt, such as `functions.read_file:0`. So they are state."""
    return f"{name}:" in call_id


def is_worth_restoring(issued: str, present: str, name: str) -> bool:
    """Clients strip the punctuation of such ids, or replace them."""
    issued, present = without_tag(issued), without_tag(present)
    if issued == present or long_id(issued, name):
        return False
    return is_read_by_model(issued, name) or (
        bool(issued) and _PUNCTUATION.sub("", issued) == _PUNCTUATION.sub("", present)
    )


def is_portable(call_id: str) -> bool:
    """Whether OpenAI and Anthropic both take it."""
    return _PORTABLE.fullmatch(call_id) is not None


def plain_id(call_id: str, position: int) -> str:
    """An id that every vendor takes, Mistral too, in place of one that the turn at this position has."""
    return _spelled(xxh3_64_intdigest(call_id.encode(), 0 if tag_in(call_id) else position), 9)


def _new_tag() -> str:
    random = _spelled(secrets.randbits(128), 14)
    return _TAG_START + random + _checksum(random)


def _checksum(random: str) -> str:
    return _spelled(zlib.crc32(random.encode()), 3)


def _spelled(number: int, length: int) -> str:
    digits = ""
    for _ in range(length):
        digits += _DIGITS[number % _BASE]
        number //= _BASE
    return digits


class IdTagger:
    """Decides which ids of one reply get a tag."""

    def __init__(self, is_in_history: Callable[[str], bool], *, issues_state: bool, is_on: bool) -> None:
        """`issues_state`: the vendor is known to."""
        self._is_in_history, self._issues_state, self._is_on = is_in_history, issues_state, is_on
        self._in_reply: set[tuple[int, str]] = set()

    def id_for(self, choice: int, call_id: str, name: str, reply_has_state: Callable[[], bool]) -> str:
        if not self._is_on:
            return call_id
        is_repeat = (choice, call_id) in self._in_reply
        self._in_reply.add((choice, call_id))
        is_too_weak = not long_id(call_id, name) and (self._issues_state or reply_has_state())
        if not call_id or is_repeat or is_too_weak or self._is_in_history(call_id):
            return call_id + _new_tag()
        return call_id
