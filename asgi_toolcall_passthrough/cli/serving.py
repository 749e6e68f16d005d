"""Run a wrapped app under uvicorn. Workers are new processes, so settings reach them through the environment."""

import logging
import os
import signal
import sys
import tempfile
from contextlib import ExitStack
from typing import Any

import uvicorn
from uvicorn.importer import ImportFromStringError, import_from_string

from ..asgi import App
from ..environment import PREFIX, setting, wrap_from_environment
from ..events import logger
from .relay import Relay


def _cut_queries(record: logging.LogRecord) -> bool:
    """uvicorn logs a WebSocket's URL even with its access log off."""
    if "WebSocket" in str(record.msg) and isinstance(record.args, tuple):
        record.args = tuple(each.partition("?")[0] if isinstance(each, str) else each for each in record.args)
    return True


def _wrapped(app: App) -> App:
    if not logger.handlers:  # only our logger: httpx logs URLs, which can hold a key
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)-9s toolcall-passthrough: %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False
    level = setting("LOG_LEVEL").upper() or "INFO"
    if level not in logging.getLevelNamesMapping():
        raise ValueError(f"{PREFIX}LOG_LEVEL: write debug, info, warning or error")
    logger.setLevel(level)
    logging.getLogger("uvicorn.error").addFilter(_cut_queries)
    return wrap_from_environment(app)


def relay_app() -> App:
    return _wrapped(Relay(setting("UPSTREAM"), float(setting("TIMEOUT")), setting("TENANT_HEADER")))


def users_app() -> App:
    sys.path.insert(0, os.getcwd())
    try:
        return _wrapped(import_from_string(setting("APP")))
    except ImportFromStringError as error:
        raise ValueError(str(error)) from None


def serve(factory: Any, host: str, port: int, workers: int, metrics_port: int | None, **settings: object) -> None:
    """Raises ValueError, ImportError or OSError for a bad setting, before any worker starts."""
    os.environ.update({PREFIX + name.upper(): str(value) for name, value in settings.items() if value is not None})
    with ExitStack() as stack:
        if metrics_port:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again, and the folder must go
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
            os.environ[PREFIX + "METRICS"] = "true"
        app = factory()
        if workers > 1 and setting("STORE").lower().startswith("memory:"):
            raise ValueError("store: workers cannot share memory://. Leave --store out, or give a Redis URL.")
        if metrics_port:
            _serve_metrics(host, metrics_port)
        is_relay = factory is relay_app
        uvicorn.run(
            f"{__name__}:{factory.__name__}" if workers > 1 else app,
            factory=workers > 1,
            host=host,
            port=port,
            workers=workers,
            access_log=False,  # it would show a `?key=`
            server_header=not is_relay,
            date_header=not is_relay,
            lifespan="off" if is_relay else "auto",
        )


def _serve_metrics(host: str, port: int) -> None:
    from prometheus_client import CollectorRegistry, multiprocess, start_http_server

    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    start_http_server(port, host, registry)
