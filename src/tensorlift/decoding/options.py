"""All that a caller may ask of one reply. Python, the commands and the server each fill in these."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from difflib import get_close_matches
from typing import Any, Self, SupportsIndex

from tensorlift.checkpoint.blocks import BlockSettings
from tensorlift.decoding.diffusion import Block
from tensorlift.decoding.modes import check_options
from tensorlift.decoding.sampling import Sampling
from tensorlift.decoding.steering import LogitsProcessor
from tensorlift.errors import BadOptionError, BadTypeError, BadValueError

MAX_LOGPROBS = 1000
_SHAPES = ("schema", "regex", "grammar")
# What other libraries call our options.
_INSTEAD = {
    **dict.fromkeys(("max_new_tokens", "max_length", "max_completion_tokens", "max_output_tokens"), "max_tokens"),
    **dict.fromkeys(("n_predict", "num_predict"), "max_tokens"),
    **dict.fromkeys(("stop_strings", "stop_sequences"), "stop"),
    **dict.fromkeys(("response_format", "json_schema", "guided_json", "format"), "schema"),
    **dict.fromkeys(("chat_template_kwargs", "enable_thinking", "reasoning_effort", "documents"), "template_args"),
    **dict.fromkeys(("assistant_model", "draft_model"), "draft"),
    **dict.fromkeys(("top_logprobs", "output_scores"), "logprobs"),
    **dict.fromkeys(("do_sample", "temp"), "temperature"),
    "repeat_penalty": "repetition_penalty",
    "functions": "tools",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """docs/decoding.md explains each."""

    max_tokens: int = 256
    stop: Sequence[str] = ()
    ignore_eos: bool = False

    temperature: float = 0.0
    seed: int | None = None
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    logits_processor: LogitsProcessor | None = None
    logprobs: int | None = None  # how many of the likeliest tokens to report beside each chosen one

    schema: object = None
    regex: str | None = None
    grammar: str | None = None

    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    generic_tools: bool = False
    template_args: Mapping[str, Any] | None = None
    continue_final_message: bool = False

    decode: str = "auto"
    draft: object = None  # a Model, or "self"
    draft_width: int | None = None
    lossy: bool = False
    on_block: Callable[[Block], None] | None = None

    @classmethod
    def of(cls, /, **given: Any) -> Self:
        """For a caller's own keywords, so that a wrong one names the right one."""
        names = [field.name for field in fields(cls)]
        for name in sorted(given.keys() - names):
            meant = [_INSTEAD[name]] if name in _INSTEAD else get_close_matches(name[:50], names, 1)
            advice = f"Use {meant[0]}" if meant else f"The options are {', '.join(names)}"
            raise BadTypeError(f"there is no option {name!r:.60}. {advice}")
        return cls(**given)

    def __post_init__(self) -> None:
        check_options(self.decode, self.draft is not None, self.draft_width, self.lossy)
        if not _is_count(self.max_tokens):
            raise BadOptionError("max_tokens", f"must be an integer, 0 or more, not {self.max_tokens!r}")
        if self.logprobs is not None and not (_is_count(self.logprobs) and self.logprobs <= MAX_LOGPROBS):
            raise BadOptionError("logprobs", f"counts alternatives, from 0 to {MAX_LOGPROBS}, not {self.logprobs!r}")
        if self.logits_processor is not None and not callable(self.logits_processor):
            raise BadOptionError("logits_processor", f"must be a function, not {self.logits_processor!r:.60}")
        for name in "ignore_eos", "parallel_tool_calls", "generic_tools", "continue_final_message":
            if not isinstance(value := getattr(self, name), bool):
                raise BadOptionError(name, f"must be True or False, not {value!r:.60}")
        if len(shapes := self._given(*_SHAPES)) > 1:
            raise BadValueError(f"a reply can follow only one of {' and '.join(shapes)}")
        if not self._given("tools") and self.tool_choice not in (None, "auto", "none"):
            raise BadOptionError("tool_choice", "asks for a tool, and no tools are given")
        if self.ignore_eos:
            self._refuse("ignore_eos", *_SHAPES, "tools")
        if self.lossy:
            self._refuse("lossy", *_SHAPES, "tools", "logits_processor")
        if self.decode == "denoise":
            self._refuse("decode='denoise'", *_SHAPES, "tools", "logits_processor", "logprobs")

    @property
    def has_shape(self) -> bool:
        return bool(self._given(*_SHAPES))

    def sampling(self, blocks: BlockSettings) -> Sampling:
        """Denoising has penalties of its own, unless the caller names others."""
        defaults = blocks if self.decode == "denoise" else Sampling()
        names = "repetition_penalty", "presence_penalty", "frequency_penalty"
        penalties = {name: getattr(self if self._given(name) else defaults, name) for name in names}
        return Sampling(self.temperature, self.top_k, self.top_p, self.min_p, **penalties, seed=self.seed)

    def _given(self, *names: str) -> list[str]:
        given = [name for name in names if getattr(self, name) is not None]
        return [name for name in given if name != "tools" or self.tools not in ([], ())]

    def _refuse(self, mode: str, *names: str) -> None:
        for name in self._given(*names):
            raise BadOptionError(name, f"does not go with {mode}")


def _is_count(value: Any) -> bool:
    return not isinstance(value, bool) and isinstance(value, SupportsIndex) and value.__index__() >= 0
