"""MatMul, Gemm and FusedMatMul, with the weight on either side."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MICROSOFT, attribute, required
from qwright.graph.opset import BATCHED_GEMM, opset_of
from qwright.quantization.layers import Layer, Weight
from qwright.quantization.operators.spec import PRODUCT_KERNELS, LazyShapes, Product
from qwright.quantization.rows import Rows
from qwright.rewrite.editor import Editor


class MatMul(Product):
    """Integer kernels take the weight on the right, so W x is computed as (x' W')'."""

    operators = ("MatMul", "Gemm", f"{MICROSOFT}.FusedMatMul")
    bias_slot = 2

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        slot = 1 if 1 in stored else 0
        if slot not in stored:
            return
        inner = (-2 if attribute(node, "transA") else -1, -1 if attribute(node, "transB") else -2)
        if attribute(node, "transBatchA") or attribute(node, "transBatchB"):
            yield Weight(slot, (inner[slot],))
            return
        axis, other = inner[1 - slot], required(node, 1 - slot)
        is_matrix = node.op_type == "Gemm" and (slot == 0 or opset_of(shapes.model) < BATCHED_GEMM)
        can_transpose = is_matrix or (slot, axis) == (1, -1) or shapes.rank(other)
        has_kernels = len(stored[slot]) == 2 and bool(can_transpose)
        yield Weight(
            slot,
            (inner[slot],),
            PRODUCT_KERNELS if has_kernels else (),
            Rows((axis,)),
            rows_slot=1 - slot,
            gain=attribute(node, "alpha", 1.0),
            gives_output=has_kernels and slot == 1,
        )

    def input_rows(self, layer: Layer, edit: Editor) -> ir.Value:
        is_last = layer.weight.rows == Rows((-1,))
        return layer.input if is_last else _transposed(layer, layer.input, edit)

    def result(self, layer: Layer, product: ir.Value, edit: Editor) -> ir.Value:
        node, bias, beta = layer.node, layer.bias, attribute(layer.node, "beta", 1.0)
        if layer.weight.slot == 0:
            product = _transposed(layer, product, edit)
        if bias is None or beta == 0:
            return product
        if beta != 1:
            factor = edit.constant(node, np.array(beta, layer.matrix.dtype.numpy()), "beta")
            bias = edit.op(node, "Mul", bias, factor)
        return edit.op(node, "Add", product, bias)


def _transposed(layer: Layer, value: ir.Value, edit: Editor) -> ir.Value:
    """Swap the last two axes of a tensor that has the rank of the layer's input."""
    is_matrix = layer.node.op_type == "Gemm" and (
        layer.weight.slot == 0 or edit.opset < BATCHED_GEMM
    )
    rank = 2 if is_matrix else edit.shapes[layer.input].rank
    assert rank is not None
    order = [*range(rank - 2), rank - 1, rank - 2]
    return value if rank < 2 else edit.op(layer.node, "Transpose", value, perm=order)
