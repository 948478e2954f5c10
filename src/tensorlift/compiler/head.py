"""Compiles a checkpoint's prediction head to a second image, which reads the model's embedding and output matrices."""

import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tensorlift.backends import files
from tensorlift.backends.arguments import mapped
from tensorlift.backends.collector import collector_paused
from tensorlift.backends.cpu.backend import CpuBackend
from tensorlift.backends.image import Argument, Call, Entry, Image
from tensorlift.compiler.generate import PlannedWeights, plan_weights
from tensorlift.compiler.settings import Settings
from tensorlift.compiler.traced import map_trace, read_trace, write_trace
from tensorlift.errors import TensorliftError
from tensorlift.frontend.checkpoint import Checkpoint
from tensorlift.frontend.checkpoint.head import Head, head_keys
from tensorlift.frontend.checkpoint.reader import Weights
from tensorlift.frontend.parameters import parameter_reader
from tensorlift.frontend.prediction_head import PREFIX, lift_head
from tensorlift.plan.entries import HIDDEN_STATES, LOGITS_AND_HIDDEN
from tensorlift.plan.statics import Statics, Stored
from tensorlift.specs import Symbol
from tensorlift.weights.store import Stack, pack_stacks, read_places

# A head that has read this many tokens starts again, which bounds its tables, its state and its time.
HEAD_CONTEXT = 8192
_FOLDER = "head"


def add_head(checkpoint: Checkpoint, planned: PlannedWeights, directory: Path, settings: Settings) -> None:
    """Changes the image in the directory, which was built from `planned`. A head that fails leaves only a note."""
    if not head_keys(checkpoint):
        return
    image = msgspec.json.decode((directory / files.IMAGE).read_bytes(), type=Image)
    try:
        image = _with_head(image, checkpoint, planned, directory, settings)
    except (OSError, MemoryError):  # These may pass, and the cache would keep the note.
        raise
    except Exception as error:  # Nothing else depends on the head, so no fault of it may stop the model.
        shutil.rmtree(directory / _FOLDER, ignore_errors=True)
        cause = str(error) if isinstance(error, TensorliftError) else repr(error)
        image = replace(image, head_note=f"has a prediction head, which makes no drafts: {cause}")
    (directory / files.IMAGE).write_bytes(msgspec.json.encode(image))


def _with_head(
    image: Image, checkpoint: Checkpoint, main: PlannedWeights, directory: Path, settings: Settings
) -> Image:
    backend, folder = settings.backend, directory / _FOLDER
    if not isinstance(backend, CpuBackend):
        raise TensorliftError("heads run only on a CPU.")
    settings.progress("Compiling the prediction head", 0, None)
    image, head = _giving_hidden_states(image), Head(checkpoint)
    program = read_trace(map_trace(directory / image.stages["program"])).program
    with collector_paused():
        lifted = lift_head(head.model, checkpoint.model, program, min(image.context, HEAD_CONTEXT), settings.long_rope)
    folder.mkdir()
    write_trace(folder, **lifted._asdict())
    if lifted.program.shape(lifted.program.inputs[-1])[-1] != image.entries[HIDDEN_STATES].width:
        raise TensorliftError("it takes other hidden states than those that the model's output layer reads.")

    read = _reader(head, checkpoint, finite=settings.weights != "auto")
    plan, statics, stacks, places = plan_weights(read_trace(map_trace(folder)), read, settings.weights)
    # A shared matrix is read as the model packed it, at whatever bits it got there.
    packed = {_contents(stack, main.statics): main.places[stack] for stack in main.stacks}
    places |= {stack: place for stack in stacks if (place := packed.get(_contents(stack, statics)))}
    own = [stack for stack in stacks if stack not in places]
    pack_stacks(own, statics, backend.packer(), folder, lambda done, total: None)
    places |= {stack: x._replace(file="head_matrices") for stack, x in zip(own, read_places(folder), strict=True)}

    with (folder / files.VECTORS).open("wb") as file:
        head_image, source = backend.generate(plan, settings.weights, places, file)
    backend.compile(source, folder)
    head_image = replace(_giving_hidden_states(head_image), stages=dict.fromkeys(image.stages, "."))
    # The two share a team, and so its scratch memory.
    return replace(image, head=head_image, stages=image.stages | {"head": _FOLDER})


def _contents(stack: Stack, statics: Statics) -> str:
    return repr(stack._replace(bits=None, gate_and_up=()).origin(statics))


def _reader(head: Head, checkpoint: Checkpoint, finite: bool) -> Callable[[Symbol], Stored]:
    def owner(name: str) -> Weights:
        return head if name.startswith(PREFIX) else checkpoint

    return parameter_reader(
        head.model,
        lambda name: owner(name).parameter(name.removeprefix(PREFIX)),
        finite,
        lambda name: owner(name).format_of(name.removeprefix(PREFIX)),
    )


def _giving_hidden_states(image: Image) -> Image:
    """With an entry point for hidden states of all wanted rows, and logits of the first ones only.

    It has the logits' own calls, so they are the same bits. The hidden states' call comes last, as it does in the plan.
    """
    if HIDDEN_STATES not in image.entries:
        raise TensorliftError("the logits do not come from one linear layer, so there are no hidden states to read.")
    *body, last = image.entries[HIDDEN_STATES].calls
    if [(x.kernel, x.arguments) for x in body] != [(x.kernel, x.arguments) for x in image.calls[: len(body)]]:
        raise TensorliftError("the logits depend on more than the hidden states.")
    scoring = (_swapping(call, "wanted", Argument("scored")) for call in image.calls[len(body) :])
    last = replace(_swapping(last, "output", Argument("hidden_out")), waits=True)
    entry = Entry((*image.calls[: len(body)], *scoring, last), image.vocabulary)
    return replace(image, entries=image.entries | {LOGITS_AND_HIDDEN: entry})


def _swapping(call: Call, kind: str, new: Argument) -> Call:
    return replace(call, arguments=dict(mapped(call.arguments, lambda x: new if x.kind == kind else x)))
