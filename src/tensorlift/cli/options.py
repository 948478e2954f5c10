"""Options that several commands share."""

from typing import Annotated

import typer

ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A Hugging Face hub id, or a checkpoint's folder.")]
Weights = Annotated[str, typer.Option(help="'auto' keeps the checkpoint's type; 'int8' and 'int4' quantise it.")]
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
