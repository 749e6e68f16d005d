"""Tool loops as users write them with each vendor's SDK. Each returns the final text."""

import anthropic
import openai
from google import genai

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ASK = {"role": "user", "content": "Weather?"}


def chat_loop(url, streamed, echoes=True):
    messages, options = (
        [ASK],
        {
            "model": "gemini-3-pro",
            "tools": [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}],
        },
    )
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        while True:
            if streamed:
                with client.chat.completions.stream(messages=messages, **options) as stream:
                    message = stream.get_final_completion().choices[0].message
            else:
                message = client.chat.completions.create(messages=messages, **options).choices[0].message
            if not message.tool_calls:
                return message.content
            calls = [
                {
                    "id": c.id,
                    "type": "function",
                    "function": {"name": c.function.name, "arguments": c.function.arguments},
                }
                for c in message.tool_calls
            ]
            messages.append(message if echoes else {"role": "assistant", "tool_calls": calls})
            messages += [{"role": "tool", "tool_call_id": call.id, "content": "sunny"} for call in message.tool_calls]


def messages_loop(url, streamed):
    messages, options = (
        [ASK],
        {"model": "claude", "max_tokens": 99, "tools": [{"name": "get_weather", "input_schema": SCHEMA}]},
    )
    with anthropic.Anthropic(base_url=url, api_key="key", max_retries=0) as client:
        while True:
            if streamed:
                with client.messages.stream(messages=messages, **options) as stream:
                    blocks = stream.get_final_message().content
            else:
                blocks = client.messages.create(messages=messages, **options).content
            results = [
                {"type": "tool_result", "tool_use_id": b.id, "content": "sunny"} for b in blocks if b.type == "tool_use"
            ]
            if not results:
                return blocks[-1].text
            messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def responses_loop(url, streamed, by_previous_id=False):
    items, options = (
        [ASK],
        {"model": "gpt-5", "tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]},
    )
    with openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client:
        while True:
            if streamed:
                with client.responses.stream(input=items, **options) as stream:
                    response = stream.get_final_response()
            else:
                response = client.responses.create(input=items, **options)
            results = [
                {"type": "function_call_output", "call_id": i.call_id, "output": "sunny"}
                for i in response.output
                if i.type == "function_call"
            ]
            if not results:
                return response.output_text
            items = results if by_previous_id else [*items, *response.output, *results]
            options |= {"previous_response_id": response.id} if by_previous_id else {}


def gemini_loop(url, streamed):
    def get_weather(city: str) -> str:
        """The weather in a city."""
        return "sunny"

    with genai.Client(api_key="key", http_options={"base_url": url, "retry_options": {"attempts": 1}}) as client:
        chat = client.chats.create(
            model="gemini-3-pro", config={"tools": [get_weather], "automatic_function_calling": {"disable": True}}
        )
        message = "Weather?"
        while True:
            replies = list(chat.send_message_stream(message)) if streamed else [chat.send_message(message)]
            calls = [call for reply in replies for call in reply.function_calls or ()]
            if not calls:
                return "".join(reply.text or "" for reply in replies)
            message = [
                genai.types.Part.from_function_response(name=call.name, response={"result": "sunny"}) for call in calls
            ]


LOOPS = {"chat": chat_loop, "messages": messages_loop, "responses": responses_loop, "gemini": gemini_loop}
API_ERRORS = (openai.APIStatusError, anthropic.APIStatusError, genai.errors.APIError)
