"""`tensorlift serve`."""

from importlib.util import find_spec
from typing import Annotated

import typer

from tensorlift.backends.image import MAX_ROWS
from tensorlift.cli import options
from tensorlift.cli.output import load_with_draft
from tensorlift.decoding.modes import check_options
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.server.settings import Settings

_DEFAULTS = Settings("")


@options.grouped()
def serve(
    model: options.ModelName,
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="TENSORLIFT_API_KEY", help="Clients must send this key."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in the API. Defaults to MODEL.")] = None,
    slots: Annotated[int, typer.Option(min=1, max=MAX_ROWS // 2, help="Replies computed at once.")] = _DEFAULTS.slots,
    queue: Annotated[int, typer.Option(min=0, max=4096, help="Replies that may wait for a slot.")] = _DEFAULTS.queue,
    memory_mb: Annotated[
        int | None,
        typer.Option(min=1, help="Memory for replies' state and the prefix cache. Defaults to most of what is free."),
    ] = None,
    prefix_cache_mb: Annotated[
        int, typer.Option(min=0, help="Memory for reusing the start of earlier requests.")
    ] = _DEFAULTS.prefix_cache_mb,
    drain_seconds: Annotated[
        int, typer.Option(min=0, help="How long open requests may go on after SIGTERM.")
    ] = _DEFAULTS.drain_seconds,
    decode: Annotated[str, typer.Option(help="auto drafts where that pays, and causal never does.")] = "auto",
    draft: Annotated[
        str | None, typer.Option(help="A smaller model to draft with, or 'self' for a 4-bit copy.", metavar="MODEL")
    ] = None,
    sampling: Annotated[
        str, typer.Option(help="'checkpoint' takes the sampling defaults from generation_config.json.")
    ] = _DEFAULTS.sampling,
    generic_tools: Annotated[
        bool, typer.Option("--generic-tools", help="Give tools to a model whose chat template has none.")
    ] = False,
    request_log: Annotated[bool, typer.Option(help="Print a line for each request, without its text.")] = True,
    *,
    loading: options.Loading,
) -> None:
    """Serve a model through OpenAI's and Anthropic's APIs."""
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise TensorliftError('serve needs the serve extra: in a clone, pip install -c constraints.txt ".[serve]"')
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise BadValueError("the API key must not be empty, or have white space around it")
    if decode not in ("auto", "causal"):
        raise BadValueError(f"the server's decode must be 'auto' or 'causal', not {decode!r}")
    check_options(decode, draft is not None, None, False)
    if sampling not in ("default", "checkpoint"):
        raise BadValueError(f"sampling must be 'default' or 'checkpoint', not {sampling!r}")
    from tensorlift.server import listener

    with listener.bind(host, port) as bound:
        loaded, drafter = load_with_draft(model, loading, draft)
        settings = Settings(
            name=name or model,
            slots=slots,
            queue=queue,
            prefix_cache_mb=prefix_cache_mb,
            drain_seconds=drain_seconds,
            api_key=api_key,
            memory_mb=memory_mb,
            decode=decode,
            draft=drafter,
            sampling=sampling,
            generic_tools=generic_tools,
            request_log=request_log,
        )
        listener.serve(loaded, settings, bound)
