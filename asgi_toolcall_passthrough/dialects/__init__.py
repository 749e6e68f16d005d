"""One module for each API, and the table that finds it by path."""

import re
from collections.abc import Iterable

from .base import Dialect
from .bedrock_converse import BedrockConverse, ConverseCount
from .bedrock_invoke import BedrockInvoke
from .chat import Chat
from .code_assist import CodeAssist
from .gemini import Gemini, GeminiCount
from .interactions import Interactions
from .messages import Messages
from .ollama import Ollama
from .responses import Responses

_MODEL_IN_PATH = re.compile(
    r"/(?:models|deployments|engines)/(.+?)(?::\w+|/chat/completions)/?$|/model/(.+)/(?:converse|count|invoke)[\w-]*/?$"
)


class Dialects:
    def __init__(self, more_chat_fields: Iterable[str] = ()) -> None:
        self._all: tuple[Dialect, ...] = (
            Chat(more_chat_fields),
            Messages(),
            Responses(),
            CodeAssist(),  # before Gemini, whose route fits it too
            Gemini(),
            GeminiCount(),
            BedrockConverse(),
            ConverseCount(),
            BedrockInvoke(),
            Ollama(),
            Interactions(),
        )

    def for_path(self, path: str) -> Dialect | None:
        path = path[-2200:]  # room for an ARN
        for dialect in self._all:
            if dialect.route.search(path) or not dialect.makes_turn(path):
                return dialect
        return None

    def for_socket(self, path: str) -> Dialect | None:
        dialect = self.for_path(path)
        return dialect if dialect and dialect.has_sockets else None


def model_in_path(path: str) -> str:
    found = _MODEL_IN_PATH.search(path[-512:])
    return found[1] or found[2] if found else ""
