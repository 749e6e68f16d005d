"""A tool that runs on the server."""

import inspect
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import anyio.to_thread
import msgspec
from anyio.lowlevel import RunVar

from ..wire.values import Object
from .links import Source

NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)
_OTHER_SOURCES_OF_KEYS = ("$ref", "additionalProperties", "allOf", "anyOf", "oneOf", "patternProperties")
_THREADS_PER_TOOL = 64


class ToolError(Exception):
    """A failure whose message the model may read. Of any other exception it is told only the type."""

    is_loggable = False

    def __init__(self, message: str, code: str = "unavailable") -> None:
        super().__init__(message)
        self.code = code
        """For a native tool, the `error_code` that the client is shown."""


@dataclass(frozen=True, slots=True)
class Outcome:
    text: str
    error_code: str = ""
    value: Any = None
    """What the tool returned."""

    @property
    def marked_text(self) -> str:
        """For an API whose results have no error flag."""
        return f"Error: {self.text}" if self.error_code else self.text


class Tool:
    """`run` is async or plain. It gets the input as keyword arguments or, if its one parameter is not
    a property of the schema, as one dict. It returns text, or anything that can be written as JSON.
    """

    def __init__(self, name: str, description: str, input_schema: Object, run: Callable[..., Any]) -> None:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ValueError("name must be 1 to 128 letters, digits, dots, dashes or underscores")
        if not isinstance(description, str):
            raise ValueError(f"description of {name} must be a string")
        if not callable(run):
            raise ValueError(f"run of {name} must be a function")
        if not isinstance(input_schema, dict):
            raise ValueError(f"input_schema of {name} must be a dict")
        self.name, self.description, self.input_schema, self.run = name, description, input_schema, run
        self._validator = self._validator_for(input_schema)
        self._threads: RunVar[anyio.CapacityLimiter] = RunVar(name)  # a limiter belongs to one event loop
        self._takes_dict = _takes_dict(run, input_schema)
        # The model must not reach a parameter of `run` that the schema does not offer.
        is_open = self._takes_dict or any(map(input_schema.get, _OTHER_SOURCES_OF_KEYS))
        self._known = None if is_open else input_schema.get("properties")

    async def call(self, arguments: Any) -> Any:
        if not isinstance(arguments, dict):
            raise ToolError("The input is not a JSON object.", "invalid_tool_input")
        self._check(arguments)
        if self._known is not None:
            arguments = {key: value for key, value in arguments.items() if key in self._known}
        run = partial(self.run, arguments) if self._takes_dict else partial(self.run, **arguments)
        if inspect.iscoroutinefunction(self.run):
            return await run()
        result = await anyio.to_thread.run_sync(run, abandon_on_cancel=True, limiter=self._own_threads())
        return await result if inspect.isawaitable(result) else result

    def sources(self, result: Any) -> list[Source]:
        """The web pages that a result stands for, which an answer can cite."""
        return []

    def describe_result(self, result: Any) -> str:
        return result if isinstance(result, str) else msgspec.json.encode(result, enc_hook=_as_json).decode()

    def _validator_for(self, schema: Object) -> Any:
        import jsonschema  # slow to import, and only a gateway with tools needs it
        import referencing

        validator = jsonschema.validators.validator_for(schema)
        try:
            validator.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ValueError(f"input_schema of {self.name} is not a JSON Schema: {error.message}") from None
        return validator(schema, registry=referencing.Registry())  # which fetches no remote $ref

    def _check(self, arguments: Object) -> None:
        if error := next(self._validator.iter_errors(arguments), None):
            raise ToolError(f"Invalid input at {error.json_path}: {error.message[:500]}", "invalid_tool_input")

    def _own_threads(self) -> anyio.CapacityLimiter:
        """AnyIO's default threads run the app's plain endpoints, which a slow tool would starve."""
        try:
            return self._threads.get()
        except LookupError:
            self._threads.set(anyio.CapacityLimiter(_THREADS_PER_TOOL))
            return self._threads.get()


def by_name(tools: Any) -> dict[str, Tool]:
    listed: list[Any] = list(tools) if isinstance(tools, Iterable) else [None]
    if not all(isinstance(tool, Tool) for tool in listed):
        raise ValueError("tools must be a list of Tool objects, or a function that returns one")
    named = {tool.name: tool for tool in listed}
    if len(named) < len(listed):
        raise ValueError("tools must have different names")
    return named


def _as_json(value: Any) -> Any:
    return value.model_dump(mode="json") if hasattr(value, "model_dump") else str(value)


def _takes_dict(run: Callable[..., Any], schema: Object) -> bool:
    try:
        parameters = list(inspect.signature(run).parameters.values())
    except ValueError:  # some built-in functions have no signature
        return True
    if len(parameters) != 1 or parameters[0].kind in (parameters[0].KEYWORD_ONLY, parameters[0].VAR_KEYWORD):
        return False
    return parameters[0].name not in schema.get("properties", ())
