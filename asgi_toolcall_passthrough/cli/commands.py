"""Arguments of each command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from ..environment import PREFIX
from . import serving
from .purge import purge_store

commands = typer.Typer(
    help="Give LLM vendors back the reasoning state that proxies and clients drop.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _option(name: str, text: str, **more: Any) -> Any:
    return typer.Option(envvar=PREFIX + name, help=text, **more)


Host = Annotated[str, _option("HOST", "The address to listen on.")]
Port = Annotated[int, _option("PORT", "The port to listen on.", min=0, max=65535)]
Workers = Annotated[int, _option("WORKERS", "How many processes serve.", min=1)]
StoreUrl = Annotated[
    str | None, _option("STORE", "memory://, sqlite:///PATH or redis://HOST. Default: SQLite in your state folder.")
]
Search = Annotated[
    str | None, _option("SEARCH", f"Run web search: a SearXNG URL, or brave, tavily or youcom with {PREFIX}SEARCH_KEY.")
]
Observe = Annotated[bool, _option("OBSERVE", "Report what would be repaired, and change nothing.")]
MetricsPort = Annotated[
    int | None, _option("METRICS_PORT", "Serve Prometheus counters on this port.", min=1, max=65535)
]


@contextmanager
def _explained(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None


@commands.command()
def demo() -> None:
    """Show a tool loop failing, then fixed. Needs no key."""
    from .demo import show_demo

    raise typer.Exit(show_demo())


@commands.command()
def run(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="An ASGI app, as uvicorn takes it.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Workers = 1,
    store: StoreUrl = None,
    search: Search = None,
    observe: Observe = False,
    metrics_port: MetricsPort = None,
) -> None:
    """Serve an existing app, wrapped, with no code change."""
    with _explained(ValueError, ImportError, OSError):
        serving.serve(
            serving.users_app, host, port, workers, metrics_port, app=app, store=store, search=search, observe=observe
        )


@commands.command()
def relay(
    upstream: Annotated[str, _option("UPSTREAM", "The vendor's URL. Each request's path is appended to it.")],
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Workers = 1,
    store: StoreUrl = None,
    search: Search = None,
    observe: Observe = False,
    metrics_port: MetricsPort = None,
    timeout: Annotated[float, _option("TIMEOUT", "Seconds that the vendor may stay silent.", min=0.001)] = 600,
) -> None:
    """Stand between a vendor and any gateway or client."""
    settings = {"upstream": upstream, "timeout": timeout, "store": store, "search": search, "observe": observe}
    with _explained(ValueError, ImportError, OSError):
        serving.serve(serving.relay_app, host, port, workers, metrics_port, **settings)


@commands.command()
def doctor(
    url: Annotated[str, typer.Option(help="The proxy's root URL.")],
    model: Annotated[str, typer.Option(help="The proxy's model that points at the fake vendor.")],
    vendor_port: Annotated[int, typer.Option(help="The loopback port for the fake vendor.", min=1, max=65535)],
    api_key: Annotated[str, _option("API_KEY", "The proxy's own key, if it wants one.", show_default=False)] = "doctor",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Find out which hop of a proxy loses which field.

    Point one model of the proxy at http://127.0.0.1:VENDOR_PORT/v1 first. No vendor key is needed.
    Exits with 0 if nothing is lost, 1 if something is, and 2 if the check could not run.
    """
    from .doctor_report import show_diagnosis

    raise typer.Exit(show_diagnosis(url, model, vendor_port, api_key, as_json=as_json))


@commands.command()
def purge(store: StoreUrl = None) -> None:
    """Empty the store."""
    with _explained(ValueError, ImportError):
        typer.echo(purge_store(store))
