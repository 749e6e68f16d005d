"""OpenAI's own search and MCP tools: how a request declares them, and how their calls and citations look."""

import re
from collections.abc import Mapping
from typing import Any

from ...wire.values import Object, dump
from ..calls import Declared, ToolCall
from ..fetch import WebFetch
from ..links import Source, citations
from ..mcp import ServerTool
from ..search import WebSearch
from ..tools import Outcome, Tool
from .declarations import FETCH_NAME, SEARCH_NAME, Declaration, Refusal, function_for, request_domains, tool_of_type

IS_SEARCH = re.compile(r"web_search(?:_preview)?(?:_\d{4}_\d\d_\d\d)?").fullmatch


def declared_native(spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
    if spec.get("type") == "mcp":
        return _declared_server(spec, tools)
    if not IS_SEARCH(spec.get("type") or "") or not (search := tool_of_type(tools, WebSearch)):
        return []
    if spec.get("external_web_access") is False:
        return [Declaration(SEARCH_NAME, Declared(search), None)]
    filters = spec.get("filters") or {}
    domains = request_domains(filters.get("allowed_domains"), filters.get("blocked_domains"))
    found = [_native(SEARCH_NAME, search.within(domains))]
    if fetch := tool_of_type(tools, WebFetch):  # here, opening a page is one of a search's actions
        found.append(_native(FETCH_NAME, fetch.within(domains))._replace(is_optional=True))
    return found


def _native(name: str, tool: Tool) -> Declaration:
    function = function_for({"type": "function", "name": name, "strict": False}, tool, "parameters")
    return Declaration(name, Declared(tool, is_native=True), function)


def _declared_server(spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
    """By its label alone. We never contact `server_url`, and never use the client's headers."""
    label = spec.get("server_label")
    served = [tool for tool in tools.values() if isinstance(tool, ServerTool) and label and tool.label == label]
    if not served:
        return []
    if spec.get("require_approval") != "never":
        raise Refusal('This gateway cannot ask for approval of an MCP call: set require_approval to "never".')
    allowed = spec.get("allowed_tools")
    if isinstance(allowed, dict):
        if allowed.get("read_only"):
            raise Refusal("This gateway cannot choose MCP tools by read_only: name them in allowed_tools.")
        allowed = allowed.get("tool_names")
    chosen = [_native(tool.name, tool) for tool in served if allowed is None or tool.own_name in allowed]
    return chosen or [Declaration(served[0].name, Declared(served[0]), None)]


def as_functions(named: Object, declared: Mapping[str, Declared]) -> list[Object]:
    """A tool that `tool_choice` names, as the model knows it."""
    names = []
    if IS_SEARCH(named.get("type") or "") and SEARCH_NAME in declared:
        names = [SEARCH_NAME]
    elif named.get("type") == "mcp":
        served = {name: each.tool for name, each in declared.items() if isinstance(each.tool, ServerTool)}
        label, own_name = named.get("server_label"), named.get("name")
        names = [name for name, tool in served.items() if tool.label == label and own_name in (None, tool.own_name)]
    return [{"type": "function", "name": name} for name in names] or [named]


def begun_item(item_id: str, call: ToolCall, tool: Tool) -> Object:
    arguments = parsed if isinstance(parsed := call.parsed(), dict) else {}
    if isinstance(tool, ServerTool):
        spelled = call.arguments if isinstance(call.arguments, str) else dump(call.arguments).decode()
        named = {"server_label": tool.label, "name": tool.own_name, "arguments": spelled}
        return {"type": "mcp_call", "id": f"mcp_{item_id}", "status": "in_progress", **named}
    kind, key = ("open_page", "url") if isinstance(tool, WebFetch) else ("search", "query")
    action = {"type": kind, key: str(arguments.get(key, "")).encode(errors="replace").decode()}
    return {"type": "web_search_call", "id": item_id, "status": "in_progress", "action": action}


def ended_item(item: Object, outcome: Outcome) -> Object:
    ended = item | {"status": "failed" if outcome.error_code else "completed"}
    if item["type"] == "mcp_call":
        return ended | {"error" if outcome.error_code else "output": outcome.text}
    if item["action"]["type"] == "search":
        ended["action"] = item["action"] | {"sources": [{"type": "url", "url": hit.url} for hit in outcome.value or ()]}
    return ended


def echoed_call(call_id: str, item: Object) -> tuple[ToolCall, Outcome]:
    """What the model did and was given, from what the client was shown."""
    if item["type"] == "mcp_call":
        arguments = ToolCall(call_id, item["name"], item.get("arguments") or "").parsed()
        outcome = Outcome(str(item["error"]), "unavailable") if item.get("error") else Outcome(item.get("output") or "")
        return ToolCall(call_id, re.sub(r"[^\w.-]", "_", item["name"], flags=re.ASCII), arguments), outcome
    action = item.get("action") or {}
    if action.get("type") == "open_page":
        return ToolCall(call_id, FETCH_NAME, {"url": action.get("url") or ""}), Outcome(
            "The page's text is no longer available."
        )
    urls = [source["url"] for source in action.get("sources") or ()]
    outcome = Outcome("\n".join(["The text of these results is no longer available.", *urls]))
    return ToolCall(call_id, SEARCH_NAME, {"query": action.get("query") or ""}), outcome


def annotations(text: Any, sources: Mapping[str, Source]) -> list[Object]:
    return [{"type": "url_citation", **each} for each in citations(text, sources)] if isinstance(text, str) else []


def annotated(value: Object, sources: Mapping[str, Source]) -> Object:
    """A message item, or one of its parts, with a citation for each link to a source."""
    if value.get("type") == "message" and isinstance(value.get("content"), list):
        return value | {"content": [annotated(part, sources) for part in value["content"]]}
    cited = annotations(value.get("text"), sources) if value.get("type") == "output_text" else []
    return value | {"annotations": [*(value.get("annotations") or ()), *cited]} if cited else value
