"""Tell a model's traffic from other traffic on a path that ends the same way."""

import re

from ..wire.values import BOM

_OPENING_BYTES = 64 * 1024
_REQUEST_KEY = re.compile(
    rb'"(?:model|messages|contents|input|instructions|system(?:Instruction|_instruction)?|tools)"'
)
_OWNERS = "channel|chat|conversation|form|queue|room|session|survey|thread|ticket|topic|trace|user"
_SOMEONES_ITEMS = re.compile(rf"/(?:(?:{_OWNERS})s/(?!v\d)[^/]+|(?:archive|audit|log)s?)/\w+/?$", re.IGNORECASE)


class Opening:
    """Judges a request's body by its first bytes. Content-Type cannot be trusted: `curl -d` calls JSON a form."""

    def __init__(self) -> None:
        self.is_for_a_model: bool | None = None
        """None while the bytes so far do not tell."""
        self.is_blank = True
        self._size = 0
        self._tail = b""

    @classmethod
    def of(cls, body: bytes) -> "Opening":
        opening = cls()
        opening.feed(body)
        return opening

    def feed(self, chunk: bytes) -> None:
        if self.is_for_a_model is not None:
            return
        text = self._tail + chunk[:_OPENING_BYTES]
        self._size, self._tail = self._size + len(chunk), text[-32:]
        if self.is_blank and (first := text.lstrip(BOM + b" \t\r\n")[:1]):
            self.is_blank = False
            if first != b"{":
                self.is_for_a_model = False
                return
        if _REQUEST_KEY.search(text):
            self.is_for_a_model = True
        elif self._size >= _OPENING_BYTES:
            self.is_for_a_model = self.is_blank


def is_someones_items(path: str) -> bool:
    """Such as `/threads/7/messages`. No vendor serves a model there, but an archive may take whole requests."""
    return _SOMEONES_ITEMS.search(path[-512:]) is not None
