"""The log and the middleware, as the settings describe them."""

import logging

from ..asgi import App
from ..events import logger
from ..middleware import ToolCallPassthroughMiddleware
from .keys import MIDDLEWARE
from .merged import Settings
from .tools import make_tools
from .variables import warn_of_unknown_variables


def start_log(settings: Settings) -> None:
    """Call it before `wrap`, since the middleware logs as it starts."""
    if not logger.handlers:  # only our logger: httpx logs URLs, which can hold a key
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)-9s toolcall-passthrough: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    logger.setLevel(settings.get("log_level", logger.level or logging.INFO))
    warn_of_unknown_variables()


def wrap(app: App, settings: Settings) -> ToolCallPassthroughMiddleware:
    options = {key: value for key in MIDDLEWARE if (value := settings.get(key)) is not None}
    if settings.get("metrics"):
        from ..prometheus import count_event

        options["on_event"] = count_event
    tools = make_tools(settings)
    with settings.naming_sources():
        return ToolCallPassthroughMiddleware(app, tools=tools, **options)
