"""Mount in the stock `litellm` command: LITELLM_WORKER_STARTUP_HOOKS=asgi_toolcall_passthrough.litellm:mount"""

from .middleware import ToolCallPassthroughMiddleware
from .settings import Settings, start_log, wrap


def mount() -> None:
    from litellm.proxy.proxy_server import app

    # Hooks run during start-up, when `add_middleware` is already refused.
    stack = app.middleware_stack or app.build_middleware_stack()
    if not isinstance(stack, ToolCallPassthroughMiddleware):
        settings = Settings()
        start_log(settings)
        app.middleware_stack = wrap(stack, settings)
