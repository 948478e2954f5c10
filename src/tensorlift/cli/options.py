"""Options that several commands share."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from typing import Annotated, Any, NamedTuple

import typer

Command = Callable[..., None]

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a GGUF file or an export.")]
Weights = Annotated[
    str,
    typer.Option(help="'auto' keeps the checkpoint's type, 'bfloat16' rounds it, and 'int8' and 'int4' quantise it."),
]
Device = Annotated[str, typer.Option(help="'cpu', or 'cuda' for an NVIDIA GPU.")]
Threads = Annotated[int | None, typer.Option(help="Defaults to the cores that this process may use.")]
Context = Annotated[
    int | None, typer.Option(help="The most tokens in a sequence. Defaults to the model's, up to 131,072.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Adapter = Annotated[str | None, typer.Option(help="The folder of a LoRA adapter to merge into the weights.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of a model on the hub.")]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code. Read it first.")
]
LongRope = Annotated[
    bool, typer.Option("--long-rope", help="Use LongRoPE's long factors for every token, to get the whole context.")
]
Calibrate = Annotated[
    bool, typer.Option("--calibrate", help="Quantise more exactly, with text that the model writes. It takes minutes.")
]
Bits = Annotated[float | None, typer.Option(help="With --calibrate: the mean bits per weight to spend, such as 4.8.")]
Kv = Annotated[str, typer.Option(help="'int8' caches keys and values in 8 bits, which is faster in a long context.")]


class Loading(NamedTuple):
    """The arguments of `load` that are flags."""

    weights: Weights = "auto"
    device: Device = "cpu"
    threads: Threads = None
    context: Context = None
    adapter: Adapter = None
    revision: Revision = None
    trust_remote_code: TrustRemoteCode = False
    long_rope: LongRope = False
    calibrate: Calibrate = False
    bits: Bits = None
    kv: Kv = "auto"


NOT_FOR_ENCODERS = ("device", "adapter", "long_rope", "calibrate", "bits", "kv")


def grouped(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Lets a command take a NamedTuple of flags as one parameter. Typer sees the fields in its place."""

    def flatten(command: Command) -> Command:
        groups: dict[str, Any] = {}
        flat = []
        for parameter in inspect.signature(command).parameters.values():
            if hasattr(parameter.annotation, "_fields"):
                groups[parameter.name] = parameter.annotation
                fields = inspect.signature(parameter.annotation).parameters.values()
                flat += [x.replace(kind=x.KEYWORD_ONLY) for x in fields if x.name not in without]
            else:
                flat.append(parameter)

        @wraps(command)
        def flattened(*arguments: Any, **flags: Any) -> None:
            for name, group in groups.items():
                flags[name] = group(**{x: flags.pop(x) for x in group._fields if x in flags})
            command(*arguments, **flags)

        flattened.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
        flattened.__annotations__ = {x.name: x.annotation for x in flat}
        return flattened

    return flatten
