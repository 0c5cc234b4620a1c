"""The `vabs` command: its subcommands, and the conversion of errors to exit statuses."""

import io
import sys
from collections.abc import Callable

import typer
from typer.core import TyperGroup

from vabs_fast.cli.commands import data, train
from vabs_fast.cli.commands.ask import ask
from vabs_fast.cli.commands.batch import answer_batch
from vabs_fast.cli.commands.bench import run_benchmark
from vabs_fast.cli.commands.calibrate import calibrate
from vabs_fast.cli.commands.doctor import check_installation
from vabs_fast.cli.commands.evaluate import evaluate
from vabs_fast.cli.commands.find import find
from vabs_fast.cli.commands.mcp import serve_mcp
from vabs_fast.cli.commands.report import report_results
from vabs_fast.cli.commands.serve import serve
from vabs_fast.cli.commands.solve import solve
from vabs_fast.cli.options import expand_option_groups
from vabs_fast.cli.process import run_and_exit
from vabs_fast.errors import InputError, VabsError, sanitize_text

COMMANDS: dict[str, Callable[..., None]] = {
    "ask": ask,
    "find": find,
    "batch": answer_batch,
    "solve": solve,
    "serve": serve,
    "mcp": serve_mcp,
    "eval": evaluate,
    "report": report_results,
    "bench": run_benchmark,
    "calibrate": calibrate,
    "doctor": check_installation,
}

app = typer.Typer(
    help="Find small objects in large images with a vision-language model.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name)(expand_option_groups(command))
app.add_typer(data.app, name="data")
app.add_typer(train.app, name="train")


def _run_command(arguments: list[str]) -> int:
    """Run the subcommand directly. A group would import pydantic to validate its own absent `--help`."""
    command, names = typer.main.get_command(app), ["vabs"]
    while isinstance(command, TyperGroup) and arguments and arguments[0] in command.commands:
        command, names, arguments = command.commands[arguments[0]], [*names, arguments[0]], arguments[1:]
    return command.main(arguments, prog_name=" ".join(names), standalone_mode=False) or 0


def main(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, run `sys.argv` and exit the process."""
    if arguments is None:
        run_and_exit(lambda: main(sys.argv[1:]))
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal's encoding may lack an answer's characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        exit_status = _run_command(arguments or ["--help"])
        sys.stdout.flush()
    except (VabsError, OSError) as error:  # A full disk can fail any write, including one to stdout.
        message, exit_status = str(error), 2 if isinstance(error, InputError) else 1
    except typer.TyperException as error:
        message, exit_status = error.format_message(), 2
    else:
        return exit_status
    print("vabs:", *map(sanitize_text, message.splitlines()), file=sys.stderr)
    return exit_status
