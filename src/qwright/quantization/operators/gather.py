"""Gather from a table, of which only the rows that are read get dequantized."""

from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from qwright.graph.operators import attribute, required
from qwright.quantization.emission.emitter import Emitter
from qwright.quantization.layers import Layer, Weight
from qwright.quantization.operators.spec import LazyShapes, OpSpec
from qwright.quantization.plan import Choice
from qwright.quantization.timing.layers import Work
from qwright.quantization.timing.sizes import Sizes
from qwright.targets import Kernel


class Gather(OpSpec):
    operators = ("Gather",)
    priced_as = "Gather"

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        if 0 in stored:
            rank = len(stored[0])
            axis = attribute(node, "axis", 0) % rank
            kernels = (Kernel.INT8_TABLE, Kernel.BLOCKED_TABLE)[: 2 - axis] if rank == 2 else ()
            inner = tuple(other for other in range(rank) if other != axis)
            yield Weight(0, inner, kernels, rows_slot=None, gives_output=inner == (1,))

    def work(self, layer: Layer, rows: float, sizes: Sizes) -> Work | None:
        return None

    def emit(self, choices: Sequence[Choice], emitter: Emitter) -> Sequence[ir.Value]:
        (choice,) = choices
        return [emitter.lookup(choice, required(choice.node, 1))]
