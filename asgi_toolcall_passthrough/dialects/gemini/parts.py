"""Read parts into a turn. Google takes every key in camel case and in snake case, so both are read here."""

import re
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_64

from ...wire.long_strings import slices
from ...wire.values import Object
from ..block_order import TEXT, call_kind
from ..blocks import key_fields
from ..field_values import one_alphabet
from ..turns import Call, Field, Text, Turn, make_call, make_turn

SIGNATURE = "thoughtSignature"
THOUGHT, EMPTY = "thought", "empty"
EMPTY_PART = {"text": ""}
CALL_KEYS = ("functionCall", "function_call")
IMAGE = "inlinedata"
_KNOWN_KEYS = frozenset({"filedata", "functioncall", IMAGE, "text", THOUGHT, "thoughtsignature"})
_Strings = dict[tuple[int, Any], tuple[Any, list[str]]]
"""Arguments that come in fragments: their object or array and the fragments, by its `id` and their key in it."""


def plain_part(value: Object) -> Object:
    """An object under one spelling of its keys."""
    return {plain_key(key): member for key, member in value.items() if member is not None}


def plain_key(key: str) -> str:
    return key.replace("_", "").lower()


def parts_of(content: Object) -> list[Object]:
    parts = content.get("parts") or []
    return [parts] if isinstance(parts, dict) else parts


def kind_of(part: Object) -> str:
    """The kind of a part that went through `plain_part`."""
    if "functioncall" in part:
        return call_kind(part["functioncall"].get("name"))
    if "text" in part:
        return THOUGHT if part.get(THOUGHT) else TEXT if part["text"] else EMPTY
    return next((key for key in part if key not in ("thoughtsignature", THOUGHT)), EMPTY)


def digest_of(part: Object) -> str:
    """Of its text or its image."""
    digest = xxh3_64()
    for piece in slices(part[IMAGE]["data"] if IMAGE in part else part.get("text", "")):
        digest.update((one_alphabet(piece) if IMAGE in part else piece).encode())
    return digest.hexdigest()


def unknown_keys(spelled: Object, part: Object, kind: str) -> Object:
    unknown = part.keys() - _KNOWN_KEYS - {kind}
    return {key: value for key, value in spelled.items() if plain_key(key) in unknown} if unknown else {}


def holder_kind(part: Object, kind: str) -> str | None:
    """None for a part that clients join or drop, and that so has no place of its own."""
    return None if kind in (TEXT, THOUGHT, EMPTY) or part.get(THOUGHT) else kind


class TurnBuilder:
    """Collects a turn part by part. Signatures on parts that are not calls make one field together."""

    def __init__(self, *, counts_drafts: bool = False) -> None:
        """A *draft* is an image that is a thought. Clients drop those."""
        self._counts_drafts = counts_drafts
        self._holders: list[str] = []
        self._keys: list[Object] = []
        """The unknown keys of each of `_holders`."""
        self.text = Text()
        self.ended = self.has_fields = False
        self.is_in_text = False
        """More plain text would only go on with the last part."""
        self.calls: list[Object] = []
        self._strings: _Strings = {}
        self._fields: dict[int, Field] = {}
        self._kinds: list[str] = []
        self._loose: list[str] = []
        """The signatures on parts that are not calls."""
        self._homes: list[list[Any]] = []
        """For each of them: its part's position in `_kinds`, a digest of its text, and a part to carry it instead."""

    def add(self, spelled: Object) -> None:
        part = plain_part(spelled)
        kind, signature = kind_of(part), part.get("thoughtsignature")
        self.is_in_text = kind == TEXT
        if kind == TEXT:
            self.text.pieces.append(part["text"])
        elif kind == IMAGE and (self._counts_drafts or not part.get(THOUGHT)):
            self.text.pieces.append(digest_of(part))
        goes_on_with_a_call = "functioncall" in part and self.calls and not part["functioncall"].get("name")
        if holder_kind(part, kind) and not goes_on_with_a_call:
            self._holders.append(kind)
            self._keys.append(unknown_keys(spelled, part, kind))
            self.has_fields |= bool(self._keys[-1])
        if "functioncall" in part:
            self._add_call(part["functioncall"], kind, signature)
            return
        if (signature or kind != EMPTY) and (kind not in (TEXT, THOUGHT) or self._kinds[-1:] != [kind]):
            self._kinds.append(kind)
        if signature:
            # If its part does not come back, this one carries the signature.
            carrier = {"text": part["text"], THOUGHT: True} if kind == THOUGHT else EMPTY_PART
            self._loose.append(signature)
            self.has_fields = True
            self._homes.append([len(self._kinds) - 1, digest_of(part), carrier])

    def _add_call(self, call: Object, kind: str, signature: Any) -> None:
        if call.get("name") or not self.calls:
            self.calls.append(call | {"args": call.get("args") or {}})
            self._kinds.append(kind)
        for piece in call.get("partialArgs") or ():
            _add_argument_piece(self.calls[-1]["args"], piece, self._strings)
        if signature is not None:
            position = len(self.calls) - 1
            self._fields.setdefault(position, Field(SIGNATURE, signature, position))
            self.has_fields = True

    def turn(self) -> Turn:
        for (_, step), (holder, fragments) in self._strings.items():
            holder[step] = "".join(fragments)
        calls: list[Call] = [make_call(call.get("id"), call["name"], call["args"]) for call in self.calls]
        notes = {"kinds": list(self._kinds), "homes": list(self._homes)}
        loose = [Field(SIGNATURE, list(self._loose), notes=notes)] if self._loose else []
        return make_turn(calls, self.text, [*loose, *self._fields.values(), *key_fields(self._holders, self._keys)])


def _add_argument_piece(arguments: Any, piece: Object, strings: _Strings) -> None:
    """Vertex can stream arguments as values at JSON paths, with strings in fragments."""
    steps = re.findall(r"\[(\d+)\]|\[['\"](.*?)['\"]\]|\.([^.\[]+)", piece["jsonPath"])
    path: list[Any] = [int(index) if index else quoted or key for index, quoted, key in steps]
    value = next((piece[key] for key in ("stringValue", "numberValue", "boolValue") if key in piece), None)
    for step, following in zip(path, [*path[1:], None], strict=True):
        initial: Any = "" if following is None else [] if isinstance(following, int) else {}
        if isinstance(arguments, dict):
            arguments.setdefault(step, initial)
        elif step == len(arguments):
            arguments.append(initial)
        if following is None and isinstance(value, str):
            strings.setdefault((id(arguments), step), (arguments, [arguments[step]]))[1].append(value)
        elif following is None:
            strings.pop((id(arguments), step), None)
            arguments[step] = value
        arguments = arguments[step]


def built(builder: TurnBuilder, parts: Sequence[Object]) -> Turn:
    for part in parts:
        builder.add(part)
    return builder.turn()
