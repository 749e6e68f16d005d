"""One face for the SDKs of the three APIs that the gateway loop speaks."""

from dataclasses import dataclass
from functools import cache

import anthropic
import openai

from asgi_toolcall_passthrough import Hit, SearchBackend

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}


class Index(SearchBackend):
    filters_domains = True

    def __init__(self):
        self.queries = []

    async def search(self, query, count, domains):
        self.queries.append(query)
        if query == "crash":
            raise OSError("a path with a secret")
        hosts = [] if query == "nothing" else ["a.example", "b.example"]
        return [Hit(f"Title {query}", f"https://{host}/page", f"Fact about {query}.") for host in hosts]


@dataclass
class Answer:
    text: str
    calls: list
    stop: str
    tokens: tuple
    raw: object


@cache
def sdk(kind, url):
    return kind(base_url=url, api_key="key", max_retries=0)


class Client:
    def __init__(self, url, streamed, tools=("web_search",), **options):
        self.url, self.streamed, self.history = url, streamed, [{"role": "user", "content": "Find out."}]
        self.options = {"model": "m", "tools": [self.declare(t) if isinstance(t, str) else t for t in tools], **options}

    def follow_up(self, answer):
        self.history += self.results(answer.calls) if answer.calls else [{"role": "user", "content": "And then?"}]
        return self.ask()


class MessagesClient(Client):
    field, calls_stop, text_stop, cut_stop = "thinking", "tool_use", "end_turn", "max_tokens"

    def declare(self, name):
        return {"name": name, "input_schema": SCHEMA}

    def ask(self):
        api, options = (
            sdk(anthropic.Anthropic, self.url).messages,
            {"max_tokens": 999, "messages": self.history, **self.options},
        )
        if self.streamed:
            with api.stream(**options) as stream:
                self.events = list(stream)
                message = stream.get_final_message()
            kinds = [event.type for event in self.events]
            assert [kinds.count(kind) for kind in ("message_start", "message_delta", "message_stop")] == [1, 1, 1]
            assert [e.index for e in self.events if e.type == "content_block_start"] == list(
                range(len(message.content))
            )
        else:
            message = api.create(**options)
        self.history.append({"role": "assistant", "content": message.content})
        text = "".join(block.text for block in message.content if block.type == "text")
        calls = [(block.id, block.name) for block in message.content if block.type == "tool_use"]
        return Answer(
            text, calls, message.stop_reason, (message.usage.input_tokens, message.usage.output_tokens), message
        )

    def results(self, calls):
        return [
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": i, "content": "client result"} for i, _ in calls],
            }
        ]

    @staticmethod
    def results_in(request):
        blocks = [
            block
            for message in request["messages"]
            if isinstance(message["content"], list)
            for block in message["content"]
        ]
        return [("Error: " if b.get("is_error") else "") + b["content"] for b in blocks if b["type"] == "tool_result"]


class ChatClient(Client):
    field, calls_stop, text_stop, cut_stop = "reasoning_content", "tool_calls", "stop", "length"

    def declare(self, name):
        return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}

    def ask(self):
        api = sdk(openai.OpenAI, f"{self.url}/v1").chat.completions
        if self.streamed:
            with api.stream(messages=self.history, **self.options) as stream:
                chunks = [event.chunk for event in stream if event.type == "chunk"]
                reply = stream.current_completion_snapshot
            assert len({chunk.id for chunk in chunks}) == 1
            assert sum(bool(choice.finish_reason) for chunk in chunks for choice in chunk.choices) == 1
        else:
            reply = api.create(messages=self.history, **self.options)
        (choice,) = reply.choices
        assert choice.message.role == "assistant"
        self.history.append(choice.message)
        calls = [(call.id, call.function.name) for call in choice.message.tool_calls or ()]
        return Answer(
            choice.message.content or "",
            calls,
            choice.finish_reason,
            (reply.usage.prompt_tokens, reply.usage.completion_tokens),
            reply,
        )

    def results(self, calls):
        return [{"role": "tool", "tool_call_id": call_id, "content": "client result"} for call_id, _ in calls]

    @staticmethod
    def results_in(request):
        return [message["content"] for message in request["messages"] if message["role"] == "tool"]


class GeminiChatClient(ChatClient):
    field = "extra_content"


class ResponsesClient(Client):
    field, calls_stop, text_stop, cut_stop = "encrypted_content", "completed", "completed", "incomplete"

    def declare(self, name):
        return {"type": "function", "name": name, "parameters": SCHEMA}

    def ask(self):
        api = sdk(openai.OpenAI, f"{self.url}/v1").responses
        if self.streamed:
            with api.stream(input=self.history, **self.options) as stream:
                self.events = events = list(stream)
            response = events[-1].response
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert [e.response.id for e in events if hasattr(e, "response")] == [response.id] * 3
            done = [(e.output_index, e.item.id) for e in events if e.type == "response.output_item.done"]
            assert done == list(enumerate(item.id for item in response.output))
        else:
            response = api.create(input=self.history, **self.options)
        self.history += response.output
        calls = [(item.call_id, item.name) for item in response.output if item.type == "function_call"]
        return Answer(
            response.output_text,
            calls,
            response.status,
            (response.usage.input_tokens, response.usage.output_tokens),
            response,
        )

    def results(self, calls):
        return [{"type": "function_call_output", "call_id": call_id, "output": "client result"} for call_id, _ in calls]

    @staticmethod
    def results_in(request):
        return [item["output"] for item in request["input"] if "output" in item]


def streaming(frames, afterwards=None):
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
        for frame in frames:
            await send({"type": "http.response.body", "body": frame, "more_body": True})
        await send({"type": "http.response.body", "body": b""})
        if afterwards:
            await afterwards()

    return app
