"""From rows to tokens, and which of them the loss falls on."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorlift.decoding.templates.chat_template import plain_messages, render_chat
from tensorlift.decoding.templates.message_forms import Message
from tensorlift.decoding.templates.quoting import Encoded, Quoting
from tensorlift.errors import BadValueError, TensorliftError, reporting
from tensorlift.frontend.checkpoint.config import context_length, read_config
from tensorlift.frontend.text import read_settings
from tensorlift.frontend.tokenizer import read_tokenizer
from tensorlift.training.columns import Columns
from tensorlift.training.conversations import Replies, Text, checked_messages
from tensorlift.training.rows import RUNNING_TEXT, data_files, read_rows

# Tokenising takes over 100 bytes a character, so a text file goes in pieces of about this many.
_PIECE = 1 << 20

Note = Callable[[str], None]


class Example(NamedTuple):
    ids: np.ndarray
    learnt: np.ndarray  # for each token


class Reader:
    def __init__(self, model: Path, max_length: int, now: datetime) -> None:
        if (tokenizer := read_tokenizer(model)) is None:
            raise BadValueError(f"{model} has no tokenizer, which finetune needs")
        self.tokenizer = tokenizer
        config = read_config(model)
        settings = read_settings(model, tokenizer)
        self._backend = self.tokenizer.backend_tokenizer
        self._template = settings.chat_template
        self._quoting = Quoting(self._backend, settings)
        self._variables = settings.special_tokens | {"strftime_now": now.strftime}
        self._stop_ids = sorted(settings.stop_ids)
        self._vocabulary = config.get_text_config(decoder=True).vocab_size
        self._max_length = min(max_length, context_length(config) or max_length)

    def examples(self, path: Path, note: Note, columns: Mapping[str, str] | None = None) -> list[Example]:
        """`path` is a file or a folder, and `columns` names the columns of some fields."""
        layout, found, cut, dropped = Columns(columns or {}), [], [], []
        places_of: dict[str, list[str]] = defaultdict(list)  # by remark
        ignored: dict[str, None] = {}
        for file in data_files(path, note):
            for line, row in read_rows(file, layout.headers):
                place = line if file == path else f"{file.relative_to(path).as_posix()}, {line}"
                remarks: list[str] = []
                with reporting(f"{file}, {line}", TensorliftError, kind=BadValueError):
                    if file.suffix.lower() == RUNNING_TEXT:
                        examples = list(self._windows(row))
                    else:
                        fields, others = layout.read(row)
                        ignored |= dict.fromkeys(others)
                        examples = list(map(self._tokenised, self._texts(fields, remarks.append)))
                for remark in dict.fromkeys(remarks):
                    places_of[remark].append(place)
                for ids, learnt in examples:
                    if len(ids) > self._max_length:
                        cut.append(place)
                    if learnt[1 : self._max_length].any():
                        found.append(Example(ids[: self._max_length].copy(), learnt[: self._max_length].copy()))
                    else:
                        dropped.append(place)
        if ignored:
            note(f"These columns are ignored: {', '.join(ignored):.200}; see --columns")
        if cut:
            note(f"{len(cut)} examples are truncated to {self._max_length} tokens, first at {cut[0]}; see --max-length")
        if dropped:
            note(f"{len(dropped)} examples have no token of a reply left and are dropped, first at {dropped[0]}")
        for remark, places in places_of.items():
            note(f"in {len(places)} rows {remark}, first at {places[0]}")
        if not found:
            raise BadValueError(f"{path} holds no example to learn from")
        layout.check_seen()
        return found

    def _texts(self, fields: dict[str, Any], note: Note) -> Iterator[Text]:
        if "text" in fields:
            return iter([Text(_filled("text", fields["text"]), [(0, len(fields["text"]))])])
        if "messages" in fields:
            return self._conversation(checked_messages("messages", fields["messages"]), 0, fields, note)
        prompt, completion, history = fields["prompt"], fields["completion"], _history(fields.get("history"))
        if "input" in fields:
            prompt = _paragraphs(prompt=prompt, input=fields["input"])
        if self._template is None and isinstance(prompt, str) and not history:
            if system := _paragraphs(system=fields.get("system", "")):
                prompt = f"{system}\n\n{prompt}"
            # An instruction is not the start of its output, as a prompt is of its completion.
            prompt += "\n\n" if "input" in fields else ""
            text = prompt + _filled("completion", completion)
            return iter([Text(text, [(len(prompt), len(text))])])
        before, after = (
            checked_messages(name, x if isinstance(x, list) else [{"role": role, "content": _filled(name, x)}])
            for name, role, x in (("prompt", "user", prompt), ("completion", "assistant", completion))
        )
        return self._conversation(history + before + after, len(history + before), fields, note)

    def _conversation(self, messages: list[Message], first: int, fields: dict[str, Any], note: Note) -> Iterator[Text]:
        if (template := self._template) is None:
            raise BadValueError("this model has no chat template, so it needs prompt and completion, or text")
        if not isinstance(fields.get("tools"), list | None):
            raise BadValueError(f"tools must be a list, not {type(fields['tools']).__name__}")
        messages, tools = plain_messages(messages), self._quoting.hide_tools(fields.get("tools"))
        if "developer" not in template:
            messages = [x | {"role": "system"} if x["role"] == "developer" else x for x in messages]
        if system := _paragraphs(system=fields.get("system", "")):
            if messages[0]["role"] not in ("system", "developer"):
                messages, first = [{"role": "system", "content": system}, *messages], first + 1
            elif messages[0].get("content") != system:
                note("the system column gives way to a system message")
        given = list(map(self._without_stop, messages))
        if (messages := self._quoting.hide(given)) != given:
            note("a message spells a control token, which stays text")

        def render(some: list[Message], asks: bool, tools: object = tools) -> str:
            return render_chat(template, some, self._variables, asks, tools)

        with suppress(TensorliftError):
            if tools and render(messages, False) == render(messages, False, None):
                note("the chat template leaves out the tools")
        return Replies(render, self._quoting.stops, note).texts(messages, first)

    def _without_stop(self, message: Message) -> Message:
        """Replies are often saved with the token that ends them, which the template writes itself."""
        if message["role"] == "assistant" and isinstance(content := message.get("content"), str):
            for stop in self._quoting.stops.finditer(content := content.rstrip()):
                if stop.end() == len(content) and stop.start():
                    return message | {"content": content[: stop.start()]}
        return message

    def _tokenised(self, text: Text) -> Example:
        with reporting("the text holds half of a surrogate pair", UnicodeEncodeError, kind=BadValueError):
            text.text.encode()
        if text.is_chat:  # A chat template writes its own special tokens.
            encoded = self._quoting.encode(text.text, with_offsets=True)
        else:
            encoded = Encoded.of(text.text, self._backend, with_offsets=True, add_special_tokens=True)
        return self._checked(example_of(text, encoded, self._stop_ids, self.tokenizer.eos_token_id))

    def _windows(self, text: str) -> Iterator[Example]:
        """All of a running text, in as many examples as it takes."""
        sample = self._backend.encode("a")
        head = np.array(sample.ids[: sample.special_tokens_mask.index(0)], np.int32)  # such as a start token
        encodings = (self._backend.encode(piece, add_special_tokens=False) for piece in _pieces(text))
        ids = np.concatenate([np.array(x.ids, np.int32) for x in encodings])
        if (end := self.tokenizer.eos_token_id) is not None and end not in ids[-1:]:
            ids = np.append(ids, np.int32(end))
        # An example's first token is not learnt, so without a head each starts with the last token of the one before.
        size = max(1, self._max_length - max(1, len(head)))
        for start in range(0 if len(head) else 1, len(ids), size):
            before = head if len(head) else ids[start - 1 : start]
            window = np.concatenate([before, ids[start : start + size]])
            yield self._checked(Example(window, np.arange(len(window)) >= len(before)))

    def _checked(self, example: Example) -> Example:
        if (largest := example.ids.max(initial=0)) >= self._vocabulary:
            raise BadValueError(f"the token {largest} is outside the model's vocabulary of {self._vocabulary}")
        return example


def example_of(text: Text, encoded: Encoded, stop_ids: list[int], end: int | None) -> Example:
    """The tokens in the replies are learnt, up to a stop token. `end` is added if the last reply has none."""
    starts, ends = encoded.offsets.T
    ids, learnt = np.array(encoded.ids, np.int32), np.zeros(len(encoded.ids), bool)
    stops, ends_reply = np.isin(ids, stop_ids), False
    for first, last in text.replies:
        (places,) = ((ends > first) & (starts < last)).nonzero()
        # Some templates end a reply only with the token that opens the next turn.
        if len(places) and not stops[places].any() and stops[places[-1] + 1 :][:1].any():
            places = np.append(places, places[-1] + 1)
        learnt[places], ends_reply = True, bool(stops[places if text.is_chat else places[-1:]].any())
    if not ends_reply and learnt.any() and end is not None:
        learnt[learnt.nonzero()[0][-1] :] = True
        if not stops[-1]:
            ids, learnt = np.append(ids, np.int32(end)), np.append(learnt, True)
    return Example(ids, learnt)


def _pieces(text: str) -> Iterator[str]:
    """Cut after a line where there is one, since tokens rarely span two."""
    start = 0
    while len(text) - start > _PIECE:
        end = text.rfind("\n", start, start + _PIECE) + 1 or start + _PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def _history(pairs: object) -> list[Message]:
    if not pairs:
        return []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadValueError("history must be a list of pairs, each with a prompt and its reply")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return checked_messages("history", [{"role": role, "content": text} for role, text in turns])


def _paragraphs(**texts: object) -> str:
    filled = []
    for name, value in texts.items():
        if not isinstance(value, str):
            raise BadValueError(f"{name} must be text, and is {value!r:.40}")
        filled += [value] if value.strip() else []
    return "\n\n".join(filled)


def _filled(name: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise BadValueError(f"{name} must be text that is not empty, and is {value!r:.40}")
    return value
