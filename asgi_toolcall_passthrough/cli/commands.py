"""Arguments of each command."""

import typer

commands = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@commands.callback()
def _overview() -> None:
    """Give LLM vendors back the reasoning state that proxies and clients drop."""


@commands.command()
def demo() -> None:
    """Run a tool loop through a lossy proxy, bare and then wrapped. Needs no key."""
    from .demo import show_demo

    raise typer.Exit(show_demo())
