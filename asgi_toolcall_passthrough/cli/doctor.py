"""Drive tool loops through someone's proxy to a fake vendor, and see what comes back."""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from itertools import product

import httpx

from ..dialects.field_values import one_alphabet, strings
from ..gateway.apis.base import stated_error
from ..testing import CLIENT_APIS, Conversation, Verdict
from ..testing.client import Habit, events_of
from ..testing.vendor import Received
from ..testing.vendor_apis import ChatApi
from .doctor_vendor import STEPS, DoctorsVendor

HABITS: tuple[Habit, ...] = ("echoes", "drops")
WAYS = list(product((False, True), HABITS))
"""Streamed or not, and the client's habit."""
_SECONDS = 30
_MAX_STEPS = 4
_SPOKEN_KEYS = ("text", "content", "delta", "city", "arguments", "partial_json", "input")
"""Where the client APIs put a model's words and a call's arguments."""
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


class _WithoutFallbacks(httpx.AsyncHTTPTransport):
    """Asks LiteLLM not to fall back, which it also does when it cannot translate a request or read a good reply.

    Other proxies may refuse the key for that, so it is sent only once a response has shown that this is LiteLLM.
    """

    _is_litellm = False

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        if self._is_litellm:
            body = json.loads(request.content) | {"disable_fallbacks": True}
            del request.headers["content-length"]
            request = httpx.Request(
                request.method, request.url, headers=request.headers, json=body, extensions=request.extensions
            )
        response = await super().handle_async_request(request)
        self._is_litellm |= any(name.startswith("x-litellm-") for name in response.headers)
        return response


class Doctor:
    def __init__(self, vendor: DoctorsVendor, vendor_url: str, model: str, progress: Callable[[str], None]) -> None:
        self._vendor, self._vendor_url, self._model, self._progress = vendor, vendor_url, model, progress
        self.our_header: str | None = None
        """What the middleware said, if it is there."""

    async def examine(self, url: httpx.URL, api_key: str) -> list[Finding]:
        headers = {"authorization": f"Bearer {api_key}", "x-api-key": api_key, "x-goog-api-key": api_key}
        headers["anthropic-version"] = "2023-06-01"
        findings: list[Finding] = []
        # The proxy reaches our loopback, so it is nearby, and HTTP_PROXY would only get in the way.
        # A proxy that crashes on one loop closes its connection, which must not fail the next.
        transport = _WithoutFallbacks(limits=httpx.Limits(max_keepalive_connections=0))
        async with httpx.AsyncClient(base_url=url, headers=headers, timeout=_SECONDS, transport=transport) as http:
            for api in CLIENT_APIS:
                # The first loops show which API the proxy speaks upstream. Only Chat Completions has several fields.
                first = [await self._probe(http, api, ChatApi.fields[0], *way) for way in WAYS]
                more = ChatApi.fields[1:] if any(each.field == ChatApi.fields[0] for each in first) else ()
                findings += first + [await self._probe(http, api, name, *way) for name in more for way in WAYS]
        served = {each.route for each in findings if each.result is Result.KEPT or each.result.is_loss}
        if not served:
            answers = "".join(f"\n  {each.api}: {each.detail}" for each in findings[:: len(WAYS)])
            if self._vendor.tickets:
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
        self._vendor.mishaps.clear()
        failure = await self._run(talk, f"{api} API, field {field}")
        for response in talk.responses:
            self.our_header = response.headers.get("x-toolcall-passthrough", self.our_header)
        received = [each for each in self._vendor.fake.requests if mark.encode() in each.body]
        # A loop that ran to its end had no need of a call that the fake could not serve.
        mishap = self._vendor.mishaps[-1] if self._vendor.mishaps and len(talk.responses) <= STEPS else ""
        result, detail = _judge(talk, field, received, failure, mishap)
        return Finding(received[0].field if received else None, api, streamed, habit, result, detail)

    async def _run(self, talk: Conversation, label: str) -> str:
        """Why the loop did not finish, or nothing. Each answer is looked at before the next request is sent."""
        for _ in range(_MAX_STEPS):
            known = len(self._vendor.tickets)
            try:
                has_answer = await talk.step()
            except httpx.HTTPError as error:
                failure = f"{type(error).__name__}: {error}".removesuffix(": ")
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) or not self._vendor.tickets:
                    proxy = talk.http.base_url.netloc.decode()
                    raise CannotCheck(f"Cannot reach the proxy at {proxy} ({failure}).") from None
                return failure
            if _is_anothers(talk.responses[-1], self._vendor.tickets[known:]):
                raise CannotCheck(self._why_stopped(label))
            if talk.is_finished:
                return ""
            if not has_answer:
                break
        return _describe(talk.responses[-1])

    def _why_stopped(self, label: str) -> str:
        mishap = f" Before that, the proxy sent {self._vendor.mishaps[-1]}." if self._vendor.mishaps else ""
        return (
            f"Stopped: an answer did not come from the fake vendor ({label}), so a real one may have been paid for it."
            f"{mishap} Point the model {self._model!r} only at {self._vendor_url}/v1, and turn its fallbacks off."
        )


def _judge(talk: Conversation, field: str, received: list[Received], failure: str, mishap: str) -> tuple[Result, str]:
    """The result of one loop, and what went wrong in it."""
    # A proxy may make calls of its own that quote the prompt, such as a guardrail's. They hold no turns.
    verdicts = {check.verdict for each in received for check in each.checks}
    was_limited = failure.startswith("HTTP 429")
    if verdicts - {Verdict.KEPT}:
        return _name_loss(verdicts, received, talk), failure
    if field == _CHUNKS and received and (failure or mishap) and not (verdicts or was_limited):
        return Result.NOT_SERVED, mishap or failure
    if mishap:
        return Result.NOT_SERVED if len(talk.responses) == 1 else Result.FAILED, mishap
    if was_limited or (failure and not failure.startswith("HTTP")):
        return Result.FAILED, failure
    if len(talk.history) == 1 or not received:
        return Result.NOT_SERVED, failure or "an answer that did not come from the fake vendor"
    if len(talk.responses) == 1 and not failure:
        return Result.NOT_SERVED, "a reply without the vendor's tool call"
    if not verdicts:  # the turn never got back to the vendor
        return _name_loss(verdicts, received, talk), failure
    return Result.KEPT if talk.is_finished else Result.FAILED, failure


def _is_anothers(response: httpx.Response, tickets: list[str]) -> bool:
    """Whether a model speaks in this response, and not with the words that the fake has just said."""
    texts = _texts(response) if response.is_success else {}
    spoken = " ".join(texts.get(key, "") for key in _SPOKEN_KEYS)
    return any(map(str.isalnum, spoken)) and not any(ticket in spoken for ticket in tickets)


def _texts(response: httpx.Response) -> dict[str, str]:
    """All strings of a reply, by their key. A stream cuts them anywhere, so those of one key are joined."""
    texts: dict[str, str] = {}
    with suppress(ValueError, LookupError):  # not a model's reply
        for key, text in strings(events_of(response.content)):
            texts[key] = texts.get(key, "") + text
    return texts


def _name_loss(verdicts: set[Verdict], received: list[Received], talk: Conversation) -> Result:
    """Only what the vendor got counts. What the client saw explains it."""
    if Verdict.ALTERED in verdicts:
        return Result.ALTERED
    if Verdict.DUMMY in verdicts:
        return Result.DUMMY
    seen = one_alphabet(json.dumps(_texts(talk.responses[0])))
    was_shown = any(each.secret and one_alphabet(each.secret) in seen for each in received)
    return Result.LOST_TO_VENDOR if was_shown else Result.LOST_TO_CLIENT


def _describe(response: httpx.Response) -> str:
    is_stream = re.search("event-?stream|ndjson", response.headers.get("content-type", ""))
    message = "" if is_stream else stated_error(response.content).get("message", "")
    words = " ".join("".join(c if c.isprintable() else " " for c in message[:200]).split())
    return f"HTTP {response.status_code} {words or ('with no usable reply' if response.is_success else '')}".strip()
