"""What edge 2 knows of edge 1, when the proxy has written a request of its own."""

import json
from collections.abc import Iterable, Sequence

from msgspec import Struct

from ..dialects.field_values import strings, texts_of, without_texts
from ..dialects.turns import Field
from ..wire.values import dump, parse
from .decision import Decision
from .history import History, opening_pieces
from .steps import entries_of


class ClientSide(Struct, frozen=True):
    history: History
    decisions: Sequence[Decision] = ()
    """Those of edge 1, if it added anything."""

    def prompt_is_in(self, upstream: History) -> bool:
        """Whether the proxy has at most added to the client's system prompt."""
        own, sent = (
            opening_pieces(each.dialect, each.document, each.document.entries)[0] for each in (self.history, upstream)
        )
        whole = b"".join(sent)
        return all(piece in whole for piece in own)

    def added_to(self, position: int) -> list[Field]:
        own = self.history.turns[position].turn.fields
        return [field for field in self.decisions[position].fields if field not in own]

    def additions(self, positions: Iterable[int]) -> tuple[list[Field], list[str]]:
        """The fields that edge 1 put on these turns, and their strings that the turns did not hold, longest first."""
        fields: list[Field] = []
        texts: set[str] = set()
        for position in positions:
            if added := self.added_to(position):
                place = self.history.turns[position].place
                entries = entries_of(self.history.text_at(position, place), place)
                own = _all_text([parse(entry) for entry in entries])
                spelled = (form for field in added for text in texts_of(field) for form in _spellings(text))
                texts |= {text for text in spelled if text not in own}
                fields += added
        return fields, sorted(texts, key=lambda text: (-len(text), text))


def _spellings(text: str) -> set[str]:
    """A translator may trim a text, or write its block out as JSON."""
    return {text, text.strip(), json.dumps(text)[1:-1], json.dumps(text, ensure_ascii=False)[1:-1]}


def _all_text(value: object) -> str:
    return "\n".join(text for _, text in strings(value))


def body_without(body: bytes, texts: Sequence[str], *, unless_in: bytes) -> bytes:
    value = parse(body)
    everything = _all_text(value)
    if present := [text for text in texts if text in everything]:
        allowed = _all_text(parse(unless_in))
        present = [text for text in present if text not in allowed]
    return dump(without_texts(value, present)) if present else body
