"""Builders for Messages, Gemini and Responses."""

import json

from .support import assistant, chat, long_id, sig, sse, user


def thinking(name, text="Let me think."):
    return {"type": "thinking", "thinking": text, "signature": sig(name)}


def tool_use(name):
    return {"type": "tool_use", "id": long_id(name), "name": "weather", "input": {"n": name}}


def text(words):
    return {"type": "text", "text": words}


def claude(*turns, **more):
    messages = [user()]
    for blocks in turns:
        messages += [assistant(content=blocks), user([{"type": "tool_result", "tool_use_id": "x", "content": "ok"}])]
    return chat(*messages, model="claude-opus-5", **more)


def message(blocks):
    return {"type": "message", "role": "assistant", "content": blocks}


def message_stream(blocks):
    events = [{"type": "message_start", "message": message([])}]
    for index, block in enumerate(blocks):
        key = {"thinking": "thinking", "text": "text", "tool_use": "input"}.get(block["type"])
        start = block | ({key: type(block[key])()} if key else {}) | ({"signature": ""} if key == "thinking" else {})
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        deltas = (
            [{"partial_json": c} for c in json.dumps(block[key])]
            if key == "input"
            else [{key: c} for c in block.get(key, "")]
        )
        deltas += [{"signature": block["signature"]}] if key == "thinking" else []
        events += [{"type": "content_block_delta", "index": index, "delta": each} for each in deltas]
    return sse(*events, {"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"})


def contents(*turns):
    answer = {"role": "user", "parts": [{"functionResponse": {"name": "weather", "response": {"ok": 1}}}]}
    history = [
        {"role": "user", "parts": [{"text": "Weather?"}]},
        *({"role": "model", "parts": parts} for parts in turns),
    ]
    return {"contents": [*history, answer] if turns else history}


def candidate(*parts, **more):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **more}]}


def function_call(n, key="functionCall", **more):
    return {key: {"name": "weather", "args": {"n": n}}, **more}


def reasoning(name):
    return {"type": "reasoning", "id": f"rs_{name}", "summary": [], "encrypted_content": sig(name)}


def item_call(name, **more):
    return {
        "type": "function_call",
        "call_id": long_id(name),
        "name": "weather",
        "arguments": f'{{"n":{name}}}',
        **more,
    }


def responses(*items, **more):
    output = [{"type": "function_call_output", "call_id": "x", "output": "ok"}]
    return {"model": "gpt-5", "input": [user(), *items, *output] if items else "Weather?", **more}


def response_stream(items):
    def reissued(tag):
        return [item | {"encrypted_content": sig(tag)} if item["type"] == "reasoning" else item for item in items]

    added = [
        {"type": "response.output_item.added", "output_index": n, "item": i} for n, i in enumerate(reissued("added"))
    ]
    done = [{"type": "response.output_item.done", "output_index": n, "item": i} for n, i in enumerate(items)]
    return sse(*added, *done, {"type": "response.completed", "response": {"output": reissued("completed")}})
