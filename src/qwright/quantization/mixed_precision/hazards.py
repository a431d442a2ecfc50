"""The values that a 16-bit float would spoil, as far as constants and operators can tell."""

import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant, constant_tensor
from qwright.graph.operators import MOVES_DATA, attribute, operand, operator, producer, required
from qwright.graph.walk import subgraphs
from qwright.graph.weights import chunks
from qwright.quantization.masks import Masks, constants_of
from qwright.quantization.mixed_precision.limits import Limits
from qwright.quantization.mixed_precision.wiring import Wiring

_JOINS = MOVES_DATA | {"Add", "Sum", "Sub", "Max", "Min", "Concat", "Where", "Pad", "Cast", "Abs"}
_JOINS |= {"Neg", "Relu", "Resize", "GatherElements", "GatherND", "ReduceMax", "ReduceMin"}
_SUMS = {"ReduceMean", "ReduceSum", "AveragePool", "GlobalAveragePool"}
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_COUNTING = _JOINS | {"Mul", "Div", "Mod", "Floor", "Ceil", "Round", "Clip", "MatMul", "Einsum"}
_HEADROOM = 64  # an activation of which nothing is known is taken to lie within this factor of 1

RANGE = "its values may lie outside the range of {half}"
SQUARES = "a sum of squares or exponentials may overflow {half}"
EPSILON = "its epsilon is too small for {half}"
POSITIONS = "it counts positions, which {half} holds only up to {whole:,}"
DIRECTION = "in {half}, both sides of an arctangent's quotient could become 0, and give NaN"
POLE = "{half} would round values near 1 to 1, whose inverse hyperbolic tangent is infinite"
MASKED_SCORES = "its masked scores are the lowest float32, which is infinite in {half}"
CONSTANT = "one of its constants lies outside the range of {half}"


class Hazards:
    """Each of `values` must be written and read in float32, and each of `nodes` run in it.

    `observed` values are known to be in range, which overrules a guess from constants.
    """

    def __init__(
        self,
        graph: ir.Graph,
        wiring: Wiring,
        masks: Masks,
        half: ir.DataType,
        observed: Mapping[ir.Value, object],
        mask_inputs: Collection[str],
    ) -> None:
        self._wiring, self._masks, self._observed = wiring, masks, observed
        self._half, self._limits, self._mask_inputs = half, Limits.of(half), mask_inputs
        self._main, self._gains = graph, dict[ir.Value | None, float]()
        self._peaks: dict[ir.Value | None, float] = {}
        self.values: dict[ir.Value | None, str] = {}
        self.nodes: dict[ir.Node, str] = {}
        self._visit(graph)

    def _visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self._enter(node, body)
            results = [value for value in node.outputs if value in self._wiring.writer]
            if reason := self._misfit_constant(node):
                self.nodes[node] = reason
            if results and not subgraphs(node):
                gain = self._gain(node)
                self._gains |= dict.fromkeys(results, gain)
                if reason := self._inherited(node) or self._own(node, gain):
                    self.values |= dict.fromkeys(results, reason)
            if operator(node) in ("Sin", "Cos"):
                self._protect_phase(required(node))
            if operator(node) == "Atan" and (quotient := producer(required(node), "Div")):
                self._protect_direction(quotient)
            if operator(node) == "Atanh" and required(node) in self._wiring.writer:
                self.values[required(node)] = POLE
            if operator(node) == "Attention" and attribute(node, "qk_matmul_output_mode") in (1, 2):
                self.values |= {
                    value: MASKED_SCORES for value in node.outputs[3:] if value in results
                }

    def _enter(self, node: ir.Node, body: ir.Graph) -> None:
        for outer, inner in zip(node.inputs, body.inputs, strict=False):
            is_counter = inner in self._wiring.floats and self._wiring.shapes[inner].rank == 0
            if reason := self.values.get(outer, POSITIONS if is_counter else None):
                self.values[inner] = reason
        self._visit(body)
        for inner, outer in zip(reversed(body.outputs), reversed(node.outputs), strict=False):
            if inner in self.values:
                self.values[outer] = self.values[inner]

    def _misfit_constant(self, node: ir.Node) -> str | None:
        limits = self._limits
        for index, tensor in constants_of(node):
            if tensor.dtype == ir.DataType.FLOAT and (node, index) not in self._masks.uses:
                peak = self._peak_of(required(node, index)) if index >= 0 else _peak(tensor)
                # Nothing is lost if a Clip's bound becomes infinite, or a bias of 1e-9 becomes 0.
                is_bias = index == 2 and operator(node) in (*_PRODUCTS, "LayerNormalization")
                if peak > limits.largest and operator(node) != "Clip":
                    return CONSTANT
                if 0 < peak < limits.smallest and not is_bias and not _is_shift(node, tensor):
                    return CONSTANT
        return None

    def _inherited(self, node: ir.Node) -> str | None:
        name, reasons = operator(node), [self.values.get(value) for value in node.inputs]
        is_numerator = name == "Div" and reasons[1] is None
        if SQUARES in reasons and (name in _JOINS | _SUMS | {"Mul", "Clip"} or is_numerator):
            return SQUARES
        is_root = name in ("Sqrt", "Reciprocal", "Pow") or name in MOVES_DATA
        is_inverse = name == "Div" and constant_tensor(node.inputs[0]) is not None
        if EPSILON in reasons and (is_root or is_inverse):
            return EPSILON
        # Once positions meet activations, the result is an activation.
        if POSITIONS in reasons and name in _COUNTING:
            computed = (v for v in node.inputs if v in self._wiring.writer and not _is_fixed(v))
            if all(self.values.get(value) == POSITIONS for value in computed):
                return POSITIONS
        return None

    def _own(self, node: ir.Node, gain: float) -> str | None:
        name, limits, result = operator(node), self._limits, node.outputs[0]
        scalars = [_peak(t) for _, t in constants_of(node) if t.size == 1]
        is_tiny = any(0 < x < limits.smallest for x in scalars)
        if name in ("Add", "Max", "Clip") and is_tiny and not _is_bias(node):
            return EPSILON
        is_square = name == "Mul" and node.inputs[0] is node.inputs[1]
        is_square |= name == "Pow" and self._exponent(node) >= 2
        if name in ("ReduceSumSquare", "ReduceProd") or (
            (is_square or name == "Exp") and _is_summed(result)
        ):
            return SQUARES
        if name in ("Range", "CumSum") or (name == "Cast" and self._may_count(required(node))):
            return POSITIONS
        if name in _COUNTING and any(self._holds_positions(t) for _, t in constants_of(node)):
            return POSITIONS
        is_in_range = limits.smallest * _HEADROOM / 16 <= gain <= limits.largest / _HEADROOM
        if not (is_in_range or result in self._observed or result in self._masks.values):
            return RANGE
        return None

    def _gain(self, node: ir.Node) -> float:
        """How far constants have scaled the result away from the size of an activation."""
        name = operator(node)
        gains = [self._gain_of(v) for v in node.inputs if v in self._wiring.floats] or [1.0]
        if node.outputs[0] in self._masks.values:
            return 1.0
        if name == "ConstantOfShape":
            return max([1.0, *(_peak(t) for i, t in constants_of(node) if i < 0)])
        if name == "Mul":
            return math.prod(gains)
        if name == "Div" and len(gains) == 2:
            return gains[0] / gains[1]
        if name == "Reciprocal":
            return 1 / gains[0]
        if name in ("Sqrt", "Pow"):
            exponent = 0.5 if name == "Sqrt" else self._exponent(node)
            return float(2 ** np.clip(math.log2(gains[0]) * exponent, -200, 200))
        if name in _JOINS | _SUMS:
            return max(gains)
        # A trained weight brings its input back to the usual size.
        return gains[0] if name in _PRODUCTS and not list(constants_of(node)) else 1.0

    def _gain_of(self, value: ir.Value | None) -> float:
        """Ordinary factors, such as a norm's gain, would add up to nonsense over many layers."""
        if value is None or constant_tensor(value) is None:
            return min(max(self._gains.get(value, 1.0), 1e-60), 1e60)
        peak = self._peak_of(value)
        return peak if peak > _HEADROOM or 0 < peak < 1 / _HEADROOM else 1.0

    def _peak_of(self, value: ir.Value) -> float:
        if value not in self._peaks and (tensor := constant_tensor(value)) is not None:
            self._peaks[value] = _peak(tensor)
        return self._peaks[value]

    def _exponent(self, node: ir.Node) -> float:
        tensor = constant_tensor(operand(node, 1))
        return float(tensor.numpy().max()) if tensor is not None and tensor.size else 1.0

    def _may_count(self, value: ir.Value) -> bool:
        """Whether an integer may be large. Flags, bytes, masks and small fixed sizes are not."""
        fact = self._wiring.shapes[value]
        if fact.dtype is None or not fact.dtype.is_integer():
            return False
        if (known := fact.values) is not None and all(isinstance(x, int) for x in known.flat):
            return any(abs(x) > self._limits.whole for x in known.flat)
        while step := producer(value, "Cast", *MOVES_DATA):
            value = required(step)
        dtype = self._wiring.shapes[value].dtype
        is_flag = dtype == ir.DataType.BOOL or value.name in self._mask_inputs
        return not is_flag and (dtype is None or 1 << dtype.bitwidth > self._limits.whole)

    def _holds_positions(self, tensor: ir.TensorProtocol) -> bool:
        if tensor.dtype != ir.DataType.FLOAT or tensor.size < 2:
            return False
        head = next(chunks(tensor))
        if not np.array_equal(head, np.rint(head)) or np.abs(head).max() > self._limits.largest:
            return False
        return not np.array_equal(head.astype(self._half.numpy()), head)

    def _protect_phase(self, angle: ir.Value) -> None:
        """An input that constants turn into an angle, such as a time step, is a position."""
        chain = [angle]
        while (node := chain[-1].producer()) is not None:
            sources = [v for v in node.inputs if v and v in self._wiring.writer]
            if operator(node) not in _COUNTING or len(sources) != 1:
                return
            chain += sources
        if chain[-1].graph is self._main and len(chain) > 1:
            self.values |= dict.fromkeys(chain, POSITIONS)

    def _protect_direction(self, quotient: ir.Node) -> None:
        """A spelled-out atan2. A transform of rounded samples often cancels to exactly 0."""
        if any(value not in self._wiring.writer for value in quotient.inputs):
            return
        for value in quotient.inputs:
            self.values.setdefault(value, DIRECTION)
            while step := producer(value, "STFT", "DFT", "Pad", *MOVES_DATA):
                self.values.setdefault(value := required(step), DIRECTION)


def _peak(tensor: ir.TensorProtocol) -> float:
    """The largest finite magnitude."""
    if not tensor.dtype.is_floating_point():
        return 0.0
    sizes = (np.abs(chunk) for chunk in chunks(tensor))
    return max((float(size.max(initial=0, where=size < np.inf)) for size in sizes), default=0.0)


def _is_shift(node: ir.Node, tensor: ir.TensorProtocol) -> bool:
    return operator(node) == "Add" and (tensor.size > 1 or _is_bias(node))


def _is_bias(node: ir.Node) -> bool:
    return operator(node) == "Add" and not _is_guarded(node.outputs[0], 4)


def _is_guarded(value: ir.Value, steps: int) -> bool:
    """Return whether a value goes on to a root, a logarithm or a divisor, where 0 would harm."""
    for node, index in value.uses():
        name = operator(node)
        if name in ("Sqrt", "Log", "Reciprocal") or (name == "Div" and index == 1):
            return True
        if name == "Pow" and not np.all(np.asarray(constant(operand(node, 1)), float) >= 1):
            return True
        passes_on = name in _JOINS | _SUMS | {"Mul"} and steps
        if subgraphs(node) or (passes_on and _is_guarded(node.outputs[0], steps - 1)):
            return True
    return False


def _is_fixed(value: ir.Value | None) -> bool:
    """Made of constants, such as frequencies that are expanded to the batch."""
    while step := producer(value, "Cast", *MOVES_DATA):
        value = required(step)
    return constant_tensor(value) is not None or producer(value, "ConstantOfShape") is not None


def _is_summed(value: ir.Value) -> bool:
    return any(operator(node) in (*_SUMS, "Sqrt", "Log") for node in _readers_through(value, 3))


def _readers_through(value: ir.Value, steps: int) -> Iterator[ir.Node]:
    for node in value.consumers():
        yield node
        if steps and operator(node) in MOVES_DATA | {"Add", "Mul"}:
            yield from _readers_through(node.outputs[0], steps - 1)
