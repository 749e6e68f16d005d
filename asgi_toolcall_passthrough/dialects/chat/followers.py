"""Most frames of a stream add a piece to one string: the text, the reasoning, or a call's arguments.

Their `choices` are the same bytes, but for that piece. So once one has been parsed, the next ones need only be compared
with it, and their pieces can be read together as one event.
"""

import re

from msgspec import Raw, Struct

from ...wire.values import IN_STRING, UNREADABLE, Object, decoder, parse
from .calls import is_token

_TEXT_KEYS = ("content", "reasoning", "reasoning_content")
# A frame of one line, cut around the key's string. Any other kind takes all the rest, and gives three empty parts.
_CUT_FRAME = rb'((?>.*"%s" *: *"))(%s)(.*+)\n\r?\n|(?s:.+)'
_CUT_AT = {key: re.compile(_CUT_FRAME % (key.encode(), IN_STRING)).findall for key in (*_TEXT_KEYS, "arguments")}
_MOST_BYTES = 128 * 1024
"""Of pieces that wait to be read."""


class _Event(Struct, gc=False):
    choices: Raw


_EVENT = decoder(_Event)


class ChatFollowers:
    def __init__(self, choices: bytes, key: str) -> None:
        self._cut = _CUT_AT[key]
        ((self._before, _, self._after),) = self._cut(choices + b"\n\n")
        self._joined, self._room = bytearray(), _MOST_BYTES

    @classmethod
    def like(cls, payload: bytes) -> "ChatFollowers | None":
        """For the events that follow this one. None unless all that it does is add a piece."""
        try:
            choices = bytes(_EVENT.decode(payload).choices)
            (choice,) = parse(choices)
            key = _growing_key(choice)
            pieces = cls(choices, key) if key and choices.count(b'"%s"' % key.encode()) == 1 else None
        except UNREADABLE:
            return None
        return pieces if pieces and pieces._before else None

    def take(self, chunk: bytes) -> bool:
        """Keep its pieces, if the chunk is whole frames of this kind and there is room."""
        if len(chunk) > self._room:
            return False
        pieces = b""
        for before, piece, after in self._cut(chunk):
            if not (before.endswith(self._before) and after.startswith(self._after)):
                return False
            pieces += piece
        self._joined += pieces
        self._room -= len(pieces)
        return True

    def as_events(self) -> list[bytes]:
        """One payload with all the pieces that were taken, if there are any."""
        return [b'{"choices":%s%s%s}' % (self._before, self._joined, self._after)] if self._joined else []


def _growing_key(choice: Object) -> str:
    """Empty if the choice does more than add to one string."""
    if choice.get("finish_reason") or choice.get("message"):
        return ""
    match _without_blanks(choice["delta"], "role"):
        case {"tool_calls": [{"index": int(), "function": function} as call], **others} if not others:
            has_more = _without_blanks(call, "index", "type", "function") or _without_blanks(function, "arguments")
            return "" if has_more else "arguments"
        case said if len(said) == 1:
            ((key, piece),) = said.items()
            return key if key in _TEXT_KEYS and not is_token(piece) else ""  # a token is repeated, and does not grow
    return ""


def _without_blanks(members: Object, *ignored: str) -> Object:
    return {key: value for key, value in members.items() if value and key not in ignored}
