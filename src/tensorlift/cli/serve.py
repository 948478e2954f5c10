"""`tensorlift serve`."""

from collections import Counter
from importlib.util import find_spec
from typing import Annotated

import typer

from tensorlift.backends.image import MAX_ROWS
from tensorlift.cli import options
from tensorlift.cli.output import load_encoder_showing_progress, load_showing_progress, load_with_draft
from tensorlift.decoding.modes import check_options
from tensorlift.encoding.encoder import Encoder
from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.loading import is_encoder
from tensorlift.model import Model
from tensorlift.server.settings import Settings
from tensorlift.weights.precision import ENCODER_WEIGHT_TYPES

_DEFAULTS = Settings("")


@options.grouped()
def serve(
    models: Annotated[
        list[str],
        typer.Argument(metavar="MODEL", help="Language models, embedders and rerankers: hub ids, folders or files."),
    ],
    host: Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None,
        typer.Option(envvar="TENSORLIFT_API_KEY", help="Clients must send this key."),
    ] = None,
    name: Annotated[
        list[str] | None, typer.Option(help="A model's name in the API, once for each MODEL. Defaults to MODEL.")
    ] = None,
    encoder_weights: Annotated[
        str | None, typer.Option(help="In place of --weights, for encoders. By default they take int4 as int8.")
    ] = None,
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
    """Serve models through OpenAI's, Anthropic's and Cohere's APIs.

    --revision, --adapter and --draft are for the first MODEL.
    """
    if not all(map(find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise TensorliftError('serve needs the serve extra: in a clone, pip install -c constraints.txt ".[serve]"')
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise BadValueError("the API key must not be empty, or have white space around it")
    if decode not in ("auto", "causal"):
        raise BadValueError(f"the server's decode must be 'auto' or 'causal', not {decode!r}")
    check_options(decode, draft is not None, None, False)
    if sampling not in ("default", "checkpoint"):
        raise BadValueError(f"sampling must be 'default' or 'checkpoint', not {sampling!r}")
    if encoder_weights not in (None, *ENCODER_WEIGHT_TYPES):
        choices = " or ".join(map(repr, ENCODER_WEIGHT_TYPES))
        raise BadValueError(f"--encoder-weights must be {choices}, not {encoder_weights!r}")
    names = _checked_names(models, name)
    from tensorlift.server import listener

    with listener.bind(host, port) as bound:
        loaded, drafter = _load_all(models, loading, draft, encoder_weights)
        settings = Settings(
            name=names[0],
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
        listener.serve(dict(zip(names, loaded, strict=True)), settings, bound)


def _checked_names(models: list[str], given: list[str] | None) -> list[str]:
    if given and len(given) != len(models):
        raise BadValueError(f"give --name once for each MODEL, in their order: {len(models)} times, not {len(given)}")
    names = [name or model for name, model in zip(given or models, models, strict=True)]
    ((commonest, count),) = Counter(names).most_common(1)
    if count > 1:
        raise BadValueError(f"{count} models are named {commonest!r}. Tell them apart with --name")
    return names


def _load_all(
    models: list[str], loading: options.Loading, draft: str | None, encoder_weights: str | None
) -> tuple[list[Model | Encoder], Model | str | None]:
    """Also gives the first one's `draft` option. Every name is looked up before anything is compiled."""
    flags = [loading, *[loading._replace(revision=None, adapter=None)] * len(models[1:])]
    encoders = [is_encoder(model, revision=own.revision) for model, own in zip(models, flags, strict=True)]
    if encoders[0] and (loading.adapter or draft):
        raise BadValueError(f"--adapter and --draft are for the first MODEL, and {models[0]} is an encoder")
    loaded: list[Model | Encoder] = []
    drafter = None
    for model, own, is_an_encoder in zip(models, flags, encoders, strict=True):
        if is_an_encoder:
            loaded.append(load_encoder_showing_progress(model, _for_encoder(own, encoder_weights, not all(encoders))))
        elif loaded:
            loaded.append(load_showing_progress(model, *own))
        else:
            first, drafter = load_with_draft(model, own, draft)
            loaded.append(first)
    return loaded, drafter


def _for_encoder(loading: options.Loading, weights: str | None, has_language_model: bool) -> options.Loading:
    """A language model's flags are not the encoder's to refuse, and a chat's context is no length for its texts."""
    dropped = (*options.NOT_FOR_ENCODERS, "context") if has_language_model else ()
    loading = loading._replace(**{flag: options.Loading._field_defaults[flag] for flag in dropped})
    return loading._replace(weights=weights or ("int8" if loading.weights == "int4" else loading.weights))
