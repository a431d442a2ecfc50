"""LLVM vectors with Python's operators, so that a kernel reads like its formula."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

F32, F16, I32 = ir.FloatType(), ir.HalfType(), ir.IntType(32)

CACHE_LINE, PREFETCH_DISTANCE, STREAM_ALIGNMENT = 64, 2048, 16  # bytes
WIDEST = 32  # lanes

Operand: TypeAlias = "Lanes | float"


@dataclass(frozen=True)
class Lanes:
    """A vector of floats, signed integers or booleans. Each operation emits one instruction."""

    builder: Any
    value: Any

    @property
    def width(self) -> int:
        return int(self.value.type.count)

    @property
    def is_float(self) -> bool:
        return not isinstance(self.value.type.element, ir.IntType)

    def like(self, other: Operand) -> "Lanes":
        """`other`, where a number becomes a vector of this type."""
        if isinstance(other, Lanes):
            return other
        element = self.value.type.element(float(other) if self.is_float else int(other))
        return Lanes(self.builder, self.value.type([element] * self.width))

    def _emit(self, on_integers: str, on_floats: str, other: Operand) -> "Lanes":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return Lanes(self.builder, instruction(self.value, self.like(other).value))

    def __add__(self, other: Operand) -> "Lanes":
        return self._emit("add", "fadd", other)

    def __sub__(self, other: Operand) -> "Lanes":
        return self._emit("sub", "fsub", other)

    def __mul__(self, other: Operand) -> "Lanes":
        return self._emit("mul", "fmul", other)

    def __truediv__(self, other: Operand) -> "Lanes":
        return self._emit("sdiv", "fdiv", other)

    def __and__(self, other: Operand) -> "Lanes":
        return self._emit("and_", "", other)

    def __or__(self, other: Operand) -> "Lanes":
        return self._emit("or_", "", other)

    def __lshift__(self, other: Operand) -> "Lanes":
        return self._emit("shl", "", other)

    def __rshift__(self, other: Operand) -> "Lanes":
        return self._emit("ashr", "", other)

    def compare(self, relation: str, other: Operand) -> "Lanes":
        """False in a lane that holds NaN."""
        instruction = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return Lanes(self.builder, instruction(relation, self.value, self.like(other).value))

    def __lt__(self, other: Operand) -> "Lanes":
        return self.compare("<", other)

    def __gt__(self, other: Operand) -> "Lanes":
        return self.compare(">", other)

    def is_nan(self) -> "Lanes":
        return Lanes(self.builder, self.builder.fcmp_unordered("uno", self.value, self.value))

    def unless(self, condition: "Lanes", other: Operand) -> "Lanes":
        chosen = self.builder.select(condition.value, self.like(other).value, self.value)
        return Lanes(self.builder, chosen)

    def at_least(self, bound: Operand) -> "Lanes":
        """The larger one, and `bound` in place of NaN."""
        return self.like(bound).unless(self > bound, self)

    def at_most(self, bound: Operand) -> "Lanes":
        """The smaller one, and `bound` in place of NaN."""
        return self.like(bound).unless(self < bound, self)

    def cast(self, instruction: str, element: Any) -> "Lanes":
        target = ir.VectorType(element, self.width)
        return Lanes(self.builder, getattr(self.builder, instruction)(self.value, target))

    def bits(self) -> "Lanes":
        return self.cast("bitcast", I32)

    def as_float(self) -> "Lanes":
        return self.cast("bitcast", F32)

    def pick(self, lanes: Sequence[int], filler: float = 0) -> "Lanes":
        """These lanes, in this order. One past the last stands for `filler`."""
        indices = ir.VectorType(I32, len(lanes))([I32(lane) for lane in lanes])
        picked = self.builder.shuffle_vector(self.value, self.like(filler).value, indices)
        return Lanes(self.builder, picked)

    def call(self, name: str) -> "Lanes":
        """An LLVM intrinsic on floats, such as `fabs`."""
        return self.intrinsic(f"{name}.v{self.width}f32", F32, self.width)

    def intrinsic(self, name: str, element: Any, width: int, *others: "Lanes") -> "Lanes":
        """Any LLVM intrinsic on these vectors, whose result has `width` lanes of `element`."""
        operands = [lanes.value for lanes in (self, *others)]
        signature = ir.FunctionType(ir.VectorType(element, width), [x.type for x in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return Lanes(self.builder, self.builder.call(function, operands))


@dataclass(frozen=True)
class Place:
    """`width` consecutive elements of any array, from `index` on."""

    builder: Any
    index: Any
    width: int

    def _address(self, array: Any, element: Any) -> Any:
        first = self.builder.gep(self.builder.bitcast(array, element.as_pointer()), [self.index])
        return self.builder.bitcast(first, ir.VectorType(element, self.width).as_pointer())

    def load(self, array: Any, bits: int) -> Lanes:
        address = self._address(array, ir.IntType(bits))
        return Lanes(self.builder, self.builder.load(address, align=1))

    def prefetch(self, array: Any, bits: int) -> None:
        """Ask for what lies well ahead, which one core's own prefetcher is slow to do. Past the
        array's end it is harmless: a prefetch cannot fault.
        """
        builder, size = self.builder, self.width * bits // 8
        address = builder.bitcast(self._address(array, ir.IntType(bits)), cgutils.voidptr_t)
        signature = ir.FunctionType(ir.VoidType(), [address.type, I32, I32, I32])
        prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        for offset in range(0, size if self.width == WIDEST else 0, CACHE_LINE):
            ahead = builder.gep(address, [I32(PREFETCH_DISTANCE + offset)])
            builder.call(prefetch, [ahead, I32(0), I32(3), I32(1)])

    def store(self, array: Any, lanes: Lanes, *, past_cache: bool = False) -> None:
        element = lanes.value.type.element
        store = self.builder.store(lanes.value, self._address(array, element), align=1)
        if past_cache and self.width == WIDEST:
            store.align = STREAM_ALIGNMENT
            store.set_metadata("nontemporal", self.builder.module.add_metadata([I32(1)]))
