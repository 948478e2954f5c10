"""A reply in a terminal: its reasoning dimmed, a line for each call, and the block that is filling in after it."""

from contextlib import AbstractContextManager
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from tensorlift.decoding.diffusion import Block
from tensorlift.decoding.parts import Part
from tensorlift.decoding.tokenizer import Tokenizer
from tensorlift.errors import CONTROLS

if TYPE_CHECKING:
    from rich.console import Console

_PENDING = "░"
_STYLES = {"reasoning": "dim", "call": "bold"}


class ReplyView(AbstractContextManager["ReplyView"]):
    """Until a block is shown, text goes straight out. After that, the unfinished line is redrawn with the block."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._kind: str | None = None  # of the last part
        self._is_in_line = False
        self._live: Any = None
        self._line: Any = None  # a rich Text, while `_live` draws it

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            self._console.print(self._line, end="")

    def write(self, part: Part) -> None:
        text = CONTROLS.sub("\ufffd", part.text.replace("\r", ""))
        is_new = part.kind == "call" or part.kind not in (self._kind, "arguments")
        if is_new and self._is_in_line:
            self._put("\n")
        self._put(f"{text} " if part.kind == "call" else text, _STYLES.get(part.kind, ""))
        self._kind = part.kind

    def show_block(self, block: Block) -> None:
        assert self._tokenizer
        if not self._live:
            from rich import live, text

            self._line = text.Text()
            self._live = live.Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        self._draw("".join(_PENDING if x is None else self._tokenizer.decode([x]) for x in block))

    @cached_property
    def _console(self) -> "Console":
        from rich.console import Console

        return Console(markup=False, emoji=False, highlight=False)

    def _put(self, text: str, style: str = "") -> None:
        self._is_in_line = not text.endswith("\n") if text else self._is_in_line
        if self._live:
            self._put_before_block(text, style)
        elif style:
            self._console.out(text, style=style, end="")
        else:
            print(text, end="", flush=True)

    def _put_before_block(self, text: str, style: str) -> None:
        from rich.cells import chop_cells

        *finished, line = self._line.append(text, style).split("\n", allow_blank=True)
        line.expand_tabs()
        # What is redrawn must fit on the screen, so full rows count as finished too.
        rows = chop_cells(line.plain, self._console.width)
        *full, self._line = line.divide(accumulate(map(len, rows[:-1])))
        self._draw("")
        for row in finished + full:
            self._console.print(row, soft_wrap=True)

    def _draw(self, block: str) -> None:
        from rich.text import Text

        block = "".join(x if x.isprintable() else " " for x in block)
        self._live.update(Text.assemble(self._line, (block, "dim")), refresh=True)
