"""OpenAI Chat Completions, as the many vendors that imitate it speak it."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from msgspec import Raw, field
from msgspec.structs import replace

from ...wire.values import Inside, Json, Object, Path, decoder, splice
from ..base import Dialect, Request, Role
from ..field_values import SIGNATURE_KEYS, SKIP_VALIDATION, is_base64, thought_signature
from ..ids import without_tag
from ..reader import VendorReplies
from ..refusals import Fault, Need
from ..turns import Field, Turn, content_pieces, content_text, field_edits, make_call, make_turn
from .assembler import ChatAssembler, message_field
from .calls import LEGACY_CALL, STANDARD_KEYS, extra_keys, name_and_arguments
from .chunks import CHUNKS, THINKING_CHUNKS
from .client import ChatClientEditor

MESSAGE_FIELDS = (
    "extra_content",
    "reasoning",
    "reasoning_content",
    "reasoning_details",
    "reasoning_opaque",
    "reasoning_text",
    "thinking_blocks",
)
STANDARD_MESSAGE_KEYS = frozenset({"content", "name", "role", "tool_call_id", "tool_calls"})
_ROLES = {"system": Role.SYSTEM, "developer": Role.SYSTEM, "tool": Role.TOOL, "function": Role.TOOL}


class _Request(Request, kw_only=True):
    entries: list[Raw] = field(name="messages")


def openai_error(status: int, message: str) -> Object:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = "request_too_large" if status == 413 else None
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


class ChatMessages(Dialect):
    """The messages of a request, which other APIs have borrowed."""

    history_key = "messages"

    def __init__(self, message_fields: Iterable[str]) -> None:
        self._message_fields = frozenset(message_fields)

    def read_entry(self, entry: Any) -> tuple[Role, list[Any]]:
        role = entry["role"]
        if role == "assistant":
            return Role.ASSISTANT, [entry]
        return _ROLES.get(role, Role.USER), content_pieces(entry.get("content"))

    def ids_in(self, entry: Any) -> dict[Path, Any]:
        if calls := entry.get("tool_calls"):
            return {("tool_calls", position, "id"): call.get("id") for position, call in enumerate(calls)}
        return {("tool_call_id",): entry.get("tool_call_id")}

    def read_turn(self, parts: list[Any]) -> Turn:
        (message,) = parts
        names = self._message_fields
        fields = [message_field(key, value) for key, value in message.items() if key in names and value is not None]
        calls = []
        for position, call in enumerate(message.get("tool_calls") or ()):
            calls.append(make_call(call.get("id"), *name_and_arguments(call)))
            if not STANDARD_KEYS.issuperset(call):
                fields += [Field(key, value, position) for key, value in extra_keys(call).items()]
        content = message.get("content")
        turn = make_turn(
            calls, content_text(content), fields + CHUNKS.fields(content) if type(content) is list else fields
        )
        if not calls and (legacy := message.get(LEGACY_CALL)):
            return replace(
                turn, calls=(make_call("", legacy["name"], legacy.get("arguments")),), format_1=turn.in_format_1()
            )
        return turn

    def write_turn(self, entries: Sequence[Raw], turn: Turn, fields: Sequence[Field]) -> Sequence[Json]:
        by_call = field_edits(turn.fields, fields)
        edits, message = by_call.pop(None, {}), entries[0]
        if edits.pop(THINKING_CHUNKS, None):
            edits["content"] = CHUNKS.content(message, turn, fields) or ""
        if by_call and turn.in_format_1().calls:  # a legacy call has no room for a field
            edits["tool_calls"] = Inside({position: Inside(keys) for position, keys in by_call.items()})
        return [splice(message, edits)]


class Chat(ChatMessages):
    name = "openai-chat"
    route = re.compile(r"/chat/completions/?$")
    request_shape = decoder(_Request)
    field_names: ClassVar = {
        Need.SIGNATURE: ("extra_content", "reasoning_details", "thought_signature"),
        Need.DETAILS: ("extra_content", "reasoning_details"),
        Need.REASONING: ("reasoning_content",),
        Need.THINKING: ("reasoning_details", "thinking_blocks"),
    }
    refusals = ((r"require OpenRouter reasoning details", Fault.MISSING, Need.DETAILS),)

    def __init__(self, more_fields: Iterable[str] = ()) -> None:
        super().__init__((*MESSAGE_FIELDS, *more_fields))

    def assembler(self, request: Request) -> ChatAssembler:
        choice = request.tool_choice
        mode = (choice.get("allowed_tools") or {}).get("mode", "required") if isinstance(choice, dict) else choice
        return ChatAssembler(self._message_fields, forces_a_call=mode in ("required", "any"))

    def client_editor(self, upstream: VendorReplies, limit: int) -> ChatClientEditor:
        return ChatClientEditor(self, upstream, limit)

    def error(self, status: int, message: str) -> Object:
        return openai_error(status, message)

    def adopt(self, field: Field) -> Field | None:
        signature = thought_signature(field)
        if field.name not in ("extra_content", *SIGNATURE_KEYS) or not is_base64(signature):
            return None
        if field.name == "thought_signature":
            return Field(field.name, signature, field.call)
        spaces = field.value.items() if isinstance(field.value, dict) else ()
        signed = (key for key, inner in spaces if isinstance(inner, dict) and "thought_signature" in inner)
        space = next((key for key in signed if key.isalnum() and len(key) < 32), "google")
        return Field("extra_content", {space: {"thought_signature": signature}}, field.call)

    def stand_ins(self, need: Need, turn: Turn, attempt: int) -> list[Field]:
        if need is Need.REASONING:
            return [Field("reasoning_content", " " if attempt else "")]  # Kimi is reported to want the space
        if need not in (Need.SIGNATURE, Need.DETAILS) or not turn.calls:
            return []
        fields = [Field("extra_content", {"google": {"thought_signature": SKIP_VALIDATION}}, 0)]
        if need is Need.DETAILS:
            detail = {"type": "reasoning.encrypted", "data": SKIP_VALIDATION, "format": "google-gemini-v1"}
            fields.append(Field("reasoning_details", [detail | {"id": without_tag(turn.calls[0].id), "index": 0}]))
        return fields
