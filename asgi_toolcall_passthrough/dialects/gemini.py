"""Gemini's own API. Google reads every key in camel case and in snake case, so both are read here."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from ..wire.values import (
    REMOVE,
    Json,
    Object,
    Path,
    decoder,
    elements,
    encode_sorted,
    first_byte,
    members,
    parse,
    splice,
)
from .assembler import Assembler, IdPlace, decoded
from .base import Dialect, Request, Role, user_role
from .block_order import OURS, TEXT, align, call_kind, interleave, places
from .blocks import key_edits, key_fields
from .field_values import SIGNATURE_KEYS, SKIP_VALIDATION, is_base64, one_alphabet, thought_signature
from .refusals import Fault, Need
from .turns import Call, Field, Text, Turn, content_pieces, field_edits, make_call, make_turn

SIGNATURE = "thoughtSignature"
_THOUGHT, _EMPTY = "thought", "empty"
_EMPTY_PART = {"text": ""}
_CALL_KEYS = ("functionCall", "function_call")
_KEYS_WITH_ID = (*_CALL_KEYS, "functionResponse", "function_response")
_IMAGE = "inlinedata"
_KNOWN_KEYS = frozenset({"filedata", "functioncall", _IMAGE, "text", _THOUGHT, "thoughtsignature"})
_IS_URGENT = re.compile(rb'"f(?:inishReason|unctionCall|unction_call)"').search


class GeminiRequest(Request, kw_only=True):
    entries: list[Raw] = field(name="contents")
    system: Any = field(default=None, name="systemInstruction")
    system_instruction: Any = None
    continues: Any = field(default=None, name="cachedContent")
    cached_content: Any = None

    def __post_init__(self) -> None:
        self.continues = self.continues or self.cached_content
        system = self.system or self.system_instruction
        self.system = system.get("parts") if isinstance(system, dict) else system


class _Content(Struct, gc=False):
    parts: list[Object] | None = None


class _Candidate(Struct, gc=False):
    index: int = 0
    content: _Content | None = None
    finish_reason: Any = field(default=None, name="finishReason")


class _Reply(Struct, gc=False):
    candidates: list[_Candidate] | None = None
    response: "_Reply | None" = None
    """Code Assist puts the reply in here."""


_REPLY = decoder(_Reply)


def _plain(value: Object) -> Object:
    """An object under one spelling of its keys."""
    return {key.replace("_", "").lower(): member for key, member in value.items() if member is not None}


def _plain_key(key: str) -> str:
    return key.replace("_", "").lower()


def _parts_of(content: Object) -> list[Object]:
    parts = content.get("parts") or []
    return [parts] if isinstance(parts, dict) else parts


def _kind(part: Object) -> str:
    """The kind of a part that went through `_plain`."""
    if "functioncall" in part:
        return call_kind(part["functioncall"].get("name"))
    if "text" in part:
        return _THOUGHT if part.get(_THOUGHT) else TEXT if part["text"] else _EMPTY
    return next((key for key in part if key not in ("thoughtsignature", _THOUGHT)), _EMPTY)


def _digest(part: Object) -> str:
    """Of its text or its image."""
    return xxh3_64_hexdigest((one_alphabet(part[_IMAGE]["data"]) if _IMAGE in part else part.get("text", "")).encode())


def _unknown_keys(spelled: Object, part: Object, kind: str) -> Object:
    unknown = part.keys() - _KNOWN_KEYS - {kind}
    return {key: value for key, value in spelled.items() if _plain_key(key) in unknown} if unknown else {}


def _holder_kind(part: Object, kind: str) -> str | None:
    """None for a part that clients join or drop, and that so has no place of its own."""
    return None if kind in (TEXT, _THOUGHT, _EMPTY) or part.get(_THOUGHT) else kind


class _Builder:
    """Collects a turn part by part. Signatures on parts that are not calls make one field together."""

    def __init__(self, *, counts_drafts: bool = False) -> None:
        """A *draft* is an image that is a thought. Clients drop those."""
        self._counts_drafts = counts_drafts
        self._holders: list[str] = []
        self._keys: list[Object] = []
        """The unknown keys of each of `_holders`."""
        self.text = Text()
        self.ended = False
        self.is_in_text = False
        """More plain text would only go on with the last part."""
        self.calls: list[Object] = []
        self._fields: dict[int, Field] = {}
        self._kinds: list[str] = []
        self._loose: list[str] = []
        """The signatures on parts that are not calls."""
        self._homes: list[list[Any]] = []
        """For each of them: its part's position in `_kinds`, a digest of its text, and a part to carry it instead."""

    @property
    def has_fields(self) -> bool:
        return bool(self._fields or self._loose or any(self._keys))

    def add(self, spelled: Object) -> None:
        part = _plain(spelled)
        kind, signature = _kind(part), part.get("thoughtsignature")
        self.is_in_text = kind == TEXT
        if kind == TEXT:
            self.text.pieces.append(part["text"])
        elif kind == _IMAGE and (self._counts_drafts or not part.get(_THOUGHT)):
            self.text.pieces.append(_digest(part))
        goes_on_with_a_call = "functioncall" in part and self.calls and not part["functioncall"].get("name")
        if _holder_kind(part, kind) and not goes_on_with_a_call:
            self._holders.append(kind)
            self._keys.append(_unknown_keys(spelled, part, kind))
        if "functioncall" in part:
            self._add_call(part["functioncall"], kind, signature)
            return
        if (signature or kind != _EMPTY) and (kind not in (TEXT, _THOUGHT) or self._kinds[-1:] != [kind]):
            self._kinds.append(kind)
        if signature:
            # If its part does not come back, this one carries the signature.
            carrier = {"text": part["text"], _THOUGHT: True} if kind == _THOUGHT else _EMPTY_PART
            self._loose.append(signature)
            self._homes.append([len(self._kinds) - 1, _digest(part), carrier])

    def _add_call(self, call: Object, kind: str, signature: Any) -> None:
        if call.get("name") or not self.calls:
            self.calls.append(call | {"args": call.get("args") or {}})
            self._kinds.append(kind)
        for piece in call.get("partialArgs") or ():
            _add_argument_piece(self.calls[-1]["args"], piece)
        if signature is not None:
            position = len(self.calls) - 1
            self._fields.setdefault(position, Field(SIGNATURE, signature, position))

    def turn(self) -> Turn:
        calls: list[Call] = [make_call(call.get("id"), call["name"], call["args"]) for call in self.calls]
        notes = {"kinds": list(self._kinds), "homes": list(self._homes)}
        loose = [Field(SIGNATURE, list(self._loose), notes=notes)] if self._loose else []
        return make_turn(calls, self.text, [*loose, *self._fields.values(), *key_fields(self._holders, self._keys)])


def _add_argument_piece(arguments: Any, piece: Object) -> None:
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
        if following is None:
            arguments[step] = arguments[step] + value if isinstance(value, str) else value
        arguments = arguments[step]


class _GeminiAssembler(Assembler):
    def __init__(self) -> None:
        super().__init__()
        self._builders: dict[int, _Builder] = {}
        self._id_places: list[IdPlace] = []

    def is_urgent(self, run: bytes) -> object:
        return _IS_URGENT(run)

    def add(self, payloads: Sequence[bytes]) -> None:
        builders = self._builders
        self._id_places = []
        for reply in decoded(payloads, _REPLY):
            path = ("response", "candidates") if reply.response else ("candidates",)
            for place, candidate in enumerate((reply.response or reply).candidates or ()):
                builder = builders.get(candidate.index) or builders.setdefault(candidate.index, _Builder())
                for at, part in enumerate((candidate.content and candidate.content.parts) or ()):
                    if builder.is_in_text and len(part) == 1 and part.get("text"):  # as most are
                        builder.text.pieces.append(part["text"])
                        continue
                    builder.add(part)
                    self._note_id(candidate.index, (*path, place, "content", "parts", at), part)
                if candidate.finish_reason:
                    builder.ended = True
        self.ended = bool(builders)
        for builder in builders.values():
            self.ended &= builder.ended
            builder.text.fold()

    def _note_id(self, choice: int, path: Path, part: Object) -> None:
        for key in _CALL_KEYS:
            # A piece with no name goes on with the call before it.
            if (call := part.get(key)) and (call.get("name") or call.get("id")):
                position = len(self._builders[choice].calls) - 1
                self._id_places.append(IdPlace(choice, position, (*path, key, "id"), call.get("id"), call.get("name")))

    def id_places(self) -> list[IdPlace]:
        return self._id_places

    def has_fields(self) -> bool:
        return any(builder.has_fields for builder in self._builders.values())

    def turns(self, *, unfinished: bool) -> dict[int, Turn]:
        return {index: builder.turn() for index, builder in self._builders.items() if builder.ended or unfinished}


def _find_homes(loose: Field, parts: list[Object]) -> tuple[dict[int, str], list[tuple[int, Object]]]:
    """Which of the parts get a signature, and which parts must be added to carry one."""
    kinds = [_kind(part) for part in parts]
    if loose.notes is None:  # a stand-in, for every part
        return {at: loose.value[0] for at, kind in enumerate(kinds) if kind in (TEXT, _IMAGE)}, []
    issued = loose.notes["kinds"]
    aligned = align(issued, kinds)
    exact = {(kind, _digest(part)): at for at, (kind, part) in enumerate(zip(kinds, parts, strict=True))}
    on_calls = {one_alphabet(part.get("thoughtsignature", "")) for part in parts if "functioncall" in part}
    signed: dict[int, str] = {}
    added = []
    for signature, (position, digest, carrier) in zip(loose.value, loose.notes["homes"], strict=True):
        if one_alphabet(signature) in on_calls:  # the client moved it there, and Gemini accepts that
            continue
        kind = issued[position]
        home = exact.get((kind, digest)) if kind in (TEXT, _THOUGHT, _IMAGE) else None
        if home is None and (kind != _IMAGE or issued.count(kind) == kinds.count(kind)):
            home = aligned.get(position)
        if home is not None and home not in signed:
            signed[home] = signature
        elif kind in (TEXT, _THOUGHT, _EMPTY):
            last = position == len(issued) - 1
            place = len(parts) if last else places([*issued[:position], OURS], kinds)[0]
            added.append((place, carrier | {SIGNATURE: signature}))
    return signed, added


class Gemini(Dialect):
    name = "gemini"
    route = re.compile(r":(?:g|streamG)enerateContent/?$")
    route_without_turn = re.compile(r":countTokens/?$")
    history_key = "contents"
    request_shape = decoder(GeminiRequest)
    joins_entries = True  # Google's SDKs keep each streamed chunk as an entry of its own
    field_names: ClassVar = dict.fromkeys((Need.SIGNATURE, Need.PART_SIGNATURES, Need.THINKING), (SIGNATURE,))
    refusals = ((r"(?:Image|Text) part is missing a thought_signature", Fault.MISSING, Need.PART_SIGNATURES),)
    home_family = "gemini"
    no_id = REMOVE

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        if entry.get("role") == "model":
            return Role.ASSISTANT, _parts_of(entry)
        parts, results, pieces = _parts_of(entry), 0, []
        for part in map(_plain, parts):
            if response := part.get("functionresponse"):
                results += 1
                pieces.append(encode_sorted([response.get("response"), response.get("parts")]))
            else:
                pieces += content_pieces({k: _plain(v) if isinstance(v, dict) else v for k, v in part.items()})
        return user_role(results, len(parts)), pieces

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        ids: dict[Path, Any] = {}
        for position, part in enumerate(_parts_of(entry)):
            path: Path = ("parts", position) if isinstance(entry["parts"], list) else ("parts",)
            ids |= {(*path, key, "id"): part[key].get("id") for key in _KEYS_WITH_ID if part.get(key)}
        return ids

    def read_turn(self, parts: list[Any]) -> Turn:
        turn = _built(_Builder(), parts)
        has_draft = any(part.get(_THOUGHT) and _IMAGE in _plain(part) for part in parts)
        return replace(turn, format_1=_built(_Builder(counts_drafts=True), parts)) if has_draft else turn

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        groups = [_raw_parts(entry) for entry in entries]
        parts = [_plain(parse(raw)) for group in groups for raw in group]
        calls = [at for at, part in enumerate(parts) if "functioncall" in part]
        old, new = ([each for each in side if each.name == SIGNATURE] for side in (turn.fields, fields))
        edits = field_edits(old, new)
        signed: dict[int, Any] = {calls[call]: keys[SIGNATURE] for call, keys in edits.items() if call is not None}
        added: list[tuple[int, Object]] = []
        if None in edits:
            signed |= {at: REMOVE for at, p in enumerate(parts) if "thoughtsignature" in p and "functioncall" not in p}
            for loose in (each for each in new if each.call is None):
                homes, added = _find_homes(loose, parts)
                signed |= homes
        changes = {at: {SIGNATURE: signature} for at, signature in signed.items()}
        if len(old) < len(turn.fields) or len(new) < len(fields):
            holders = {at: kind for at, part in enumerate(parts) if (kind := _holder_kind(part, _kind(part)))}
            positions = list(holders)
            for holder, keys in key_edits(list(holders.values()), turn.fields, fields).items():
                changes[positions[holder]] = keys | changes.get(positions[holder], {})
        written: list[Json] = []
        start = 0
        for entry, group in zip(entries, groups, strict=True):
            stop = start + len(group)
            own: list[Any] = [
                _with_keys(raw, changes[at]) if at in changes else raw for at, raw in enumerate(group, start)
            ]
            own = interleave(own, [(place - start, part) for place, part in added if place <= stop])
            added = [(place, part) for place, part in added if place > stop]
            written.append(entry if own == group else splice(entry, {"parts": own}))
            start = stop
        return written

    def assembler(self, request: Request) -> Assembler:
        return _GeminiAssembler()

    def error(self, status: int, message: str) -> Object:
        name = "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE"
        return {"error": {"code": status, "message": message, "status": name}}

    def adopt(self, field: Field) -> Field | None:
        signature = thought_signature(field)
        if field.name not in ("extra_content", *SIGNATURE_KEYS) or not is_base64(signature):
            return None
        if field.call is not None:
            return Field(SIGNATURE, signature, field.call)
        notes = field.notes or {"kinds": [_EMPTY], "homes": [[0, "", None]]}
        position, digest, _ = notes["homes"][0]
        return Field(SIGNATURE, [signature], notes=notes | {"homes": [[position, digest, _EMPTY_PART]]})

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        if need is Need.PART_SIGNATURES and not turn.calls:
            return [Field(SIGNATURE, [SKIP_VALIDATION])]
        return [Field(SIGNATURE, SKIP_VALIDATION, 0)] if need is Need.SIGNATURE and turn.calls else []


def _raw_parts(entry: Raw) -> list[Raw]:
    parts = members(entry).get("parts", Raw(b"null"))
    opening = first_byte(parts)
    return elements(parts) if opening == b"[" else [parts] if opening == b"{" else []


def _with_keys(part: Raw, keys: Object) -> Raw:
    """A key keeps the spelling that the part has for it."""
    present = list(members(part))
    edits: Object = {}
    for key, value in keys.items():
        spelled = [each for each in present if _plain_key(each) == _plain_key(key)] or [key]
        edits |= dict.fromkeys(spelled[1:], REMOVE) | {spelled[0]: value}
    return Raw(splice(part, edits))


def _built(builder: _Builder, parts: Sequence[Object]) -> Turn:
    for part in parts:
        builder.add(part)
    return builder.turn()
