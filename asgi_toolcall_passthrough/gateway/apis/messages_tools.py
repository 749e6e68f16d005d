"""Anthropic's own search and fetch: how a request declares them, and how their results look."""

import base64
import re
from collections.abc import Mapping
from typing import Any

from ...wire.values import UNREADABLE, Object, dump, parse
from ..calls import Declared
from ..fetch import Page, WebFetch, describe_page
from ..search import Hit, WebSearch, describe_hits
from ..tools import Outcome, Tool
from .declarations import FETCH_NAME, SEARCH_NAME, Declaration, Refusal, function_for, request_domains, tool_of_type

_NATIVE = re.compile(rf"({SEARCH_NAME}|{FETCH_NAME})_\d{{8}}").fullmatch
_CHARACTERS_PER_TOKEN = 4


def declared_native(spec: Object, tools: Mapping[str, Tool]) -> list[Declaration]:
    kind = found[1] if (found := _NATIVE(spec["type"])) else ""
    search = tool_of_type(tools, WebSearch) if kind == SEARCH_NAME else None
    fetch = tool_of_type(tools, WebFetch) if kind == FETCH_NAME else None
    if not (search or fetch):
        return []
    if "direct" not in (spec.get("allowed_callers") or ["direct"]):
        raise Refusal(f'This gateway runs {kind} only directly: add "direct" to allowed_callers.')
    if spec.get("allowed_domains") and spec.get("blocked_domains"):
        raise Refusal("Give allowed_domains or blocked_domains, not both.")
    if spec.get("url_sources"):  # ignoring it would fetch more than the client allows
        raise Refusal("This gateway does not support url_sources.")
    uses, tokens = _count(spec, "max_uses"), _count(spec, "max_content_tokens") or 0
    domains = request_domains(spec.get("allowed_domains"), spec.get("blocked_domains"))
    tool: Any = search.within(domains) if search else fetch and fetch.within(domains, tokens * _CHARACTERS_PER_TOKEN)
    function = {"name": spec.get("name") or kind} | {key: spec[key] for key in ("cache_control",) if key in spec}
    declared = Declared(tool, is_native=True, uses_left=float("inf") if uses is None else uses)
    return [Declaration(function["name"], declared, function_for(function, tool, "input_schema"))]


def _count(spec: Object, key: str) -> int | None:
    value = spec.get(key)
    if value is not None and (type(value) is not int or value < 0):
        raise Refusal(f"{key} must be a whole number.")
    return value


def native_name(tool: Tool) -> str:
    return FETCH_NAME if isinstance(tool, WebFetch) else SEARCH_NAME


def shown_content(name: str, outcome: Outcome) -> Any:
    """The `content` of a result block."""
    if outcome.error_code:
        return {"type": f"{name}_tool_result_error", "error_code": outcome.error_code}
    return _shown_page(outcome.value) if name == FETCH_NAME else [_shown_hit(hit) for hit in outcome.value]


def echoed_outcome(content: Any) -> Outcome:
    """What the model was given, from what the client was shown."""
    if isinstance(content, list):
        return Outcome(describe_hits(map(_echoed_hit, content)))
    if document := content.get("content"):
        return Outcome(describe_page(Page(content["url"], document.get("title") or "", document["source"]["data"])))
    return Outcome(f"The call failed: {content.get('error_code')}.", "unavailable")


def _shown_page(page: Page) -> Object:
    source = {"type": "text", "media_type": "text/plain", "data": page.text}
    document = {"type": "document", "title": page.title or None, "source": source}
    return {"type": "web_fetch_result", "url": page.url, "retrieved_at": page.retrieved_at, "content": document}


def _shown_hit(hit: Hit) -> Object:
    # Not secret, only opaque: with it a later turn can be translated back even when its record is gone.
    content = base64.b64encode(dump(hit.snippet)).decode()
    return {
        "type": "web_search_result",
        "title": hit.title,
        "url": hit.url,
        "page_age": hit.age,
        "encrypted_content": content,
    }


def _echoed_hit(result: Object) -> Hit:
    try:
        snippet = str(parse(base64.b64decode(result["encrypted_content"])))
    except UNREADABLE:
        snippet = ""
    return Hit(result.get("title") or "", result.get("url") or "", snippet, result.get("page_age"))
