"""One module for each API, and the table that finds it by path."""

import re
from collections.abc import Iterable

from .base import Dialect
from .chat import Chat
from .gemini import Gemini
from .messages import Messages
from .responses import Responses

_MODEL_IN_PATH = re.compile(r"/(?:models|deployments|engines)/(.+?)(?::\w+|/chat/completions)/?$")


class Dialects:
    def __init__(self, more_chat_fields: Iterable[str] = ()) -> None:
        self._all: tuple[Dialect, ...] = (Chat(more_chat_fields), Messages(), Responses(), Gemini())

    def for_path(self, path: str) -> Dialect | None:
        for dialect in self._all:
            if dialect.route.search(path):
                return dialect
        return None


def model_in_path(path: str) -> str:
    found = _MODEL_IN_PATH.search(path[-512:])
    return found[1] if found else ""
