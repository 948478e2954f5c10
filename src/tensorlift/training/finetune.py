"""A run from its data to its result."""

import hashlib
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from tensorlift.errors import BadValueError
from tensorlift.runtime.source import Source
from tensorlift.training import batches, checkpoints, export
from tensorlift.training.choice import choose_experts
from tensorlift.training.examples import Example, Reader
from tensorlift.training.folder import METRICS, Folder, Run
from tensorlift.training.loop import Loop, Record
from tensorlift.training.loss import check_model
from tensorlift.training.network import Network
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import Recipe, Schedule
from tensorlift.training.trainables import choose_trainables


class Listener(NamedTuple):
    note: Callable[[str], None]
    step: Callable[[Record, int], None]  # a line of the metrics file, and the number of steps


def finetune(
    source: Source,
    data: Path,
    out: Path,
    recipe: Recipe,
    schedule: Schedule,
    resume: bool,
    ranks: Ranks,
    tell: Listener,
) -> Record:
    """Returns the latest of each metric."""
    with closing(Folder(out)) as folder:
        earlier = ranks.on_first(partial(folder.earlier_run, resume), Run | None)
        run = earlier or Run(recipe=recipe, started=ranks.on_first(lambda: datetime.now().isoformat()))
        _check_same_recipe(run.recipe, recipe)
        ranks.on_first(lambda: folder.check_free(run, [METRICS, *export.result_names(recipe, _listed(out))]))
        reader = Reader(source.folder, recipe.max_length, datetime.fromisoformat(run.started))
        examples = reader.examples(data, tell.note)
        _check_same_inputs(run, source, examples, ranks)
        training, held_out = batches.split(examples, recipe.held_out, recipe.seed)

        tell.note(f"Loading {source.name}")
        network = Network(source.folder, ranks, schedule.ownership)
        check_model(network.model, schedule.packing)
        passes = partial(batches.passes, ranks=ranks, most_tokens=schedule.pass_tokens if schedule.packing else 0)
        if not earlier:
            run.experts = choose_experts(network, recipe, training, passes, ranks)
        optimiser = Optimiser(choose_trainables(network, recipe, run.experts), ranks)
        if done := ranks.on_first(partial(folder.open, run)):
            checkpoints.restore(folder, done, optimiser, ranks)
        if resume:
            tell.note(
                f"Resuming after step {done}" if done else f"{out} has no checkpoint, so this run starts at step 1"
            )
        steps = schedule.steps or math.ceil(schedule.epochs * len(training) / recipe.batch_size)
        if steps < done:
            raise BadValueError(f"{out} is at step {done} already, past the {steps} that were asked for")
        count = sum(math.prod(x.whole_shape) for x in optimiser.trainables)
        tell.note(f"Training {count:,} weights for {steps} steps on {len(training)} examples; {len(held_out)} held out")

        loop = Loop(network.model, optimiser, folder, ranks, schedule, passes, lambda x: tell.step(x, steps), done)
        loop.run(steps, partial(batches.of_step, training, size=recipe.batch_size, seed=recipe.seed), held_out)
        ranks.on_first(folder.start_staging)
        if recipe.full:
            export.write_checkpoint(folder.staging, network, reader.tokenizer, optimiser, ranks)
        else:
            export.write_adapter(folder.staging, source, network, recipe, optimiser, ranks)
        ranks.on_first(partial(folder.keep_results, run))
        return {"step": steps} | loop.latest


def _listed(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*")]


def _check_same_recipe(earlier: Recipe, now: Recipe) -> None:
    for name, value in msgspec.structs.asdict(earlier).items():
        if getattr(now, name) != value:
            was = ",".join(map(str, value)) if isinstance(value, tuple) else value
            raise BadValueError(f"--{name.replace('_', '-')} was {was} in the run to resume, and must stay so")


def _check_same_inputs(run: Run, source: Source, examples: Sequence[Example], ranks: Ranks) -> None:
    tokens = hashlib.sha256()
    for example in examples:
        tokens.update(len(example.ids).to_bytes(8) + example.ids.tobytes() + example.learnt.tobytes())
    own = {
        "model": hashlib.sha256((source.folder / "config.json").read_bytes()).hexdigest(),
        "data": tokens.hexdigest(),
    }
    for name, digest in own.items():
        first = ranks.on_first(partial(str, digest))
        if ranks.sum(torch.tensor(int(digest != first))):
            raise BadValueError(f"the ranks do not all have the same {name}")
        if getattr(run, name) not in ("", digest):
            raise BadValueError(f"the {name} is not the same as in the run to resume")
        setattr(run, name, digest)
