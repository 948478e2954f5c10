"""Typed values of a kernel under construction. Their operators emit instructions."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from llvmlite import ir

from tensorlift.arithmetic import ceil_div

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, PTR, VOID = ir.FloatType(), ir.PointerType(), ir.VoidType()
ELEMENTS = {"float32": F32, "bfloat16": I16, "float16": I16, "int32": I32, "int64": I64, "byte": I8, "bool": I8}
SIZES = {"float32": 4, "bfloat16": 2, "float16": 2, "int32": 4, "int64": 8, "byte": 1, "bool": 1}
CACHE_LINE = 64


def retyped(like: ir.Type, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, like.count) if isinstance(like, ir.VectorType) else element


def constant(kind: ir.Type, value: float) -> ir.Constant:
    if isinstance(kind, ir.VectorType):
        return ir.Constant(kind, [constant(kind.element, value)] * kind.count)
    return ir.Constant(kind, float(value) if kind == F32 else int(value))


class Instructions(Protocol):
    """What values need to know of a target."""

    lanes: ClassVar[int]
    has_fma: ClassVar[bool]
    vector_constraint: ClassVar[str | None]

    def to_bfloat16(self, x: Float) -> Int: ...

    def to_float16(self, x: Float) -> Int: ...

    def from_float16(self, bits: Int) -> Float: ...

    def pair_products(self, codes: Int, x: Int) -> Int: ...

    def pair_sums(self, pairs: Int, factors: Int) -> Int: ...


class Function:
    """The function under construction that a value belongs to, and its constants and tables."""

    def __init__(self, function: ir.Function, target: Instructions) -> None:
        self.target, self.lanes = target, target.lanes
        self.ir = ir.IRBuilder(function.append_basic_block("entry"))
        # The entry block holds the stack's slots and the setups, and nothing else.
        body = function.append_basic_block("body")
        self.ir.branch(body)
        self.ir.position_at_end(body)

    def index(self, value: Index) -> Int:
        return value if isinstance(value, Int) else Int(self, constant(I64, value))

    def scalar(self, value: float) -> Float:
        return Float(self, constant(F32, value))

    def vector(self, value: float) -> Float:
        return Float(self, constant(ir.VectorType(F32, self.lanes), value))

    def floats(self, values: Iterable[float]) -> Float:
        return Float(self, ir.Constant(ir.VectorType(F32, self.lanes), [constant(F32, x) for x in values]))

    def bytes(self, values: Sequence[int]) -> Int:
        return Int(self, ir.Constant(ir.VectorType(I8, len(values)), list(values)))

    def lane_numbers(self) -> Int:
        return Int(self, ir.Constant(ir.VectorType(I32, self.lanes), list(range(self.lanes))))

    def intrinsic(self, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        if name not in self.ir.module.globals:
            ir.Function(self.ir.module, ir.FunctionType(result, [x.type for x in arguments]), name)
        return self.ir.call(self.ir.module.globals[name], arguments)

    def table(self, values: Sequence[int]) -> Pointer:
        module, name = self.ir.module, f"table.{sha256(repr(list(values)).encode()).hexdigest()[:32]}"
        if name not in module.globals:
            kind = ir.ArrayType(I32, len(values))
            data = ir.GlobalVariable(module, kind, name)
            data.initializer, data.global_constant, data.linkage = ir.Constant(kind, list(values)), True, "private"
        return Pointer(self, self.ir.inttoptr(self.ir.ptrtoint(module.globals[name], I64), PTR), "int32")

    def pick(self, values: Sequence[int], index: Int) -> Int:
        """values[index], by arithmetic if the values are evenly spaced."""
        spacings = set(np.diff(values).tolist())
        if len(spacings) <= 1:
            return index * max(spacings, default=0) + values[0]
        return self.table(values)[index].resized(I64)

    def gather(self, source: Pointer, offsets: Int, mask: Bool | None) -> Float:
        """A lane at a time, which on most CPUs is as fast as a gather instruction. Masked lanes read offset 0."""
        offsets = offsets if mask is None else mask.select(offsets, 0)
        elements = [source[offsets.lane(lane).resized(I64)] for lane in range(self.lanes)]
        vector = elements[0].splat().raw
        for lane, element in enumerate(elements):
            vector = self.ir.insert_element(vector, element.raw, I32(lane))
        return type(elements[0])(self, vector)

    def whole_vectors(self, count: int) -> list[Lanes]:
        """Covers range(count), a multiple of the lanes, without a loop."""
        return [Lanes(start) for start in range(0, count, self.lanes)]


class Value:
    """A scalar or a vector. A Python number or a scalar beside a vector stands for that value in every lane."""

    def __init__(self, k: Function, raw: ir.Value) -> None:
        self.k, self.raw = k, raw

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use k.when or select")

    @property
    def is_vector(self) -> bool:
        return isinstance(self.raw.type, ir.VectorType)

    def splat(self, lanes: int | None = None) -> Self:
        if self.is_vector:
            return self
        kind = ir.VectorType(self.raw.type, lanes or self.k.lanes)
        first = self.k.ir.insert_element(ir.Constant(kind, None), self.raw, I32(0))
        return type(self)(self.k, self.k.ir.shuffle_vector(first, first, ir.Constant(retyped(kind, I32), None)))

    def shuffled(self, lanes: list[int], following: Self | None = None) -> Self:
        """Lanes past this vector's are those of `following`."""
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
        second = self if following is None else following
        return type(self)(self.k, self.k.ir.shuffle_vector(self.raw, second.raw, mask))

    def joined(self, following: Self) -> Self:
        return self.shuffled(list(range(2 * self.raw.type.count)), following)

    def lane(self, number: int) -> Self:
        return type(self)(self.k, self.k.ir.extract_element(self.raw, I32(number)))

    def across(self, combine: Callable[[Self, Self], Self]) -> Self:
        """Folds the lanes into a scalar, always in the same order."""
        value, count = self, self.raw.type.count
        while count > 1:
            count //= 2
            value = combine(value.shuffled(list(range(count))), value.shuffled(list(range(count, 2 * count))))
        return value.lane(0)

    def aligned(self, *others: Any) -> list[ir.Value]:
        """This value and the others, all in one type."""
        values = [self, *others]
        lanes = next((x.raw.type.count for x in values if isinstance(x, Value) and x.is_vector), None)
        kind = (self.splat(lanes) if lanes else self).raw.type
        return [(x.splat(lanes) if lanes else x).raw if isinstance(x, Value) else constant(kind, x) for x in values]


def _operator(instruction: str, swapped: bool = False) -> Callable[[Any, Any], Any]:
    def emit(self: Value, other: Any) -> Value:
        operands = self.aligned(other)
        return type(self)(self.k, getattr(self.k.ir, instruction)(*(operands[::-1] if swapped else operands)))

    return emit


def _comparison(instruction: str, relation: str) -> Callable[[Any, Any], Bool]:
    return lambda self, other: Bool(self.k, getattr(self.k.ir, instruction)(relation, *self.aligned(other)))


V = TypeVar("V", bound=Value)


class Bool(Value):
    __and__, __or__ = _operator("and_"), _operator("or_")

    def __invert__(self) -> Bool:
        return Bool(self.k, self.k.ir.not_(self.raw))

    def select(self, chosen: Any, otherwise: Any) -> Any:
        """Of the two, at least one is a kernel value."""
        if isinstance(chosen, Pointer):
            return Pointer(self.k, self.k.ir.select(self.raw, chosen.raw, otherwise.raw), chosen.dtype)
        like = chosen if isinstance(chosen, Value) else otherwise
        like = like.splat(self.raw.type.count) if self.is_vector else like
        return type(like)(self.k, self.k.ir.select(self.raw, *like.aligned(chosen, otherwise)[1:]))

    def to_float(self) -> Float:
        return Float(self.k, self.k.ir.uitofp(self.raw, retyped(self.raw.type, F32)))


class Int(Value):
    """Scalars are 64-bit indices, and vectors have 32-bit lanes. Division is for values that are not negative."""

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __radd__, __rsub__, __rmul__ = __add__, _operator("sub", swapped=True), __mul__
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, shifted_keeping_sign = _operator("shl"), _operator("lshr"), _operator("ashr")
    __lt__, __le__ = _comparison("icmp_signed", "<"), _comparison("icmp_signed", "<=")
    __gt__, __ge__ = _comparison("icmp_signed", ">"), _comparison("icmp_signed", ">=")
    equals, differs = _comparison("icmp_signed", "=="), _comparison("icmp_signed", "!=")

    def min(self, other: Int | int) -> Int:
        return (self < other).select(self, other)

    def max(self, other: Int | int) -> Int:
        return (self > other).select(self, other)

    def ceil_div(self, divisor: Int | int) -> Int:
        return ceil_div(self, divisor)

    def resized(self, element: ir.IntType) -> Int:
        """Truncated, or extended with zeros."""
        own = (self.raw.type.element if self.is_vector else self.raw.type).width
        convert = self.k.ir.trunc if element.width < own else self.k.ir.zext
        return Int(self.k, convert(self.raw, retyped(self.raw.type, element)))

    def split(self, element: ir.IntType) -> Int:
        """The same bits, as a vector with lanes of another size."""
        bits = self.raw.type.count * self.raw.type.element.width
        return Int(self.k, self.k.ir.bitcast(self.raw, ir.VectorType(element, bits // element.width)))

    def sign_extended(self, element: ir.IntType) -> Int:
        return Int(self.k, self.k.ir.sext(self.raw, retyped(self.raw.type, element)))

    def opaque(self, anew: bool = False) -> Int:
        """The same vector, with its origin hidden: LLVM would regroup a chain of sums, and run out of registers.

        With `anew`, it seems to be another one each time.
        """
        if not (constraint := self.k.target.vector_constraint):
            return self
        signature = ir.FunctionType(self.raw.type, [self.raw.type])
        return Int(self.k, self.k.ir.asm(signature, "", f"={constraint},0", [self.raw], side_effect=anew))

    def to_float(self) -> Float:
        return Float(self.k, self.k.ir.sitofp(self.raw, retyped(self.raw.type, F32)))

    def as_float(self) -> Float:
        return Float(self.k, self.k.ir.bitcast(self.raw, retyped(self.raw.type, F32)))

    def as_pointer(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.k.ir.inttoptr(self.raw, PTR), dtype)

    def call(self, result: ir.Type, *arguments: ir.Value) -> ir.Value:
        """Calls the C function at this address."""
        signature = ir.FunctionType(result, [x.type for x in arguments])
        return self.k.ir.call(self.k.ir.inttoptr(self.raw, signature.as_pointer()), arguments)


Index = Int | int


class Float(Value):
    """float32. Nothing is reassociated or contracted, so a kernel's sums have the order in which it writes them."""

    __add__, __sub__, __mul__, __truediv__ = _operator("fadd"), _operator("fsub"), _operator("fmul"), _operator("fdiv")
    __radd__, __rmul__ = __add__, __mul__
    __rsub__, __rtruediv__ = _operator("fsub", swapped=True), _operator("fdiv", swapped=True)
    __lt__, __le__ = _comparison("fcmp_ordered", "<"), _comparison("fcmp_ordered", "<=")
    __gt__, __ge__ = _comparison("fcmp_ordered", ">"), _comparison("fcmp_ordered", ">=")
    equals, differs = _comparison("fcmp_ordered", "=="), _comparison("fcmp_unordered", "!=")

    def __neg__(self) -> Float:
        return Float(self.k, self.k.ir.fneg(self.raw))

    def __abs__(self) -> Float:
        return self._intrinsic("fabs")

    def sqrt(self) -> Float:
        return self._intrinsic("sqrt")

    def with_sign_of(self, other: Float) -> Float:
        return self._intrinsic("copysign", other)

    def fma(self, factor: Float | float, addend: Float | float) -> Float:
        return self._intrinsic("fma", factor, addend) if self.k.target.has_fma else self * factor + addend

    def max(self, other: Float | float) -> Float:
        """A NaN in self passes through, and one in `other` is ignored."""
        return (self < other).select(other, self)

    def min(self, other: Float | float) -> Float:
        return (self > other).select(other, self)

    def bits(self) -> Int:
        return Int(self.k, self.k.ir.bitcast(self.raw, retyped(self.raw.type, I32)))

    def to_int(self) -> Int:
        return Int(self.k, self.k.ir.fptosi(self.raw, retyped(self.raw.type, I32 if self.is_vector else I64)))

    def _intrinsic(self, name: str, *others: Any) -> Float:
        operands = self.aligned(*others)
        kind = operands[0].type
        return Float(self.k, self.k.intrinsic(f"llvm.{name}.{mangled(kind)}", kind, *operands))


def mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return "f32" if kind == F32 else str(kind)


class Lanes(NamedTuple):
    """One vector's worth of elements from `start` on. A mask marks those that exist, at the end of a row."""

    start: Int | int
    mask: Bool | None = None

    def only(self, value: Float, otherwise: float) -> Float:
        return value if self.mask is None else self.mask.select(value, otherwise)


class Pointer:
    """Indexed by a number it gives an element, and by `Lanes` a vector. 16-bit floats come and go as their bits."""

    def __init__(self, k: Function, raw: ir.Value, dtype: str = "float32") -> None:
        self.k, self.raw, self.dtype = k, raw, dtype

    def address(self) -> Int:
        return Int(self.k, self.k.ir.ptrtoint(self.raw, I64))

    def cast(self, dtype: str) -> Pointer:
        return Pointer(self.k, self.raw, dtype)

    def __add__(self, offset: Int | int) -> Pointer:
        moved = self.k.ir.gep(self.raw, [self.k.index(offset).raw], source_etype=ELEMENTS[self.dtype])
        return Pointer(self.k, moved, self.dtype)

    def __getitem__(self, at: Lanes | Int | int) -> Any:
        wrap, element, size = Float if self.dtype == "float32" else Int, ELEMENTS[self.dtype], SIZES[self.dtype]
        if not isinstance(at, Lanes):
            return wrap(self.k, self.k.ir.load((self + at).raw, typ=element, align=size))
        address, kind = (self + at.start).raw, ir.VectorType(element, self.k.lanes)
        if at.mask is None:
            return wrap(self.k, self.k.ir.load(address, typ=kind, align=size))
        name, zeros = f"llvm.masked.load.{mangled(kind)}.p0", constant(kind, 0)
        return wrap(self.k, self.k.intrinsic(name, kind, address, at.mask.raw, zeros))

    def load(self, count: int) -> Float:
        """A vector of any length."""
        return Float(self.k, self.k.ir.load(self.raw, typ=ir.VectorType(F32, count), align=4))

    def __setitem__(self, at: Lanes | Int | int, value: Value | float) -> None:
        if not isinstance(value, Value):
            value = Value(self.k, constant(ELEMENTS[self.dtype], value))
        if not isinstance(at, Lanes):
            self.k.ir.store(value.raw, (self + at).raw, align=SIZES[self.dtype])
        elif at.mask is None:
            self.k.ir.store(value.splat().raw, (self + at.start).raw, align=SIZES[self.dtype])
        else:
            vector = value.splat().raw
            name = f"llvm.masked.store.{mangled(vector.type)}.p0"
            self.k.intrinsic(name, ir.VoidType(), vector, (self + at.start).raw, at.mask.raw)

    def store_past_caches(self, vector: Float) -> None:
        """At a multiple of the vector's size. Other threads are sure to see it only after a `fence`."""
        store = self.k.ir.store(vector.splat().raw, self.raw, align=4 * self.k.lanes)
        store.set_metadata("nontemporal", self.k.ir.module.add_metadata([I32(1)]))

    def opaque(self) -> Pointer:
        """The same address, with its origin hidden: LLVM would carry what lies there in registers, and spill them."""
        signature = ir.FunctionType(PTR, [PTR])
        return Pointer(self.k, self.k.ir.asm(signature, "", "=r,0", [self.raw], side_effect=True), self.dtype)

    def load_atomic(self) -> Int:
        return Int(self.k, self.k.ir.load_atomic(self.raw, "acquire", 8, typ=I64))

    def store_atomic(self, value: Int) -> None:
        self.k.ir.atomic_rmw("xchg", self.raw, value.raw, "release")

    def increment(self) -> None:
        self.k.ir.atomic_rmw("add", self.raw, I64(1), "acq_rel")

    def exchange(self, expected: Int, value: Int) -> Bool:
        """Stores the value if the memory holds what is expected, and says whether it did."""
        outcome = self.k.ir.cmpxchg(self.raw, expected.raw, value.raw, "monotonic")
        return Bool(self.k, self.k.ir.extract_value(outcome, 1))

    def prefetch(self, level: int = 1) -> None:
        """Asks for a line in the cache of this level. Never faults."""
        self.k.intrinsic("llvm.prefetch.p0", ir.VoidType(), self.raw, I32(0), I32(4 - level), I32(1))

    def prefetch_all(self, count: int, level: int = 1) -> None:
        for offset in range(0, count * SIZES[self.dtype], CACHE_LINE):
            (self.cast("byte") + offset).prefetch(level)


class Variable(Generic[V]):
    """A value that loops and branches may change. It ends up in a register."""

    def __init__(self, initial: V) -> None:
        self._like = initial
        with initial.k.ir.goto_entry_block():
            self._slot = initial.k.ir.alloca(initial.raw.type)
        self.value = initial

    @property
    def value(self) -> V:
        return type(self._like)(self._like.k, self._like.k.ir.load(self._slot, typ=self._like.raw.type))

    @value.setter
    def value(self, value: V) -> None:
        self._like.k.ir.store(value.raw, self._slot)
