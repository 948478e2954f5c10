"""What every request for a reply has, whichever its dialect."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.sampling import Sampling
from tensorlift.decoding.templates.tools import MAX_TOOLS
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.model import Prompt
from tensorlift.server.dialects.body import Body, Task
from tensorlift.server.dialects.writer import Json, Writer

Count = Annotated[int, Meta(ge=1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TokenId = Annotated[int, Meta(ge=0, lt=2**31)]
Stop = Annotated[str, Meta(max_length=256)]
Stops = Annotated[list[Stop], Meta(max_length=16)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
MESSAGES = Meta(min_length=1, max_length=10_000)
TOOLS = Meta(max_length=MAX_TOOLS)

# Of both of OpenAI's APIs.
OPENAI_IGNORED = frozenset({
    *("metadata", "safety_identifier", "service_tier", "store", "user"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
})  # fmt: skip
ANY_OBJECT = {"type": "object"}


class Asking(Body, kw_only=True):
    """No one API has all these fields, and other local servers add them. An absent one takes the server's default."""

    task: ClassVar[Task | None] = "generate"
    prompt_field: ClassVar[str]
    # The fields of the options that have other names here, for errors to name.
    option_fields: ClassVar[Mapping[str, str]] = {"template_args": "chat_template_kwargs"}

    stream: bool = False
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        if self.top_k == -1:
            self.top_k = 0

    def prompts(self) -> Sequence[Prompt]:
        """A chat is in the form of OpenAI's chat completions."""
        raise NotImplementedError

    def options(self) -> dict[str, Any]:
        """By the names of `Options`. None leaves one at its default."""
        return {name: getattr(self, name) for name in (*Sampling.__struct_fields__, "ignore_eos")}

    def writer(self, model: str, tokenizer: Tokenizer, decoders: list[Decoder]) -> Writer:
        raise NotImplementedError

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def choices_per_prompt(self) -> int:
        return 1

    @property
    def scores_prompt(self) -> bool:
        return False

    def field_of(self, option: str) -> str:
        return self.option_fields.get(option, option)


def template_args(given: Json | None, effort: Effort | None, thinks: bool | None = None, **more: object) -> Json | None:
    """Some templates read a level of effort, and others a switch. The caller's own arguments win."""
    if thinks is None and effort:
        thinks = effort != "none"
    derived = {"enable_thinking": thinks, "reasoning_effort": effort} | more
    return {name: value for name, value in derived.items() if value is not None} | (given or {}) or None


def function_tool(name: str, description: str | None, parameters: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in fields.items() if value is not None}}
