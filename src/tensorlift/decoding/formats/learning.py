"""Learns a reply format from what a chat template writes, and keeps only what a round trip confirms."""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from tensorlift.decoding.formats.call_learning import SIMPLE, learn_calls
from tensorlift.decoding.formats.probes import (
    ANSWER,
    IDS,
    NAMES,
    THOUGHT,
    Arguments,
    Probes,
    Render,
    Reply,
    UnlearnableError,
    tools_for,
)
from tensorlift.decoding.formats.reply_format import ReplyFormat
from tensorlift.decoding.formats.response_templates import merged
from tensorlift.decoding.formats.spellings import MARKER, common_start, margins, trigger
from tensorlift.decoding.formats.syntax import Content, Reasoning
from tensorlift.decoding.parts import Parsed

_THINK_CLOSE = re.compile(r"</[\w:|]*think[\w:|]*>|\[/THINK\]")
_AWKWARD_TEXT = 'a "b" it\'s \\n\n\t{[<é 世界>]}, & c: d'
_AWKWARD: list[Arguments] = [
    {"text": _AWKWARD_TEXT, "digits": "12", "blank": "", "padded": " a\n", "count": -3, "part": 0.5, "no": False},
    {"nested": {"list": [1, _AWKWARD_TEXT, {"yes": True}, [], None], "empty": {}}, "list": ["a", "1"]},
    {},
]


def learn(render: Render, stops: Collection[str], source: str = "", response_template: object = None) -> ReplyFormat:
    """`stops` spell the stop tokens. `source` is the chat template, and `response_template` is the checkpoint's."""
    try:
        learnt = _learn(Probes(render, stops), source)
    except UnlearnableError as error:
        learnt = ReplyFormat(refusal=f"the chat template {error}")
    return merged(learnt, response_template) if response_template else learnt


def _learn(probes: Probes, source: str) -> ReplyFormat:
    learnt = _text_format(probes, source)
    try:
        if (with_calls := learn_calls(probes, learnt)) is None:
            return learnt
        _confirm_calls(probes, with_calls)
    except UnlearnableError as error:
        return replace(learnt, refusal=f"the chat template {error}")
    return with_calls


def _text_format(probes: Probes, source: str) -> ReplyFormat:
    """The format of reasoning and content."""
    plain = probes.reply(answer=ANSWER)
    if ANSWER not in plain.text:
        return ReplyFormat()
    for reasoning in *filter(None, [_written_reasoning(probes, plain), _mentioned_reasoning(source)]), None:
        opening, _, closing = plain.text.partition(ANSWER)
        if reasoning and trigger(reasoning.close) in opening:  # an empty thought
            opening = opening.partition(reasoning.close.strip())[2]
        # White space alone stays in the content, which a model with no format is given to the character.
        content = Content(opening if opening.strip() else "", closing if closing.strip() else "")
        with suppress(UnlearnableError):
            _confirm(probes, candidate := ReplyFormat(reasoning, content), answer=f"{ANSWER} {_AWKWARD_TEXT}")
            if reasoning:
                _confirm(probes, candidate, f"{THOUGHT} {_AWKWARD_TEXT}", ANSWER)
            return candidate
    return ReplyFormat()


def _written_reasoning(probes: Probes, plain: Reply) -> Reasoning | None:
    """From a thought before an answer, and one before a call. Some templates write only one of the two."""
    joints: list[tuple[str, str]] = []  # what leads up to the answer or the call, after a thought and without one
    thinking = None
    for following, answer, calls in (ANSWER, ANSWER, []), (NAMES[0], "", [SIMPLE]):
        with suppress(UnlearnableError):
            reply = probes.reply(THOUGHT, answer, calls)
            joint, found, _ = reply.text.partition(THOUGHT)[2].partition(following)
            if found:
                thinking = thinking or reply
                joints.append((joint, (probes.reply(calls=calls) if calls else plain).text.partition(following)[0]))
    if thinking is None or not (close := _thought_close(joints, has_answer=ANSWER in thinking.text)).strip():
        return None
    opening = thinking.text.partition(THOUGHT)[0]
    if not opening.strip() and thinking.rest.strip() and trigger(close) not in thinking.rest:
        return Reasoning(thinking.rest, close)  # the prompt opens it with words that past turns lack
    if opening.strip():
        return Reasoning(opening, close, reopens=not thinking.rest and thinking.before.endswith(close))
    if plain.before == thinking.before and plain.text.lstrip().startswith(ANSWER) and not plain.rest:
        return None  # nothing tells a thought from an answer until it is over
    return Reasoning(_last_marker(thinking.before, close) + opening, close)


def _thought_close(joints: list[tuple[str, str]], has_answer: bool) -> str:
    for joint, alone in joints:
        if alone.strip() and joint.endswith(alone) and trigger(joint) not in alone:
            return joint.removesuffix(alone)
    joint = joints[0][0]
    if len(joints) == 2:
        return common_start(joint, joints[1][0])
    return joint if has_answer else margins(joint)[0] + trigger(joint)


def _last_marker(prompt: str, close: str) -> str:
    """The shortest end of the prompt that starts with a marker, and has no other use."""
    ends = [prompt[marker.start() :] for marker in MARKER.finditer(prompt)]
    return next((end for end in reversed(ends) if (prompt + close).count(end.strip()) == 1), prompt)


def _mentioned_reasoning(source: str) -> Reasoning | None:
    """Think tags that a template opens, strips or asks for, though it writes no past thoughts."""
    if not (found := _THINK_CLOSE.search(source)):
        return None
    before, after = ("\n", "\n\n") if found[0].startswith("<") else ("", "")
    return Reasoning(found[0].replace("/", "") + before, before + found[0] + after)


def _confirm_calls(probes: Probes, learnt: ReplyFormat) -> None:
    assert learnt.calls is not None
    for calls in [_AWKWARD[:2], _AWKWARD[2:]] if learnt.calls.next else [[x] for x in _AWKWARD]:
        _confirm(probes, learnt, calls=calls)
    for thought, answer in (THOUGHT, ""), ("", ANSWER):
        if learnt.reasoning if thought else learnt.calls.heads[0].after_content:
            _confirm(probes, learnt, thought, answer, [SIMPLE])


def _confirm(
    probes: Probes, learnt: ReplyFormat, thought: str = "", answer: str = "", calls: Sequence[Arguments] = ()
) -> None:
    """A thought or an answer that the template leaves out is not missed."""
    reply = probes.reply(thought, answer, calls)
    if calls and answer and NAMES[0] not in reply.text:
        return  # it ends the turn after the answer
    before = reply.before
    if reasoning := learnt.reasoning:
        is_open = THOUGHT in reply.text and reasoning.open.strip() not in reply.text
        is_open |= reply.text.lstrip().startswith(trigger(reasoning.close))
        before = reasoning.open if is_open else ""
    parser = learnt.parser(before, tools_for(calls))
    parsed = Parsed.of([*parser.push(reply.text), *parser.finish(is_cut=False)])
    wanted = [text if text and text.split()[0] in reply.text else "" for text in (thought, answer)]
    read = [(parsed.reasoning or "").strip(), parsed.content.strip()]
    # Some templates write the words before a call as a thought.
    if read != wanted and not (calls and read == wanted[::-1]):
        raise UnlearnableError(f"writes text around its calls that cannot be told apart: {reply.text!r:.200}")
    read_calls = [[call.name, call.arguments] for call in parsed.whole_calls()]
    given_calls = [*zip(NAMES, calls, strict=False)]
    ids_agree = all(call.call_id in ("", given) for (call, _), given in zip(parsed.calls, IDS, strict=False))
    if json.dumps(read_calls, sort_keys=True) != json.dumps(given_calls, sort_keys=True) or not ids_agree:
        raise UnlearnableError(f"writes calls that cannot be read back as they were given: {reply.text!r:.200}")
