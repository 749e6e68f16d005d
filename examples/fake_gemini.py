"""A stand-in for Gemini, native and compatible, to try a coding agent with no key.

    uvicorn examples.fake_gemini:app --port 9000

Whatever it is asked, it has the agent run `ls` (or Open WebUI look up the date), and then says that the thought
signature of that call came back. If it did not, the answer is Gemini's 400. Unlike Gemini, it takes no placeholder for
a signature.
"""

import secrets
from itertools import takewhile
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route

from asgi_toolcall_passthrough.testing import FakeVendor, Say

Object = dict[str, Any]

# The shell tools of Claude Code, Codex, gemini-cli and opencode, and the argument that holds the command.
SHELLS = {"Bash": "command", "exec_command": "cmd", "run_shell_command": "command", "bash": "command"}


def tool_names(request: Object) -> list[str]:
    names = []
    for tool in request.get("tools") or ():
        functions = [tool["function"]] if "function" in tool else tool.get("functionDeclarations", ())
        names += [function["name"] for function in functions]
    return names


def has_new_result(request: Object) -> bool:
    messages = request.get("messages") or request["contents"]
    since_last_turn = takewhile(lambda message: message.get("role") not in ("assistant", "model"), reversed(messages))
    return any(
        message.get("role") == "tool" or any("functionResponse" in part for part in message.get("parts", ()))
        for message in since_last_turn
    )


def list_files(step: int, request: Object) -> Say:
    # The fake knows a turn by what it said, so each turn says something of its own.
    label = f"turn {secrets.token_hex(3)}"
    if step and has_new_result(request):  # a request that lost the signature is refused before it gets here
        return Say(f"My thought signature came back exactly as I issued it ({label}).")
    for name in tool_names(request):
        if name in SHELLS:
            return Say(calls=[(name, {SHELLS[name]: "ls", "description": f"List the files ({label})"})])
        if name == "calculate_timestamp":  # Open WebUI has it built in
            return Say(calls=[(name, {"days_ago": secrets.randbelow(10_000)})])
    return Say(f"I was offered no shell tool, so I made no call ({label}).")


async def list_models(request: Request) -> JSONResponse:
    return JSONResponse({"object": "list", "data": [{"id": "gemini-3-pro-preview", "object": "model"}]})


vendor = FakeVendor("extra_content", ids="short", script=list_files)
app = Starlette(routes=[Route("/v1beta/openai/models", list_models), Mount("/", vendor)])
