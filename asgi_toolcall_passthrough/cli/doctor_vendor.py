"""The doctor's vendor. It answers every request with 200, since an error sends a router to a vendor that charges."""

import re
import secrets

from ..asgi import START, Message, Receive, Scope, Send, read_body, replay, send_json
from ..testing import FakeVendor, Say
from ..testing.vendor_apis import Object
from ..wire.values import dump

STEPS = 2
"""Tool calls in one loop."""
_TICKET_IN_THOUGHT = re.compile(r"[0-9a-f]{16}")
_NO_HISTORY: Object = {
    "messages": [],
    "contents": [],
    "input": [],
    "request": {"contents": []},
    "anthropic_version": "",
}
"""A request that the fake can read in every API."""


class DoctorsVendor:
    def __init__(self) -> None:
        self.fake = FakeVendor(refuses=False, script=self._look_up_weather)
        self.tickets: list[str] = []
        """The random words in its replies, by which the doctor knows that an answer came from here."""
        self.mishaps: list[str] = []
        """Words for each request that the fake could not serve."""
        self._stand_in = FakeVendor(None, script=lambda *_: Say(f"Nothing to say (report {self._new_ticket()})."))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        body = await read_body(receive)
        if not body:  # such as a router that asks for the list of models, to see whether we are up
            await send_json(send, 200, {"object": "list", "data": []})
            return
        status = await self._answer_if_able(scope, replay(body, receive), send)
        if status == 200:
            return
        path = scope["path"]
        if status == 404:
            self.mishaps.append(f"a call to {path!r}, which the fake vendor does not serve")
            path = "/chat/completions"  # the likeliest to be understood
        else:
            self.mishaps.append(f"a request to {path!r} that the fake vendor cannot read")
        await self._stand_in({**scope, "path": path}, replay(_blank_request(path, body), receive), send)

    async def _answer_if_able(self, scope: Scope, receive: Receive, send: Send) -> int:
        """The fake's status. Its reply is sent only if that is 200."""
        status = 0

        async def send_unless_error(message: Message) -> None:
            nonlocal status
            if message["type"] == START:
                status = message["status"]
            if status == 200:
                # A proxy may drop the call, and pass on only the thought.
                self.tickets += _TICKET_IN_THOUGHT.findall(message.get("body", b"").decode("latin-1"))
                await send(message)

        await self.fake(scope, receive, send_unless_error)
        return status

    def _look_up_weather(self, step: int, request: Object) -> Say:
        if step >= STEPS:
            return Say(f"It is sunny (report {self._new_ticket()}).")
        # One call a step: some proxies garble parallel ones, a fault of another kind.
        return Say(calls=[("get_weather", {"city": f"City {self._new_ticket()}"})])

    def _new_ticket(self) -> str:
        self.tickets.append(secrets.token_hex(4))
        return self.tickets[-1]


def _blank_request(path: str, body: bytes) -> bytes:
    """One with no history, that is streamed if `body` is."""
    stream = re.search(rb'"stream"\s*:\s*(true|false)', body)
    if stream is None or "/invoke" in path:  # Bedrock's InvokeModel refuses the key
        return dump(_NO_HISTORY)
    return dump(_NO_HISTORY | {"stream": stream[1] == b"true"})
