"""Drive tool loops through someone's proxy to a fake vendor, and see what comes back."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from itertools import product

import httpx

from ..dialects.inspect import one_alphabet, strings
from ..gateway.shapes.base import stated_error
from ..testing import CLIENT_APIS, Conversation, FakeVendor, Verdict
from ..testing.client import Habit, events_of
from ..testing.vendor import Received
from ..testing.vendor_apis import ChatApi

HABITS: tuple[Habit, ...] = ("echoes", "drops")
WAYS = list(product((False, True), HABITS))
"""Streamed or not, and the client's habit."""
_SECONDS = 30


class Result(StrEnum):
    KEPT = "kept"
    LOST_TO_CLIENT = "lost_to_client"
    LOST_TO_VENDOR = "lost_to_vendor"
    ALTERED = "altered"
    DUMMY = "dummy"
    NOT_SERVED = "not_served"

    @property
    def is_loss(self) -> bool:
        return self not in (Result.KEPT, Result.NOT_SERVED)


@dataclass(frozen=True)
class Finding:
    field: str | None
    api: str
    streamed: bool
    client: Habit
    result: Result
    detail: str = ""


class CannotCheck(Exception):
    """The message says why."""


class Doctor:
    def __init__(self, vendor: FakeVendor, vendor_url: str, model: str, progress: Callable[[str], None]) -> None:
        self._vendor, self._vendor_url, self._model, self._progress = vendor, vendor_url, model, progress
        self.is_wrapped = False

    async def examine(self, url: str, api_key: str) -> list[Finding]:
        headers = {"authorization": f"Bearer {api_key}", "x-api-key": api_key, "x-goog-api-key": api_key}
        findings: list[Finding] = []
        async with httpx.AsyncClient(
            base_url=url, headers=headers | {"anthropic-version": "2023-06-01"}, timeout=_SECONDS
        ) as http:
            for api in CLIENT_APIS:
                # The first loops show which API the proxy speaks upstream. Only Chat Completions has several fields.
                first = [await self._probe(http, api, ChatApi.fields[0], *way) for way in WAYS]
                more = ChatApi.fields[1:] if any(each.field == ChatApi.fields[0] for each in first) else ()
                findings += first + [await self._probe(http, api, name, *way) for name in more for way in WAYS]
        if all(each.result is Result.NOT_SERVED for each in findings):
            answers = "".join(f"\n  {each.api}: {each.detail}" for each in findings[:: len(WAYS)])
            if self._vendor.requests:
                raise CannotCheck(f"The proxy reached the fake vendor, but passed no reply on.{answers}")
            advice = f"Point its model {self._model!r} at {self._vendor_url}/v1, and check --api-key. It answered:"
            raise CannotCheck(f"The proxy never reached the fake vendor. {advice}{answers}")
        return findings

    async def _probe(self, http: httpx.AsyncClient, api: str, field: str, streamed: bool, habit: Habit) -> Finding:
        self._progress(f"{api}, {'streamed' if streamed else 'buffered'}, a client that {habit}")
        mark = secrets.token_hex(8)  # keeps the proxy's cache and its health checks out of it
        prompt = f"What is the weather? [field:{field}] {mark}"
        talk = Conversation(http, api, model=self._model, stream=streamed, habit=habit, prompt=prompt)
        try:
            failure = "" if await talk.run(max_steps=4) else _describe(talk.responses[-1])
        except httpx.HTTPError as error:
            failure = f"{type(error).__name__}: {error}".removesuffix(": ")
            if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) or not self._vendor.requests:
                raise CannotCheck(f"Cannot reach the proxy at {http.base_url.netloc.decode()} ({failure}).") from None
        self.is_wrapped |= any("x-toolcall-passthrough" in each.headers for each in talk.responses)
        received = [each for each in self._vendor.requests if mark.encode() in each.body]
        if len(talk.history) == 1 or not received:
            failure = failure or "It answered without asking the fake vendor."
            return Finding(received[0].field if received else None, api, streamed, habit, Result.NOT_SERVED, failure)
        return Finding(received[0].field, api, streamed, habit, _judge(received, talk), failure)


def _judge(received: list[Received], talk: Conversation) -> Result:
    """Only what the vendor got counts. What the client saw explains it."""
    last = received[-1]
    verdicts = {check.verdict for check in last.checks}
    issued_turns = len({len(each.checks) for each in received if each.status == 200})
    if verdicts == {Verdict.KEPT} and (talk.is_finished or issued_turns == len(talk.responses)):
        return Result.KEPT
    if Verdict.ALTERED in verdicts:
        return Result.ALTERED
    if Verdict.DUMMY in verdicts:
        return Result.DUMMY
    texts: dict[str, str] = {}
    for key, text in strings(events_of(talk.responses[0].content)):
        texts[key] = texts.get(key, "") + text
    seen = one_alphabet(json.dumps(texts))
    was_shown = any(each.secret and one_alphabet(each.secret) in seen for each in received)
    return Result.LOST_TO_VENDOR if was_shown else Result.LOST_TO_CLIENT


def _describe(response: httpx.Response) -> str:
    is_stream = "event-stream" in response.headers.get("content-type", "")
    message = "" if is_stream else stated_error(response.content).get("message", "")
    words = " ".join("".join(c if c.isprintable() else " " for c in message[:200]).split())
    return f"HTTP {response.status_code} {words or ('with no usable reply' if response.is_success else '')}".strip()
