"""Proposes, from their shapes alone, which operand of a call plays which role in a recurrence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tensorlift.frontend.holding.recurrences.calls import Call, Layout, without_ones
from tensorlift.frontend.holding.recurrences.forms import FORMS, Form, GatedDelta, Role

# Each operand's role, with the shape that it has there.
Cast = tuple[tuple[str, str], ...]


class Sizes(NamedTuple):
    groups: int
    heads: int
    key_width: int
    value_width: int

    def row(self, shape: str) -> list[int]:
        sizes = dict(zip("GHKV", self, strict=True)) | {"1": 1}
        return [sizes[letter] for letter in shape.removeprefix("T")]

    def with_few_heads(self) -> "Sizes":
        """Enough to show how heads share their keys."""
        groups = min(self.groups, 2)
        return self._replace(groups=groups, heads=groups * min(self.heads // self.groups, 2))


class Proposal(NamedTuple):
    kind: type[Form]
    sizes: Sizes
    cast: Cast

    def standard(self, layouts: Sequence[Layout], operands: Sequence[Tensor]) -> dict[str, Tensor]:
        parts = zip(self.cast, layouts, operands, strict=True)
        return {role: layout.to_standard(x, self.sizes.row(shape)) for (role, shape), layout, x in parts}


def proposals(call: Call) -> Iterator[Proposal]:
    """Those that keep the operands in their usual order come first."""
    if not call.is_of_any_length and call.tokens < 2:
        return
    rows = [layout.row for layout in call.layouts if layout.axis is not None and len(layout.row) in (1, 2)]
    keys = [(1, *row)[-2:] for row in dict.fromkeys(rows) if rows.count(row) > 1]
    values = dict.fromkeys(sizes for row in rows for sizes in ((1, *row)[-2:], (*row, 1)[:2]))
    # With a fixed number of tokens, any other recurrence can be traced as it stands.
    for kind in FORMS if call.is_of_any_length else [GatedDelta]:
        for groups, key_width in keys:
            for heads, value_width in values:
                if heads % groups == 0:
                    sizes = Sizes(groups, heads, key_width, value_width)
                    yield from (Proposal(kind, sizes, cast) for cast in _casts(call.layouts, kind.ROLES, sizes))


def _casts(layouts: Sequence[Layout], roles: dict[str, Role], sizes: Sizes) -> Iterator[Cast]:
    if not sum(not role.is_optional for role in roles.values()) <= len(layouts) <= len(roles):
        return
    if not layouts:
        yield ()
        return
    first, *rest = layouts
    for name, role in roles.items():
        others = {other: roles[other] for other in roles if other != name}
        for shape in role.shapes:
            if shape.startswith("T") == (first.axis is not None) and without_ones(sizes.row(shape)) == first.row:
                yield from (((name, shape), *cast) for cast in _casts(rest, others, sizes))
