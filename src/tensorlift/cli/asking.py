"""The flags that say what reply is wanted, which `run` and `batch` share."""

import sys
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal, NamedTuple

import typer

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.cli.options import Loading
from tensorlift.cli.output import load_with_draft
from tensorlift.cli.prompts import parsed_json, read_text
from tensorlift.decoding.options import Options
from tensorlift.decoding.tokenizer import Message
from tensorlift.errors import BadValueError, PromptTooLongError
from tensorlift.model import Model, Prompt


def _flag(help: str, metavar: str | None = None) -> Any:
    return typer.Option(help=help, metavar=metavar)


class Asking(NamedTuple):
    """All but the first three are named as the fields of `Options`. None is a flag that was not given."""

    system: Annotated[str | None, _flag("A system message.")] = None
    raw: Annotated[bool, typer.Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False
    sampling: Annotated[
        Literal["default", "checkpoint"], _flag("'checkpoint' starts from what generation_config.json suggests.")
    ] = "default"

    max_tokens: Annotated[int, typer.Option(min=0, help="The longest reply.")] = 512
    temperature: Annotated[float | None, _flag("0, the default, always takes the likeliest token.")] = None
    top_k: Annotated[int | None, _flag("Keep this many tokens. 0, the default, keeps all.")] = None
    top_p: Annotated[float | None, _flag("Keep the likeliest tokens that hold this much probability.")] = None
    min_p: Annotated[float | None, _flag("Drop tokens below this share of the best one's probability.")] = None
    repetition_penalty: Annotated[float | None, _flag("Scales down logits of tokens in the reply.")] = None
    presence_penalty: Annotated[float | None, _flag("Is taken from logits of tokens in the reply.")] = None
    frequency_penalty: Annotated[float | None, _flag("The same, once per occurrence.")] = None
    seed: Annotated[int | None, _flag("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, _flag("End the reply at this text. May be repeated.")] = None

    schema: Annotated[str | None, _flag("A JSON schema that the reply must follow.", "FILE")] = None
    regex: Annotated[str | None, _flag("A regular expression that the whole reply must match.")] = None
    grammar: Annotated[str | None, _flag("A Lark or GBNF grammar that the reply must follow.", "FILE")] = None
    tools: Annotated[str | None, _flag("A JSON list in OpenAI's form. Calls are printed, never run.", "FILE")] = None
    generic_tools: Annotated[
        bool, typer.Option("--generic-tools", help="Describe the tools in the prompt, if the template has no way to.")
    ] = False
    template_args: Annotated[str | None, _flag("Variables for the chat template, as an object.", "JSON")] = None

    decode: Annotated[str, _flag("auto, causal or draft, which give the same reply, or denoise.")] = "auto"
    draft: Annotated[str | None, _flag("A smaller model to draft with, or 'self' for a 4-bit copy.", "MODEL")] = None
    draft_width: Annotated[int | None, _flag("Rows per pass. Defaults to what measures fastest.")] = None
    lossy: Annotated[bool, typer.Option("--lossy", help="Accept any plausible draft. Changes the reply.")] = False

    def options(self) -> dict[str, Any]:
        """With the files read. They are checked as far as they can be without the model, which may be slow to load."""
        given = {name: x for name, x in self._asdict().items() if x is not None}
        for name in "system", "raw", "sampling":
            given.pop(name, None)
        for name in given.keys() & {"schema", "tools"}:
            given[name] = parsed_json(read_text(given[name]), given[name])
            if given[name] is None:
                raise BadValueError(f"the file of --{name} holds only null")
        if self.grammar is not None:
            given["grammar"] = read_text(self.grammar)
        if self.template_args is not None:
            given["template_args"] = parsed_json(self.template_args, "--template-args")
            if not isinstance(given["template_args"], dict):
                raise BadValueError("""--template-args must be a JSON object, such as '{"enable_thinking": false}'""")
        Options.of(**given).sampling(BlockSettings())
        return given


class Asker(NamedTuple):
    """A model, with the way to ask it."""

    model: Model
    options: dict[str, Any]
    system: str | None = None
    is_raw: bool = False

    @classmethod
    def load(cls, name: str, loading: Loading, asking: Asking, options: dict[str, Any]) -> "Asker":
        (model, draft), is_raw = load_with_draft(name, loading, asking.draft), asking.raw
        if draft is not None:
            options = options | {"draft": draft}
        if asking.sampling == "checkpoint":
            if not model.checkpoint_sampling:
                print("This checkpoint suggests no sampling, so the defaults hold.", file=sys.stderr)
            options = model.checkpoint_sampling | options
        if not is_raw and not (model.tokenizer and model.tokenizer.has_chat_template):
            is_raw = True
            print("This model has no chat template, so the prompt is continued as it is.", file=sys.stderr)
        for flag in "system", "tools", "template_args":
            if is_raw and getattr(asking, flag) is not None:
                raise BadValueError(f"--{flag.replace('_', '-')} needs the model's chat template")
        asker = cls(model, options, asking.system, is_raw)
        asker.check()
        return asker

    def check(self) -> None:
        """Runs nothing, but fails now if every turn of a chat or line of a batch would."""
        any_id = next(x for x in count() if x not in self.model.engine.image.padding)
        with suppress(PromptTooLongError):
            self.model.stream([any_id] if self.is_raw else self.prompt("Hello"), **self.options)

    @property
    def opening(self) -> list[Message]:
        return [] if self.system is None else [{"role": "system", "content": self.system}]

    def prompt(self, text: str) -> Prompt:
        return text if self.is_raw else [*self.opening, {"role": "user", "content": text}]
