"""What must be the same on every rank, and in a run that resumes."""

import hashlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import msgspec
import torch

from tensorlift.checkpoint.files import CONFIG, weight_files
from tensorlift.errors import BadValueError
from tensorlift.frontend.checkpoint.tensors import reading
from tensorlift.training.examples import Example
from tensorlift.training.folder import Run
from tensorlift.training.ranks import Ranks

# Reading a large model whole would take minutes, and models that differ do so nearly everywhere.
_SAMPLES, _SAMPLE_BYTES = 4096, 64


def model_digest(folder: Path) -> str:
    digest = hashlib.sha256((folder / CONFIG).read_bytes())
    for name in weight_files(folder):
        with reading(path := folder / name), path.open("rb", buffering=0) as file:
            size = path.stat().st_size
            for sample in range(_SAMPLES):
                file.seek(sample * size // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def data_digest(examples: Iterable[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(len(example.ids).to_bytes(8) + example.ids.tobytes() + example.learnt.tobytes())
    return digest.hexdigest()


def check_ranks_agree(run: Run, ranks: Ranks) -> None:
    for name, value in (("options", repr((run.recipe, run.schedule))), ("model", run.model), ("data", run.data)):
        if ranks.sum(torch.tensor(int(value != ranks.on_first(partial(str, value))))):
            raise BadValueError(f"the ranks do not all have the same {name}")


def check_continues(run: Run, earlier: Run) -> None:
    """Everything but the data."""
    for name, value in msgspec.structs.asdict(earlier.recipe).items():
        if getattr(run.recipe, name) != value:
            was = ",".join(map(str, value)) if isinstance(value, tuple) else value
            was = ("given" if value else "not given") if value is None or isinstance(value, bool) else was
            raise BadValueError(f"--{name.replace('_', '-')} was {was} in the run to resume, and must stay so")
    if run.model != earlier.model:
        was = f", whose --revision was {earlier.schedule.revision}" if earlier.schedule.revision else ""
        raise BadValueError(f"the model is not the same as in the run to resume{was}")
