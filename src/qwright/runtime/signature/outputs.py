"""The role of each output, and whether a small error can change its length or its order."""

import enum
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import DQ, MOVES_DATA, Q, attribute, operand, operator, producer
from qwright.graph.walk import nodes_under, reads, subgraphs
from qwright.runtime.readers.fitting import sizes_of
from qwright.runtime.signature.inputs import Input, InputRole
from qwright.shapes import Shapes


class OutputRole(enum.StrEnum):
    TOKEN_LOGITS = "token logits"  # a score for each row of the embedding table, at each position
    CACHE = "cache"
    PROBABILITIES = "probabilities"
    LABELS = "labels"  # classes, indices, flags or text, which are either equal or not
    VALUES = "values"


class Head(enum.StrEnum):
    """The last computation behind an output."""

    LINEAR = "a linear layer"
    CONVOLUTION = "a convolution"
    SOFTMAX = "a Softmax"
    SIGMOID = "a Sigmoid"
    ARGMAX = "an ArgMax"
    NORM = "a normalization"
    POOL = "a pool"
    OTHER = "another operator"


@dataclass(frozen=True)
class Output:
    role: OutputRole = OutputRole.VALUES
    head: Head = Head.OTHER
    sizes: Sequence[int | None] = ()  # with None where one is open
    is_selected: bool = False  # its rows are picked by their values, as by TopK or NMS
    is_resized: bool = False  # its length is predicted


_HEADS = {
    Head.LINEAR: "MatMul Gemm FusedMatMul FusedGemm MatMulInteger MatMulNBits QLinearMatMul QGemm",
    Head.CONVOLUTION: "Conv ConvTranspose FusedConv ConvInteger QLinearConv",
    Head.SOFTMAX: "Softmax LogSoftmax",
    Head.SIGMOID: "Sigmoid",
    Head.ARGMAX: "ArgMax ArgMin",
    Head.NORM: "LayerNormalization SkipLayerNormalization RMSNormalization LpNormalization"
    " SimplifiedLayerNormalization SkipSimplifiedLayerNormalization",
    Head.POOL: "GlobalAveragePool GlobalMaxPool AveragePool ReduceMean ReduceSum",
}
_HEAD_OF = {name: head for head, names in _HEADS.items() for name in names.split()}
_LAYERS = {name for name, head in _HEAD_OF.items() if head in (Head.LINEAR, Head.CONVOLUTION)}
_LAYERS |= {"LSTM", "GRU", "RNN", "Einsum"}
_KEEPS_MEANING = MOVES_DATA | {"Cast", "Resize", Q, DQ}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Neg", "Min", "Max", "Clip", "Relu", "Tanh", "Sigmoid"}
_ARITHMETIC |= {"Round", "Floor", "Ceil", "Exp", "ReduceSum", "CumSum", "MaxPool", "Resize", Q}
_ARITHMETIC |= {"Shape", "Size"}
_SELECTORS = ("TopK", "NonMaxSuppression", "NonZero", "Unique", "Compress")
_SIZE_INPUTS = {"Range": (0, 1, 2), "ConstantOfShape": (0,), "Slice": (1, 2), "Loop": (0, 1)}
_SIZE_INPUTS |= dict.fromkeys(("Expand", "Tile", "Reshape", "Pad", "SplitToSequence"), (1,))


def read_outputs(model: ir.Model, inputs: Mapping[str, Input]) -> dict[str, Output]:
    learned, selected, resized = _dependences(model.graph)
    rows = [one.table_rows for one in inputs.values() if one.role is InputRole.IDS]
    caches = [one for one in inputs.values() if one.role is InputRole.CACHE]
    shapes = Shapes(model) if not selected.isdisjoint(model.graph.outputs) else None
    outputs, has_logits = {}, False
    for value in model.graph.outputs:
        node = _last_computation(value)
        role, head = OutputRole.VALUES, _HEAD_OF.get(node.op_type if node else "", Head.OTHER)
        is_selected = value in selected and value in learned
        if not has_logits and any(_is_token_logits(value, count, bool(caches)) for count in rows):
            role, has_logits = OutputRole.TOKEN_LOGITS, True
        elif "present" in str(value.name).lower() or _is_like(value, caches):
            role = OutputRole.CACHE
        elif _is_labels(value, is_selected or head is Head.ARGMAX):
            role = OutputRole.LABELS
        elif operator(_source(value)) in ("Softmax", "Sigmoid"):
            role = OutputRole.PROBABILITIES
        if node is not None and head is Head.OTHER and _divides_by_a_root(node):
            head = Head.NORM
        sizes = sizes_of(value)
        if is_selected and shapes and (inferred := shapes.shape(value)) is not None:
            sizes = [size if isinstance(size, int) else None for size in inferred]
        outputs[str(value.name)] = Output(role, head, sizes, is_selected, value in resized)
    return outputs


def _is_like(value: ir.Value, caches: Sequence[Input]) -> bool:
    sizes = sizes_of(value)
    return len(sizes) > 3 and any(
        len(cache.sizes) == len(sizes) and cache.sizes[-1] == sizes[-1] for cache in caches
    )


def _dependences(graph: ir.Graph) -> tuple[set[ir.Value], set[ir.Value], set[ir.Value]]:
    """Return the values that depend on weights, are picked by such values, or are sized by them."""
    learned, selected, resized = set[ir.Value](), set[ir.Value](), set[ir.Value]()
    for node in graph:
        name, sources = operator(node), list(reads(node))
        inside = [n for body in subgraphs(node) for n in nodes_under(body)]
        is_layer = any(n.op_type in _LAYERS for n in (node, *inside))
        looks_up = name == "Gather" and _is_float_weight(sources[0])
        is_learned = is_layer or looks_up or not learned.isdisjoint(sources)
        if is_learned and name not in ("Shape", "Size"):
            learned.update(node.outputs)
        selects = is_learned and any(operator(n) in _SELECTORS for n in (node, *inside))
        # A layer that mixes the picked rows, as a mixture of experts does, hides their order.
        mixes = node.op_type in _LAYERS or name.startswith(("Scatter", "Reduce", "Shape"))
        if selects or (not mixes and not selected.isdisjoint(sources)):
            selected.update(node.outputs)
        sizes = (operand(node, index) for index in _SIZE_INPUTS.get(name, ()))
        is_sized = not learned.isdisjoint(sizes) or (
            name == "Loop" and is_layer and not _is_counted(node)
        )
        if is_sized or (selects and name != "TopK") or not resized.isdisjoint(sources):
            resized.update(node.outputs)
    return learned, selected, resized


def _is_counted(loop: ir.Node) -> bool:
    """Return whether a Loop's body hands its condition on unchanged."""
    body = subgraphs(loop)[0]
    copy = producer(body.outputs[0], "Identity")
    return (copy.inputs[0] if copy else body.outputs[0]) is body.inputs[1]


def _is_float_weight(value: ir.Value) -> bool:
    return is_weight(value) and (value.dtype is None or value.dtype.is_floating_point())


def _upstream(value: ir.Value) -> Iterator[ir.Node]:
    """Yield the nodes behind a value, for as long as each has one operand that is not constant."""
    while (node := value.producer()) is not None:
        yield node
        if operator(node) == "If":
            value = subgraphs(node)[0].outputs[value.index() or 0]
        elif operator(node) == "Loop":  # whose body gives its condition first
            value = subgraphs(node)[0].outputs[1 + (value.index() or 0)]
        elif computed := [v for v in node.inputs if v is not None and not is_weight(v)]:
            value = computed[0]
        else:
            return


def _last_computation(value: ir.Value) -> ir.Node | None:
    """A bias or a fixed factor does not count."""
    for node in _upstream(value):
        name = operator(node)
        is_affine = name in ("Add", "Sub", "Mul", "Div") and any(map(is_weight, reads(node)))
        if not (is_affine or name in _KEEPS_MEANING or name in ("If", "Loop")):
            return node
    return None


def _divides_by_a_root(node: ir.Node) -> bool:
    """A spelled-out LayerNormalization, RMS norm or L2 norm."""
    divisor = operand(node, 1) if operator(node) in ("Div", "Mul") else None
    steps = zip(range(4), _upstream(divisor) if divisor else (), strict=False)
    return any(operator(step) in ("Sqrt", "ReduceL2") for _, step in steps)


def _source(value: ir.Value) -> ir.Node | None:
    """Return the node that computes the numbers which an output holds, or is the mean of."""
    copies = MOVES_DATA | {"Cast", "If", "Loop", "GatherND", "GatherElements", "ReduceMean"}
    return next((node for node in _upstream(value) if operator(node) not in copies), None)


def _is_labels(value: ir.Value, is_index: bool) -> bool:
    """Integers that are rounded floats, such as pixels, sound or quantized values, are amounts."""
    if not isinstance(value.type, ir.TensorType) or value.dtype is None:
        return False
    if not value.dtype.is_integer():
        return value.dtype in (ir.DataType.BOOL, ir.DataType.STRING)
    source = _source(value)
    is_amount = source is not None and source.op_type in _ARITHMETIC | _LAYERS
    return is_index or not is_amount


def _is_token_logits(output: ir.Value, rows: int | None, has_cache: bool) -> bool:
    """Return whether the output scores each of the `rows` of the embedding table."""
    name = str(output.name).lower()
    is_float = output.dtype is not None and output.dtype.is_floating_point()
    has_rank = output.shape is None or len(output.shape) == 3
    if not (is_float and has_rank and isinstance(output.type, ir.TensorType)):
        return False
    if re.search("hidden|embed|present", name):
        return False
    if rows and (width := _width(output)):
        is_ranked = output.shape is not None or has_cache
        return is_ranked and width > 1 and abs(width - rows) <= rows // 16  # one may be padded
    return "logits" in name and (has_cache or "vocab" in str(output.shape).lower())


def _width(output: ir.Value) -> int | None:
    """Return the size of the last axis, as stated or as the output projection's weight tells."""
    widths, node = sizes_of(output)[-1:], output.producer()
    if node is not None and operator(node) == "MatMul" and (weight := operand(node, 1)):
        widths += sizes_of(weight)[-1:]
    elif node is not None:
        widths.append(attribute(node, "N"))
    return next(filter(None, widths), None)
