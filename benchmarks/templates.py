"""Checks what fine-tuning learns under each chat template in a folder, such as llama.cpp's models/templates.

    python -m benchmarks.templates FOLDER [--show TEMPLATE]

A template may refuse a row, or leave a message out if a note says so. Anything else that is wrong fails the check.
Templates come without tokenizers, so each gets one with a token for every byte and every marker that it writes.
"""

import argparse
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, TokenizersBackend

from benchmarks.tables import header, row
from tensorlift.decoding.templates.chat_template import render_chat
from tensorlift.errors import TensorliftError
from tensorlift.training.examples import Reader

MARKER = re.compile(r"<[^<>\s{}'\"]{2,40}>|\[/?[A-Z_]{3,30}\]")
STOP = re.compile(r"eo[st]|<turn|end(?!_(text|response|message|think))|</assistant", re.IGNORECASE)
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tooltext", "parameters": SCHEMA}}]
ARGUMENTS = {"city": "Oslo"}
# Each message holds one of these words.
GIVEN = {"Systemtext": "system", "Firstask": "user", "Secondask": "user", "Resulttext": "tool"}
REPLIED = ("Firstreply", "Secondreply", "Oslo")
OUTCOMES = ("right", "noted", "refused", "wrong")


def message(role: str, content: Any, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def calling(arguments: Any, content: str | None, result: Any = "Resulttext") -> dict[str, Any]:
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    results = [] if result is None else [message("tool", result, tool_call_id=call["id"], name="weather")]
    return {"messages": [CHAT[0], message("assistant", content, tool_calls=[call]), *results, CHAT[3]], "tools": TOOLS}


def in_parts(messages: list[Any]) -> list[Any]:
    return [x | {"content": [{"type": "text", "text": x["content"]}]} for x in messages]


SYSTEM = message("system", "Systemtext")
CHAT = [
    message("user", "Firstask"),
    message("assistant", "Firstreply"),
    message("user", "Secondask"),
    message("assistant", "Secondreply"),
]
# The rows of a case must all give the same examples.
CASES: dict[str, list[dict[str, Any]]] = {
    "One turn, as strings and as parts": [{"messages": x} for x in (CHAT[:2], in_parts(CHAT[:2]))],
    "System and two turns, likewise": [{"messages": x} for x in ([SYSTEM, *CHAT], in_parts([SYSTEM, *CHAT]))],
    "Two turns with tools": [{"messages": CHAT, "tools": TOOLS}],
    "A call, with an object and with JSON text": [calling(x, None) for x in (ARGUMENTS, json.dumps(ARGUMENTS))],
    "A call after some words, likewise": [calling(x, "Firstreply") for x in (ARGUMENTS, json.dumps(ARGUMENTS))],
    "A result that is a list of data": [calling(ARGUMENTS, None, [{"found": "Resulttext"}])],
    "An empty result": [calling(ARGUMENTS, None, "")],
    "A call with no result": [calling(ARGUMENTS, None, None)],
}


class Reading(NamedTuple):
    examples: list[list[tuple[str, bool]]]  # runs of text, and whether each is learnt
    notes: list[str]
    refusal: str = ""


def reader_of(template: str, folder: Path) -> Callable[[dict[str, Any]], Reading]:
    names = ["<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_tokens(sorted(set(MARKER.findall(template))))
    tokens = {"bos_token": "<s>", "eos_token": "</s>"}
    TokenizersBackend(tokenizer_object=backend, chat_template=template, **tokens).save_pretrained(folder)
    # Those markers after a reply whose names say that they end it are taken to be stop tokens.
    stops = [1]
    for tools in None, TOOLS:
        with suppress(TensorliftError, IndexError):
            after = render_chat(template, CHAT[:3], tokens, False, tools).partition("Firstreply")[2]
            closing = MARKER.findall(after.partition("Secondask")[0])
            stops += [backend.token_to_id(x) for x in closing if STOP.search(x)]
    config = LlamaConfig(vocab_size=10**4, max_position_embeddings=10**6, eos_token_id=[x for x in stops if x])
    config.save_pretrained(folder)
    reader = Reader(folder, 10**6, datetime(2001, 2, 3))

    def read(data: dict[str, Any]) -> Reading:
        (path := folder / "row.jsonl").write_text(json.dumps(data))
        notes: list[str] = []
        try:
            examples = reader.examples(path, notes.append)
        except TensorliftError as error:
            return Reading([], [], str(error).partition("line 1: ")[2])
        runs = []
        for ids, learnt in examples:
            cuts = np.flatnonzero(np.diff(learnt)) + 1
            pieces = zip(np.split(ids, cuts), np.split(learnt, cuts), strict=True)
            runs.append([(reader.tokenizer.decode(some), bool(flags[0])) for some, flags in pieces])
        return Reading(runs, notes)

    return read


def outcome(rows: list[dict[str, Any]], readings: list[Reading]) -> tuple[str, str]:
    """One of OUTCOMES, and its cause."""
    first, given = readings[0], json.dumps(rows[0])
    if any(x.examples != first.examples for x in readings):
        return "wrong", "the forms give different examples"
    if first.refusal:
        return "refused", first.refusal
    learnt = "\n".join(text for example in first.examples for text, is_learnt in example if is_learnt)
    last = "".join(text for text, _ in first.examples[-1])
    if leaked := [word for word in (*GIVEN, "Tooltext") if word in learnt]:
        return "wrong", f"{leaked[0]} is learnt"
    if '\\"city' in learnt:
        return "wrong", "the arguments are learnt escaped"
    if twice := [word for word in REPLIED if learnt.count(word) > 1]:
        return "wrong", f"{twice[0]} is learnt twice"
    missing = {f"the role {role}" for word, role in GIVEN.items() if word in given and word not in last}
    missing |= {"a part of a reply" for word in REPLIED if word in given and word not in learnt}
    missing |= {"the tools"} if "Tooltext" in given and "weather" not in last.replace(learnt, "") else set()
    if silent := [what for what in missing if not any(what in note for note in first.notes)]:
        return "wrong", f"{silent[0]} vanishes with no note"
    return ("noted", "; ".join(first.notes)) if first.notes else ("right", "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--show", metavar="TEMPLATE", help="print what is learnt where the name matches this regex")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.jinja"))):
        parser.error(f"{options.folder} holds no .jinja file")
    counts: dict[str, Counter[str]] = {case: Counter() for case in CASES}
    for path in paths:
        with tempfile.TemporaryDirectory() as folder:
            read = reader_of(path.read_text(encoding="utf-8"), Path(folder))
            for case, rows in CASES.items():
                readings = list(map(read, rows))
                result, cause = outcome(rows, readings)
                counts[case][result] += 1
                if result != "right":
                    print(f"{result}: {path.stem}: {case}: {cause:.120}")
                if options.show and re.search(options.show, path.stem):
                    runs = (run for example in readings[0].examples for run in example)
                    print(f"learnt: {path.stem}: {case}:", [text for text, is_learnt in runs if is_learnt])
    print(f"\n{len(paths)} templates\n\n{header(['Row', *map(str.capitalize, OUTCOMES)])}")
    for case, count in counts.items():
        print(row([case, *(str(count[x]) for x in OUTCOMES)]))
    raise SystemExit(any(count["wrong"] for count in counts.values()))


if __name__ == "__main__":
    main()
