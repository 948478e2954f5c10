"""`tensorlift export`."""

from pathlib import Path
from typing import Annotated

import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_either, print_json


@options.grouped(without=["device", "kv"])
def export(
    model: options.ModelName,
    out: Annotated[Path, typer.Option(help="A new or empty folder.")],
    json: options.Json = False,
    *,
    loading: options.Loading,
) -> None:
    """Write a model to a folder that runs on any supported CPU, without PyTorch or the checkpoint."""
    from tensorlift.exports.writing import free_folder

    folder = free_folder(out)  # Before minutes are spent on compiling.
    loaded = load_either(model, loading)
    with ProgressBar() as progress:
        loaded.save(folder, progress=progress)
    size = sum(file.stat().st_size for file in folder.iterdir())
    if json:
        return print_json({"out": folder, "bytes": size})
    print(f"Saved {size / 1e6:,.0f} MB in {folder}")
