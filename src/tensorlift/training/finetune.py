"""A run from its data to its result."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tensorlift.checkpoint.source import locate, utf8_path
from tensorlift.errors import BadValueError
from tensorlift.frontend.checkpoint.quantised.schemes import read_schemes
from tensorlift.frontend.checkpoint.vetting import vet_config
from tensorlift.training import batches, export, format1, identity
from tensorlift.training.examples import Example, Note, Reader
from tensorlift.training.folder import METRICS, Folder, Run
from tensorlift.training.loop import Loop, Record
from tensorlift.training.loss import check_model
from tensorlift.training.network import Network
from tensorlift.training.optimiser import Optimiser
from tensorlift.training.ranks import Ranks
from tensorlift.training.settings import Schedule, TrainingRecipe, chosen
from tensorlift.training.trainables import Trainable, choose_experts, choose_trainables


def finetune(
    model: str, data: Path, out: Path, options: Mapping[str, Any], resume: bool, ranks: Ranks, note: Note
) -> tuple[TrainingRecipe, Record]:
    """`options` are the recipe's and schedule's fields that the user gave. The record has the latest of each metric."""
    utf8_path(out)
    if data.is_dir() and data.resolve() == out.resolve():
        raise BadValueError(f"{out} holds the data, so it cannot hold the result too. Give another --out")
    with closing(Folder(out)) as folder:
        earlier = ranks.on_first(partial(folder.earlier_run, resume), Run | None)
        recipe, schedule = chosen(options, (earlier.recipe, earlier.schedule) if earlier and resume else None)
        started = earlier.started if earlier else ranks.on_first(lambda: datetime.now().isoformat())
        run = Run(recipe=recipe, schedule=schedule, started=started, files=earlier.files if earlier else [])
        ranks.on_first(lambda: folder.check_free(run, [METRICS, *export.result_names(recipe, out)]))
        # A run from a hub id may go on from a copy in a folder, which has no revision.
        revision = options.get("revision") if os.path.isdir(os.path.expanduser(model)) else schedule.revision
        source = locate(model, revision=revision, vet=_vet)
        if source.gguf or source.is_export:
            kind = "a GGUF file" if source.gguf else "an export"
            raise BadValueError(f"{model} is {kind}, which cannot be fine-tuned. Use the checkpoint it was made from")
        _require_floats(source.folder)
        reader = Reader(source.folder, recipe.max_length, datetime.fromisoformat(started))
        try:
            examples = reader.examples(data, note, schedule.columns)
        except BadValueError:
            if not (resume and earlier and earlier.version == 1):
                raise
            # Format 1 ignored a system column, for which the template may have no place.
            run.schedule = schedule = msgspec.structs.replace(schedule, columns={"system": ""} | schedule.columns)
            examples = reader.examples(data, note, schedule.columns)
        run.model, run.data = identity.model_digest(source.folder), identity.data_digest(examples)
        identity.check_ranks_agree(run, ranks)
        # A run that stopped before its first checkpoint binds nobody.
        continued = earlier if ranks.on_first(folder.has_checkpoint) else None
        if continued:
            identity.check_continues(run, continued)
        if continued and continued.data != run.data:
            run.schedule = schedule = _upgraded(continued, schedule, source.folder, data, note)
        training, held_out = batches.split(examples, recipe.held_out, recipe.seed)

        note(f"Loading {source.name}")
        network = Network(source.folder, ranks, schedule.ownership)
        check_model(network.model, schedule.packing)
        passes = partial(batches.passes, ranks=ranks, most_tokens=schedule.pass_tokens if schedule.packing else 0)
        run.experts = continued.experts if continued else choose_experts(network, recipe, training, passes, ranks)
        optimiser = Optimiser(choose_trainables(network, recipe, run.experts), ranks)
        if done := ranks.on_first(partial(folder.open, run)):
            optimiser.restore(folder, done)
        if resume:
            note(f"Resuming after step {done}" if done else f"{out} has no checkpoint, so this run starts at step 1")
        steps = _steps(recipe, schedule, training)
        if steps < done:
            raise BadValueError(f"{out} is at step {done} already, past the {steps} that were asked for")
        count = _counted(optimiser.trainables, network, recipe)
        note(f"Training {count} for {steps} steps on {len(training)} examples; {len(held_out)} held out")

        loop = Loop(network.model, optimiser, folder, ranks, schedule, passes, held_out, note, steps, done)
        loop.run(partial(batches.of_step, training, size=recipe.batch_size, seed=recipe.seed))
        ranks.on_first(folder.start_staging)
        if recipe.full:
            export.write_checkpoint(folder.staging, network, reader.tokenizer, optimiser, ranks)
        else:
            export.write_adapter(folder.staging, source, network, recipe, optimiser, ranks)
        ranks.on_first(partial(folder.keep_results, run))
        return recipe, {"step": steps} | loop.latest


def _upgraded(earlier: Run, schedule: Schedule, model: Path, data: Path, note: Note) -> Schedule:
    """Other tokens are accepted only from the same data, which the run's own format read in another way."""
    recipe, started = earlier.recipe, datetime.fromisoformat(earlier.started)
    examples = format1.examples(model, data, recipe.max_length, started) if earlier.version == 1 else []
    if identity.data_digest(examples) != earlier.data:
        raise BadValueError("the data is not the same as in the run to resume")
    note(
        "This run began in an earlier tensorlift, which read the same data as other tokens or learnt other parts of "
        "it. It goes on with today's reading, so its losses may jump, and other examples may be held out"
    )
    # The number of examples may differ too, and the run should keep its length.
    training, _ = batches.split(examples, recipe.held_out, recipe.seed)
    return msgspec.structs.replace(schedule, steps=_steps(recipe, schedule, training))


def _steps(recipe: TrainingRecipe, schedule: Schedule, training: Sequence[Example]) -> int:
    return schedule.steps or math.ceil(schedule.epochs * len(training) / recipe.batch_size)


def _counted(trainables: Sequence[Trainable], network: Network, recipe: TrainingRecipe) -> str:
    """The weights in all, and any chosen part that has none."""
    found = {part for x in trainables for part in network.parts[x.weight]}
    absent = ", ".join(part for part in recipe.train if part not in found)
    return f"{sum(math.prod(x.whole_shape) for x in trainables):,} weights" + (absent and f" (none found in {absent})")


def _vet(folder: Path) -> None:
    vet_config(folder)
    _require_floats(folder)


def _require_floats(folder: Path) -> None:
    if schemes := read_schemes(folder):
        raise BadValueError(f"{folder} is quantised to {schemes[0]}, and fine-tuning needs the unquantised checkpoint")
