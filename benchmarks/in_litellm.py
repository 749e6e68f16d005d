"""Runs in LiteLLM's environment: its real app, called bare and wrapped in turn in one process."""

import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import anyio
import httpx

from asgi_toolcall_passthrough import ToolCallPassthroughMiddleware

from .processes import take_step
from .traffic import WIRES


async def main(folder: str, key: str) -> None:
    from litellm.proxy.proxy_server import app

    wire, samples = WIRES["chat"], [[], []]
    apps = [app, ToolCallPassthroughMiddleware(app, store=f"sqlite:///{folder}/records.db")]
    headers = {"authorization": f"Bearer {key}", "content-type": "application/json"}
    clients = [
        httpx.AsyncClient(transport=httpx.ASGITransport(each), base_url="http://x", headers=headers) for each in apps
    ]
    async with app.router.lifespan_context(app):
        for _ in range(5):
            entries = [wire.ask(secrets.token_hex(100))]
            for step in range(121):
                body, replies = wire.request(entries), {}
                for which in ((0, 1), (1, 0))[step % 2] if step >= 80 else (1,):
                    start = time.process_time_ns()
                    replies[which] = await clients[which].post(wire.path, content=body)
                    await anyio.sleep(0.03 if step >= 79 else 0)  # LiteLLM logs in the background
                    samples[which] += [time.process_time_ns() - start] * (step >= 80)
                assert not step or f"restored={step}" in replies[1].headers["x-toolcall-passthrough"]
                take_step(entries, replies[1].json())
    print(json.dumps([median(w - b for b, w in zip(*samples, strict=True)), median(samples[0])]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        deployment = {
            "model": "openai/gemini-3-pro",
            "api_base": f"http://127.0.0.1:{sys.argv[1]}/v1",
            "api_key": "fake",
        }
        config, key = Path(folder, "config.yaml"), f"sk-{secrets.token_hex(16)}"
        config.write_text(json.dumps({"model_list": [{"model_name": "model-1", "litellm_params": deployment}]}))
        offline = ("OFFLINE_MODE", "TELEMETRY_DISABLED", "DISABLE_LATEST_RELEASE_CHECK", "LOCAL_MODEL_COST_MAP")
        os.environ |= {f"LITELLM_{name}": "True" for name in offline}
        os.environ |= {"CONFIG_FILE_PATH": str(config), "LITELLM_MASTER_KEY": key, "LITELLM_MODE": "PRODUCTION"}
        anyio.run(main, folder, key)
