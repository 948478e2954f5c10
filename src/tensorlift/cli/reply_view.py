"""A reply on stdout, and in a terminal the block that is filling in after it."""

from contextlib import AbstractContextManager
from typing import Any

from tensorlift.decoding.diffusion import Block
from tensorlift.decoding.tokenizer import Tokenizer

_PENDING = "░"


class ReplyView(AbstractContextManager["ReplyView"]):
    """Until a block is shown, text goes straight out. After that, the unfinished line is redrawn with the block."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._live: Any = None
        self._line = ""

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()
            print(self._line, end="", flush=True)

    def write(self, piece: str) -> None:
        if not self._live:
            return print(piece, end="", flush=True)
        from rich.cells import chop_cells

        *finished, line = (self._line + piece).split("\n")
        # What is redrawn must fit on the screen, so full rows count as finished too.
        *full, self._line = chop_cells(line, self._live.console.width) or [""]
        self._draw("")
        for line in finished + full:
            self._live.console.out(line, highlight=False)

    def show_block(self, block: Block) -> None:
        assert self._tokenizer
        if not self._live:
            from rich import console, live

            self._live = live.Live(console=console.Console(), auto_refresh=False, transient=True)
            self._live.start()
        self._draw("".join(_PENDING if x is None else self._tokenizer.decode([x]) for x in block))

    def _draw(self, block: str) -> None:
        from rich.text import Text

        line, block = ("".join(x if x.isprintable() else " " for x in text) for text in (self._line, block))
        self._live.update(Text.assemble(line, (block, "dim")), refresh=True)
