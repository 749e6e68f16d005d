"""LiteLLM, wrapped in a module of your own, for options that are not text, such as your own tools.

CONFIG_FILE_PATH=config.yaml uvicorn examples.litellm_wrapper:app --workers 2
"""

from litellm.proxy.proxy_server import app as litellm_app

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware

app = ToolCallPassthroughMiddleware(litellm_app)
