"""Arguments of each command."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from ..settings import PREFIX, Settings, start_log
from . import serving
from .purge import purge_store

commands = typer.Typer(
    help="Give LLM vendors back the reasoning state that proxies and clients drop.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text)


# A flag's name is a key of `Settings`, which gets it from `context.params`, checks it and knows its default.
Config = Annotated[str | None, _flag("FILE", "A TOML file of settings.")]
Host = Annotated[str | None, _flag("ADDRESS", "The address to listen on. Default: 127.0.0.1.")]
Port = Annotated[str | None, _flag("NUMBER", "The port to listen on. Default: 8000.")]
Workers = Annotated[str | None, _flag("NUMBER", "How many processes serve. Default: 1.")]
StoreUrl = Annotated[
    str | None, _flag("URL", "memory://, sqlite:///PATH or redis://HOST. Default: SQLite in your state folder.")
]
Tenant = Annotated[
    str | None, _flag("RULE", "Who shares records: credential (the default), header:NAME, jwt[:HEADER] or fixed:NAME.")
]
Search = Annotated[
    str | None, _flag("BACKEND", f"Run web search: a SearXNG URL, or brave, tavily or youcom with {PREFIX}SEARCH_KEY.")
]
Observe = Annotated[bool | None, typer.Option(help="Report what would be repaired, and change nothing.")]
MetricsPort = Annotated[str | None, _flag("NUMBER", "Serve Prometheus counters on this port.")]
LogLevel = Annotated[str | None, _flag("LEVEL", "debug, info (the default), warning or error.")]
_SOURCES = f"Each flag is also a variable, such as {PREFIX}STORE. Flags override variables, which override the file."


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


@commands.command(epilog=_SOURCES)
def run(
    context: typer.Context,
    app: Annotated[str | None, typer.Argument(metavar="MODULE:APP", help="An ASGI app, as uvicorn takes it.")] = None,
    config: Config = None,
    host: Host = None,
    port: Port = None,
    workers: Workers = None,
    store: StoreUrl = None,
    tenant: Tenant = None,
    search: Search = None,
    observe: Observe = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
) -> None:
    """Serve an existing app, wrapped, with no code change."""
    with _explained(ValueError, ImportError, OSError):
        serving.serve(serving.users_app, Settings(context.params))


@commands.command(epilog=_SOURCES)
def relay(
    context: typer.Context,
    upstream: Annotated[str | None, _flag("URL", "The vendor's URL. Each request's path is appended to it.")] = None,
    config: Config = None,
    host: Host = None,
    port: Port = None,
    workers: Workers = None,
    store: StoreUrl = None,
    tenant: Tenant = None,
    search: Search = None,
    observe: Observe = None,
    metrics_port: MetricsPort = None,
    log_level: LogLevel = None,
    timeout: Annotated[str | None, _flag("SECONDS", "How long the vendor may stay silent. Default: 600.")] = None,
) -> None:
    """Stand between a vendor and any gateway or client."""
    with _explained(ValueError, ImportError, OSError):
        serving.serve(serving.relay_app, Settings(context.params))


@commands.command()
def doctor(
    url: Annotated[str, typer.Option(help="The proxy's root URL.")],
    model: Annotated[str, typer.Option(help="The proxy's model that points at the fake vendor.")],
    vendor_port: Annotated[int, typer.Option(help="The loopback port for the fake vendor.", min=1, max=65535)],
    api_key: Annotated[
        str, typer.Option(envvar=PREFIX + "API_KEY", help="The proxy's own key, if it wants one.", show_default=False)
    ] = "doctor",
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of a table.")] = False,
) -> None:
    """Find out which hop of a proxy loses which field.

    Point one model of the proxy at http://127.0.0.1:VENDOR_PORT/v1 first. No vendor key is needed.
    Exits with 0 if nothing is lost, 1 if something is, and 2 if the check could not run.
    """
    from .doctor_report import show_diagnosis

    raise typer.Exit(show_diagnosis(url, model, vendor_port, api_key, as_json=as_json))


@commands.command(epilog=_SOURCES)
def purge(context: typer.Context, config: Config = None, store: StoreUrl = None) -> None:
    """Empty the store."""
    with _explained(ValueError, ImportError):
        settings = Settings(context.params)
        start_log(settings)
        url = settings.get("store")
        with settings.naming_sources():
            typer.echo(purge_store(url))
