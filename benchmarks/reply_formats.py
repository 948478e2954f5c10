"""Checks the reply formats that are learnt from each chat template in a folder, such as llama.cpp's models/templates.

    python -m benchmarks.reply_formats FOLDER [--only TEMPLATE] [--walks N] [--markers KIND] [--no-thinking]

A template writes replies, and each must be read back as it was given, wherever its text is split. Then replies are
drawn at random from the format's grammar, and their calls must fit their schemas. A misreading fails the check.
Templates come without tokenizers, so each gets one with a token for every byte and every marker that it writes.
"""

import argparse
import json
import random
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jsonschema
import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from benchmarks.tables import header, row
from tensorlift.decoding.constraints.grammars import Grammars
from tensorlift.decoding.constraints.matching import Vocabulary
from tensorlift.decoding.formats import ReplyFormat, Tool, learn
from tensorlift.decoding.parts import Parsed, Parser
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.errors import TensorliftError

MARKER = re.compile(r"""<\|"\|>|<[^<>\s{}'"]{2,40}>|\[/?[A-Z_]{3,30}\]|\[e~\[""")
# A bare template does not say which of its markers are stop tokens, so they are told by their names.
STOP = re.compile(
    r"</s>|\[e~\[|</assistant>|<turn\|>|<\|tool_response>|<sep>|<SPECIAL_12>"
    r"|<.*(eos|eot|eom_id|im_end|role_end|end.of.(turn|text|sentence|msg)|end_sampling|message_sep).*>"
    r"|<\|(return|calls?)\|>",
    re.IGNORECASE,
)
VARIABLES = {"bos_token": "<s>", "eos_token": "</s>", "enable_thinking": True, "thinking": True}
THOUGHTLESS = {"enable_thinking": False, "thinking": False}
OUTCOMES = ("round trip", "refused", "misread")

STRING, INTEGER = {"type": "string"}, {"type": "integer"}
PLACE = {"type": "object", "properties": {"floor": INTEGER, "tags": {"type": "array", "items": STRING}}}
PROPERTIES: dict[str, dict[str, Any]] = {
    "body": STRING,
    "code": STRING,
    "count": INTEGER | {"minimum": -5, "maximum": 99},
    "loud": {"type": "boolean"},
    "mode": STRING | {"enum": ["fast", "faster", "7"]},
    "place": PLACE | {"additionalProperties": False},
}
SCHEMAS = {
    "send": {"properties": {key: x | {"description": "Any"} for key, x in PROPERTIES.items()}, "required": ["body"]},
    "send_all": {"properties": {}, "required": []},
}
TOOLS = [Tool(name, {"type": "object"} | schema) for name, schema in SCHEMAS.items()]
QUESTION, THOUGHT, ANSWER = "Firstask", 'Hmm, "why" <not>?\n\nÀ 思考.', 'Well, it\'s "so".\n\n- 世界 < 🌍'

Call = tuple[str, dict[str, Any]]
PLAIN: Call = ("send", {"body": "Hello there", "code": "007", "count": -3, "loud": True, "mode": "7"})
NESTED: Call = ("send", {"body": "x", "place": {"floor": 2, "tags": ["a", "1"]}})
AWKWARD: Call = ("send", {"body": 'Say "hi",\n\tthen C:\\new {é: [世界 🌍]}\n', "code": ""})
EMPTY: Call = ("send_all", {})


class Bench:
    """A bare template, with a tokenizer and its learnt format."""

    def __init__(self, source: str, markers: str = "special", variables: dict[str, Any] = VARIABLES) -> None:
        """The `markers` are "special" tokens, "added" ones, or "plain" text."""
        self.source, self._variables = source, variables
        sample = ""  # some templates put their markers together from pieces
        with suppress(TensorliftError):
            sample = self.chat({"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Why?"})
        self.markers = sorted({"</s>", *MARKER.findall(source + sample)})
        self.stops = list(filter(STOP.fullmatch, self.markers))
        self.format: ReplyFormat = learn(self.render, self.stops, source)
        names = sorted(pre_tokenizers.ByteLevel.alphabet())
        self.tokenizer = backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        backend.add_special_tokens(self.markers if markers == "special" else self.stops)
        backend.add_tokens(self.markers if markers == "added" else [])
        added = {x: token.content for x, token in backend.get_added_tokens_decoder().items()}
        tokenizer: Any = SimpleNamespace(to_json=backend.to_str, size=backend.get_vocab_size(), added_tokens=added)
        self.vocabulary = Vocabulary(tokenizer, tokenizer.size, [*map(backend.token_to_id, self.stops)])

    def render(self, messages: list[Any], tools: object, asks: bool) -> str:
        return render_chat(self.source, messages, self._variables, asks, tools)

    def chat(self, *replies: dict[str, Any], asks: bool = True) -> str:
        """From the question on."""
        functions = [{"name": x.name, "description": "Any", "parameters": x.parameters} for x in TOOLS]
        tools = [{"type": "function", "function": function} for function in functions]
        whole = self.render([{"role": "user", "content": QUESTION}, *replies], tools, asks and not replies)
        return whole.rpartition(QUESTION)[2]

    def written(self, thought: str = "", answer: str = "", calls: Sequence[Call] = ()) -> tuple[str, str]:
        """What comes before a reply, and the reply up to its stop token."""
        thought = thought if self._variables["thinking"] else ""
        message: dict[str, Any] = {"role": "assistant", "content": answer}
        message |= {"reasoning_content": thought, "reasoning": thought}
        functions = [{"name": name, "arguments": arguments} for name, arguments in calls]
        if calls:
            message["tool_calls"] = [
                {"id": f"call0000{x}", "type": "function", "function": one} for x, one in enumerate(functions)
            ]
        prompt, whole, unasked = self.chat(), self.chat(message), self.chat(asks=False)
        # Some templates put instructions after the last message, whichever it is.
        if len(postscript := _common_start(unasked[::-1], whole[::-1])[::-1]) > 200:
            prompt, whole = prompt.replace(postscript, ""), whole.replace(postscript, "")
        shared = _common_start(prompt, whole)
        if shared != prompt:
            shared = re.sub(r"(<[^>]*|\w+)\Z", "", shared)
        text = re.split("|".join(map(re.escape, self.stops)), whole[len(shared) :])[0]
        if text.startswith("</") and prompt.endswith(text[: text.find(">") + 1]):
            return prompt, text.partition(">")[2]  # it has closed the reasoning already
        if text.startswith("</") or (thought and text.startswith(thought) and not shared.endswith(">")):
            shared = prompt  # it opens the reasoning in other words than a past turn does
        return shared, text

    def accepts(self, grammars: Grammars, text: str) -> bool:
        ids = [*self.tokenizer.encode(text).ids, self.vocabulary.stop_ids[0]]
        return self.vocabulary.constraint(grammars).allowed(ids) == len(ids)

    def walk(self, grammars: Grammars, seed: int, limit: int = 600) -> str | None:
        """A reply that the grammar allows, or None if it grows too long. It is drawn to say markers where it may."""
        chance, constraint = random.Random(seed), self.vocabulary.constraint(grammars).copy()
        calls = self.format.calls
        spellings = re.findall(r"'((?:[^'\\]|\\.)+)'", repr((self.format.reasoning, calls)))
        phrases = [x.replace("\\n", "\n").replace("⟨name⟩", "send").replace("⟨key⟩", "code") for x in spellings]
        phrases += [*self.markers, *self.stops[:1] * 5, *'"\'",]}\\\n 7é', "null", "true"]
        ids: list[int] = []
        wished: list[int] = []
        while len(ids) < limit:
            allowed = np.flatnonzero(constraint.masked(np.zeros(self.vocabulary.size)) == 0).tolist()
            if not wished or wished[0] not in allowed:
                tries = (self.tokenizer.encode(x).ids for x in chance.choices(phrases, k=4))
                wished = next((x for x in tries if x[0] in allowed), [chance.choice(allowed)])
            if (token := wished.pop(0)) in self.vocabulary.stop_ids:
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            constraint.advance(token)
            ids.append(token)
        return None


def _common_start(first: str, second: str) -> str:
    return first[: sum(takewhile(bool, map(eq, first, second)))]


def parse(parser: Parser, pieces: Iterable[str], is_cut: bool = False) -> Parsed:
    return Parsed.of([*(part for piece in pieces for part in parser.push(piece)), *parser.finish(is_cut)])


def misreading(bench: Bench, thought: str = "", answer: str = "", calls: Sequence[Call] = ()) -> str:
    """Empty if the reply is read back as it was given, at every split. What the template leaves out is not missed."""
    prompt, text = bench.written(thought, answer, calls)
    whole = parse(bench.format.parser(prompt, TOOLS), [text])
    for pieces in [*([text[:x], text[x:]] for x in range(1, len(text))), list(text)]:
        if parse(bench.format.parser(prompt, TOOLS), pieces) != whole:
            return f"differs when split as {pieces!r}"
    wanted = [x if x in text else "" for x in (thought, answer)]
    read = [(whole.reasoning or "").strip(), whole.content.strip()]
    read_calls = [[call.name, call.arguments] for call in whole.whole_calls()]
    is_text_right = read == wanted or (
        calls and read == wanted[::-1]
    )  # words before a call may be written as a thought
    if not is_text_right or json.dumps(read_calls, sort_keys=True) != json.dumps(calls, sort_keys=True):
        return f"{text!r} is read as {whole}"
    return ""


def invalid_walk(bench: Bench, seeds: Collection[int], count: Counter[str]) -> str:
    """Empty if each reply that is drawn from the grammar obeys its tool choice and the schemas."""
    prompt = bench.chat()
    for seed in seeds:
        choice: Any = ("required", "auto")[seed % 2]
        grammars = bench.format.grammars(bench.vocabulary, prompt, TOOLS, choice)
        if grammars is None or (text := bench.walk(grammars, seed)) is None:
            continue
        parsed = parse(bench.format.parser(prompt, TOOLS), [text])
        count.update(replies=1, calls=len(parsed.calls))
        calls = parsed.whole_calls()
        validators = {tool.name: jsonschema.Draft202012Validator(tool.parameters) for tool in TOOLS}
        is_valid = len(calls) == len(parsed.calls) and all(validators[x.name].is_valid(x.arguments) for x in calls)
        if not is_valid or (choice == "required" and (not calls or parsed.content.strip())):
            return f"the grammar allows {text!r}, which is read as {parsed}"
    return ""


def writes(bench: Bench, word: str, *replies: dict[str, Any]) -> bool:
    for reply in replies:
        with suppress(TensorliftError):
            if word in bench.written(**reply)[1]:
                return True
    return False


def writes_calls(bench: Bench) -> bool:
    """A template that reads calls and then fails on them counts too."""
    with suppress(TensorliftError):
        call = {"id": "call00001", "type": "function", "function": {"name": "send", "arguments": {"body": "Oslo"}}}
        return "Oslo" in bench.chat({"role": "assistant", "content": "", "tool_calls": [call]})
    return "tool_calls" in bench.source


def call_replies(bench: Bench) -> list[dict[str, Any]]:
    assert bench.format.calls is not None
    thought = {"thought": THOUGHT} if bench.format.reasoning else {}
    # Every marker of a call, inside a string. A few templates alter some, or escape them.
    own = [*MARKER.findall(bench.written(THOUGHT, calls=[PLAIN])[1]), "</tool_call>"]
    own = [x for x in own if writes(bench, f"a {x} b", {"calls": [("send", {"body": f"a {x} b"})]})]
    marked: Call = ("send", {"body": f"a {' b '.join(dict.fromkeys(own))} c"})
    groups = [[PLAIN], [NESTED], [AWKWARD], [EMPTY], [marked]]
    groups += [[PLAIN, EMPTY], [NESTED, AWKWARD]] if bench.format.calls.next else []
    replies: list[dict[str, Any]] = [{"calls": calls} | thought for calls in groups]
    with suppress(TensorliftError):  # some templates take no words beside a call, or end the turn after them
        replies += [{"answer": ANSWER, "calls": [PLAIN]}] * ("Hello" in bench.written("", ANSWER, [PLAIN])[1])
    return replies


def unspelt(bench: Bench) -> list[str]:
    """The cases in which the grammar does not accept the template's own spelling."""
    assert bench.format.calls is not None
    cases = {"plain": [PLAIN], "empty": [EMPTY], "nested": [NESTED], "awkward": [AWKWARD]}
    cases |= {"parallel": [EMPTY, PLAIN]} if bench.format.calls.next else {}
    failed = []
    for case, calls in cases.items():
        prompt, text = bench.written(THOUGHT, calls=calls)
        if bench.format.reasoning and THOUGHT not in text and prompt.endswith(bench.format.reasoning.open):
            prompt = ""
        grammars = bench.format.grammars(bench.vocabulary, prompt, TOOLS)
        assert grammars is not None
        failed += [] if bench.accepts(grammars, text) else [case]
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", metavar="TEMPLATE", default="", help="check those whose names match this regex")
    parser.add_argument("--walks", type=int, default=10, help="replies to draw from each grammar")
    parser.add_argument("--markers", choices=["special", "added", "plain"], default="special", help="the kind of token")
    parser.add_argument("--no-thinking", dest="thinking", action="store_false", help="ask the templates for none")
    options = parser.parse_args()
    if not (paths := [x for x in sorted(options.folder.glob("*.jinja")) if re.search(options.only, x.stem)]):
        parser.error(f"{options.folder} holds no such .jinja file")
    counts: dict[str, Counter[str]] = {"Tool calls": Counter(), "Reasoning": Counter()}
    grammar: Counter[str] = Counter()

    def record(what: str, name: str, refusal: str, wrong: str) -> None:
        outcome = "refused" if refusal else "misread" if wrong else "round trip"
        counts[what][outcome] += 1
        if refusal or wrong:
            print(f"{outcome}: {name}: {what}: {refusal or wrong:.900}")

    for path in paths:
        bench = Bench(
            path.read_text(encoding="utf-8"), options.markers, VARIABLES | ({} if options.thinking else THOUGHTLESS)
        )
        if bench.format.calls:
            wrong = next(filter(None, (misreading(bench, **reply) for reply in call_replies(bench))), "")
            record("Tool calls", path.stem, "", wrong or invalid_walk(bench, range(options.walks), grammar))
            grammar.update(formats=1, exact=not (failed := unspelt(bench)))
            if failed:
                print(f"spelt otherwise: {path.stem}: {', '.join(failed)}")
        elif writes_calls(bench):
            record("Tool calls", path.stem, bench.format.refusal, "its calls are overlooked")
        replies = [{"thought": THOUGHT, "answer": ANSWER}, {"thought": THOUGHT, "calls": [PLAIN]}]
        if thinking := [reply for reply in replies if writes(bench, THOUGHT, reply)]:
            usable = [reply for reply in thinking if bench.format.calls or "calls" not in reply]
            wrong = next(filter(None, (misreading(bench, **reply) for reply in usable)), "")
            record("Reasoning", path.stem, "" if bench.format.reasoning else "no marker opens it", wrong)
    print(f"\n{len(paths)} templates\n\n{header(['They write', 'Templates', *map(str.capitalize, OUTCOMES)])}")
    for what, count in counts.items():
        print(row([what, str(count.total()), *(str(count[x]) for x in OUTCOMES)]))
    print(f"\n{grammar['exact']} of {grammar['formats']} grammars accept their template's spelling in every case")
    print(f"{grammar['replies']} replies with {grammar['calls']} calls were drawn from them")
    raise SystemExit(any(count["misread"] for count in counts.values()))


if __name__ == "__main__":
    main()
