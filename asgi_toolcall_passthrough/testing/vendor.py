"""A fake vendor that answers 400 unless it gets back exactly what it issued."""

import base64
import dataclasses
import json
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from ..asgi import START, Receive, Scope, Send, body_message, read_body, send_json
from .issued import Issued, IssuedTurns
from .vendor_apis import (
    ChatApi,
    CodeAssistApi,
    ConverseApi,
    GeminiApi,
    InteractionsApi,
    InvokeApi,
    MessagesApi,
    Object,
    OllamaApi,
    ResponsesApi,
    Spoken,
    VendorApi,
)

# The first pattern that the path matches wins.
_APIS: dict[str, VendorApi] = {
    r"/chat/completions$": ChatApi(),
    r"/messages$|awPredict$": MessagesApi(),
    r"/v1internal:\w+enerateContent$": CodeAssistApi(),
    r"enerateContent$": GeminiApi(),
    r"/responses$": ResponsesApi(),
    r"/model/.+/converse(-stream)?$": ConverseApi(),
    r"/model/.+/invoke(-with-response-stream)?$": InvokeApi(),
    r"/api/chat$": OllamaApi(),
    r"/interactions$": InteractionsApi(),
}
FIELDS = tuple(dict.fromkeys(name for api in _APIS.values() for name in api.fields))

_DUMMY = re.compile(r'skip[_/]thought[_/]signature|c2tpcF90aG91Z2h0|context[_/]engineering|Y29udGV4dF9lbmdp|^"\s*"$')


class Verdict(StrEnum):
    KEPT = "kept"
    MISSING = "missing"
    ALTERED = "altered"
    DUMMY = "dummy"


@dataclass(frozen=True)
class Say:
    """What the model does next. A call is a tool's name and its arguments."""

    text: str = ""
    calls: Sequence[tuple[str, Any]] = ()
    stop: str | None = None


class Check(NamedTuple):
    """How one assistant turn of a request came back."""

    field: str
    verdict: Verdict
    has_calls: bool


@dataclass
class Received:
    path: str
    headers: dict[str, str]
    body: bytes
    field: str | None
    checks: list[Check]
    status: int = 200
    secret: str = ""
    """The opaque part of the field that the reply held."""
    sources: list[int | None] = dataclasses.field(default_factory=list)
    """For each check, the position in `requests` of the one that its turn answered. None for an unknown turn."""

    @property
    def json(self) -> Any:
        return json.loads(self.body)


class FakeVendor:
    """An ASGI app that serves every API that the middleware reads, under any prefix.

    The model makes `parallel` calls of `get_weather` on each of `steps` turns and then answers, unless `script`,
    given the number of assistant turns so far and the request, says otherwise. It knows a turn by its first call's
    name and arguments, or by its text, so a proxy may rewrite ids. A client may tidy the call as coding agents do.

    `field` is what Chat Completions replies hold; `[field:NAME]` in a prompt overrides it. With None no reply holds
    a field, and a request with one is refused. With `accepts_dummies`, the stand-ins and the gaps that real vendors
    take pass. Without `refuses`, it only notes how each turn came back, and always answers.
    """

    def __init__(
        self,
        field: str | None = "extra_content",
        *,
        steps: int = 2,
        parallel: int = 1,
        ids: Literal["long", "short", "positional", "empty"] = "long",
        accepts_dummies: bool = False,
        refuses: bool = True,
        script: Callable[[int, Object], Say] | None = None,
    ) -> None:
        if field is not None and field not in FIELDS:
            raise ValueError(f"field must be None or one of {', '.join(FIELDS)}")
        self.field, self.steps, self.parallel, self.ids = field, steps, parallel, ids
        self.accepts_dummies, self.script = accepts_dummies, script or self._look_up_weather
        self.refuses = refuses
        self.requests: list[Received] = []
        self._issued = IssuedTurns()

    @property
    def verdicts(self) -> list[Verdict]:
        """How each turn came back in the last request."""
        return [check.verdict for check in self.requests[-1].checks]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        path, body = scope["path"], await read_body(receive)
        api = next((api for pattern, api in _APIS.items() if re.search(pattern, path)), None)
        if api is None or not body:
            await send_json(send, 404, {"error": {"message": f"the fake vendor does not serve {path}"}})
            return
        asked = re.search(rb"\[field:(\w+)\]", body)
        name = asked[1].decode() if asked else self.field
        name = name and (name if name in api.fields else api.fields[0])
        received = Received(path, {key.decode(): value.decode() for key, value in scope["headers"]}, body, name, [])
        self.requests.append(received)
        try:
            request = json.loads(body)
            turns = list(api.turns(request))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            await _refuse(send, api, received, 400, f"the fake vendor cannot read the request: {error!r}")
            return
        if (refusal := self._refusal(api, received, request, turns)) and self.refuses:
            await _refuse(send, api, received, *refusal)
            return
        turn, model = self._speak(api, received, self.script(len(turns), request)), api.model(path, request)
        if not api.is_streamed(path, request):
            await send_json(send, 200, api.whole(turn, model))
            return
        frames = [frame.encode() if isinstance(frame, str) else frame for frame in api.frames(turn, model)]
        content_type = api.stream_type
        if "streamGenerate" in path and b"alt=sse" not in scope["query_string"]:
            frames = [(b"," if at else b"[") + frame.removeprefix(b"data: ") for at, frame in enumerate(frames)]
            frames, content_type = [*frames, b"]"], "application/json"
        await send({"type": START, "status": 200, "headers": [(b"content-type", content_type.encode())]})
        for frame in frames:
            await send(body_message(frame, more=True))
        await send(body_message(b"", more=False))

    def _look_up_weather(self, step: int, request: Object) -> Say:
        ticket = secrets.token_hex(4)
        if step >= self.steps:
            return Say(f"It is sunny (report {ticket}).")
        return Say(calls=[("get_weather", {"city": f"City {step}.{n}-{ticket}"}) for n in range(self.parallel)])

    def _speak(self, api: VendorApi, received: Received, say: Say) -> Spoken:
        base, prefix = secrets.randbelow(800_000) + 100_000, api.call_prefix
        ids = {"long": f"{prefix}_{secrets.token_hex(11)}%02d", "short": f"call_{base}%d", "positional": "call_%d"}
        calls = [(ids[self.ids] % n if self.ids in ids else "", *call) for n, call in enumerate(say.calls)]
        turn = Spoken(say.text, calls, stop=say.stop, id=secrets.token_hex(8))
        if name := received.field:
            # The first bytes make `+` and `/`, which tell the two base64 alphabets apart.
            received.secret = secret = base64.b64encode(b"\xfb\xff\xfe" + secrets.token_bytes(61)).decode()
            turn.state[name] = api.issue(name, f"Let me think about step {turn.id}.", secret)
            self._issued.add(Issued(turn, turn.state[name], len(self.requests) - 1))
        return turn

    def _refusal(
        self, api: VendorApi, received: Received, request: Object, turns: list[Spoken]
    ) -> tuple[int, str] | None:
        name, refusals = received.field, []
        if name is None:
            extras = (f"messages.{at}.{key}" for at, turn in enumerate(turns) for key in turn.state)
            return next(map(api.unwanted, extras), None)
        missing, wrong = api.refusals(name)
        is_excused = self.accepts_dummies and api.can_go_without(name, request)
        for turn in turns:
            issued, value = self._issued.find(turn), turn.state.get(name)
            values = [each.value for each in issued]
            verdict = _judge(value, values) if "sibling signature" not in turn.state else Verdict.ALTERED
            if issued or value is not None or turn.calls:
                received.checks.append(Check(name, verdict, bool(turn.calls)))
                received.sources.append(issued[-1].request if issued else None)
            if verdict is Verdict.ALTERED or (verdict is Verdict.DUMMY and not self.accepts_dummies):
                refusals.append(wrong)
            elif verdict is Verdict.MISSING and not is_excused and (turn.calls or name == "reasoning_content"):
                refusals.append(missing)
        return (400, refusals[0]) if refusals else None


async def _refuse(send: Send, api: VendorApi, received: Received, status: int, message: str) -> None:
    received.status = status
    await send_json(send, status, api.error(message, received.field or ""), api.error_headers)


def _judge(value: Any, issued: list[Any]) -> Verdict:
    if value is None:
        return Verdict.MISSING
    if isinstance(value, list):  # typed clients add null keys
        value = [{k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each for each in value]
    if value in issued:
        return Verdict.KEPT
    return Verdict.DUMMY if _DUMMY.search(json.dumps(value)) else Verdict.ALTERED
