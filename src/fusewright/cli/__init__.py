"""The `fusewright` command. Each subcommand is a function in a file of its own."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from fusewright.cli.bench import bench
from fusewright.cli.compile import compile, with_saved_options
from fusewright.cli.generate import generate
from fusewright.cli.inspect import inspect
from fusewright.cli.optimize import optimize
from fusewright.cli.options import with_lists_joined
from fusewright.cli.quantize import quantize
from fusewright.cli.run import run
from fusewright.cli.scan import scan
from fusewright.cli.terminal import say
from fusewright.cli.verify import verify
from fusewright.errors import FusewrightError

COMMANDS: tuple[Callable[..., None], ...] = (
    inspect,
    run,
    generate,
    bench,
    optimize,
    compile,
    quantize,
    verify,
    scan,
)
"""The subcommands. Each docstring is a help text, and a failed check raises `typer.Exit(1)`."""

BAD_INPUT = 2

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"fusewright {version('fusewright')}")
        raise typer.Exit


@app.callback()
def _fusewright(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version and exit.")
    ] = False,
) -> None:
    """Compile a model to vector code for this CPU, run it, and check the result.

    \b
    Example:
      fusewright bench hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    """


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, with_lists_joined(args))

    def invoke(self, ctx: Any) -> None:
        """Run the command with an engine file's own options as defaults, and report its errors."""
        typed = {name for name in ctx.params if ctx.get_parameter_source(name).name != "DEFAULT"}
        try:
            ctx.params = with_saved_options(ctx.params, typed)
            super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (FusewrightError, OSError, MemoryError) as error:
            say(f"Error: {str(error) or 'out of memory.'}", "red", stderr=True)
            raise typer.Exit(BAD_INPUT) from None


for _command in COMMANDS:
    app.command(cls=_Command)(_command)


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # They would garble our spinner.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="fusewright")
