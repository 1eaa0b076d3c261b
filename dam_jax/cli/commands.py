"""The tree of commands. Each command imports what it needs when it runs, so that `dam --help` does not load JAX."""

import os
import sys
from typing import Annotated

import typer

from dam_jax.cli import attribution, clients, data, kyc, scoring, style, tools
from dam_jax.errors import Diverged, InputError

app = typer.Typer(
    help="Exact, fast meta-gradients; data attribution; few-shot style transfer; and per-client adaptation (KYC).",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
style.app.add_typer(scoring.app)
app.add_typer(style.app, name="style")
kyc.app.add_typer(clients.app, name="clients")
app.add_typer(kyc.app, name="kyc")
app.add_typer(data.app, name="data")
app.command()(attribution.attribute)
app.command()(attribution.select)
app.command()(tools.demo)
app.command()(tools.bench)
app.command()(tools.export)
app.command()(tools.report)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib import metadata

        print("dam", metadata.version("dam-jax"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


def run(arguments: list[str]) -> int:
    try:
        return app(arguments or ["--help"], prog_name="dam", standalone_mode=False) or 0
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except typer.Abort:
        return 130
    except Diverged as error:
        return _fail(str(error), 1)
    except InputError as error:
        return _fail(str(error), 2)
    except OSError as error:
        return _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error), 2)
    except typer.TyperException as error:
        return _fail(error.format_message(), 2)


def _fail(message: str, status: int) -> int:
    print("dam:", " ".join(message.split()), file=sys.stderr)
    return status
