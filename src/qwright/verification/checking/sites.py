"""`Site`: one node as the runtime hands it to a target, with the codes on either side of it."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.graph.dtypes import PLAIN_FLOATS, limits
from qwright.graph.operators import DQ, Q, attribute, operand, operator, producer, required
from qwright.graph.units import weight_channel_axis
from qwright.kernels.formats import Array
from qwright.shapes.facts import type_name
from qwright.targets import Target
from qwright.targets.rows import OUTPUT
from qwright.verification.checking.folding import Folded

LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm"})
"""The runtime's optimizer quantizes a float weight or bias of these, between a DQ and a Q."""

_UNIT_CODES = {"uint8", "int8", "uint16", "int16"}
_PRODUCTS = LAYERS | {"MatMul"}
_NORMS = {f"{kind}Normalization" for kind in ("Layer", "Instance", "Batch", "Group", "RMS")}
# The runtime copies a DQ forward, and a Q backward, through these.
_CARRIERS = ("MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice")
# Their other inputs are settings, which no unit needs as codes.
_DATA_INPUTS = {"Resize": 1, "Clip": 1, "Pad": 1, "BatchNormalization": 3}


@dataclass(frozen=True)
class Codes:
    """What a Q or DQ says, as far as it is known without reading a big tensor."""

    node: ir.Node
    folded: Folded

    @property
    def stored(self) -> ir.Value:
        return self.node.outputs[0] if operator(self.node) == Q else required(self.node)

    @property
    def type(self) -> str:
        return type_name(self.folded.shapes[self.stored].dtype)

    @functools.cached_property
    def scale(self) -> Array | None:
        scale = self.folded.small_constant(operand(self.node, 1))
        return None if scale is None else scale.astype(np.float64)

    @functools.cached_property
    def zero_point(self) -> Array | None:
        if operand(self.node, 2) is None:
            return np.zeros(())
        zero_point = self.folded.small_constant(operand(self.node, 2))
        return None if zero_point is None else zero_point.astype(np.float64)

    @property
    def granularity(self) -> str:
        if self.folded.shapes[required(self.node, 1)].static_shape() in ((), (1,)):
            return "tensor"
        return "block" if attribute(self.node, "block_size") else "axis"

    @property
    def reader_count(self) -> int:
        """Of a tensor's codes, once the runtime has given each reader a DQ of its own."""
        return sum(
            len(self.folded.readers(reader.outputs[0])) if reader and operator(reader) == DQ else 1
            for reader in self.folded.readers(self.stored)
        )

    @property
    def can_be_copied(self) -> bool:
        """The runtime makes a matching Q only if the codes' type is stated or the default."""
        return operand(self.node, 2) is not None or self.type == "uint8"

    @property
    def is_symmetric(self) -> bool:
        dtype = self.folded.shapes[self.stored].dtype
        middle = 2 ** (dtype.bitwidth - 1) if dtype and self.type.startswith("uint") else 0
        return self.zero_point is not None and bool((self.zero_point == middle).all())

    def lies_within(self, low: float, high: float) -> bool:
        """Whether all that the codes can stand for does, to half a step."""
        dtype = self.folded.shapes[self.stored].dtype
        if self.scale is None or self.zero_point is None or dtype is None or self.scale.size != 1:
            return False
        step, zero = self.scale.item(), self.zero_point.flat[0]
        least, most = ((code - zero) * step for code in limits(dtype))
        return bool(low <= least + step / 2 and most - step / 2 <= high)


class Site:
    def __init__(self, node: ir.Node, folded: Folded, target: Target) -> None:
        self.node, self.folded, self.operator = node, folded, operator(node)
        self._may_form_unit = bool(target.codes_for(self.operator))
        self.clamp: ir.Node | None = None  # a Relu or Clip that its Q makes needless
        if self.operator in (Q, DQ):
            own = Codes(node, folded)
            self._inputs, self._outputs = ({0: own}, {}) if self.operator == DQ else ({}, {0: own})
        else:
            self._inputs = {
                i: c for i, v in enumerate(node.inputs) if v and (c := self._codes_before(v))
            }
            self._outputs = {
                i: c for i, v in enumerate(node.outputs) if (c := self._codes_after(v))
            }
            self._carry_codes()

    def value(self, index: int) -> ir.Value | None:
        return self.node.outputs[0] if index == OUTPUT else operand(self.node, index)

    def codes(self, index: int) -> Codes | None:
        return self._outputs.get(0) if index == OUTPUT else self._inputs.get(index)

    def type(self, index: int) -> str | None:
        value = self.value(index)
        return None if value is None else type_name(self.folded.shapes[value].dtype)

    def is_constant(self, index: int) -> bool:
        codes = self.codes(index)
        value = codes.stored if codes else self.value(index)
        return value is not None and self.folded.is_constant(value)

    def granularity(self, index: int) -> str | None:
        if (codes := self.codes(index)) is None:
            return None
        if codes.granularity != "axis" or index != 1 or self.operator not in _PRODUCTS:
            return codes.granularity
        rank = self.folded.shapes[codes.stored].rank or 1
        channels = rank - 1 if self.operator == "MatMul" else weight_channel_axis(self.node)
        return "channel" if attribute(codes.node, "axis", 1) % rank == channels else "summed"

    @property
    def touches_codes(self) -> bool:
        """Whether an activation reaches it as codes, and leaves it as codes."""
        return bool(self._outputs) and any(not self.is_constant(i) for i in self._inputs)

    @functools.cached_property
    def unit_codes(self) -> str | None:
        """The type of its activations, if it forms a whole node unit."""
        if not self._may_form_unit:
            return None
        inputs = [i for i in self._floats(self.node.inputs) if self._needs_codes(i)]
        ends = [self._inputs.get(i) for i in inputs]
        results = [self._outputs.get(i) for i in self._floats(self.node.outputs)]
        if not ends or None in ends or None in results:
            return None
        has_weights = self.operator in _PRODUCTS or self.operator in _NORMS
        if has_weights and (bias := self._inputs.get(2)) and bias.type != "int32":
            return None
        if self.operator.startswith("Conv") and ends[0] and not ends[0].can_be_copied:
            return None  # the change of layout puts a Transpose between it and its DQ
        types = {c.type for c in (*ends[: 1 if has_weights else None], *results) if c}
        return types.pop() if len(types) == 1 and types <= _UNIT_CODES else None

    def members(self) -> Iterator[ir.Node]:
        """The nodes that share its fate, if it is a unit."""
        yield from filter(None, [self.clamp])
        for index, codes in self._inputs.items():
            if self.folded.source(required(self.node, index)).producer() is codes.node:
                yield codes.node
        last = self.clamp or self.node
        for value in last.outputs:
            yield from (n for n in self.folded.readers(value) if n and operator(n) == Q)

    def _floats(self, values: Sequence[ir.Value | None]) -> list[int]:
        shapes = self.folded.shapes
        return [i for i, v in enumerate(values) if v and shapes[v].dtype in PLAIN_FLOATS]

    def _needs_codes(self, index: int) -> bool:
        if index >= _DATA_INPUTS.get(self.operator, index + 1):
            return False
        if index == 0 or index in self._inputs or not self.is_constant(index):
            return True
        # The runtime's optimizer gives these constants codes of their own.
        is_scalar = self.folded.shapes[required(self.node, index)].rank == 0
        return not (self.operator in LAYERS or (self.operator == "Where" and is_scalar))

    def _codes_before(self, value: ir.Value) -> Codes | None:
        start = value = self.folded.source(value)
        while carrier := producer(value, *_CARRIERS):
            value = self.folded.source(required(carrier))
        dq = producer(value, DQ)
        if dq is None or self.folded.is_constant(value):
            return None
        codes = Codes(dq, self.folded)
        return codes if value is start or codes.granularity == "tensor" else None

    def _codes_after(self, value: ir.Value) -> Codes | None:
        reader = self.folded.only_reader(value)
        if reader is not None and operator(reader) in ("Relu", "Clip"):
            codes = self._quantizer_of(reader.outputs[0])
            if codes is None or not self._is_needless(reader, codes):
                return None
            self.clamp = reader
            return codes
        return self._quantizer_of(value)

    def _quantizer_of(self, value: ir.Value) -> Codes | None:
        reader = self.folded.only_reader(value)
        while reader is not None and operator(reader) in _CARRIERS:
            reader = self.folded.only_reader(reader.outputs[0])
        return Codes(reader, self.folded) if reader and operator(reader) == Q else None

    def _is_needless(self, clamp: ir.Node, codes: Codes) -> bool:
        if operator(clamp) == "Relu":
            return codes.lies_within(0, np.inf)
        bounds = [attribute(clamp, "min", -np.inf), attribute(clamp, "max", np.inf)]
        for index, value in enumerate(clamp.inputs[1:]):
            if value is not None:
                if (bound := self.folded.small_constant(value)) is None:
                    return False
                bounds[index] = float(bound.item())
        return codes.lies_within(*bounds)

    def _carry_codes(self) -> None:
        known = self._inputs.get(0) or self._outputs.get(0)
        if self.operator in _CARRIERS and known and known.granularity == "tensor":
            self._inputs.setdefault(0, known)
            self._outputs.setdefault(0, known)
