"""The `tensorlift` command. Results go to stdout; progress, timings and errors go to stderr."""

import os
import sys
import warnings
from typing import Annotated

import typer

import tensorlift
from tensorlift.cli import batch, bench, cache, embed, explain, export, finetune, run, serve, verify
from tensorlift.errors import CONTROLS, TensorliftError

app = typer.Typer(
    help="Compile a language model's or an encoder's PyTorch code to native kernels, and run it.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    run.run,
    batch.batch,
    embed.embed,
    serve.serve,
    export.export,
    explain.explain,
    verify.verify,
    bench.bench,
    finetune.finetune,
    cache.cache,
):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tensorlift {tensorlift.__version__}")
        raise typer.Exit


@app.callback()
def _before_the_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _warning_line(message: Warning | str, *place: object, **more: object) -> str:
    return f"warning: {' '.join(str(message).split())}\n"


def main() -> None:
    # Python has None for a closed stream. Its descriptor must be taken too, or the next file opened would get it.
    for stream in "stdout", "stderr":
        if getattr(sys, stream) is None:
            setattr(sys, stream, open(os.devnull, "w"))  # noqa: SIM115
    warnings.formatwarning = _warning_line
    try:
        app(prog_name="tensorlift")
    except (TensorliftError, OSError, UnicodeEncodeError) as error:
        sys.exit(CONTROLS.sub("\ufffd", f"error: {error}"))
    except MemoryError as error:
        sys.exit(f"error: out of memory. {error}")
