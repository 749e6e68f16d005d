"""Drive tool loops through someone's proxy to a fake vendor, and see what comes back."""

import json
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product

import httpx

from ..dialects.field_values import one_alphabet, strings
from ..gateway.apis.base import stated_error
from ..testing import CLIENT_APIS, Conversation, FakeVendor, Verdict
from ..testing.client import Habit, events_of
from ..testing.vendor import Received
from ..testing.vendor_apis import ChatApi

HABITS: tuple[Habit, ...] = ("echoes", "drops")
WAYS = list(product((False, True), HABITS))
"""Streamed or not, and the client's habit."""
_SECONDS = 30
_CHUNKS = "thinking_chunks"
"""Mistral's field makes `content` a list, which a proxy may not take although it serves Chat Completions."""


class Result(StrEnum):
    KEPT = "kept"
    LOST_TO_CLIENT = "lost_to_client"
    LOST_TO_VENDOR = "lost_to_vendor"
    ALTERED = "altered"
    DUMMY = "dummy"
    NOT_SERVED = "not_served"
    FAILED = "failed"

    @property
    def is_loss(self) -> bool:
        return self not in (Result.KEPT, Result.NOT_SERVED, Result.FAILED)


@dataclass(frozen=True)
class Finding:
    field: str | None
    api: str
    streamed: bool
    client: Habit
    result: Result
    detail: str = ""

    @property
    def route(self) -> tuple[str, bool, bool]:
        """A proxy serves all the loops of a route, or none."""
        return self.api, self.streamed, self.field == _CHUNKS


class CannotCheck(Exception):
    """The message says why."""


class Doctor:
    def __init__(self, vendor: FakeVendor, vendor_url: str, model: str, progress: Callable[[str], None]) -> None:
        self._vendor, self._vendor_url, self._model, self._progress = vendor, vendor_url, model, progress
        self.our_header: str | None = None
        """What the middleware said, if it is there."""

    async def examine(self, url: httpx.URL, api_key: str) -> list[Finding]:
        headers = {"authorization": f"Bearer {api_key}", "x-api-key": api_key, "x-goog-api-key": api_key}
        headers["anthropic-version"] = "2023-06-01"
        findings: list[Finding] = []
        # The proxy reaches our loopback, so it is nearby, and HTTP_PROXY would only get in the way.
        # A proxy that crashes on one loop closes its connection, which must not fail the next.
        transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=_SECONDS, transport=transport) as http:
            for api in CLIENT_APIS:
                # The first loops show which API the proxy speaks upstream. Only Chat Completions has several fields.
                first = [await self._probe(http, api, ChatApi.fields[0], *way) for way in WAYS]
                more = ChatApi.fields[1:] if any(each.field == ChatApi.fields[0] for each in first) else ()
                findings += first + [await self._probe(http, api, name, *way) for name in more for way in WAYS]
        served = {each.route for each in findings if each.result is Result.KEPT or each.result.is_loss}
        if not served:
            answers = "".join(f"\n  {each.api}: {each.detail}" for each in findings[:: len(WAYS)])
            if self._vendor.requests:
                raise CannotCheck(f"The proxy reached the fake vendor, but no loop got to its second turn.{answers}")
            advice = f"Point its model {self._model!r} at {self._vendor_url}/v1, and check --api-key. It answered:"
            raise CannotCheck(f"The proxy never reached the fake vendor. {advice}{answers}")
        return [
            replace(each, result=Result.FAILED) if each.result is Result.NOT_SERVED and each.route in served else each
            for each in findings
        ]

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
        for response in talk.responses:
            self.our_header = response.headers.get("x-toolcall-passthrough", self.our_header)
        received = [each for each in self._vendor.requests if mark.encode() in each.body]
        # A proxy may make calls of its own that quote the prompt, such as a guardrail's. They hold no turns.
        returned = [each for each in received if each.checks]
        was_limited = failure.startswith("HTTP 429")
        was_stopped = was_limited or (bool(failure) and not failure.startswith("HTTP"))
        if field == _CHUNKS and received and failure and not (returned or was_limited):
            result = Result.NOT_SERVED
        elif was_stopped and not (returned and returned[-1].status != 200):
            result = Result.FAILED
        elif len(talk.history) == 1 or not received:
            result, failure = Result.NOT_SERVED, failure or "an answer that did not come from the fake vendor"
        elif len(talk.responses) == 1 and not failure:
            result, failure = Result.NOT_SERVED, "a reply without the vendor's tool call"
        else:
            result = _judge(received, returned, talk)
            failure = "" if returned and returned[-1].status != 200 else failure  # the vendor's own refusal is no news
        return Finding(received[0].field if received else None, api, streamed, habit, result, failure)


def _judge(received: list[Received], returned: list[Received], talk: Conversation) -> Result:
    """Only what the vendor got counts. What the client saw explains it."""
    verdicts = {check.verdict for each in returned[-1:] for check in each.checks}
    if verdicts == {Verdict.KEPT}:
        return Result.KEPT if talk.is_finished else Result.FAILED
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
    is_stream = re.search("event-?stream|ndjson", response.headers.get("content-type", ""))
    message = "" if is_stream else stated_error(response.content).get("message", "")
    words = " ".join("".join(c if c.isprintable() else " " for c in message[:200]).split())
    return f"HTTP {response.status_code} {words or ('with no usable reply' if response.is_success else '')}".strip()
