"""A client that runs tool loops in any API, and echoes or drops what it does not know."""

import base64
import json
from typing import Any

import httpx

from . import aws_frames
from .client_apis import APIS
from .client_apis import Habit as Habit
from .vendor_apis import Object

CLIENT_APIS = tuple(APIS)


class Conversation:
    """One conversation over `http`, whose base URL is the proxy's root."""

    def __init__(
        self,
        http: httpx.AsyncClient,
        api: str = "chat",
        *,
        model: str = "gemini-3-pro",
        stream: bool = False,
        habit: Habit = "drops",
        prompt: str = "What is the weather?",
    ) -> None:
        self.http, self.model, self.stream, self.habit, self._api = http, model, stream, habit, APIS[api]
        self.history = [self._api.user(prompt)]
        self.responses: list[httpx.Response] = []
        self.is_finished = False
        """The model has answered without a call."""

    def ask(self, text: str) -> None:
        self.history.append(self._api.user(text))
        self.is_finished = False

    async def step(self) -> bool:
        """Send the history, and add the reply and its calls' results. False if the reply is an error."""
        path, body = self._api.request(self.model, self.history, self.stream)
        response = await self.http.post(path, json=body)
        self.responses.append(response)
        if response.status_code != 200:
            return False
        try:
            events = events_of(response.content)
            if any(event.get("error") or event.get("type") in ("error", "response.failed") for event in events):
                return False
            turn, results = self._api.answer(events, self.habit)
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
        self.history += turn + results
        self.is_finished = not results
        return True

    async def run(self, max_steps: int = 20) -> bool:
        """Step until the model answers. False if that did not happen."""
        for _ in range(max_steps):
            if not await self.step() or self.is_finished:
                break
        return self.is_finished


def events_of(body: bytes) -> list[Any]:
    """The events of a reply in any framing."""
    if body.startswith(b"\0"):  # the high byte of an AWS frame's length
        return [_aws_event(*frame) for frame in aws_frames.decode(body)]
    if body.lstrip().startswith(b"{"):
        try:
            return [json.loads(body)]
        except ValueError:
            return [json.loads(line) for line in body.splitlines() if line.strip()]
    payloads = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    return [json.loads(payload) for payload in payloads if payload != b"[DONE]"]


def _aws_event(headers: dict[str, str], payload: bytes) -> Object:
    """An event in the form that boto3 gives, but with InvokeModel's chunks unwrapped."""
    if headers.get(":message-type") != "event":
        return {"error": headers}
    name, event = headers[":event-type"], json.loads(payload)
    return dict(json.loads(base64.b64decode(event["bytes"]))) if name == "chunk" else {name: event}
