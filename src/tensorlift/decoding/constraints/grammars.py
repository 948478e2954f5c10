"""Schemas, regexes and grammars as llguidance takes them. Each is checked alone, so that an error names its option."""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, gbnf_to_lark, regex_to_lark

from tensorlift.decoding.constraints.schemas import MAX_CHARACTERS, checked_schema, has_one_of, is_plain, narrowed
from tensorlift.decoding.constraints.trial import problem_in_trial
from tensorlift.decoding.options import Options
from tensorlift.errors import BadOptionError

# {"json_schema": ...} or {"lark_grammar": ...}
Grammar = dict[str, object]
# The first is the reply's. A Lark grammar refers to another as @name.
Grammars = dict[str, Grammar]

LIMITS = LLParserLimits(verbose_errors=False)
# For all of a request's schemas, since each may take its own second. A retry gets further, as trials are remembered.
MAX_SECONDS_IN_ALL = 10.0
_deadline = ContextVar("deadline", default=float("inf"))
# llguidance's messages name the keyword, except these.
_KEYWORDS = {"regex": "pattern", "Resource": "$ref", "Pointer": "$ref", "Anchor": "$ref"}
# As a word of a Lark rule. Strings and regexes are matched too, in the first group, so that they are passed over.
_SPECIAL_TOKEN = re.compile(r"""("(?:[^"\\\n]|\\.)*+"?|/(?:[^/\\\n]|\\.)*+/?)|<[^<>\s]+>""")


def answer_grammar(options: Options, vocabulary: LLTokenizer) -> Grammar:
    """Of whichever of `schema`, `regex` and `grammar` is given."""
    if options.regex is not None:
        return _regex_grammar(options.regex, vocabulary)
    if options.grammar is not None:
        return _lark_grammar(options.grammar, vocabulary)
    return schema_grammar(options.schema, "schema")


@contextmanager
def within_time_limit() -> Iterator[None]:
    before = _deadline.set(time.monotonic() + MAX_SECONDS_IN_ALL)
    try:
        yield
    finally:
        _deadline.reset(before)


def schema_grammar(
    schema: object, option: str, *, separators: tuple[str, str] = (", ", ": "), lenient: bool = False
) -> Grammar:
    """JSON on one line. Free white space would leave no token forced, and a model can get lost in it.

    If `lenient`, the keywords that cannot be enforced are passed over.
    """
    if time.monotonic() > _deadline.get():
        raise BadOptionError(option, f"take more than {MAX_SECONDS_IN_ALL:g} seconds to compile in all")
    style = {"item_separator": separators[0], "key_separator": separators[1], "whitespace_flexible": False}
    guidance = {"x-guidance": style | {"lenient": lenient}}
    given = checked_schema(schema, option)
    ready = narrowed(given)
    # Closing their objects would hide that two branches overlap.
    tried: Grammar = {"json_schema": (given if has_one_of(given) else ready) | guidance}
    if problem := problem_with({"schema": tried}) if is_plain(given) else _problem_in_trial(tried):
        keyword = next((f"`{name}`: " for word, name in _KEYWORDS.items() if problem.startswith(word)), "")
        raise BadOptionError(option, f"cannot be enforced: {keyword}{problem}")
    return {"json_schema": ready | guidance}


def _regex_grammar(regex: object, vocabulary: LLTokenizer) -> Grammar:
    # In Rust, \d and \w would also take the digits and letters of every script.
    return _checked(f"start: /{regex_to_lark(_text(regex, 'regex'), 'dw')}/", "regex", vocabulary)


def _lark_grammar(source: object, vocabulary: LLTokenizer) -> Grammar:
    """From Lark, or llama.cpp's GBNF."""
    text = _text(source, "grammar")
    try:
        lark = gbnf_to_lark.any_to_lark(text)
    except Exception as error:  # Its parser raises no class of its own.
        raise BadOptionError("grammar", f"has no Lark rule `start:`, and is not GBNF either: {error!s:.300}") from error
    return _checked(lark, "grammar", vocabulary)


def joined(grammars: Grammars) -> str:
    return json.dumps({"grammars": [{"name": name} | grammar for name, grammar in grammars.items()]})


def problem_with(grammars: Grammars, vocabulary: LLTokenizer | None = None) -> str:
    is_error, messages = LLMatcher.validate_grammar_with_warnings(joined(grammars), vocabulary, limits=LIMITS)
    return one_line(messages[0]) if is_error else ""


def _problem_in_trial(grammar: Grammar) -> str:
    return one_line(problem_in_trial(joined({"tried": grammar})))


def one_line(message: str) -> str:
    """Without a backtrace, or the advice on llguidance's own options, which a caller cannot set."""
    if "has_pending_lexeme_bytes" in message:  # an assertion of its parser
        return "a terminal that has not ended may be followed only by a special token. Put it in a [lazy] rule"
    words = " ".join(re.sub(r"\^+|<non-verbose/?>|Enable '.*|<backtrace>(?s:.*)", "", message).split())
    return words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"


def _text(value: object, option: str) -> str:
    if not isinstance(value, str) or not value:
        raise BadOptionError(option, f"must be a string that is not empty, not {value!r:.60}")
    if len(value) > MAX_CHARACTERS:
        raise BadOptionError(option, f"has more than {MAX_CHARACTERS:,} characters")
    if re.search("[\ud800-\udfff]", value):
        raise BadOptionError(option, "has a lone surrogate")
    return value


def _checked(lark: str, option: str, vocabulary: LLTokenizer) -> Grammar:
    grammar: Grammar = {"lark_grammar": lark}
    over_bytes: Grammar = {"lark_grammar": _SPECIAL_TOKEN.sub(lambda match: match[1] or "<[1]>", lark)}
    if problem := _problem_in_trial(over_bytes) or problem_with({option: grammar}, vocabulary):
        raise BadOptionError(option, f"cannot be enforced: {problem}")
    return grammar
