"""What a mutant's source is written with."""

import math
from random import Random

TABLE_WIDTH = 320
MUTATION_RATE = 0.2
# Python has no use for these characters, so they can mark a draft's text until it is finished.
MUTATED, DOUBTFUL = "$", "?"


class Draft:
    """Collects a program's operands, which are views of the tables a, b, c and r, or of parameters."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self.operands: dict[str, str] = {}

    def any(self, *choices):
        """One of several sizes, or of several spellings of one formula."""
        return self._random.choice(choices)

    def site(self, right: object, *wrong: object, doubtful: tuple[object, ...] = ()) -> str:
        """A place to mutate. A `doubtful` change is likely to be refused, which only decides how it is bundled."""
        if self._random.random() >= MUTATION_RATE:
            return str(right)
        changes = [*map(str, wrong), *map(str, wrong), *(f"{DOUBTFUL}{x}" for x in doubtful)]
        change = self._random.choice(changes)
        # A refusal exercises no kernel, so most doubtful changes are passed over.
        return str(right) if DOUBTFUL in change and self._random.random() < 0.5 else MUTATED + change

    def rows(self, name: str, table: str, *shape: int, then: str = "") -> None:
        """[1, T, *shape], from the table's first columns or with other strides."""
        size = math.prod(shape)

        def shaped(columns: str) -> str:
            return f"{table}[..., {columns}]" + (f".unflatten(-1, {shape})" if len(shape) > 1 else "")

        others = [shaped(f"5:{5 + size}"), shaped(f"1:{1 + 2 * size}:2"), shaped(f":{size}") + ".flip(-1)"]
        if len(shape) == 2:
            heads, cols = shape
            others.append(f"{table}[..., :{size}].unflatten(-1, {(cols, heads)}).mT")
            others.append(f"{table}[..., :{3 * size}].unflatten(-1, {(heads, 3 * cols)})[..., {cols}:{2 * cols}]")
        self.operands[name] = self.site(shaped(f":{size}"), *others) + then

    def weight(self, name: str, *shape: int) -> None:
        """A parameter, stored as it is used or with other strides."""
        *outer, last = shape
        others = [f"parameter({name!r}, {(*outer, 2 * last)})[..., 1::2]", f"parameter({name!r}, {shape}).flip(0)"]
        if outer:
            others.append(f"parameter({name!r}, {(*outer[:-1], last, outer[-1])}).mT")
        self.operands[name] = self.site(f"parameter({name!r}, {shape})", *others)

    def tail(self, cols: int) -> str:
        """What reads y [..., cols], so that the idiom meets fusion and its intermediates may be read twice."""
        match self.any(*[None] * 9, "linear", "linear", "map"):
            case "linear":
                self.operands["out"] = f"parameter('out', (5, {cols}))"
                return "y = F.linear(y, out)"
            case "map":
                return self.any("y = y * y", "y = y.tanh()", "y = y - y.flip(-1) / 2")
        return ""
