"""Blocked weights as contrib operators or, for a target that has none, behind a blocked DQ."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import DQ, MICROSOFT
from qwright.graph.weights import alias, deferred
from qwright.kernels.blocks import BlockFormat
from qwright.kernels.formats import Array
from qwright.quantization.layers import SEEN_THROUGH, Layer
from qwright.quantization.plan import Choice
from qwright.quantization.quantized_weight import QuantizedWeight
from qwright.quantization.settings import Settings

if TYPE_CHECKING:
    from qwright.quantization.emission.emitter import Emitter

_FLOAT = ir.DataType.FLOAT


class _Plane(NamedTuple):
    bits: int
    values: ir.Value
    parameters: Sequence[ir.Value]  # the scales, and any zero points


class Blocks:
    def __init__(self, emitter: "Emitter", settings: Settings) -> None:
        self._emitter, self._edit, self._settings = emitter, emitter.edit, settings

    def product(self, choice: Choice, rows: ir.Value) -> ir.Value:
        edit, node, layer, form = self._edit, choice.node, choice.layer, _format_of(choice)
        if edit.target.has_block_kernels:
            inner_size, columns = layer.matrix.shape
            options: dict[str, Any] = {"K": inner_size, "N": columns, "block_size": form.size}
            options |= {"accuracy_level": self._accuracy_level(layer), "domain": MICROSOFT}
            terms = [
                edit.op(node, "MatMulNBits", rows, *self._for_product(x), bits=x.bits, **options)
                for x in self._planes(choice)
            ]
            product = self._sum(choice, terms)
        else:
            matrix = edit.op(node, DQ, *self._standard(choice, 1), axis=0, block_size=form.size)
            product = edit.op(node, "MatMul", rows, matrix)
        if (gain := layer.weight.gain) == 1:
            return product
        factor = edit.constant(node, np.array(gain, layer.matrix.dtype.numpy()), "alpha")
        return edit.op(node, "Mul", product, factor)

    def lookup(self, choice: Choice, indices: ir.Value) -> ir.Value:
        """A tied table has the shape that MatMulNBits needs, and is flattened for the lookup."""
        edit, node, form = self._edit, choice.node, _format_of(choice)
        if not edit.target.has_block_kernels:
            found = [edit.op(node, "Gather", table, indices) for table in self._standard(choice, 0)]
            rows = edit.op(node, DQ, *found, axis=-1, block_size=form.size)
            # ONNX Runtime fuses a MatMul of two DQs as if this one had a single scale.
            is_multiplied = any(x.op_type == "MatMul" for x in node.outputs[0].consumers())
            return edit.op(node, "Max", rows, rows) if is_multiplied else rows
        planes = self._planes(choice)
        return self._sum(choice, [self._rows_of(choice, indices, plane) for plane in planes])

    def _rows_of(self, choice: Choice, indices: ir.Value, plane: _Plane) -> ir.Value:
        edit, node, form = self._edit, choice.node, _format_of(choice)
        bits, parameters, width = plane.bits, list(plane.parameters), choice.layer.inner_size
        table = self._op(node, "Reshape", plane.values, (0, -1))
        has_odd_nibble = bits == 4 and not form.symmetric and -(-width // form.size) % 2
        if is_padded := has_odd_nibble and edit.target.wants_whole_zero_point_bytes:
            table = self._op(node, "Pad", table, (0, 0, 0, form.size // 2))
            parameters[0] = self._op(node, "Pad", parameters[0], (0, 0, 0, 1))
        options = {"bits": bits, "block_size": form.size, "gather_axis": 0, "quantize_axis": 1}
        inputs = table, indices, *parameters
        rows = edit.op(node, "GatherBlockQuantized", *inputs, domain=MICROSOFT, **options)
        return self._first(node, rows, width) if width % form.size or is_padded else rows

    def expanded(self, choice: Choice) -> ir.Value:
        """Return the float weight, from operators that runtimes fold as they load."""
        edit, node, form, matrix = self._edit, choice.node, _format_of(choice), choice.layer.matrix
        ((_, values, (scales, *zero_points)),), (inner_size, _) = self._planes(choice), matrix.shape
        blocks = -(-inner_size // form.size)
        values = self._op(node, "Reshape", self._unpacked(node, values, form), (0, blocks, -1))
        if zero_points:
            zero = self._first(node, self._unpacked(node, zero_points[0], form), blocks)
            zero = self._op(node, "Reshape", zero, (0, 0, 1))
        else:
            zero = edit.constant(node, np.float32(1 << form.bits - 1), "zero_point")
        scales = self._emitter.cast(node, scales, matrix.dtype, _FLOAT)
        scales = self._op(node, "Reshape", scales, (0, 0, 1))
        real = edit.op(node, "Mul", edit.op(node, "Sub", values, zero), scales)
        if inner_size % form.size:
            real = self._first(node, self._op(node, "Reshape", real, (0, -1)), inner_size)
        axes = matrix.column_axes + matrix.inner_axes
        real = self._op(node, "Reshape", real, matrix.sizes(axes))
        if axes != choice.layer.order:
            real = edit.op(node, "Transpose", real, perm=list(map(axes.index, choice.layer.order)))
        return self._emitter.cast(node, real, _FLOAT, matrix.dtype)

    def _unpacked(self, node: ir.Node, packed: ir.Value, form: BlockFormat) -> ir.Value:
        """Return the values as floats, with a row for each column of the matrix."""
        edit, spare = self._edit, 8 - form.bits
        if spare:
            packed = self._op(node, "Reshape", packed, (0, -1, 1))
            for direction, shifts in ("LEFT", range(spare, -1, -form.bits)), ("RIGHT", [spare]):
                amounts = edit.constant(node, np.array(shifts, np.uint8), "shifts")
                packed = edit.op(node, "BitShift", packed, amounts, direction=direction)
        return edit.op(node, "Cast", self._op(node, "Reshape", packed, (0, -1)), to=_FLOAT)

    def _op(
        self, node: ir.Node, op_type: str, value: ir.Value, *lists: tuple[int, ...]
    ) -> ir.Value:
        constants = (self._emitter.integers(node, *each) for each in lists)
        return self._edit.op(node, op_type, value, *constants)

    def _first(self, node: ir.Node, value: ir.Value, count: int) -> ir.Value:
        return self._op(node, "Slice", value, (0,), (count,), (-1,))

    def _accuracy_level(self, layer: Layer) -> int:
        """ONNX Runtime's int8 kernel misreads float16 scales that come from outside its body."""
        settings = self._settings
        if settings.accuracy_level is not None:
            return settings.accuracy_level
        is_half = settings.half or layer.matrix.dtype == ir.DataType.FLOAT16
        is_misread = is_half and layer.node.graph is not layer.stored.graph
        return 0 if is_misread else settings.target.accuracy_level

    def _sum(self, choice: Choice, terms: Sequence[ir.Value]) -> ir.Value:
        """Return what the planes give together."""
        if len(terms) == 1:
            return terms[0]
        edit, node, (high, low) = self._edit, choice.node, terms
        factor = edit.constant(node, np.float32(1 << _format_of(choice).planes[1]), "plane_factor")
        return edit.op(node, "Add", edit.op(node, "Mul", high, factor), low)

    def _planes(self, choice: Choice) -> list[_Plane]:
        weight = self._emitter.weights[choice.layer]
        return self._emitter.once(weight, lambda: self._stored_planes(choice, weight))

    def _stored_planes(self, choice: Choice, weight: QuantizedWeight) -> list[_Plane]:
        """The planes share their scales. Runtimes fold a Cast of those as they load."""
        emitter, layer, form = self._emitter, choice.layer, _format_of(choice)
        scales, planes = emitter.stored(layer, alias(weight.scales), "scales"), []
        scales = emitter.cast(
            self._first_reader(scales), scales, weight.scales.dtype, layer.matrix.dtype
        )
        for bits, plane in zip(form.planes, weight.planes(), strict=True):
            assert plane.zero_points is not None
            values, parameters = emitter.stored(layer, alias(plane.values), f"int{bits}"), [scales]
            if not form.symmetric:
                parameters.append(emitter.stored(layer, alias(plane.zero_points), "zero_points"))
            planes.append(_Plane(bits, values, parameters))
        return planes

    def _for_product(self, plane: _Plane) -> list[ir.Value]:
        """Return MatMulNBits' inputs. See `guards_packing` for the Identity."""
        values = plane.values
        if constant_tensor(plane.parameters[0]) is None:
            values = self._emitter.once(
                values,
                lambda: self._edit.op(self._first_reader(plane.values), "Identity", plane.values),
            )
        return [values, *plane.parameters]

    def _first_reader(self, stored: ir.Value) -> ir.Node:
        """Return the node before which all of a constant's readers can see what is made of it.

        It stays the same one, since a new node is named after the one that it is put before.
        """
        graph = stored.graph
        assert graph is not None
        return self._emitter.once(graph, lambda: next(x for x in graph if x.op_type != "Constant"))

    def _standard(self, choice: Choice, column_axis: int) -> list[ir.Value]:
        """Return the inputs of a blocked DQ. Runtimes fold each Cast and Transpose as they load."""
        edit, node, form, layer = self._edit, choice.node, _format_of(choice), choice.layer
        weight = self._emitter.weights[layer]
        # ONNX Runtime fails to load a body whose DQ and MatMul read values from outside it.
        # Folding a Transpose gives the body its own.
        first = 0 if _is_read_in_a_body(layer.stored) else column_axis
        inputs, axis = self._emitter.once(
            (DQ, weight),
            lambda: (self._constants(choice, _standard_tensors(weight, form, first)), first),
        )
        # It cannot fold a Transpose of 2-bit values, and fuses them wrongly if a row ends mid-byte.
        is_misread = form.bits == 2 and (axis == 0 or layer.matrix.shape[1] % 4 != 0)
        if is_misread or (column_axis == 0 and form.bits < 8):  # Gather takes whole bytes
            byte = ir.DataType.INT8 if form.symmetric else ir.DataType.UINT8
            inputs = [
                x if i == 1 else edit.op(node, "Cast", x, to=byte) for i, x in enumerate(inputs)
            ]
        if axis == column_axis:
            return inputs
        return [edit.op(node, "Transpose", value, perm=[1, 0]) for value in inputs]

    def _constants(self, choice: Choice, tensors: tuple[ir.TensorProtocol, ...]) -> list[ir.Value]:
        """Store the quantized values, the scales and any zero points."""
        form = _format_of(choice)
        suffixes = [f"int{form.bits}", "scales"] + ["zero_points"] * (not form.symmetric)
        return [
            self._emitter.stored(choice.layer, *x) for x in zip(tensors, suffixes, strict=False)
        ]


def _format_of(choice: Choice) -> BlockFormat:
    assert choice.scheme.blocks is not None
    return choice.scheme.blocks


def _is_read_in_a_body(weight: ir.Value) -> bool:
    return any(
        node.graph is not weight.graph
        or (node.op_type in SEEN_THROUGH and _is_read_in_a_body(node.outputs[0]))
        for node in weight.consumers()
    )


def _standard_tensors(
    weight: QuantizedWeight, form: BlockFormat, column_axis: int
) -> tuple[ir.TensorProtocol, ...]:
    """A DQ implies the zero point 0, so symmetric values become signed."""
    columns, blocks = weight.scales.shape.numpy()
    storage = ir.DataType[f"{'' if form.symmetric else 'U'}INT{form.bits}"]

    def values() -> Array:
        return weight.unpacked_values() ^ np.uint8(form.symmetric << form.bits - 1)

    def laid_out(read: Callable[[], Array], dtype: ir.DataType, rows: int) -> ir.TensorProtocol:
        def compute() -> Array:
            return np.ascontiguousarray(read().T if column_axis else read()).view(dtype.numpy())

        return deferred(compute, dtype, (rows, columns) if column_axis else (columns, rows))

    return (
        laid_out(values, storage, weight.original.shape[0]),
        laid_out(weight.scales.numpy, weight.scales.dtype, blocks),
        laid_out(weight.unpacked_zero_points, storage, blocks),
    )
