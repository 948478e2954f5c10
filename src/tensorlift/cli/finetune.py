"""`tensorlift finetune`."""

import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tensorlift.cli import options
from tensorlift.cli.output import print_json
from tensorlift.compiler.settings import DEVICES
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.loading import MAX_THREADS
from tensorlift.training.settings import FULL_LR, PARTS, Schedule, TrainingRecipe, check_range, chosen

_RECIPE, _SCHEDULE = TrainingRecipe(), Schedule()


def finetune(
    context: typer.Context,
    model: options.ModelName,
    data: Annotated[Path, typer.Argument(help="JSON Lines, JSON, CSV, Parquet or text, or a folder of them.")],
    out: Annotated[Path, typer.Option(help="The folder for the result, its checkpoints and its metrics.")],
    full: Annotated[bool, typer.Option("--full", help="Train the weights themselves, not a LoRA adapter.")] = False,
    train: Annotated[
        str | None, typer.Option(help=f"Some of {','.join(PARTS)}. LoRA leaves out router and other by default.")
    ] = None,
    experts: Annotated[str | None, typer.Option(help="Train only these experts of each layer, such as 0,3,5.")] = None,
    top_experts: Annotated[int | None, typer.Option(help="Train each layer's N most used experts.")] = None,
    lora_rank: int = _RECIPE.lora_rank,
    lora_alpha: Annotated[float | None, typer.Option(help="Defaults to twice the rank.")] = None,
    steps: Annotated[int | None, typer.Option(help="In all, with those before a resume. Overrides --epochs.")] = None,
    epochs: float = _SCHEDULE.epochs,
    batch_size: Annotated[int, typer.Option(help="Examples per step, over all ranks.")] = _RECIPE.batch_size,
    lr: Annotated[float | None, typer.Option(help=f"Defaults to {_SCHEDULE.lr}, or {FULL_LR} with --full.")] = None,
    warmup: Annotated[int, typer.Option(help="Steps over which the rate rises.")] = _SCHEDULE.warmup,
    clip: Annotated[float, typer.Option(help="The largest global gradient norm; 0 for any.")] = _SCHEDULE.clip,
    max_length: Annotated[int, typer.Option(help="Longer examples are cut to this many tokens.")] = _RECIPE.max_length,
    pass_tokens: Annotated[
        int, typer.Option(help="Tokens packed into a pass. A step accumulates the gradients of its passes.")
    ] = _SCHEDULE.pass_tokens,
    packing: Annotated[bool, typer.Option(help="Without it, each example takes a pass.")] = _SCHEDULE.packing,
    held_out: Annotated[float, typer.Option(help="The share of examples kept for evaluation.")] = _RECIPE.held_out,
    save_every: Annotated[int, typer.Option(help="Steps between checkpoints.")] = _SCHEDULE.save_every,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the checkpoint, with its options.")] = False,
    ownership: Annotated[str | None, typer.Option(help="Each rank's experts by their bounds, such as 0,3,3,8.")] = None,
    timeout: Annotated[float, typer.Option(help="Seconds that a rank waits for another.")] = 1800.0,
    seed: int = _RECIPE.seed,
    device: options.Device = "cpu",
    threads: options.Threads = None,
    json: options.Json = False,
    revision: options.Revision = None,
    columns: Annotated[
        str | None, typer.Option(help="Which column holds what, such as prompt=question,completion=answer.")
    ] = None,
) -> None:
    """Fine-tune a model. Under `torchrun -m tensorlift`, the ranks share its experts and the examples."""
    given = {name: x for name, x in context.params.items() if context.get_parameter_source(name).name != "DEFAULT"}  # type: ignore[union-attr]
    given |= {name: _numbers(f"--{name}", given[name]) for name in ("experts", "ownership") if name in given}
    given |= {} if train is None else {"train": tuple(sorted({part.strip() for part in train.split(",")}))}
    given |= {} if columns is None else {"columns": _pairs(columns)}
    if not resume:
        chosen(given)  # A wrong option shows before the slow imports.
    check_range("--timeout", timeout, 1, 1e6)
    check_range("--threads", 1 if threads is None else threads, 1, MAX_THREADS)
    if device not in DEVICES:
        raise BadValueError(f"device must be 'cpu' or 'cuda', not {device!r}")
    if not (find_spec("datasets") and find_spec("peft")):
        raise TensorliftError('finetune needs the train extra: in a clone, pip install -c constraints.txt ".[train]"')
    from tensorlift.training.finetune import finetune as run
    from tensorlift.training.ranks import joined

    with joined(timeout, threads, device) as ranks:
        note = partial(print, file=sys.stderr) if ranks.rank == 0 else lambda text: None
        recipe, result = run(model, data, out, given, resume, ranks, note)
    if ranks.rank == 0 and json:
        print_json({"out": out} | result)
    elif ranks.rank == 0:
        print(f"Saved the {'model' if recipe.full else 'adapter'} in {out}")


def _numbers(name: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise BadValueError(f"{name} takes integers with commas between them, not {text!r}") from None


def _pairs(text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    found = {field.strip(): column.strip() for field, equals, column in pairs if equals}
    if len(found) < len(pairs):
        raise BadValueError(f"--columns takes each field once, as in prompt=question,completion=answer, not {text!r}")
    return found
