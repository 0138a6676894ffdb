"""The `stretto` command: lists the subcommands, and turns Stretto's errors into messages."""

import functools
import sys
from collections.abc import Callable, Sequence

import typer

from stretto.cli.demo import demo
from stretto.cli.export import export
from stretto.cli.finetune import finetune
from stretto.cli.inspect import inspect
from stretto.cli.report.command import report
from stretto.cli.run_file.commands import check, diagnose, train, tune
from stretto.cli.run_file.problems import arose_in_users_code
from stretto.cli.tokenize import tokenize
from stretto.errors import StrettoError
from stretto.redaction import redact_cause

_COMMANDS = (train, finetune, check, tune, diagnose, inspect, export, report, tokenize, demo)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command line, and exit. A StrettoError becomes a message on stderr and status 2."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_stretto)
    for command in _COMMANDS:
        app.command()(_with_end_of_file_errors(command))
    try:
        app(args=arguments, prog_name="stretto")
    except Exception as error:
        if not isinstance(error, StrettoError) or arose_in_users_code(error):
            if (redacted := redact_cause(error)) is not error:
                raise redacted from None
            raise
        typer.echo(f"Error: {error}", err=True)
        sys.last_value = error  # As after any uncaught error. With it, the exit doesn't wait for other processes.
        sys.exit(2)


def _with_end_of_file_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Keeps an EOFError visible, such as one from a truncated data file. typer would take it for Ctrl-D."""

    @functools.wraps(command)
    def run(**arguments: object) -> None:
        try:
            command(**arguments)
        except EOFError as error:
            raise RuntimeError("The command was ended by the EOFError above.") from error

    return run


def _stretto() -> None:
    """Train, fine-tune, inspect and export PyTorch models.

    A run file is a YAML file whose keys are the Trainer's arguments. Run `stretto COMMAND --help` for the options of a
    command.
    """
