"""Google's Code Assist: a Gemini request inside an envelope."""

import re

from msgspec import Struct

from ..wire.document import Document
from ..wire.values import decoder
from .gemini import Gemini, GeminiRequest


class _Envelope(Struct):
    request: GeminiRequest
    model: str | None = None


_ENVELOPE = decoder(_Envelope)


def _inner_request(text: bytes) -> GeminiRequest:
    envelope = _ENVELOPE.decode(text)
    envelope.request.model = envelope.model or envelope.request.model
    return envelope.request


class CodeAssist(Gemini):
    name = "gemini-code-assist"
    route = re.compile(r"/v1internal:(?:g|streamG)enerateContent/?$")
    route_without_turn = re.compile(r"/v1internal:countTokens/?$")

    def open(self, body: bytes, text: bytes) -> Document:
        return Document(body, text, _inner_request, ("request", self.history_key))
