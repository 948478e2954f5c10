"""The table through which a pass's kernels find each sequence's rows and state."""

from typing import NamedTuple


class Segment(NamedTuple):
    """One sequence's rows in a pass, as int64 slots in this order. A GPU's kernels load theirs into one too."""

    first_row: int
    rows: int
    position: int  # of its first token in the sequence
    # The recurrent matrices hold the tokens before the first of these, and the pass moves them on to the second.
    state_pos_in: int
    state_pos_out: int
    recurrent: int  # the address of the matrices and rings
    pools: int  # the address of each pool's page table
    previews: int  # whether the rows are a block that sees itself, and writes only its pages


SLOTS = {name: slot for slot, name in enumerate(Segment._fields)}
