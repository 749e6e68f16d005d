"""Gemini's own API."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Raw, field
from msgspec.structs import replace

from ...wire.document import Document
from ...wire.values import (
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
from ..assembler import Assembler
from ..base import Dialect, Request, Role, user_role
from ..block_order import OURS, TEXT, align, interleave, places
from ..blocks import key_edits
from ..field_values import SIGNATURE_KEYS, SKIP_VALIDATION, is_base64, one_alphabet, thought_signature
from ..refusals import Fault, Need
from ..turns import (
    Field,
    Turn,
    content_pieces,
    field_edits,
)
from .assembler import GeminiAssembler
from .parts import (
    CALL_KEYS,
    EMPTY,
    EMPTY_PART,
    IMAGE,
    SIGNATURE,
    THOUGHT,
    TurnBuilder,
    built,
    digest_of,
    holder_kind,
    kind_of,
    parts_of,
    plain_key,
    plain_part,
)

_KEYS_WITH_ID = (*CALL_KEYS, "functionResponse", "function_response")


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


def _find_homes(loose: Field, parts: list[Object]) -> tuple[dict[int, str], list[tuple[int, Object]]]:
    """Which of the parts get a signature, and which parts must be added to carry one."""
    kinds = [kind_of(part) for part in parts]
    if loose.notes is None:  # a stand-in, for every part
        return {at: loose.value[0] for at, kind in enumerate(kinds) if kind in (TEXT, IMAGE)}, []
    issued = loose.notes["kinds"]
    aligned = align(issued, kinds)
    exact = {(kind, digest_of(part)): at for at, (kind, part) in enumerate(zip(kinds, parts, strict=True))}
    on_calls = {one_alphabet(part.get("thoughtsignature", "")) for part in parts if "functioncall" in part}
    signed: dict[int, str] = {}
    added = []
    for signature, (position, digest, carrier) in zip(loose.value, loose.notes["homes"], strict=True):
        if one_alphabet(signature) in on_calls:  # the client moved it there, and Gemini accepts that
            continue
        kind = issued[position]
        home = exact.get((kind, digest)) if kind in (TEXT, THOUGHT, IMAGE) else None
        if home is None and (kind != IMAGE or issued.count(kind) == kinds.count(kind)):
            home = aligned.get(position)
        if home is not None and home not in signed:
            signed[home] = signature
        elif kind in (TEXT, THOUGHT, EMPTY):
            last = position == len(issued) - 1
            place = len(parts) if last else places([*issued[:position], OURS], kinds)[0]
            added.append((place, carrier | {SIGNATURE: signature}))
    return signed, added


class Gemini(Dialect):
    name = "gemini"
    route = re.compile(r":(?:g|streamG)enerateContent/?$")
    history_key = "contents"
    request_shape = decoder(GeminiRequest)
    joins_entries = True  # Google's SDKs keep each streamed chunk as an entry of its own
    field_names: ClassVar = dict.fromkeys((Need.SIGNATURE, Need.PART_SIGNATURES, Need.THINKING), (SIGNATURE,))
    refusals = ((r"(?:Image|Text) part is missing a thought_signature", Fault.MISSING, Need.PART_SIGNATURES),)
    home_family = "gemini"
    no_id = REMOVE
    turn_bytes = (b'"model"',)

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        if entry.get("role") == "model":
            return Role.ASSISTANT, parts_of(entry)
        parts, results, pieces = parts_of(entry), 0, []
        for part in map(plain_part, parts):
            if response := part.get("functionresponse"):
                results += 1
                pieces.append(encode_sorted([response.get("response"), response.get("parts")]))
            else:
                pieces += content_pieces({k: plain_part(v) if isinstance(v, dict) else v for k, v in part.items()})
        return user_role(results, len(parts)), pieces

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        ids: dict[Path, Any] = {}
        for position, part in enumerate(parts_of(entry)):
            path: Path = ("parts", position) if isinstance(entry["parts"], list) else ("parts",)
            ids |= {(*path, key, "id"): part[key].get("id") for key in _KEYS_WITH_ID if part.get(key)}
        return ids

    def read_turn(self, parts: list[Any]) -> Turn:
        turn = built(TurnBuilder(), parts)
        has_draft = any(part.get(THOUGHT) and IMAGE in plain_part(part) for part in parts)
        return (
            replace(turn, format_1=built(TurnBuilder(counts_drafts=True), parts).in_format_1()) if has_draft else turn
        )

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        groups = [_raw_parts(entry) for entry in entries]
        parts = [plain_part(parse(raw)) for group in groups for raw in group]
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
            holders = {at: kind for at, part in enumerate(parts) if (kind := holder_kind(part, kind_of(part)))}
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
        return GeminiAssembler()

    def error(self, status: int, message: str) -> Object:
        name = "INVALID_ARGUMENT" if status < 500 else "UNAVAILABLE"
        return {"error": {"code": status, "message": message, "status": name}}

    def adopt(self, field: Field) -> Field | None:
        signature = thought_signature(field)
        if field.name not in ("extra_content", *SIGNATURE_KEYS) or not is_base64(signature):
            return None
        if field.call is not None:
            return Field(SIGNATURE, signature, field.call)
        notes = field.notes or {"kinds": [EMPTY], "homes": [[0, "", None]]}
        position, digest, _ = notes["homes"][0]
        return Field(SIGNATURE, [signature], notes=notes | {"homes": [[position, digest, EMPTY_PART]]})

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        if need is Need.PART_SIGNATURES and not turn.calls:
            return [Field(SIGNATURE, [SKIP_VALIDATION])]
        return [Field(SIGNATURE, SKIP_VALIDATION, 0)] if need is Need.SIGNATURE and turn.calls else []


class GeminiCount(Gemini):
    """`countTokens` takes a history, or a whole request."""

    route = route_without_turn = re.compile(r":countTokens/?$")

    def open(self, body: bytes, text: bytes) -> Document:
        key = next((key for key in members(text) if plain_key(key) == "generatecontentrequest"), None)
        return self.open_inside(body, text, key) if key else super().open(body, text)


def _raw_parts(entry: Raw) -> list[Raw]:
    parts = members(entry).get("parts", Raw(b"null"))
    opening = first_byte(parts)
    return elements(parts) if opening == b"[" else [parts] if opening == b"{" else []


def _with_keys(part: Raw, keys: Object) -> Raw:
    """A key keeps the spelling that the part has for it."""
    present = list(members(part))
    edits: Object = {}
    for key, value in keys.items():
        spelled = [each for each in present if plain_key(each) == plain_key(key)] or [key]
        edits |= dict.fromkeys(spelled[1:], REMOVE) | {spelled[0]: value}
    return Raw(splice(part, edits))
