"""Whose tool an entry of `tools` is, in any API."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from ...wire.values import Object, dump
from ..calls import Declared
from ..search import Domains
from ..tools import Tool

T = TypeVar("T")
SEARCH_NAME, FETCH_NAME = "web_search", "web_fetch"
_HIDES_PROPERTIES = frozenset({"$ref", "allOf", "anyOf", "oneOf", "patternProperties"})


class Declaration(NamedTuple):
    name: str
    """For the model."""
    terms: Declared
    spec: Object | None
    """The entry of `tools` to send. None if the client has switched the tool off."""
    is_optional: bool = False
    """The client did not name it, so it gives way to another tool of that name."""


class Refusal(Exception):
    """The request asks for something that the loop cannot do. The client gets a 400 with this message."""


def declared_function(spec: Object, tools: Mapping[str, Tool], schema_key: str) -> list[Declaration]:
    """Empty for a function of the client's. A name alone does not tell: many agents have their own `read_file`."""
    tool = tools.get(spec.get("name") or "")
    if tool is None or not _means(tool, spec.get("description"), spec.get(schema_key)):
        return []
    return [Declaration(tool.name, Declared(tool), function_for(spec, tool, schema_key))]


def _means(tool: Tool, description: Any, schema: Any) -> bool:
    if schema in (None, {}):
        return True
    # As plain values, so that the spelling of a number does not count.
    theirs, ours = json.loads(dump([schema, tool.input_schema]))
    if (description or "", theirs) == (tool.description, ours):
        return True
    if tool.name != SEARCH_NAME or not isinstance(theirs, dict) or not _HIDES_PROPERTIES.isdisjoint(theirs):
        return False
    return set(theirs.get("properties") or ()) <= set(ours.get("properties", ()))


def function_for(spec: Object, tool: Tool, schema_key: str) -> Object:
    """The client's declaration, with the tool's own description and schema where it gave none."""
    schema = spec.get(schema_key)
    has_schema = isinstance(schema, dict) and schema.get("properties")
    description = spec.get("description") or tool.description
    return spec | {"description": description, schema_key: schema if has_schema else tool.input_schema}


def tool_of_type(tools: Mapping[str, Tool], kind: type[T]) -> T | None:
    return next((tool for tool in tools.values() if isinstance(tool, kind)), None)


def request_domains(allowed: Any, blocked: Any) -> Domains:
    try:
        return Domains.of(allowed, blocked)
    except ValueError as error:
        raise Refusal(f"{error}.") from None
