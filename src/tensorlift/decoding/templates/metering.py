"""Bounds the time and memory of one rendering of a chat template.

No signal can reach a thread, so the template reports each step and each value that it makes. A native call cannot be
stopped half way, so one that can make much out of little has its cost estimated first.
"""

import re
import sys
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Sized, ValuesView
from string import Formatter
from time import monotonic, thread_time
from types import GeneratorType
from typing import Any, TypeVar

from tensorlift.errors import TensorliftError

# Of the thread's own processor time, so that a busy machine refuses nothing. Some published templates walk the whole
# chat for each message. A tool counts as a message.
SECONDS, SECONDS_PER_MESSAGE, MOST_SECONDS = 2.0, 0.05, 60.0
# For the output and for any one value.
CHARACTERS, CHARACTERS_PER_INPUT = 4_000_000, 4
# All values together, or a rough estimate of one, may be this many times as large.
_SLACK = 16
_INTEGER_BITS = 4096
# What any value counts for, beside its contents.
_OVERHEAD = 8
_SHORT_STRING = 128
_CONTAINERS = (list, tuple, dict, set, KeysView, ValuesView, ItemsView)

# Takes the meter and then a call's arguments, of which a method's object is the first. Returns about a size.
Estimate = Callable[..., int]
T = TypeVar("T")


class TemplateLimitError(TensorliftError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the chat template was stopped: it {cause}")


class Meter:
    """A value's size is about the length of its text: a list that holds another twice counts it twice."""

    def __init__(self, variables: dict[str, Any]) -> None:
        items = len(variables["messages"]) + len(variables.get("tools") or ())
        self._seconds = min(SECONDS + SECONDS_PER_MESSAGE * items, MOST_SECONDS)
        self._deadline, self._next_look = thread_time() + self._seconds, monotonic() + self._seconds
        self._held: dict[int, tuple[object, int]] = {}  # values and their sizes, by id
        self._held_size = 0
        self._limit = self._next_sweep = sys.maxsize
        self._limit = self._next_sweep = CHARACTERS + CHARACTERS_PER_INPUT * self.size(variables)

    def tick(self) -> None:
        # The wall clock is far cheaper to read, and never slower.
        if monotonic() > self._next_look:
            if (left := self._deadline - thread_time()) < 0:
                raise TemplateLimitError(f"ran for over {self._seconds:.0f} seconds")
            self._next_look = monotonic() + left

    def check(self, size: int) -> None:
        if size > self._limit:
            raise TemplateLimitError(f"made over {self._limit:,} characters")

    def expect(self, estimate: int) -> None:
        if estimate > _SLACK * self._limit:
            raise TemplateLimitError(f"asked for more work than {self._limit:,} characters take")

    def made(self, value: object) -> object:
        self.tick()
        if value is None or type(value) is bool or (type(value) is str and len(value) <= _SHORT_STRING):
            return value
        if isinstance(value, GeneratorType):
            return self.counted(value)
        if isinstance(value, int) and value.bit_length() > _INTEGER_BITS:
            raise TemplateLimitError(f"made an integer of over {_INTEGER_BITS} bits")
        self.check(self.size(value))
        return value

    def counted(self, items: Iterable[T]) -> Iterator[T]:
        total = 0
        for item in items:
            self.tick()
            self.check(total := total + self.size(item))
            yield item

    def size(self, value: object) -> int:
        if isinstance(value, str | bytes):
            if len(value) > _SHORT_STRING and id(value) not in self._held:
                self._hold(value, len(value))
            return _OVERHEAD + len(value)
        if not isinstance(value, _CONTAINERS):
            return _OVERHEAD + (value.bit_length() // 3 if isinstance(value, int) else 0)
        if known := self._held.get(id(value)):
            return known[1]
        self.tick()
        self.expect(_OVERHEAD * len(value))
        items: Iterable[object] = (*value, *value.values()) if isinstance(value, dict) else value
        return self._hold(value, _OVERHEAD + sum(map(self.size, items)))

    def added(self, left: Any, right: Any) -> object:
        """Templates grow lists an item at a time, and measuring each anew would take quadratic time."""
        total = left + right
        if type(total) is list:
            self._hold(total, self.size(left) + self.size(right) - _OVERHEAD)
        return self.made(total)

    def _hold(self, value: object, size: int) -> int:
        self._held[id(value)] = value, size
        self._held_size += size
        if self._held_size > self._next_sweep:
            self._sweep()
        return size

    def _sweep(self) -> None:
        """Lets go of what the template no longer holds. Newest first, since a list is newer than its items."""
        alone = (object(), 0)
        unshared = sys.getrefcount(alone[0])
        for key in reversed(list(self._held)):
            if sys.getrefcount(self._held[key][0]) <= unshared:
                self._held_size -= self._held.pop(key)[1]
        if self._held_size > _SLACK * self._limit:
            raise TemplateLimitError(f"held over {_SLACK * self._limit:,} characters at once")
        self._next_sweep = self._held_size + self._limit


def _extent(meter: Meter, value: object) -> int:
    return abs(value) if isinstance(value, int) else len(value) if isinstance(value, str) else meter.size(value)


def _for_each_item(meter: Meter, subject: object, /, *args: object, **kwargs: object) -> int:
    """A width or a filler that may be applied to each item or character."""
    count = len(subject) if isinstance(subject, Sized) else 0
    return (count + 1) * max((_extent(meter, x) for x in (*args, *kwargs.values())), default=1)


def _joined(meter: Meter, separator: object, items: object) -> int:
    return _for_each_item(meter, items, separator)


def _batched(meter: Meter, /, *args: object, **kwargs: object) -> int:
    return _OVERHEAD * _for_each_item(meter, *args, **kwargs)


def _searched(meter: Meter, text: object, /, *args: object, **kwargs: object) -> int:
    """Compares each character with each of an argument's, which is far quicker than making one."""
    return meter.size(text) * sum(len(x) for x in (*args, *kwargs.values()) if isinstance(x, str | bytes)) // 16


def _quadratic(meter: Meter, /, *args: object, **kwargs: object) -> int:
    """Of use in a chat template only on short values, if at all."""
    subject, *rest = *args, *kwargs.values()
    size = _OVERHEAD * len(subject) if isinstance(subject, range) else meter.size(subject)
    return (size + sum(_extent(meter, x) for x in rest)) ** 2


def _replaced(meter: Meter, text: object, /, old: object, new: object, count: object = None) -> int:
    return (len(text) if isinstance(text, bytes) else str(text).count(str(old))) * len(str(new))


def _sorted(meter: Meter, items: object, /, *args: object, **kwargs: object) -> int:
    """Each attribute in a list of them makes a key for each item."""
    return meter.size(items) * sum(x.count(",") for x in (*args, *kwargs.values()) if isinstance(x, str))


def _summed(meter: Meter, items: Sized, /, attribute: object = None, start: object = 0) -> int:
    """A sum of lists copies the total for each one."""
    return len(items) * meter.size(items) // 128 if isinstance(start, list | tuple) else 0


def _repeated(meter: Meter, left: object, right: object) -> int:
    items, count = (right, left) if isinstance(left, int) else (left, right)
    if not isinstance(items, Sized) or not isinstance(count, int):
        return 0
    return count * (len(items) if isinstance(items, str) else meter.size(items))


def _power(meter: Meter, base: object, exponent: object) -> int:
    if not (isinstance(base, int) and isinstance(exponent, int) and base):
        return 0
    return max(0, (base.bit_length() - 1) * exponent) ** 2


def _filled(meter: Meter, specs: list[str], mark: str, values: Iterable[object]) -> int:
    """Any field may take any value. `mark` in a field's spec takes its width from a value too."""
    if any(mark in spec for spec in specs):
        raise TemplateLimitError("formats to a width that is not written out")
    widths = sum(int(digits) for spec in specs for digits in re.findall(r"\d+", spec))
    return widths + len(specs) * max(map(meter.size, values), default=0)


def _percent(meter: Meter, text: object, /, *args: object, **kwargs: object) -> int:
    if isinstance(text, int | float):
        return 0
    # A width follows the percent sign, or the bracket that closes a key.
    start = "[%)]" if "%(" in str(text) else "%"
    return _filled(meter, re.findall(rf"{start}([-+ #\d.*]*)", str(text)), "*", (*args, *kwargs.values()))


def _braces(meter: Meter, text: str, /, *args: object, **kwargs: object) -> int:
    specs = [spec for _, _, spec, _ in Formatter().parse(text) if spec is not None]
    return _filled(meter, specs, "{", (*args, *kwargs.values()))


def _coded(meter: Meter, text: object, /, encoding: object = "utf-8", errors: object = None) -> int:
    """Punycode takes quadratic time."""
    return 0 if str(encoding).lower() in ("utf-8", "utf8", "ascii") else _quadratic(meter, text)


# Whatever is not listed takes time and memory in proportion to its arguments.
FILTER_COSTS: dict[str, Estimate] = {
    "batch": _batched,
    "format": _percent,
    "replace": _replaced,
    "sort": _sorted,
    "sum": _summed,
    "trim": _searched,
    **dict.fromkeys(("center", "groupby", "indent", "join"), _for_each_item),
    **dict.fromkeys(("pprint", "round", "striptags", "urlize", "wordwrap"), _quadratic),
}
METHOD_COSTS: dict[str, Estimate] = {
    "join": _joined,
    "replace": _replaced,
    **dict.fromkeys(("format", "format_map"), _braces),
    **dict.fromkeys(("center", "expandtabs", "ljust", "rjust", "translate", "zfill"), _for_each_item),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "rfind", "rindex", "rpartition", "rsplit"), _searched),
    **dict.fromkeys(("fromkeys", "strftime", "striptags", "to_bytes"), _quadratic),
    **dict.fromkeys(("decode", "encode"), _coded),
}
# These take a remainder, which formats a string.
TEST_COSTS = dict.fromkeys(("divisibleby", "even", "odd"), _percent)
OPERATOR_COSTS: dict[str, Estimate] = {"*": _repeated, "**": _power, "%": _percent}
