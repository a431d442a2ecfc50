"""`OpSpec`: all that the quantizer knows of one operator."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import onnx_ir as ir

from qwright.quantization.layers import Layer, Weight
from qwright.quantization.timing.layers import MatrixProduct, Work
from qwright.quantization.timing.sizes import Sizes
from qwright.rewrite.editor import Editor
from qwright.shapes import Shapes
from qwright.targets import Kernel

if TYPE_CHECKING:
    from qwright.quantization.emission.emitter import Emitter
    from qwright.quantization.plan import Choice

SPECS: dict[str, "OpSpec"] = {}
PRODUCT_KERNELS = (Kernel.DYNAMIC_INT8, Kernel.STATIC_INT8, Kernel.BLOCKED)


@dataclass
class LazyShapes:
    """The shapes of a model's tensors, inferred only if a spec asks."""

    model: ir.Model

    @functools.cached_property
    def _shapes(self) -> Shapes:
        return Shapes(self.model)

    def rank(self, value: ir.Value) -> int | None:
        return self._shapes[value].rank

    def is_one(self, value: ir.Value, axis: int) -> bool:
        """Return whether an axis is known to have the size 1."""
        dims = self._shapes[value].shape
        return dims is not None and axis < len(dims) and dims[axis] == 1


class OpSpec:
    """With `weights` alone, an operator gets narrow weights and float arithmetic in any format."""

    operators: ClassVar[tuple[str, ...]] = ()  # by `graph.operators.operator`'s names
    priced_as: ClassVar[str] = "MatMul"  # its name among a target's `kernels`
    bias_slot: ClassVar[int | None] = None
    is_fused: ClassVar[bool] = False  # so `unfuse` takes it apart first

    def __init_subclass__(cls) -> None:
        SPECS.update(dict.fromkeys(cls.operators, cls()))

    def weights(
        self, node: ir.Node, stored: Mapping[int, tuple[int, ...]], shapes: LazyShapes
    ) -> Iterator[Weight]:
        """Yield the node's weights. `stored` has the shape of each input that could be one."""
        return iter(())

    def work(self, layer: Layer, rows: float, sizes: Sizes) -> Work | None:
        """Return what a layer computes on this many rows, or None if that takes no time."""
        return MatrixProduct(rows, *layer.matrix.shape)

    def emit(self, choices: Sequence["Choice"], emitter: "Emitter") -> Sequence[ir.Value]:
        """Return the node's outputs, computed by the kernel that all its layers have chosen."""
        raise NotImplementedError

    def unfuse(self, node: ir.Node, edit: Editor) -> None:
        """Replace the node by plainer operators that have better kernels, if there are any."""


class Product(OpSpec):
    """An operator that is rows times a matrix, and so can have all of `PRODUCT_KERNELS`."""

    def input_rows(self, layer: Layer, edit: Editor) -> ir.Value:
        """Return the input with its channels along one last axis."""
        return layer.input

    def result(self, layer: Layer, product: ir.Value, edit: Editor) -> ir.Value:
        """Return the node's output, given the product with its columns along the last axis."""
        return product if layer.bias is None else edit.op(layer.node, "Add", product, layer.bias)

    def emit(self, choices: Sequence["Choice"], emitter: "Emitter") -> Sequence[ir.Value]:
        (choice,) = choices
        product = emitter.product(choice, self.input_rows)
        return [self.result(choice.layer, product, emitter.edit)]
