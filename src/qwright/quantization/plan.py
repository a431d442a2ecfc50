"""`Plan`: a scheme for each layer or node, or the reason to leave it in float."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.walk import label
from qwright.kernels.formats import FLOAT32, Array
from qwright.kernels.params import QuantParams
from qwright.quantization.layers import Layer
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.schemes import INT8_WEIGHT, Scheme
from qwright.report import Change, Decline, Fidelity

KEPT = "--keep matches it"
FLOAT_FOR_THE_GOAL = "it stays in float to reach the goal"
FLOAT_ARITHMETIC_FOR_THE_GOAL = "it computes in float to reach the goal"


@dataclass(frozen=True, eq=False)
class Choice:
    """For one layer or, in a format that converts every node, for a node that may have none."""

    node: ir.Node
    scheme: Scheme
    own_layer: Layer | None = None
    refusal: str | None = None  # why it stays as it is, if it does
    why_float: str | None = None  # why it computes in float, though its weight is stored narrow
    input_params: QuantParams | None = None  # where the input has a static range
    smoothing: Array | None = None  # SmoothQuant's or AWQ's factor for each channel of the input
    output_smoothing: Array | None = None  # the next convolution's factors, which this divides by
    shift: Array | None = None  # taken from each channel of the input, and given back as a bias
    uses_hessian: bool = True  # if there is one, for GPTQ

    @property
    def layer(self) -> Layer:
        assert self.own_layer is not None
        return self.own_layer

    @property
    def is_integer_product(self) -> bool:
        return self.refusal is None and self.scheme.is_integer_product

    @property
    def nbytes(self) -> int:
        """Of its weight, roughly."""
        return self.layer.matrix.tensor.nbytes if self.refusal else self.scheme.nbytes(self.layer)

    def row_factors(self) -> Array | None:
        """Return what smoothing multiplies each row of the weight's matrix by."""
        if self.smoothing is None or self.layer.is_depthwise:
            return None
        return np.tile(self.smoothing, math.prod(self.layer.window))

    def column_factors(self) -> Array | None:
        """Return what equalization multiplies each column by."""
        factors = self.smoothing if self.layer.is_depthwise else None
        if self.output_smoothing is None:
            return factors
        return (FLOAT32.type(1) if factors is None else factors) / self.output_smoothing

    def bias(self) -> Array | None:
        """Return the layer's constant bias, after equalization."""
        if (bias := constant(self.layer.bias)) is None:
            return None
        return bias.ravel() if self.output_smoothing is None else bias / self.output_smoothing

    def with_scheme(self, scheme: Scheme, why_float: str | None = None) -> "Choice":
        """Return it in another scheme. A convolution keeps the smoothing of its neighbours."""
        smoothing = self.smoothing if self.own_layer and self.layer.window else None
        plain = replace(self, smoothing=smoothing, shift=None, input_params=None)
        return replace(plain, scheme=scheme, why_float=why_float)

    def with_blocks(self, **changes: Any) -> "Choice":
        """Return it with these fields of its blocks' format changed, if it has blocks."""
        kernel, blocks = self.scheme.kernel, self.scheme.blocks
        return (
            replace(self, scheme=Scheme.of(kernel, replace(blocks, **changes))) if blocks else self
        )

    def with_float_arithmetic(self, why: str = FLOAT_ARITHMETIC_FOR_THE_GOAL) -> "Choice":
        return self.with_scheme(INT8_WEIGHT, why)

    def in_float(self) -> "Choice":
        return replace(self.with_scheme(self.scheme), refusal=FLOAT_FOR_THE_GOAL)

    def on(self, copy: ModelCopy) -> "Choice":
        layer = self.own_layer and copy.layer(self.layer)
        return replace(self, node=copy[self.node], own_layer=layer)


@dataclass(frozen=True)
class Plan:
    choices: Sequence[Choice] = ()

    def with_choices(self, choices: Iterable[Choice]) -> "Plan":
        every = {choice.own_layer or choice.node: choice for choice in (*self.choices, *choices)}
        return Plan(list(every.values()))

    def on(self, copy: ModelCopy) -> "Plan":
        return Plan([choice.on(copy) for choice in self.choices])

    def converted(self) -> list[Choice]:
        return [choice for choice in self.choices if choice.refusal is None]

    def changes(self) -> list[Change]:
        counts = Counter(name for _, name in {(c.node, c.scheme.name): 0 for c in self.converted()})
        return [Change(name, Fidelity.LOSSY, n) for name, n in counts.most_common() if name]

    def declines(self) -> list[Decline]:
        """Return the reasons, first the one that concerns the most bytes, or else nodes."""
        groups: dict[tuple[str, str], list[Choice]] = defaultdict(list)
        for choice in self.choices:
            if reason := choice.refusal or choice.why_float:
                # A layer that does get `int8-weight` is declined only its integer arithmetic.
                groups[choice.scheme.name if choice.refusal else "int8", reason].append(choice)
        ordered = sorted(groups, key=lambda key: (-float_bytes(groups[key]), -len(groups[key])))
        return [Decline(*key, list({label(c.node): 0 for c in groups[key]})) for key in ordered]

    def quantized_bytes(self) -> int:
        """Return the size of the weights that it converts, once they are converted."""
        return sum({c.layer.weight_key: c.nbytes for c in self.converted()}.values())

    def saved_bytes(self) -> int:
        return float_bytes(self.converted()) - self.quantized_bytes()


def sharing_weights(layers: Sequence[Layer]) -> set[ir.Node]:
    """Return the nodes with a weight that another layer reads too."""
    readers = Counter(layer.stored for layer in layers)
    return {layer.node for layer in layers if readers[layer.stored] > 1}


def float_bytes(choices: Iterable[Choice]) -> int:
    """Return the size of the choices' weights as the model stores them."""
    layers = (choice.layer for choice in choices if choice.own_layer)
    return sum({layer.stored: layer.matrix.tensor.nbytes for layer in layers}.values())
