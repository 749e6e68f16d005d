"""The doctor's table, and what to do about it."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict

import anyio
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ..testing import serve
from .doctor import WAYS, CannotCheck, Doctor, Finding, Result
from .doctor_vendor import DoctorsVendor
from .relay import http_url

# The cell, its colour, and its meaning.
_LOOKS = {
    Result.KEPT: ("kept", "green", "the vendor got its exact value back"),
    Result.LOST_TO_CLIENT: ("lost>client", "red", "lost on the way to the client: the reply did not hold it"),
    Result.LOST_TO_VENDOR: ("lost>vendor", "red", "lost on the way to the vendor: the client was given it"),
    Result.ALTERED: ("altered", "red", "the vendor got another value"),
    Result.DUMMY: ("dummy", "yellow", "replaced by a dummy: no error, but the reasoning is gone"),
    Result.NOT_SERVED: ("not served", "dim", "the proxy does not serve this, which is no loss"),
    Result.FAILED: ("failed", "yellow", "the loop broke off for another reason, so it proves nothing"),
}
_FIXES = """
  Python proxy  app = ToolCallPassthroughMiddleware(app)
  LiteLLM       LITELLM_WORKER_STARTUP_HOOKS=\\
                  asgi_toolcall_passthrough.litellm:mount litellm ...
  Any other     toolcall-passthrough relay --upstream VENDOR_URL --port 8001
                and point the proxy at the relay"""


def show_diagnosis(url: str, model: str, vendor_port: int, api_key: str, *, as_json: bool) -> int:
    out, err = Console(highlight=False, markup=False), Console(stderr=True, highlight=False, markup=False)
    try:
        findings, our_header = _examine(url, model, vendor_port, api_key, err)
    except CannotCheck as problem:
        err.print(f"Error: {problem}")
        if as_json:
            print(json.dumps({"error": str(problem)}))
        return 2
    losses, advice = sum(each.result.is_loss for each in findings), list(_advise(findings, our_header))
    if as_json:
        print(json.dumps({"losses": losses, "advice": advice, "results": list(map(asdict, findings))}, indent=2))
    else:
        out.print(_table(findings))
        for result, (cell, colour, meaning) in _LOOKS.items():
            if any(each.result is result for each in findings):
                out.print(Text.assemble((f"{cell:13}", colour), meaning))
        out.print("", *advice, sep="\n")
    return 1 if losses else 2 if any(each.result is Result.FAILED for each in findings) else 0


def _examine(url: str, model: str, port: int, api_key: str, err: Console) -> tuple[list[Finding], str | None]:
    try:
        root = http_url(
            "--url", re.sub(r"(/v1(/chat/completions|/messages|/responses)?)?/*$", "", url.strip(), count=1)
        )
    except ValueError as error:
        raise CannotCheck(error) from None
    if not re.fullmatch(r"[!-~]+", api_key.strip()):
        raise CannotCheck("--api-key must be a key, without spaces")
    vendor = DoctorsVendor()
    with ExitStack() as stack:
        try:
            vendor_url = stack.enter_context(serve(vendor, port))
        except OSError as error:
            raise CannotCheck(f"Cannot start the fake vendor on port {port}: {error.strerror}") from None
        err.print(f"The fake vendor is at {vendor_url}/v1. Running tool loops...")
        status = stack.enter_context(err.status(""))
        doctor = Doctor(vendor, vendor_url, model, status.update)
        return anyio.run(doctor.examine, root, api_key.strip()), doctor.our_header


def _table(findings: list[Finding]) -> Table:
    table = Table("\nField", "Client\nAPI", box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    for streamed, habit in WAYS:
        table.add_column(f"{'Streamed' if streamed else 'Buffered'}\n{habit}", min_width=11)
    rows = [findings[at : at + len(WAYS)] for at in range(0, len(findings), len(WAYS))]
    named = [(next((each.field for each in row if each.field), ""), row) for row in rows]
    for name, row in sorted(named, key=lambda pair: (not pair[0], pair[0])):
        table.add_row(name or "-", row[0].api, *(Text(*_LOOKS[each.result][:2]) for each in row))
    table.add_row()
    return table


def _advise(findings: list[Finding], our_header: str | None) -> Iterator[str]:
    lost = [each for each in findings if each.result.is_loss]
    tried = lost + [each for each in findings if each.result is Result.KEPT]
    odd = {(each.api, each.result): each.detail for each in findings if each.detail}
    for api, detail in dict.fromkeys((api, detail) for (api, _), detail in odd.items()):
        if not detail.startswith(("HTTP 404", "HTTP 405")):
            yield f"Note: on the {api} API the proxy gave {detail}"
    if failed := sum(each.result is Result.FAILED for each in findings):
        yield f"{failed} loops failed, so the check is incomplete. Fix that and run it again."
    if not lost:
        yield f"The vendor got its exact value back in all {len(tried)} loops that ran."
        return
    yield f"{len(lost)} of {len(tried)} loops lose a field."
    if any(each.client == "echoes" for each in lost):
        yield "Even a client that echoes all it gets loses it, so the proxy is the cause."
    else:
        yield "The proxy passes it on, but does not make up for a client that drops it."
    if our_header and our_header.startswith("observe"):
        yield "The middleware is in place, but only observes. Turn observe off."
    elif our_header:
        yield (
            "The middleware is in place. Check any note above, that all workers share one store, and that"
            " it logs no upstream_not_seen or store_fault (docs/troubleshooting.md)."
        )
    else:
        yield f"To fix it, add the middleware and run the doctor again:{_FIXES}"
