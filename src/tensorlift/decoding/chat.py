"""From messages and a caller's options to a prompt's ids, with the parser and the grammar of its reply."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from tensorlift.decoding.options import Options
from tensorlift.decoding.parts import Parser
from tensorlift.decoding.tokenizer import Message, Tokenizer
from tensorlift.errors import BadOptionError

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
    if options.tools:
        raise BadOptionError("tools", "is not supported")
    prompt = tokenizer.prompts.make(
        messages,
        (),
        options.template_args,
        allows_generic=options.generic_tools,
        continues=options.continue_final_message,
        limit=limit,
    )
    return Turn(prompt.ids, grammars={"answer": answer} if answer else None)
