"""Replies whose cost could grow faster than their size. Each takes a number, and gives a request and its reply."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from asgi_toolcall_passthrough.testing.vendor_apis import Spoken

from .traffic import WIRES, opaque, prose

RNG = random.Random(0)
APIS = ("chat", "messages", "gemini", "responses", "converse", "invoke", "ollama", "interactions")
GEMINI_STREAM = "/v1beta/models/model-1:streamGenerateContent"


@dataclass(frozen=True)
class Exchange:
    path: str
    request: bytes
    chunks: list[bytes]


def exchange(api: str, chunks: list[bytes], *, is_streamed: bool = True) -> Exchange:
    wire = WIRES[api]
    path = (wire.stream_path or wire.path) if is_streamed else wire.path
    return Exchange(path, wire.request([wire.ask("Go.")], stream=is_streamed, store=False), chunks)


def spoken(api: str, turn: Spoken, *, is_streamed: bool = True) -> Exchange:
    wire = WIRES[api]
    frames = wire.api.frames(turn, "model-1") if is_streamed else [wire.reply(turn)]
    return exchange(api, [each.encode() if isinstance(each, str) else each for each in frames], is_streamed=is_streamed)


def in_small_chunks(whole: Exchange) -> Exchange:
    body = b"".join(whole.chunks)
    return replace(whole, chunks=[body[at : at + 1024] for at in range(0, len(body), 1024)])


def events(api: str, payloads: list[Any], *last: bytes) -> Exchange:
    return exchange(api, [*(b"data: %s\n\n" % json.dumps(each).encode() for each in payloads), *last])


def chat_events(deltas: list[Any], finish: str | None) -> Exchange:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish} for delta in deltas]
    return events("chat", [{"choices": [choice]} for choice in choices], b"data: [DONE]\n\n")


def candidate(part: Any, **more: Any) -> Any:
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, **more}]}


def signed_call(index: int, arguments: str = "{}") -> Any:
    function = {"name": "read", "arguments": arguments}
    signature = {"google": {"thought_signature": opaque(RNG, 80)}}
    return {"index": index, "id": f"call_{index}", "function": function, "extra_content": signature}


def many_calls(api: str, is_streamed: bool, has_state: bool, count: int) -> Exchange:
    calls = [(f"call_{RNG.randrange(10**8, 10**9)}", "read", {"line": number % 2}) for number in range(count)]
    state = WIRES[api].state(opaque(RNG, 80), "") if has_state else {}
    return spoken(api, Spoken(calls=calls, state=state), is_streamed=is_streamed)


def finished_reasoning(count: int) -> Exchange:
    return chat_events([{"reasoning_content": "word " * 40}] * count, "stop")


def finished_calls(count: int) -> Exchange:
    return chat_events([{"tool_calls": [signed_call(index)]} for index in range(count)], "stop")


def finished_arguments(count: int) -> Exchange:
    pieces = [{"index": 0, "function": {"arguments": "if (x) { y(); }" * 10}}] * count
    calls = [signed_call(0, '{"code": "'), *pieces, {"index": 0, "function": {"arguments": '"}'}}]
    return chat_events([{"tool_calls": [call]} for call in calls], "stop")


def finished_gemini_calls(count: int) -> Exchange:
    parts = [{"functionCall": {"name": "read", "args": {}}, "thoughtSignature": opaque(RNG, 80)} for _ in range(count)]
    return events("gemini", [candidate(part, finishReason="STOP") for part in parts])


def finished_thinking(count: int) -> Exchange:
    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "signature": "c2ln"}}
    delta = {"type": "content_block_delta", "index": 0, "delta": {"type": "thinking_delta", "thinking": "word " * 40}}
    stop = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}
    return events("messages", [start, *[delta, stop] * count, {"type": "message_stop"}])


def finished_ollama_lines(count: int) -> Exchange:
    return exchange(
        "ollama", [json.dumps({"message": {"thinking": "word " * 40}, "done": True}).encode() + b"\n"] * count
    )


def signed_calls(count: int) -> Exchange:
    message = {"role": "assistant", "tool_calls": [signed_call(index) for index in range(count)]}
    return exchange("chat", [json.dumps({"choices": [{"message": message}]}).encode()], is_streamed=False)


def late_signatures(count: int) -> Exchange:
    calls = [{"id": f"call_{number}", "function": {"name": "read", "arguments": "{}"}} for number in range(count)]
    late = [{"extra_content": signed_call(0)["extra_content"]} for _ in calls]
    return chat_events([{"tool_calls": [call]} for call in calls + late], None)


def braces_in_a_string(count: int) -> Exchange:
    part = {"functionCall": {"name": "write", "args": {"code": "if (x) { y(); }\n" * 25 * count}}}
    array = json.dumps([candidate(part | {"thoughtSignature": opaque(RNG, 80)}, finishReason="STOP")]).encode()
    return in_small_chunks(replace(exchange("gemini", [array]), path=GEMINI_STREAM))


def argument_fragments(count: int) -> Exchange:
    piece = {"functionCall": {"partialArgs": [{"jsonPath": "$.code", "stringValue": "word " * 400}]}}
    opening = candidate({"functionCall": {"name": "write"}, "thoughtSignature": opaque(RNG, 80)})
    return events("gemini", [opening, *[candidate(piece)] * count, candidate({"text": ""}, finishReason="STOP")])


def frame_of_many_lines(count: int) -> Exchange:
    first = b'data: {"id": "%s", "choices": [], "numbers": [\n' % (b"x" * 100 * count)
    return exchange("chat", [first, *[b"data: 1,\n"] * count, b"data: 1]}\n\n"])


GROWING: dict[str, Callable[[int], Exchange]] = {
    "a finish on every reasoning frame": finished_reasoning,
    "a finish on every call frame": finished_calls,
    "a finish on every arguments frame": finished_arguments,
    "a finish on every call frame, gemini": finished_gemini_calls,
    "a finish after every thinking frame, messages": finished_thinking,
    "a finish on every line, ollama": finished_ollama_lines,
    "signed calls, buffered": signed_calls,
    "signatures after all the calls": late_signatures,
    "braces in a string, gemini's array": braces_in_a_string,
    "fragments of one argument, gemini": argument_fragments,
    "lines of one frame": frame_of_many_lines,
} | {
    f"calls{'' if has_state else ' with no state'}, {'streamed' if is_streamed else 'buffered'}, {api}": partial(
        many_calls, api, is_streamed, has_state
    )
    for api in APIS
    for is_streamed in (False, True)
    for has_state in (False, True)
}


def huge_signature(api: str, call_id: str, size: int, *, is_streamed: bool = True) -> Exchange:
    turn = Spoken(calls=[(call_id, "read", {})], state=WIRES[api].state(opaque(RNG, size), ""))
    return in_small_chunks(spoken(api, turn, is_streamed=is_streamed))


def huge_text(size: int) -> Exchange:
    return in_small_chunks(chat_events([{"content": prose(RNG, 10_000) * (size // 11_500)}], None))


def huge_image(size: int) -> Exchange:
    image = {"inlineData": {"mimeType": "image/png", "data": opaque(RNG, size)}, "thoughtSignature": opaque(RNG, 80)}
    array = json.dumps([candidate(image, finishReason="STOP")]).encode()
    return in_small_chunks(replace(exchange("gemini", [array]), path=GEMINI_STREAM))


_LONG_ID = f"call_{RNG.randbytes(12).hex()}"
HUGE: dict[str, Callable[[int], Exchange]] = {
    "a signature": partial(huge_signature, "chat", _LONG_ID),
    "a signature, on a call that gets a tag": partial(huge_signature, "chat", "call_1"),
    "a signature, buffered": partial(huge_signature, "chat", _LONG_ID, is_streamed=False),
    "a signature, messages": partial(huge_signature, "messages", _LONG_ID),
    "a signature, gemini": partial(huge_signature, "gemini", _LONG_ID),
    "text": huge_text,
    "an image, gemini's array": huge_image,
}
