"""`tensorlift cache`."""

import sys
from dataclasses import replace
from typing import Annotated

import typer

from tensorlift.cli import options
from tensorlift.cli.output import print_json, print_table
from tensorlift.compiler import cache as stored
from tensorlift.errors import BadValueError


def cache(
    model: Annotated[str | None, typer.Argument(help="With --clear, the one model to remove.")] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Remove compiled models. Downloads stay.")] = False,
    json: options.Json = False,
) -> None:
    """List the compiled models in the cache, or clear them."""
    if model is not None and not clear:
        raise BadValueError("to remove models, use `tensorlift cache --clear [MODEL]`; without arguments it lists them")
    entries = stored.clear(model) if clear else stored.entries()
    if model is not None and not entries:
        raise BadValueError(f"{model} is not in the cache")
    if json:
        return print_json(entries)
    if entries:
        rows = [
            (
                x.name,
                " ".join(x.options.values()),
                f"{x.size / 1e6:,.0f} MB",
                f"{x.created.astimezone():%Y-%m-%d %H:%M}",
            )
            for x in _with_kernels_joined(entries)
        ]
        print_table(["Removed" if clear else "Model", "Options", "Size", "Compiled"], rows)
    print(f"{'Removed' if clear else 'Found'} {len(entries)} in {stored.location()}", file=sys.stderr)


def _with_kernels_joined(entries: list[stored.CacheEntry]) -> list[stored.CacheEntry]:
    models, kernels = ([x for x in entries if (x.name == stored.KERNELS) == wanted] for wanted in (False, True))
    if not kernels:
        return models
    return [*models, replace(kernels[-1], options={"": f"{len(kernels)} kernels"}, size=sum(x.size for x in kernels))]
