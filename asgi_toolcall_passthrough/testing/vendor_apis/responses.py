"""OpenAI's Responses."""

from collections.abc import Iterator
from itertools import groupby

from .base import Object, Refusals, Spoken, VendorApi, halves, spelled, sse, text_of


class ResponsesApi(VendorApi):
    fields = ("encrypted_content",)

    def refusals(self, name: str) -> Refusals:
        missing = "Item of type 'function_call' was provided without its required 'reasoning' item."
        return Refusals(missing, "The encrypted content for this item could not be verified.")

    def can_go_without(self, name: str, request: Object) -> bool:
        return True

    def turns(self, request: Object) -> Iterator[Spoken]:
        def is_assistant(item: Object) -> bool:
            return item.get("role") == "assistant" or item.get("type") in ("reasoning", "function_call")

        for spoken, group in groupby([] if isinstance(request["input"], str) else request["input"], key=is_assistant):
            if spoken:
                items = list(group)
                calls = [(i["call_id"], i["name"], i["arguments"]) for i in items if i.get("type") == "function_call"]
                values = [item.get("encrypted_content") for item in items if item.get("type") == "reasoning"]
                value = values[0] if len(values) == 1 and items[0].get("type") == "reasoning" else "misplaced"
                text = "".join(text_of(item["content"]) for item in items if item.get("role"))
                yield Spoken(text, calls, {"encrypted_content": value} if values and value else {})

    def whole(self, turn: Spoken, model: str) -> Object:
        items = [{"type": "reasoning", "id": f"rs_{turn.id}", "summary": [], **turn.state}] if turn.state else []
        if turn.text:
            content = [{"type": "output_text", "text": turn.text, "annotations": []}]
            items.append({"type": "message", "id": f"msg_{turn.id}", "role": "assistant", "content": content})
        for position, (call_id, name, arguments) in enumerate(turn.calls):
            call = {"call_id": call_id, "name": name, "arguments": spelled(arguments)}
            items.append({"type": "function_call", "id": f"fc_{turn.id}{position}", **call})
        usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
        details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 2}}
        head = {"id": f"resp_{turn.id}", "object": "response", "created_at": 1, "model": model}
        output = [item if item["type"] == "reasoning" else item | {"status": "completed"} for item in items]
        settings = {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
        return head | settings | {"status": turn.stop or "completed", "output": output, "usage": usage | details}

    def frames(self, turn: Spoken, model: str) -> Iterator[str]:
        response = self.whole(turn, model)
        begun: Object = response | {"status": "in_progress", "output": [], "usage": None}
        events: list[tuple[str, Object]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
        for index, item in enumerate(response["output"]):
            at = {"output_index": index, "item_id": item["id"]}
            empty = {key: type(item[key])() for key in ("content", "arguments", "encrypted_content") if key in item}
            events.append(("output_item.added", {"output_index": index, "item": item | empty}))
            if item["type"] == "message":
                at, part = at | {"content_index": 0}, item["content"][0]
                events.append(("content_part.added", at | {"part": part | {"text": ""}}))
                events += [("output_text.delta", at | {"delta": piece, "logprobs": []}) for piece in halves(turn.text)]
                events.append(("output_text.done", at | {"text": turn.text, "logprobs": []}))
                events.append(("content_part.done", at | {"part": part}))
            elif item["type"] == "function_call":
                events += [("function_call_arguments.delta", at | {"delta": p}) for p in halves(item["arguments"])]
                events.append(("function_call_arguments.done", at | {"arguments": item["arguments"]}))
            events.append(("output_item.done", {"output_index": index, "item": item}))
        events.append((response["status"], {"response": response}))
        for number, (name, event) in enumerate(events):
            yield sse({"type": f"response.{name}", "sequence_number": number, **event})
