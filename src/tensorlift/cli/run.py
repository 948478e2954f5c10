"""`tensorlift run`."""

import sys
from functools import partial
from typing import Annotated

import typer

from tensorlift.cli import options
from tensorlift.cli.asking import Asker, Asking
from tensorlift.cli.chat import Chat
from tensorlift.cli.output import ProgressBar, print_json
from tensorlift.cli.prompts import whole_prompt
from tensorlift.cli.reply_view import ReplyView
from tensorlift.decoding.completion import Completion, Timings
from tensorlift.decoding.drafting.advice import self_draft_advice
from tensorlift.model import Model, Prompt
from tensorlift.runtime.sequence import Sequence

_LEAST_STEPS = 16
_WELL_DRAFTED = 1.5  # tokens per pass


@options.grouped()
def run(
    model: options.ModelName,
    prompt: Annotated[
        str | None, typer.Argument(help="Read from stdin if absent. In a terminal, starts a chat.")
    ] = None,
    file: Annotated[
        list[str] | None, typer.Option(help="Text to put after the prompt; - is stdin. May be repeated.")
    ] = None,
    json: options.Json = False,
    *,
    asking: Asking,
    loading: options.Loading,
) -> None:
    """Stream a reply to a prompt, or chat."""
    asked = asking.options()
    prompt = whole_prompt(prompt, file or [])
    asker = Asker.load(model, loading, asking, asked)
    reply = partial(_reply, asker, asker.model.sequence(), json)
    if prompt is None:
        Chat(asker, reply).run()
    else:
        reply(asker.prompt(prompt))


def _reply(asker: Asker, sequence: Sequence, json: bool, prompt: Prompt) -> Completion:
    is_watched, is_first = sys.stdout.isatty() and not json, not len(sequence)
    with ProgressBar() as bar, ReplyView(asker.model.tokenizer) as view:
        generation = asker.model.stream(
            prompt,
            sequence=sequence,
            progress=partial(bar, "Reading the prompt"),
            on_block=view.show_block if is_watched else None,
            **asker.options,
        )
        if is_watched:
            for part in generation.parts():
                view.write(part)
        elif not json:
            for piece in generation:
                print(piece, end="", flush=True)
        completion = generation.result()
    if json:
        print_json(completion)
    else:
        print(flush=True)
    _print_timings(completion)
    if is_first and asker.options.get("decode") == "auto" and "draft" not in asker.options:
        _suggest_drafts(asker.model, completion.timings)
    return completion


def _suggest_drafts(model: Model, timings: Timings) -> None:
    """Unless the reply was too short to matter, or lookup has already done as much."""
    was_slow = timings.decode_steps >= _LEAST_STEPS and timings.tokens_per_pass < _WELL_DRAFTED
    if was_slow and (advice := self_draft_advice(model.engine)):
        print(advice, file=sys.stderr)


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
