"""The `gpubake` command. A command's module is imported only when it runs, so that start-up stays quick."""

import atexit
import gc
import importlib
import logging
import os
import signal
import sys
from pathlib import Path

import click

from builder import __version__, progress
from builder.errors import CannotRun, GpubakeError, redact

COMMANDS = {
    "image": "Lock if needed, render, build and check one image.",
    "install": "Make or update a venv from the lock.",
    "lock": "Resolve a target to a hashed lock.",
    "render": "Write the Dockerfile for a target.",
    "why": "Show the requirements and rules behind a package's version.",
    "export": "Write a lock in another tool's format.",
    "check": "Find what would break on a GPU, in any image or folder.",
    "diagnose": "Judge a pasted environment.",
    "reproduce": "Rebuild a customer's environment, faults included.",
    "bisect": "Find the smallest change of packages that breaks a command.",
    "diff": "Compare two images, folders, locks, pastes or releases.",
    "bump": "Move recipes to a new image, and say what will break and change.",
    "release": "Build, push and check every architecture, then tag.",
    "audit": "Find known vulnerabilities, and the repair of each.",
    "pin": "Turn image tags in other files into digests.",
    "collect": "Print a script that describes a customer's environment.",
    "targets": "List the releases and targets, and which are locked.",
    "init": "Start a project that extends the packaged constraints.",
    "doctor": "Report on the engine, emulation, indexes and disk.",
    "clean": "Stop and remove what gpubake made.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"builder.cli.{cmd_name}").command
        from builder.cli.options import STACK_OPTION

        if cmd_name != "clean" and STACK_OPTION not in command.params:
            command.params.insert(0, STACK_OPTION)
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except GpubakeError as error:
            _fail(str(error), error.exit_code)
        except KeyboardInterrupt:
            _fail("interrupted", 128 + signal.SIGINT)
        except BrokenPipeError:
            raise  # click ends quietly on this one.
        except OSError as error:
            _fail(redact(str(error)), CannotRun.exit_code)


def _fail(message: str, status: int) -> None:
    click.echo(f"{click.style('error:', fg='red', bold=True)} {message}", err=True)
    sys.exit(status)


class _LogHandler(logging.Handler):
    """Prints log lines, and each warning once. A progress bar replaces sys.stderr, to print above itself."""

    def __init__(self) -> None:
        super().__init__()
        self._warned: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = redact(record.getMessage())
        if record.levelno < logging.WARNING:
            click.echo(message, sys.stderr)
        elif message not in self._warned:
            self._warned.add(message)
            click.echo(click.style("warning: ", fg="yellow") + message, sys.stderr)


@click.group("gpubake", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "-C",
    "directory",
    metavar="DIR",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Look for the project in this folder and above it. Other paths start from the current folder.",
)
@click.version_option(__version__, prog_name="gpubake")
@click.pass_context
def cli(ctx: click.Context, directory: Path) -> None:
    """Resolve, build, pin and check GPU inference images, without a GPU."""
    ctx.obj = directory
    if os.environ.get("NO_COLOR"):
        ctx.color = False
    progress.enable()
    logger = logging.getLogger("builder")
    logger.setLevel(logging.INFO)
    logger.handlers = [_LogHandler()]


def collect_garbage_rarely() -> None:
    """Most of what a command allocates lives until it ends. Frequent collections would only walk it again."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)  # Nor is it worth freeing piece by piece at the end.


def main() -> None:
    # A cancelled job gets SIGTERM. Leave by the same road as for Ctrl-C, so that clean-up runs.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    collect_garbage_rarely()
    logging.getLogger().addHandler(logging.NullHandler())
    cli(prog_name="gpubake")
