"""Claude's thinking has one form in Messages and another in Bedrock's Converse, and either takes the other's values."""

from base64 import b64decode, b64encode

from ..wire.values import Object

THINKING = "thinking"
"""The field's name in Messages."""
REASONING_CONTENT = "reasoningContent"
"""Its name in Converse."""


def for_converse(block: Object) -> Object:
    if block["type"] == THINKING:
        said = {"text": block.get(THINKING) or "", "signature": block.get("signature")}
        return {REASONING_CONTENT: {"reasoningText": said}}
    # Converse treats the text as a blob, and so encodes it once more.
    return {REASONING_CONTENT: {"redactedContent": b64encode(block["data"].encode()).decode()}}


def for_messages(block: Object) -> Object:
    content = block[REASONING_CONTENT]
    if said := content.get("reasoningText"):
        return {"type": THINKING, THINKING: said.get("text") or "", "signature": said.get("signature")}
    return {"type": "redacted_thinking", "data": b64decode(content["redactedContent"]).decode(errors="replace")}
