"""Blocked weights as contrib operators or, for a target that has none, behind a blocked DQ."""

from collections.abc import Callable, Hashable, Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import DQ, MICROSOFT, attribute, required
from qwright.graph.weights import alias, deferred
from qwright.kernels.formats import Array
from qwright.quantization.blocked.weights import BlockedWeight
from qwright.quantization.gemm import finish_product, left_operand
from qwright.quantization.layers import SEEN_THROUGH, Layer
from qwright.quantization.plan import Choice, Plan
from qwright.quantization.settings import Settings
from qwright.rewrite.editor import Editor


def emit_blocks(
    plan: Plan, rounded: Mapping[ir.Node, BlockedWeight], edit: Editor, settings: Settings
) -> None:
    emitter = _Emitter(edit, settings)
    for choice in plan.converted():
        node = choice.layer.node
        edit.replace(node.outputs[0], emitter.build(choice, rounded[node]))
    edit.flush()


class _Emitter:
    def __init__(self, edit: Editor, settings: Settings) -> None:
        self._edit, self._settings = edit, settings
        # Each weight is stored once, with the channel axis of the first layer that asks.
        self._stored: dict[Hashable, tuple[list[ir.Value], int]] = {}

    def build(self, choice: Choice, weight: BlockedWeight) -> ir.Value:
        layer, edit = choice.layer, self._edit
        node, has_kernels = layer.node, edit.target.has_block_kernels
        assert layer.weight is not None
        if node.op_type == "Gather":
            return (self._lookup if has_kernels else self._standard_lookup)(choice, weight)
        product = (self._product if has_kernels else self._standard_product)(choice, weight)
        if weight.centre is not None:
            taken = self._vector(layer, weight.centre.product, "shifted_product")
            product = edit.op(node, "Add", product, taken)
        if (alpha := attribute(node, "alpha", 1.0)) != 1:
            factor = edit.constant(node, np.array(alpha, layer.weight.dtype.numpy()), "alpha")
            product = edit.op(node, "Mul", product, factor)
        return finish_product(node, product, layer.weight.dtype, edit)

    def _product(self, choice: Choice, weight: BlockedWeight) -> ir.Value:
        node = choice.layer.node
        return self._edit.add(
            node,
            "MatMulNBits",
            [self._input(choice.layer, weight), *self._packed(choice, weight)],
            domain=MICROSOFT,
            K=weight.inner_size,
            N=weight.codes.shape.numpy()[0],
            bits=weight.format.bits,
            block_size=weight.format.size,
            accuracy_level=self._accuracy_level(choice.layer, weight),
        ).outputs[0]

    def _input(self, layer: Layer, weight: BlockedWeight) -> ir.Value:
        value = left_operand(layer.node, self._edit)
        if weight.centre is None:
            return value
        shift = self._vector(layer, weight.centre.shift, "shift")
        return self._edit.op(layer.node, "Sub", value, shift)

    def _vector(self, layer: Layer, values: Array, end: str) -> ir.Value:
        assert layer.weight is not None
        typed = values.astype(layer.weight.dtype.numpy())
        return self._edit.constant(layer.node, typed, f"{layer.stored.name}_{end}")

    def _accuracy_level(self, layer: Layer, weight: BlockedWeight) -> int:
        """ONNX Runtime's int8 kernel misreads float16 scales that come from outside its body."""
        settings = self._settings
        if settings.accuracy_level is not None:
            return settings.accuracy_level
        is_half = settings.half or weight.scales.dtype == ir.DataType.FLOAT16
        is_misread = is_half and layer.node.graph is not layer.stored.graph
        return 0 if is_misread else settings.target.accuracy_level

    def _lookup(self, choice: Choice, weight: BlockedWeight) -> ir.Value:
        """A tied table has the shape that MatMulNBits needs, and is flattened for the lookup."""
        edit, node, form = self._edit, choice.layer.node, weight.format
        codes, *parameters = self._packed(choice, weight)
        table = edit.op(node, "Reshape", codes, self._integers(node, 0, -1))
        has_odd_nibble = (
            form.bits == 4 and not form.symmetric and weight.scales.shape.numpy()[1] % 2
        )
        if is_padded := has_odd_nibble and edit.target.wants_whole_zero_point_bytes:
            table = edit.op(node, "Pad", table, self._integers(node, 0, 0, 0, form.size // 2))
            parameters[0] = edit.op(node, "Pad", parameters[0], self._integers(node, 0, 0, 0, 1))
        inputs = [table, required(node, 1), *parameters]
        options = {"bits": form.bits, "block_size": form.size, "gather_axis": 0, "quantize_axis": 1}
        rows = edit.op(node, "GatherBlockQuantized", *inputs, domain=MICROSOFT, **options)
        if weight.inner_size % form.size == 0 and not is_padded:
            return rows
        bounds = (self._integers(node, bound) for bound in (0, weight.inner_size, -1))
        return edit.op(node, "Slice", rows, *bounds)

    def _packed(self, choice: Choice, weight: BlockedWeight) -> list[ir.Value]:
        tensors = tuple(map(alias, (weight.codes, weight.scales, weight.zero_points)))
        return self._constants(choice, weight, 0, lambda: tensors)[0]

    def _standard_product(self, choice: Choice, weight: BlockedWeight) -> ir.Value:
        edit, node = self._edit, choice.layer.node
        inputs = self._standard_inputs(choice, weight, channel_axis=1)
        matrix = edit.op(node, DQ, *inputs, axis=0, block_size=weight.format.size)
        return edit.op(node, "MatMul", self._input(choice.layer, weight), matrix)

    def _standard_lookup(self, choice: Choice, weight: BlockedWeight) -> ir.Value:
        edit, node = self._edit, choice.layer.node
        tables = self._standard_inputs(choice, weight, channel_axis=0)
        rows = [edit.op(node, "Gather", table, required(node, 1)) for table in tables]
        return edit.op(node, DQ, *rows, axis=-1, block_size=weight.format.size)

    def _standard_inputs(
        self, choice: Choice, weight: BlockedWeight, channel_axis: int
    ) -> list[ir.Value]:
        """Runtimes fold each Cast and Transpose as they load."""
        edit, node, form = self._edit, choice.layer.node, weight.format
        # ONNX Runtime fails to load a body whose DQ and MatMul read codes from outside it.
        # Folding a Transpose gives the body its own.
        axis = 0 if _is_read_in_a_body(choice.layer.stored) else channel_axis
        values, axis = self._constants(
            choice, weight, axis, lambda: _standard_tensors(weight, axis)
        )
        # It cannot fold a Transpose of 2-bit codes, and fuses them wrongly if a row ends mid-byte.
        is_misread = form.bits == 2 and (axis == 0 or weight.codes.shape.numpy()[0] % 4 != 0)
        if is_misread or (node.op_type == "Gather" and form.bits < 8):  # Gather takes whole bytes
            byte = ir.DataType.INT8 if form.symmetric else ir.DataType.UINT8
            codes, scales, *zero_points = values
            codes, *zero_points = (edit.op(node, "Cast", v, to=byte) for v in (codes, *zero_points))
            values = [codes, scales, *zero_points]
        if axis == channel_axis:
            return values
        return [edit.op(node, "Transpose", value, perm=[1, 0]) for value in values]

    def _constants(
        self,
        choice: Choice,
        weight: BlockedWeight,
        channel_axis: int,
        tensors: Callable[[], tuple[ir.TensorProtocol, ...]],
    ) -> tuple[list[ir.Value], int]:
        """Codes, scales and any zero points, and the channel axis that they are stored with."""
        edit, layer, form = self._edit, choice.layer, weight.format
        if layer.weight_key not in self._stored:
            home = layer.stored.graph
            assert home is not None
            ends = [f"int{form.bits}", "scales"] + ["zero_points"] * (not form.symmetric)
            values = [
                edit.constant(home[0], tensor, f"{layer.stored.name}_{end}")
                for tensor, end in zip(tensors(), ends, strict=False)
            ]
            self._stored[layer.weight_key] = values, channel_axis
        return self._stored[layer.weight_key]

    def _integers(self, node: ir.Node, *values: int) -> ir.Value:
        return self._edit.constant(node, np.array(values, np.int64), "bounds")


def _is_read_in_a_body(weight: ir.Value) -> bool:
    return any(
        node.graph is not weight.graph
        or (node.op_type in SEEN_THROUGH and _is_read_in_a_body(node.outputs[0]))
        for node in weight.consumers()
    )


def _standard_tensors(weight: BlockedWeight, channel_axis: int) -> tuple[ir.TensorProtocol, ...]:
    """A DQ implies the zero point 0, so symmetric codes become signed."""
    form, (columns, blocks) = weight.format, weight.scales.shape.numpy()
    storage = ir.DataType[f"{'' if form.symmetric else 'U'}INT{form.bits}"]

    def codes() -> Array:
        return weight.unpacked_codes() ^ np.uint8(form.symmetric << form.bits - 1)

    def laid_out(read: Callable[[], Array], dtype: ir.DataType, rows: int) -> ir.TensorProtocol:
        def compute() -> Array:
            return np.ascontiguousarray(read().T if channel_axis else read()).view(dtype.numpy())

        return deferred(compute, dtype, (rows, columns) if channel_axis else (columns, rows))

    return (
        laid_out(codes, storage, weight.inner_size),
        laid_out(weight.scales.numpy, weight.scales.dtype, blocks),
        laid_out(weight.unpacked_zero_points, storage, blocks),
    )
