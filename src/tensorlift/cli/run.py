"""`tensorlift run`."""

import contextlib
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

import typer

from tensorlift.cli import options
from tensorlift.cli.output import ProgressBar, load_showing_progress, print_json
from tensorlift.cli.prompts import whole_prompt
from tensorlift.cli.reply_view import ReplyView
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.modes import check_options
from tensorlift.decoding.sampling import Sampling
from tensorlift.decoding.tokenizer import Message
from tensorlift.errors import BadValueError, TensorliftError


def run(
    model: options.ModelName,
    prompt: Annotated[
        str | None, typer.Argument(help="Read from stdin if absent. In a terminal, starts a chat.")
    ] = None,
    file: Annotated[
        list[str] | None, typer.Option(help="Text to put after the prompt; - is stdin. May be repeated.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=0, help="The longest reply.")] = 512,
    temperature: Annotated[float, typer.Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(help="Keep this many tokens; 0 keeps all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Keep the likeliest tokens that hold this much probability.")] = 1.0,
    min_p: Annotated[float, typer.Option(help="Drop tokens below this share of the best one's probability.")] = 0.0,
    repetition_penalty: Annotated[float | None, typer.Option(help="Scales down logits of tokens in the reply.")] = None,
    presence_penalty: Annotated[float | None, typer.Option(help="Is taken from logits of tokens in the reply.")] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="The same, once per occurrence.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End the reply at this text. May be repeated.")] = None,
    weights: options.Weights = "auto",
    device: options.Device = "cpu",
    threads: options.Threads = None,
    context: options.Context = None,
    json: options.Json = False,
    adapter: options.Adapter = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    long_rope: options.LongRope = False,
    decode: Annotated[str, typer.Option(help="auto, causal or draft, which give the same reply, or denoise.")] = "auto",
    draft: Annotated[str | None, typer.Option(metavar="MODEL", help="A smaller model to draft with.")] = None,
    draft_width: Annotated[int | None, typer.Option(help="Rows per pass. Defaults to what measures fastest.")] = None,
    lossy: Annotated[bool, typer.Option("--lossy", help="Accept any plausible draft. Changes the reply.")] = False,
) -> None:
    """Stream a reply to a prompt, or chat."""
    penalties = {"repetition": repetition_penalty, "presence": presence_penalty, "frequency": frequency_penalty}
    sampling: dict[str, Any] = dict(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, seed=seed)
    sampling |= {f"{name}_penalty": value for name, value in penalties.items() if value is not None}
    # Checked before the model is loaded, which may take a while.
    Sampling(**sampling)
    check_options(decode, draft is not None, draft_width, lossy)
    prompt = whole_prompt(prompt, file or [])
    loaded = load_showing_progress(
        model, weights, device, threads, context, adapter, revision, trust_remote_code, long_rope
    )
    drafter = None
    if draft is not None:
        drafter = load_showing_progress(draft, weights, device, threads, trust_remote_code=trust_remote_code)
    loaded.stream([0], decode=decode, draft=drafter)  # Runs nothing, but fails now if it would in each turn of a chat.
    if not raw and not (loaded.tokenizer and loaded.tokenizer.has_chat_template):
        raw = True
        print("This model has no chat template, so the prompt is continued as it is.", file=sys.stderr)
    if raw and system is not None:
        raise BadValueError("--system needs the model's chat template")
    messages: list[Message] = [] if system is None else [{"role": "system", "content": system}]
    sequence = loaded.sequence()

    def reply(text: str) -> None:
        turn = [*messages, {"role": "user", "content": text}]
        with ProgressBar() as bar, ReplyView(loaded.tokenizer) as view:
            generation = loaded.stream(
                text if raw else turn,
                max_tokens,
                decode=decode,
                stop=stop or (),
                sequence=sequence,
                progress=partial(bar, "Reading the prompt"),
                draft=drafter,
                draft_width=draft_width,
                lossy=lossy,
                on_block=None if json or not sys.stdout.isatty() else view.show_block,
                **sampling,
            )
            for piece in () if json else generation:
                view.write(piece)
            completion = generation.result()
        if json:
            print_json(completion)
        else:
            print(flush=True)
        _print_timings(completion)
        messages[:] = [*turn, {"role": "assistant", "content": completion.text}]

    if prompt is None:
        _chat(reply)
    else:
        reply(prompt)


def _print_timings(completion: Completion) -> None:
    timings = completion.timings
    computed = timings.prompt_tokens - timings.reused_tokens
    print(
        f"prompt: {computed} new tokens, {timings.prefill_tokens_per_second:.0f}/s; "
        f"reply: {timings.generated_tokens} tokens, {timings.decode_tokens_per_second:.1f}/s, "
        f"{timings.tokens_per_pass:.2f} per pass"
        + ("; cut off by --max-tokens or the context" if completion.finish_reason == "length" else ""),
        file=sys.stderr,
    )


def _chat(reply: Callable[[str], None]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # Gives input() line editing, where the platform has it.

        readline.parse_and_bind("set enable-bracketed-paste on")  # A paste of several lines is one turn.
    print("Ctrl-C drops a turn, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        try:
            if (text := input("> ")).strip():
                reply(text)
        except EOFError:
            return print(file=sys.stderr)
        except KeyboardInterrupt:
            print("\n(dropped)", file=sys.stderr)
        except TensorliftError as error:
            print(f"error: {error}", file=sys.stderr)
