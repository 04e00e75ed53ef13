"""Registers the commands, and turns their errors into one line on stderr."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kvjax import __version__
from kvjax.cli.generate import generate
from kvjax.cli.plan import plan
from kvjax.cli.replay import replay
from kvjax.errors import KVJaxError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
app.command()(plan)
app.command()(generate)
app.command()(replay)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """The KV-cache memory system of an LLM serving engine, for JAX."""
    if version:
        typer.echo(f"kvjax {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 2 for bad usage, 1 for any other error."""
    try:
        status = app(argv, prog_name="kvjax", standalone_mode=False)
    except typer.TyperException as error:
        return _fail(error.format_message(), error.exit_code)
    except (KVJaxError, OSError, ImportError) as error:
        return _fail(str(error), 1)
    except typer.Abort:
        return _fail("Interrupted.", 130)
    return status if isinstance(status, int) else 0


def _fail(message: str, status: int) -> int:
    print(f"kvjax: error: {' '.join(message.split())}", file=sys.stderr)
    return status
