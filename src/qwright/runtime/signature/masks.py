"""Find the inputs that are masks, and their sense, from what the graph does with their values.

Each input is followed with the probe values 0, 1 and -10,000, until it meets an activation. The
probe values that silence that activation are those that hide a position.
"""

import enum
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.graph.operators import MICROSOFT, MOVES_DATA, attribute, operator, producer, required
from qwright.graph.walk import subgraphs
from qwright.kernels.formats import Array


class Sense(enum.Enum):
    ONE_KEEPS = enum.auto()
    ONE_HIDES = enum.auto()
    ADDITIVE = enum.auto()  # 0 keeps, and a large negative number hides

    def kept(self, mask: Array) -> Array | None:
        """Return True where the mask keeps a position, or None if its values are no mask's."""
        if self is Sense.ADDITIVE:
            return mask > -_SILENCES
        is_binary = ((mask == 0) | (mask == mask.max(initial=0))).all()
        return (mask != 0) == (self is Sense.ONE_KEEPS) if is_binary else None

    def mask_for(self, kept: Array) -> Array:
        """Return the mask that keeps these positions."""
        if self is Sense.ADDITIVE:
            return np.where(kept, 0, _PROBE[2])
        return kept if self is Sense.ONE_KEEPS else ~kept


class Use(NamedTuple):
    sense: Sense
    is_attention: bool  # which only a mask does. Any gate may multiply, and any flag select.
    is_constant: bool = False  # what it silences is no activation, so this can only contradict


_PROBE = np.array([0, 1, -1e4])
_SILENCES = 20.0  # a score this much lower gets no weight from a Softmax
_SEVERAL = object()  # as the origin of a value that depends on more than one input
_LARGEST_UNIFORM = 1 << 12  # elements of a constant that is read to see if they are all equal

_MOVES = MOVES_DATA | {"GatherND", "GatherElements", "Pad", "Trilu", "Resize", "CastLike"}
_UNARY: dict[str, Callable[[Array], Array]] = {
    "Not": np.logical_not,
    "Neg": np.negative,
    "Abs": np.abs,
    "Log": np.log,
}
# With the operand that changes nothing, which stands in for one that is not known.
_BINARY: dict[str, tuple[Callable[[Array, Array], Array], float | None]] = {
    "Add": (np.add, 0),
    "Sub": (np.subtract, 0),
    "Mul": (np.multiply, 1),
    "Div": (np.divide, None),
    "Min": (np.minimum, np.inf),
    "Max": (np.maximum, -np.inf),
    "And": (np.logical_and, 1),
    "Or": (np.logical_or, 0),
    "Xor": (np.logical_xor, None),
    "Equal": (np.equal, None),
    "Less": (np.less, None),
    "LessOrEqual": (np.less_equal, None),
    "Greater": (np.greater, None),
    "GreaterOrEqual": (np.greater_equal, None),
}
# The inputs of fused operators that take a mask of flags, and those that add theirs to the scores.
_FLAGS = {
    f"{MICROSOFT}.Attention": 3,
    f"{MICROSOFT}.QAttention": 5,
    f"{MICROSOFT}.MultiHeadAttention": 4,
    f"{MICROSOFT}.EmbedLayerNormalization": 7,
    f"{MICROSOFT}.QEmbedLayerNormalization": 7,
}
_BIASES = {"Attention": 3, f"{MICROSOFT}.Attention": 5, f"{MICROSOFT}.MultiHeadAttention": 5}


def mask_uses(graph: ir.Graph, inputs: list[ir.Value]) -> dict[ir.Value, list[Use]]:
    """Return the ways in which each of these inputs silences an activation, in graph order."""
    flow = _Flow(graph, inputs)
    with np.errstate(all="ignore"):
        flow.visit(graph)
    return flow.uses


class _Flow:
    def __init__(self, graph: ir.Graph, inputs: list[ir.Value]) -> None:
        self.uses: dict[ir.Value, list[Use]] = defaultdict(list)
        self._probes: dict[ir.Value | None, dict[ir.Value, Array]] = {
            value: {value: _PROBE} for value in inputs
        }
        # The input on whose values a tensor depends. Constants and shapes have none.
        self._origin: dict[ir.Value | None, object] = {
            value: value for value in graph.inputs if not value.is_initializer()
        }

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            name, bodies = operator(node), subgraphs(node)
            for body in bodies:
                self._origin |= dict.fromkeys(body.inputs, _SEVERAL)
                self.visit(body)
            if name == "If":
                for index, result in enumerate(node.outputs):
                    for body in bodies:
                        if found := self._probes.get(body.outputs[index]):
                            self._probes[result] = found
            origins = {self._origin[value] for value in node.inputs if value in self._origin}
            if (origins or bodies) and name not in ("Shape", "Size"):
                origin = origins.pop() if len(origins) == 1 and not bodies else _SEVERAL
                self._origin |= dict.fromkeys(node.outputs, origin)
            for source in {s: None for value in node.inputs for s in self._probes.get(value, ())}:
                if (probe := self._through(node, source)) is not None:
                    for result in node.outputs:
                        self._probes.setdefault(result, {})[source] = np.asarray(probe, float)

    def _through(self, node: ir.Node, source: ir.Value) -> Array | None:
        """Return what the node makes of the probe, or note the use to which it puts it."""
        name = operator(node)
        probes = [self._probes.get(value, {}).get(source) for value in node.inputs]
        if name in _BINARY and len(probes) == 2:
            return self._combine(node, source)
        if name == "Where":
            return self._select(node, source)
        if name == "Concat":
            return next(probe for probe in probes if probe is not None)
        for index, probe in enumerate(probes):
            if probe is not None and index in (_FLAGS.get(name), _BIASES.get(name)):
                is_flags = _is_flags(probe) and (name in _FLAGS or not _is_float(source))
                is_bias = index == _BIASES.get(name) and not (name == "Attention" and is_flags)
                self._note(source, probe <= -_SILENCES if is_bias else probe == 0, True)
        if (first := probes[0]) is None:
            return None
        if name == "Cast":
            return first != 0 if attribute(node, "to") == ir.DataType.BOOL else first
        return first if name in _MOVES else _UNARY[name](first) if name in _UNARY else None

    def _combine(self, node: ir.Node, source: ir.Value) -> Array | None:
        name = operator(node)
        function, neutral = _BINARY[name]
        known = [self._known(value, source) for value in node.inputs]
        if known[0] is not None and known[1] is not None:
            return function(known[0], known[1])
        if neutral is None:
            return None
        probe = function(*(np.array(neutral) if x is None else x for x in known))
        other = required(node, int(known[1] is None))
        is_activation = self._origin.get(other, source) is not source
        if name == "Mul" and _is_flags(probe) and (is_activation or _is_learned_vector(other)):
            self._note(source, probe == 0, False, is_constant=not is_activation)
        elif name in ("Add", "Sub") and is_activation:
            if np.array_equal(probe, _PROBE) and _reaches_softmax(node.outputs[0]):
                self._note(source, probe <= -_SILENCES, False)
            elif probe[:2].max() == 0:
                self._note(source, probe <= -_SILENCES, True)
        else:
            return probe
        return None

    def _select(self, node: ir.Node, source: ir.Value) -> Array | None:
        condition, *sides = (self._known(value, source) for value in node.inputs)
        if condition is None:
            return next(side for side in sides if side is not None and side.size > 1)
        live = [
            side is None and self._origin.get(value, source) is not source
            for side, value in zip(sides, node.inputs[1:], strict=True)
        ]
        if not any(live):
            return np.where(condition != 0, *(0 if side is None else side for side in sides))
        for is_true, is_live, filling in zip((False, True), live, sides[::-1], strict=True):
            if is_live:
                fills_low = filling is not None and filling.min() <= -_SILENCES
                if filling is None:  # it chooses between two tensors, and hides neither
                    self._note(source, condition != 0, False)
                    self._note(source, condition == 0, False)
                self._note(source, (condition != 0) == is_true, bool(fills_low))
        return None

    def _known(self, value: ir.Value | None, source: ir.Value) -> Array | None:
        probe = self._probes.get(value, {}).get(source)
        return _uniform(value) if probe is None else probe

    def _note(
        self, source: ir.Value, hidden: Array, is_attention: bool, *, is_constant: bool = False
    ) -> None:
        zero, one, low = np.broadcast_to(hidden, 3)
        if zero != one:
            sense = Sense.ONE_HIDES if one else Sense.ONE_KEEPS
            self.uses[source].append(Use(sense, is_attention, is_constant))
        elif low and not zero and _is_float(source):
            self.uses[source].append(Use(Sense.ADDITIVE, is_attention))


def _is_flags(probe: Array) -> bool:
    return sorted(probe[:2]) == [0, 1]


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()


def _unmoved(value: ir.Value | None) -> ir.Value | None:
    while step := producer(value, "Cast", "CastLike", *MOVES_DATA):
        value = required(step)
    return value


def _uniform(value: ir.Value | None) -> Array | None:
    """Return the number that fills a constant, or None if it holds several."""
    value = _unmoved(value)
    tensor = constant_tensor(value)
    if (filled := producer(value, "ConstantOfShape")) is not None:
        tensor = attribute(filled, "value", ir.Tensor(np.zeros(1)))
    if tensor is None or not 0 < tensor.size <= _LARGEST_UNIFORM:
        return None
    if tensor.dtype == ir.DataType.STRING:
        return None
    array = tensor.numpy().astype(float).ravel()
    return array[:1] if (array == array[0]).all() else None


def _is_learned_vector(value: ir.Value) -> bool:
    """Such as the token that takes the place of masked patches."""
    tensor = constant_tensor(_unmoved(value))
    return tensor is not None and tensor.size == max(tensor.shape.numpy(), default=1)


def _reaches_softmax(value: ir.Value, steps: int = 3) -> bool:
    onward = functools.partial(_reaches_softmax, steps=steps - 1)
    return any(
        operator(node) == "Softmax"
        or (steps and operator(node) in {*MOVES_DATA, "Add", "Cast"} and onward(node.outputs[0]))
        for node in value.consumers()
    )
