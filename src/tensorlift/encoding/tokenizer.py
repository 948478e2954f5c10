"""From an encoder's inputs to the flat arrays that its engine reads, as sentence-transformers would tokenise them."""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tensorlift.backends.image import Image
from tensorlift.checkpoint.encoder import EncoderSettings
from tensorlift.decoding.tokenizer import load_backend, load_settings
from tensorlift.encoding.frames import Frame, Part, shared_room
from tensorlift.encoding.inputs import Input, Slice, check_encodable, slices
from tensorlift.encoding.windows import Windows
from tensorlift.errors import BadInputError, BadValueError, PromptTooLongError

if TYPE_CHECKING:
    from tensorlift.encoding.chats import Chats

_UNFRAMED = Frame([Part(0, [], 0)])
_MOST_PROMPTS = 16


class Tokens(NamedTuple):
    """Some inputs, end to end."""

    lengths: np.ndarray
    ids: np.ndarray
    marks: dict[str, np.ndarray]
    cut: int  # how many of the inputs were cut to fit


class _Framed(NamedTuple):
    frame: Frame
    texts: list[tuple[list[int], ...]]  # the ids that each input's texts keep
    cut: int = 0
    unpooled: int = 0  # the tokens at the start of each input that pooling skips


class EncoderTokenizer:
    """Threads may share it."""

    def __init__(self, entry: Path, settings: EncoderSettings, image: Image) -> None:
        assert image.encoding
        self.text, self._settings = load_settings(entry), settings
        self._context, self._id_limit, self._marks = image.context, image.id_limit, tuple(image.encoding.marks)
        self.backend = load_backend(entry, self.text)
        self.frames = {texts: Frame.of(self.backend, texts) for texts in (1, 2)}
        self._windows = Windows(self.backend, image.context, settings.cuts_start)
        self._chats = lru_cache(_MOST_PROMPTS)(self._new_chats)
        self._prompt_length = lru_cache(_MOST_PROMPTS)(self._new_prompt_length)

    def tokenize(self, inputs: Iterable[Input], prompt: str = "", name: str = "texts") -> Iterator[Tokens]:
        """A slice at a time. The prompt goes before each text or pair, and token ids stay as they are."""
        for part in slices(inputs, name, self._windows.characters + len(prompt)):
            try:
                framed = self._framed(part, prompt, name)
            except (TypeError, UnicodeError):
                check_encodable(part, name)
                raise
            tokens = self._flattened(framed)
            if not tokens.lengths.all():
                place = part.start + int(tokens.lengths.argmin())
                raise BadInputError(name, place, "has no tokens, and this model needs at least one")
            yield tokens

    def offsets(self, text: str) -> np.ndarray:
        window, frame = self._windows.window(text), self.frames[1]
        skipped = len(text) - len(window) if self._settings.cuts_start else 0
        spans = self._windows.kept(self.backend.encode(window, add_special_tokens=False).offsets, self._room(frame))
        own = [(start + skipped, end + skipped) for start, end in spans]
        parts = [[(0, 0)] * len(part.ids) if part.text is None else own for part in frame.parts]
        return np.array(list(chain(*parts)), np.int64).reshape(-1, 2)

    def _framed(self, part: Slice, prompt: str, name: str) -> _Framed:
        if part.kind == "ids":
            return self._given_ids(part, name)
        if part.kind == "pair" and self._settings.task == "embed":
            raise BadInputError(name, part.start, "is a pair, and this model embeds single texts")
        # transformers' classifiers read a single text as it is. Only sentence-transformers applies a template.
        if self.text.chat_template and (part.kind == "pair" or self._settings.task == "embed"):
            return self._as_chats(part.inputs if part.kind == "pair" else [(x,) for x in part.inputs], prompt)
        return self._pairs(part.inputs, prompt) if part.kind == "pair" else self._texts(part.inputs, prompt)

    def _texts(self, texts: list[str], prompt: str) -> _Framed:
        frame, kept = self.frames[1], self._windows.kept
        found, room = self._windows.ids([prompt + x for x in texts] if prompt else texts), self._room(frame)
        unpooled = self._prompt_length(prompt) if prompt and not self._settings.pools_prompt else 0
        cut = sum(len(x) > room for x in found)
        return _Framed(frame, [(x if len(x) <= room else kept(x, room),) for x in found], cut, unpooled)

    def _pairs(self, pairs: list[tuple[str, str]], prompt: str) -> _Framed:
        frame, windows = self.frames[2], self._windows
        firsts = {x: prompt + x for x in {x for x, _ in pairs}}
        distinct = list({*firsts.values(), *(x for _, x in pairs)})  # A query comes with every document.
        found, room = dict(zip(distinct, windows.ids(distinct), strict=True)), self._room(frame)
        whole_length = cache(lambda x: len(found[x]) if len(x) <= windows.characters else windows.count(x))
        kept, cut = [], 0
        for first, second in ((firsts[x], y) for x, y in pairs):
            a, b = found[first], found[second]
            if len(a) + len(b) > room:
                # If both are cut, the longer keeps the odd token, and a window does not show which that is.
                is_close = room % 2 and min(len(a), len(b)) > room // 2
                lengths = (whole_length(first), whole_length(second)) if is_close else (len(a), len(b))
                a, b = map(windows.kept, (a, b), shared_room(*lengths, room))
                cut += 1
            kept.append((a, b))
        return _Framed(frame, kept, cut)  # type: ignore[arg-type]

    def _as_chats(self, inputs: list[tuple[str, ...]], prompt: str) -> _Framed:
        (chats, ending), room = self._chats(prompt, len(inputs[0])), self._context
        windows, kept, cut = self._windows, [], 0
        for ids in windows.ids([chats.render(texts) for texts in inputs]):
            if len(ids) > room:
                ids, cut = (windows.kept(ids, room)[: max(room - len(ending), 0)] + ending)[-room:], cut + 1
            kept.append((ids,))
        return _Framed(_UNFRAMED, kept, cut)  # type: ignore[arg-type]

    def _given_ids(self, part: Slice, name: str) -> _Framed:
        for place, ids in zip(count(part.start), part.inputs):
            if len(ids) > self._context:
                raise PromptTooLongError(
                    f"{name}[{place}] has {len(ids)} token ids, but the model's context is {self._context}"
                )
            if len(ids) and not 0 <= min(ids) <= max(ids) < self._id_limit:
                raise BadInputError(name, place, f"has a token id outside the vocabulary, 0 to {self._id_limit - 1}")
        return _Framed(_UNFRAMED, [(ids,) for ids in part.inputs])

    def _flattened(self, framed: _Framed) -> Tokens:
        frame = framed.frame
        pieces = list(chain.from_iterable(map(frame.pieces, framed.texts)))
        sizes = np.fromiter(map(len, pieces), np.int32, len(pieces))
        lengths = sizes.reshape(-1, len(frame.parts)).sum(1, dtype=np.int32)
        ids = np.fromiter(chain.from_iterable(pieces), np.int32)
        marks = {}
        if "token_types" in self._marks:
            marks["token_types"] = np.array([x.token_type for x in frame.parts] * len(lengths), np.int32).repeat(sizes)
        if "pooled" in self._marks or "first_pooled" in self._marks:
            positions = np.arange(len(ids)) - (lengths.cumsum() - lengths).repeat(lengths)
            first = np.where(lengths > framed.unpooled, framed.unpooled, 0).repeat(lengths)
            both = {"pooled": positions >= framed.unpooled, "first_pooled": positions == first}
            marks |= {name: x.astype(np.int32) for name, x in both.items() if name in self._marks}
        return Tokens(lengths, ids, marks, framed.cut)

    def _room(self, frame: Frame) -> int:
        if frame.special_count >= self._context:
            raise BadValueError(f"the context of {self._context} tokens is filled by the model's special tokens alone")
        return self._context - frame.special_count

    def _new_prompt_length(self, prompt: str) -> int:
        alone = self._texts([prompt], "")
        ids = list(chain(*alone.frame.pieces(alone.texts[0])))
        return len(ids) - (bool(ids) and ids[-1] in self._settings.special_ids)

    def _new_chats(self, prompt: str, texts: int) -> tuple["Chats", list[int]]:
        # Imported here so that most encoders do not pay for jinja2.
        from tensorlift.encoding.chats import Chats

        chats = Chats(self.text, self._settings.template_args, prompt, texts)
        return chats, chats.ending(lambda text: self.backend.encode(text, add_special_tokens=False).ids)
