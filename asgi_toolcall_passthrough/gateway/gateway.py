"""Decide what a request needs: the loop, only its history translated back, or nothing."""

from collections.abc import Iterable
from functools import partial

from ..asgi import App, Receive, Scope, Send, send_json, share_routing
from ..dialects.base import Dialect
from ..edges import lanes
from ..edges.binding import RequestHandle
from ..edges.callers import name_caller
from ..edges.client import respond
from ..edges.context import RequestContext
from .apis import LOOP_APIS
from .apis.declarations import Refusal
from .calls import Limits
from .hidden_rounds import HiddenRounds
from .loop import Loop
from .request import LoopRequest
from .run import Caller, ChooseTools, running
from .tools import Tool, by_name


class Gateway:
    def __init__(self, tools: Iterable[Tool] | ChooseTools, limits: Limits) -> None:
        self._tools = tools if callable(tools) else by_name(tools)
        self._limits = limits

    async def serve(
        self,
        app: App,
        context: RequestContext,
        dialect: Dialect,
        body: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        request, first = None, body
        try:
            history = await context.read_client(dialect, body, scope["path"])
            if history and (api := LOOP_APIS.get(dialect.name)):
                caller = name_caller(scope, history.document.view.end_user, context.tenant.digest)
                request = LoopRequest(history, api, HiddenRounds(context, history, api, caller))
                tools = self._tools
                chosen = by_name(tools(_caller(context, scope))) if callable(tools) else tools
                await lanes.rewriting(history, partial(request.prepare, chosen))
                first = request.first_body
        except Refusal as refusal:
            await send_json(send, 400, dialect.error(400, str(refusal)))
            return
        except Exception as error:
            request = None
            context.report_fault(error, "preparing the gateway loop")
        # Bound to no request: a tool's own calls to a model are none of this conversation's business.
        with RequestHandle(None).bind():
            if request and request.declared and dialect.makes_turn(scope["path"]):
                await self._loop(app, context, request, body, scope, receive, send)
            else:
                await respond(app, context, dialect, first, scope, receive, send, is_rewritten=first is not body)

    async def _loop(
        self,
        app: App,
        context: RequestContext,
        request: LoopRequest,
        body: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        snapshot, state = dict(scope), dict(scope.get("state", {}))
        extensions = {k: v for k, v in (scope.get("extensions") or {}).items() if k != "http.response.trailers"}

        async def call_app(round_body: bytes, our_thinking: set[int], round_receive: Receive, round_send: Send) -> None:
            round_context = context.for_round(our_thinking)
            own = snapshot | {"state": dict(state), "extensions": extensions}
            is_rewritten = round_body is not body
            await respond(
                app,
                round_context,
                request.dialect,
                round_body,
                own,
                round_receive,
                round_send,
                is_rewritten=is_rewritten,
            )
            share_routing(own, scope)
            scope["state"].update(own["state"])

        loop = Loop(context, request, self._limits, call_app, send)
        async with running(_caller(context, scope), loop.known_urls):
            await loop.run(receive)


def _caller(context: RequestContext, scope: Scope) -> Caller:
    return Caller(context.tenant.name or context.tenant.label, context.records.model, scope)
