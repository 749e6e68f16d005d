"""Run a wrapped app under uvicorn.

Workers are new processes. Each calls `relay_app` or `users_app` with no argument, and reads the settings for itself.
"""

import gc
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import uvicorn
from uvicorn.importer import ImportFromStringError, import_from_string

from ..asgi import App
from ..settings import Settings, start_log, wrap
from ..tenants import tenant_rule
from .relay import Relay
from .relay.protocol import RelayProtocol
from .relay.routes import RelayRoutes

_server_log = logging.getLogger("uvicorn.error")
RELAY_SERVER: dict[str, Any] = {
    "loop": "auto",  # uvloop, on the systems that have it
    "http": RelayProtocol,
    "ws": "none",  # an upgrade is then a plain request, whatever is installed
    "lifespan": "on",
    "proxy_headers": False,  # nothing here asks for the client's address
    "server_header": False,
    "date_header": False,
}


def relay_app(settings: Settings | None = None) -> App:
    settings = settings or Settings()
    start_log(settings)
    _server_log.addFilter(_is_not_about_an_upgrade)
    upstream, timeout = settings.require("upstream", "--upstream"), settings.get("timeout", 600)
    tenant = settings.get("tenant", "credential")
    with settings.naming_sources():
        relay = Relay(upstream, timeout, tenant_rule(tenant).header)
    app = RelayRoutes(wrap(relay, settings))
    gc.freeze()  # or each full collection goes over all that was imported, while every stream waits
    return app


def users_app(settings: Settings | None = None) -> App:
    settings = settings or Settings()
    name = settings.require("app", "MODULE:APP")
    sys.path.insert(0, os.getcwd())
    try:
        app = import_from_string(name)
    except ImportFromStringError as error:
        with settings.naming_sources():
            raise ValueError(f"app: {error}") from None
    start_log(settings)  # after the import, so that an app can give our logger a handler of its own
    _server_log.addFilter(_cut_queries)
    return wrap(app, settings)


def serve(factory: Callable[[Settings], App], settings: Settings) -> None:
    """Raises ValueError, ImportError or OSError for a bad setting, before any worker starts."""
    host, port = settings.get("host", "127.0.0.1"), settings.get("port", 8000)
    workers, metrics_port = settings.get("workers", 1), settings.get("metrics_port")
    if workers > 1 and settings.get("store", "").lower().startswith("memory:"):
        with settings.naming_sources():
            raise ValueError("store: workers cannot share memory://. Leave the store out, or give a Redis URL.")
    with ExitStack() as stack:
        if metrics_port:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again, and the folder must go
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
            settings.set_flag("metrics", True)
        os.environ.update(settings.flags_as_variables())
        app = factory(settings)
        if metrics_port:
            _serve_metrics(host, metrics_port)
        uvicorn.run(
            f"{__name__}:{factory.__name__}" if workers > 1 else app,
            factory=workers > 1,
            host=host,
            port=port,
            workers=workers,
            access_log=False,  # it would show a `?key=`
            **(RELAY_SERVER if factory is relay_app else _users_server()),
        )


def _users_server() -> dict[str, Any]:
    """Left to itself, uvicorn would take the uvloop and httptools that came with the relay. Some apps fail on those."""
    return {"loop": os.environ.get("UVICORN_LOOP") or "asyncio", "http": os.environ.get("UVICORN_HTTP") or "h11"}


def _serve_metrics(host: str, port: int) -> None:
    from prometheus_client import CollectorRegistry, multiprocess, start_http_server

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    start_http_server(port, host, registry)


def _is_not_about_an_upgrade(record: logging.LogRecord) -> bool:
    """On each one, uvicorn advises installing a WebSocket library, which the relay would not use."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


def _cut_queries(record: logging.LogRecord) -> bool:
    """uvicorn logs a WebSocket's URL even with its access log off."""
    if "WebSocket" in str(record.msg) and isinstance(record.args, tuple):
        record.args = tuple(each.partition("?")[0] if isinstance(each, str) else each for each in record.args)
    return True
