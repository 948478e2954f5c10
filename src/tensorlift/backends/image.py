"""A compiled model's calls and memory needs: what the compiler leaves in the cache for the runtime."""

from typing import Literal

import msgspec

from tensorlift.plan import LOGITS
from tensorlift.plan.encoding import Encoding
from tensorlift.plan.views import Port, RowSpace
from tensorlift.weights.store import StoredFile

# A multiple of every target's panel width.
PAGE_TOKENS = 128
# This many of a pass's last tokens can be dropped again without recomputing any.
FREE_REWIND = 32
MAX_ROWS = 512
# Each thread holds a block's scores, which grow with the square of this.
MAX_BLOCK_ROWS = 128
# The most hidden states that a reply keeps for a prediction head to read.
MAX_HIDDEN_ROWS = 2048

# A draft may ask for only some of the logits, in chunks of this many.
SHORTLIST_CHUNK = 64

# A row space stands for the number of its rows. The first "scored" of the wanted rows get logits.
PassValue = Literal[RowSpace, Port, "scored", "wanted_rows", "segments", "lengths", "owners", "tiles", "shortlist"]


class Argument(msgspec.Struct, frozen=True, array_like=True, omit_defaults=True):
    """A number, a byte offset into the arena or a stored file, or a value that each pass supplies."""

    kind: Literal["integer", "arena"] | StoredFile | PassValue
    value: int = 0
    # For a text that outgrows a pass: the bytes from one token's row to the next, and how far this place in the arena
    # moves with each row beyond `max_rows`.
    stride: int = 0
    growth: int = 0

    @property
    def is_pointer(self) -> bool:
        return self.kind not in ("integer", "tokens", "wanted", "scored")


class Cost(msgspec.Struct, frozen=True):
    """What a call takes at the least: operations per row and per key that a row sees, and bytes per pass."""

    operations: int = 0
    operations_per_key: int = 0
    bytes: int = 0
    bytes_per_key: int = 0
    reach: int | None = None
    dtype: str = "float32"


class Stream(msgspec.Struct, frozen=True, array_like=True):
    """Matrices that a call reads whatever its input: `items` of `item_bytes` each, which threads share in order."""

    offset: int = 0
    items: int = 0
    item_bytes: int = 0


class Call(msgspec.Struct, frozen=True):
    kernel: str
    arguments: dict[str, Argument | dict[str, Argument] | None]
    waits: bool
    specs: tuple[int, ...]
    cost: Cost
    space: RowSpace
    stream: Stream
    starts_step: bool = True


class Entry(msgspec.Struct, frozen=True):
    """An entry point's calls, which give `width` floats for each wanted row."""

    calls: tuple[Call, ...]
    width: int


class Pool(msgspec.Struct, frozen=True):
    """Pages for the keys and values of all layers that look back at most `reach` tokens, or without limit."""

    reach: int | None
    page_bytes: int


class Image(msgspec.Struct, frozen=True):
    target: str
    entries: dict[str, Entry]
    pools: tuple[Pool, ...]
    recurrent_bytes: int
    context: int
    id_limit: int
    max_rows: int
    arena_bytes: int
    previews: bool
    padding: tuple[int, ...] = ()  # the ids that no sequence may begin with
    stages: dict[str, str] = {}  # the folders of the Program, the weights and the code, from the image's own
    # What every load warns of: a context shorter than the config's or the one asked for, and unused tensors.
    context_note: str | None = None
    checkpoint_note: str | None = None
    head_note: str | None = None  # why a checkpoint's prediction head is not there
    arena_growth: int = 0  # the bytes for each row beyond `max_rows`
    scratch_bytes: int = 0  # for each thread of a CPU
    head: "Image | None" = None  # of the checkpoint's prediction head
    encoding: Encoding | None = None  # of an encoder

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.entries[LOGITS].calls

    @property
    def step_bytes(self) -> int:
        """What a pass of one token reads, without keys and values."""
        return sum(call.cost.bytes for call in self.calls)

    @property
    def vocabulary(self) -> int:
        return self.entries[LOGITS].width
