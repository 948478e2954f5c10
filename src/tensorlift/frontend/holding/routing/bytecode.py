"""The few facts about a function's bytecode that the proof of a skip needs."""

import dis
import re
from bisect import bisect_right
from collections.abc import Iterator
from inspect import CO_OPTIMIZED
from types import CodeType

_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")
_PADDING = ("EXTENDED_ARG", "NOP", "NOT_TAKEN", "TO_BOOL", "PRECALL", "PUSH_NULL")
_JOINS = ("cat", "concat", "concatenate")


class Bytecode:
    """Instructions are known by their number, with those that do nothing of their own left out."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self._instructions = [x for x in dis.get_instructions(code) if x.opname not in _PADDING]
        self._offsets = [x.offset for x in self._instructions]
        self._padding = {x.offset for x in dis.get_instructions(code) if x.opname in _PADDING}

    def at(self, offset: int) -> int:
        """Padding belongs to the instruction after it, and an inline cache to the one before."""
        return bisect_right(self._offsets, offset) - (offset not in self._padding)

    def name(self, number: int) -> str:
        return self._instructions[number].opname

    def other_side(self, number: int, truth: bool) -> int | None:
        """If this is the jump of an `if`, where the code would go on if the test did not have this truth value."""
        if not self._is_branch(number) or self.name(number - 1) == "COPY":
            return None
        jumps = self.name(number).endswith("TRUE") != truth
        number = self._target(number) if jumps else number + 1
        while self.name(number) in _JUMPS:
            number = self._target(number)
        return number

    def _is_branch(self, number: int) -> bool:
        return bool(re.fullmatch(r"POP_JUMP_\w*IF_(TRUE|FALSE)", self.name(number)))

    def _target(self, number: int) -> int:
        return self.at(self._instructions[number].argval)

    def is_live(self, variable: str, number: int) -> bool:
        """Whether the variable's value at this instruction may be read."""
        if variable in self._code.co_cellvars + self._code.co_freevars:
            return True
        pending, seen = [number], set()
        while pending:
            if (number := pending.pop()) in seen:
                continue
            seen.add(number)
            uses = [kind for kind, name in self._uses(number) if name == variable]
            is_end = self.name(number) in _ENDS
            # A module's variables outlive its code.
            if uses[:1] in (["LOAD"], ["DELETE"]) or (is_end and not self._code.co_flags & CO_OPTIMIZED):
                return True
            if not uses and not is_end:
                pending += [self._target(number)] if self._instructions[number].opcode in dis.hasjrel else []
                pending += [] if self.name(number) in _JUMPS else [number + 1]
        return False

    def _uses(self, number: int) -> Iterator[tuple[str, str]]:
        """An instruction may load two variables, or store one and load another."""
        instruction = self._instructions[number]
        names = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        return zip(re.findall("(LOAD|STORE|DELETE)_(?:FAST|NAME)", instruction.opname), names, strict=False)

    def is_only_joined(self, variable: str) -> bool:
        """Whether this is a list of the function's own, which it only appends to and concatenates if it has items."""
        code, numbers = self._code, range(len(self._instructions))
        uses = [(kind, number) for number in numbers for kind, name in self._uses(number) if name == variable]
        joins = {n for kind, n in uses if kind == "LOAD" and self._instructions[n - 1].argval in _JOINS}

        def is_harmless(kind: str, number: int) -> bool:
            if kind == "STORE":
                return self.name(number - 1) == "BUILD_LIST"
            after_test = number + 1 + (self._instructions[number - 1].argval == "len")
            guards_a_join = self._is_branch(after_test) and any(0 < join - after_test <= 3 for join in joins)
            return number in joins or guards_a_join or self._instructions[number + 1].argval == "append"

        is_own = any(kind == "STORE" for kind, _ in uses) and variable not in code.co_varnames[: code.co_argcount]
        return is_own and all(is_harmless(*use) for use in uses)
