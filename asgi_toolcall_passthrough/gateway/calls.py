"""Run one round's calls."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio
import anyio.lowlevel

from ..events import EventKind, describe
from ..wire.values import dump
from .tools import Outcome, Tool, ToolError

_CUT = "\n[The result was cut here: it is too long.]"
_MAX_CALLS = 64
_NO_USES_LEFT = Outcome("The limit on uses of this tool is reached. Answer with what you have.", "max_uses_exceeded")
_TOO_MANY = Outcome(f"The call was not made: at most {_MAX_CALLS} calls run in one turn.", "too_many_requests")
_NO_ROOM = Outcome("The call was made, but its result is left out: this turn's results are too long.", "unavailable")


@dataclass(frozen=True, slots=True)
class Limits:
    max_rounds: int
    max_parallel_tools: int
    tool_timeout: float
    max_result_bytes: int
    max_body_bytes: int
    ping_interval: float


@dataclass(slots=True)
class Declared:
    """A gateway tool, as one request declared it."""

    tool: Tool
    is_native: bool = False
    """Declared as one of the vendor's own tools, whose calls and results the client is shown."""
    uses_left: float = float("inf")


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: Any
    """JSON text, or a parsed value."""

    def parsed(self) -> Any:
        """Plain Python values, or None if the model wrote no JSON."""
        try:
            return json.loads((self.arguments or "{}") if isinstance(self.arguments, str) else dump(self.arguments))
        except (ValueError, RecursionError):
            return None


async def run_calls(
    calls: Sequence[ToolCall], declared: Mapping[str, Declared], limits: Limits, report: Callable[..., None]
) -> list[Outcome]:
    """An outcome for every call, since vendors refuse a call with no result."""
    outcomes = [_NO_USES_LEFT if position < _MAX_CALLS else _TOO_MANY for position in range(len(calls))]
    if len(calls) > _MAX_CALLS:
        report(EventKind.TOOL_FAILED, detail=f"a round has more than {_MAX_CALLS} calls")
    slots = anyio.Semaphore(limits.max_parallel_tools)

    async def run(position: int, tool: Tool) -> None:
        async with slots:
            outcomes[position], problem = await _run(tool, calls[position], limits)
        report(EventKind.TOOL_FAILED if problem else EventKind.TOOL_CALL, detail=f"{tool.name} {problem}".strip())

    async with anyio.create_task_group() as tasks:
        for position, call in enumerate(calls[:_MAX_CALLS]):
            if (each := declared[call.name]).uses_left >= 1:
                each.uses_left -= 1
                tasks.start_soon(run, position, each.tool)

    room = limits.max_body_bytes
    for position, outcome in enumerate(outcomes):  # in the calls' order, so that timing does not choose what is kept
        if outcome is _NO_USES_LEFT or outcome is _TOO_MANY:
            continue
        if (size := len(outcome.text.encode())) <= room:
            room -= size
        else:
            outcomes[position] = _NO_ROOM
    if _NO_ROOM in outcomes:
        report(EventKind.TOOL_FAILED, detail="a round's results are over max_body_bytes")
    return outcomes


async def _run(tool: Tool, call: ToolCall, limits: Limits) -> tuple[Outcome, str]:
    """The outcome, and for a failure its cause in words that can be logged."""
    limit = min(limits.max_result_bytes, limits.max_body_bytes)
    with anyio.move_on_after(limits.tool_timeout):
        try:
            value = await tool.call(call.parsed())
            return Outcome(_capped(tool.describe_result(value), limit), value=value), ""
        except ToolError as error:
            cause = str(error) if error.is_loggable else error.code
            return Outcome(_capped(str(error), limit) or "The tool failed.", error.code), cause
        except (Exception, anyio.get_cancelled_exc_class()) as error:
            await anyio.lowlevel.checkpoint_if_cancelled()  # any other cancellation is the tool's own failure
            return Outcome(f"The tool failed ({type(error).__name__}).", "unavailable"), describe(error)
    cause = f"timed out after {limits.tool_timeout:g} s"
    return Outcome(f"The tool {cause}.", "unavailable"), cause


def _capped(text: str, limit: int) -> str:
    encoded = text[: limit + 1].encode(errors="replace")
    if len(encoded) <= limit:
        return encoded.decode()
    return (encoded[: max(0, limit - len(_CUT))].decode(errors="ignore") + _CUT)[:limit]
