"""From messages and a caller's options to a prompt's ids, with the parser and the grammar of its reply."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorlift.decoding.options import Options
from tensorlift.decoding.parts import Parser
from tensorlift.decoding.tokenizer import Message, Tokenizer

if TYPE_CHECKING:
    from tensorlift.decoding.constraints.grammars import Grammar, Grammars
    from tensorlift.decoding.constraints.matching import Vocabulary


class Turn(NamedTuple):
    ids: list[int]
    new_parser: Callable[[], Parser] = Parser
    grammars: "Grammars | None" = None  # of the whole reply


def next_turn(
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    options: Options,
    answer: "Grammar | None",
    vocabulary: Callable[[], "Vocabulary"],
    limit: int,
) -> Turn:
    """`answer` is the grammar of the reply's content. The vocabulary is asked for only if there is a grammar."""
    # Imported here, so that a raw prompt does not wait for the formats.
    from tensorlift.decoding.templates.tools import checked_choice, checked_tools

    tools = checked_tools(options.tools)
    choice = checked_choice(options.tool_choice, tools, options.parallel_tool_calls)
    prompt = tokenizer.prompts.make(
        messages,
        tools,
        options.template_args,
        allows_generic=options.generic_tools,
        continues=options.continue_final_message,
        limit=limit,
    )
    reply_format = prompt.traits.reply_format(has_tools=bool(tools))
    ending, continued = prompt.ending, prompt.continued
    allowed = [tool.signature for tool in choice.allowed]
    grammars = None
    if tools or answer:
        from tensorlift.decoding.constraints.grammars import within_time_limit

        tokens = vocabulary()
        with within_time_limit():
            grammars = reply_format.grammars(
                tokens, ending, allowed, choice.mode, choice.is_parallel, answer=answer, continued=continued
            )
    convention = prompt.traits.convention if tools else None

    def new_parser() -> Parser:
        parser = reply_format.parser(ending, [] if choice.mode == "none" else allowed, continued, answer is not None)
        return convention.noting(parser, prompt.ids) if convention else parser

    return Turn(prompt.ids, new_parser, grammars)
