"""Bring a model's weights within the quantizer's reach, before it looks for layers."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx
import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_overridable
from qwright.graph.operators import is_read, operator, producer, required
from qwright.graph.retyping import converted
from qwright.graph.walk import all_nodes, subgraphs
from qwright.graph.weights import BIG, chunks
from qwright.quantization.layers import SEEN_THROUGH, Layer
from qwright.quantization.leftovers import readers_of
from qwright.quantization.operators import find_layers
from qwright.quantization.operators.spec import SPECS
from qwright.quantization.settings import Settings
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import REGISTRY, Outcome, Rule
from qwright.rewrite.rules.folding import fold

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE
_MERGING = ("merge-equal-initializers", "merge-equal-nodes")
_PARAMETER_SLOTS = 4  # later inputs of a layer are its states and masks


def hides_weights_in_functions(model: ir.Model) -> bool:
    """Return whether a layer in a local function gets its weight or attributes from its caller."""
    calls = (node for node in all_nodes(model) if node.op_identifier() in model.functions)
    inner = (node for function in model.functions.values() for node in function.all_nodes())
    return any(_float_bytes(value) >= BIG for call in calls for value in call.inputs) or any(
        node.op_type in SPECS and not operator(node) for node in inner
    )


def unfusing_rules(model: ir.Model, settings: Settings) -> list[Rule]:
    def unfuse(node: ir.Node, edit: Editor) -> None:
        if not settings.keeps(node):
            SPECS[operator(node)].unfuse(node, edit)

    names = set(map(operator, all_nodes(model)))
    fused = tuple(name for name, spec in SPECS.items() if spec.is_fused and name in names)
    return [Rule("unfuse-layer", fused, Fidelity.ROUNDING, "", unfuse, False)] * bool(fused)


@dataclass(frozen=True)
class ComputedWeight:
    """An input of a layer that nodes compute from stored tensors alone."""

    nodes: set[ir.Node]
    sources: set[ir.Value]


def computed_weights(model: ir.Model, settings: Settings) -> Iterator[ComputedWeight]:
    """Yield those that take more than a Transpose or a Cast, unless --keep names them."""
    fixed: set[ir.Value | None] = {None}
    for node in all_nodes(model):
        if not subgraphs(node) and all(
            x in fixed or (x and x.is_initializer()) for x in node.inputs
        ):
            fixed.update(node.outputs)
        elif operator(node) in SPECS:
            for value in filter(fixed.__contains__, node.inputs[:_PARAMETER_SLOTS]):
                found = _ancestry(value)
                is_plain = all(operator(x) in (*SEEN_THROUGH, "Constant") for x in found.nodes)
                is_kept = any(settings.keeps(node, source) for source in found.sources)
                if not (is_plain or is_kept) and max(map(_float_bytes, found.sources), default=0):
                    yield found


def _ancestry(value: ir.Value | None) -> ComputedWeight:
    found, pending = ComputedWeight(set(), set()), [value]
    while pending:
        if (value := pending.pop()) is None:
            continue
        if (node := value.producer()) is None or operator(node) == "Constant":
            found.sources.add(value)
        elif node not in found.nodes:
            found.nodes.add(node)
            pending += node.inputs
    return found


def reads_weight(node: ir.Node) -> bool:
    return any(_float_bytes(value) >= BIG for value in node.inputs)


def _float_bytes(value: ir.Value | None) -> int:
    tensor = value.const_value if value and is_overridable(value) else constant_tensor(value)
    return tensor.nbytes if tensor is not None and tensor.dtype.is_floating_point() else 0


def freezing_rules(model: ir.Model, settings: Settings, fed: Collection[str]) -> list[Rule]:
    """Return the rule for the layers' parameters that an old exporter has listed as inputs.

    An input that the samples feed, that is tiny, or that is no layer's stays a default.
    """
    defaults = {v for v in model.graph.inputs if is_overridable(v) and v.name not in fed}
    if not defaults:
        return []
    found: set[ir.Value | None] = set()
    for layer in find_layers(model):
        is_weight = layer.stored in defaults and _float_bytes(layer.stored) >= BIG
        if is_weight and not settings.keeps(layer.node, layer.stored):
            norms = (
                x for x in layer.node.outputs[0].consumers() if x.op_type == "BatchNormalization"
            )
            found.update([layer.stored, layer.bias, *(v for norm in norms for v in norm.inputs)])
    for weight in computed_weights(model, settings):
        found.update(weight.sources if max(map(_float_bytes, weight.sources)) >= BIG else ())
    freeze, frozen = REGISTRY["freeze-default-input"], defaults & found

    def apply(value: ir.Value, edit: Editor) -> Outcome:
        return freeze.apply(value, edit) if value in frozen else None

    return [replace(freeze, apply=apply)] * bool(frozen)


def for_layers(rules: Iterable[Rule], model: ir.Model, settings: Settings) -> list[Rule]:
    """Return the rules as the quantizer needs them.

    Nothing that --keep names is merged with its like. A product and its bias stay apart, as
    integer kernels have them, and so keep their names.
    """

    def sparing_kept(rule: Rule) -> Rule:
        def apply(root: ir.Node | ir.Value, edit: Editor) -> Outcome:
            weight = root if isinstance(root, ir.Value) else None
            nodes = [root] if isinstance(root, ir.Node) else root.consumers()
            is_kept = any(settings.keeps(node, weight) for node in nodes)
            return None if is_kept else rule.apply(root, edit)

        return replace(rule, apply=apply) if settings.keep else rule

    adapted = {name: sparing_kept(REGISTRY[name]) for name in _MERGING}
    adapted["fold-constants"] = _folding_rule(model, settings)
    return [adapted.get(rule.name, rule) for rule in rules if rule.name != "fuse-gemm"]


def _folding_rule(model: ir.Model, settings: Settings) -> Rule:
    """Return `fold-constants` as the quantizer needs it.

    A computed weight may grow the file by its source's size, since it will shrink by more. A
    Transpose that a layer sees through stays, so that the weight can be read a slab at a time.
    """
    room = {
        node: max(map(_float_bytes, weight.sources))
        for weight in computed_weights(model, settings)
        for node in weight.nodes
    }

    def apply(node: ir.Node, edit: Editor) -> Outcome:
        weights = [value for value in node.inputs if value and _float_bytes(value) >= BIG]
        if weights and node not in room:
            readers = (reader and operator(reader[0]) for reader in readers_of(node.outputs[0]))
            is_view = operator(node) in SEEN_THROUGH and all(name in SPECS for name in readers)
            if is_view or any(settings.keeps(node, weight) for weight in weights):
                return None
        return fold(node, edit, room.get(node, 0))

    return replace(REGISTRY["fold-constants"], apply=apply)


def narrow_float64(model: ir.Model, settings: Settings) -> int:
    """Make each layer with a float64 weight compute in float32. Returns how many there were."""
    doubles = (layer for layer in find_layers(model) if layer.matrix.dtype == _DOUBLE)
    layers = {x.node: x for x in doubles if _can_narrow(x) and not settings.keeps(x.node, x.stored)}
    if not layers:
        return 0
    edit, made = Editor(model, settings.target), dict[ir.Value, ir.Value]()

    def narrowed(node: ir.Node, value: ir.Value) -> ir.Value:
        if (step := producer(value, "Identity", "Transpose")) is not None:
            return edit.copy(step, node, [narrowed(node, required(step))]).outputs[0]
        if (tensor := constant_tensor(value)) is None or value.graph is None:
            return edit.op(node, "Cast", value, to=_FLOAT)
        if value not in made:
            name = f"{value.name}_float32"
            made[value] = edit.constant(value.graph[0], converted(tensor, _FLOAT), name)
        return made[value]

    for node, layer in layers.items():
        slots = _slots_typed_as_weight(layer, edit.opset)
        inputs = [narrowed(node, x) if x and i in slots else x for i, x in enumerate(node.inputs)]
        pairs = zip(node.outputs, edit.copy(node, node, inputs).outputs, strict=False)
        for old, new in [pair for pair in pairs if is_read(pair[0])]:
            edit.replace(old, edit.op(node, "Cast", new, to=_DOUBLE))
        edit.pass_names_on()
    edit.flush()
    return len(layers)


def _slots_typed_as_weight(layer: Layer, opset: int) -> Collection[int]:
    slots = range(len(layer.node.inputs))
    if layer.node.domain:  # onnx has no schema for it, and those that run float64 take nothing else
        return slots
    types = [each.type_str for each in onnx.defs.get_schema(layer.node.op_type, opset).inputs]
    types += types[-1:] * len(slots)  # the last may be variadic
    return [slot for slot in slots if types[slot] == types[layer.weight.slot]]


def _can_narrow(layer: Layer) -> bool:
    largest, values = np.finfo(np.float32).max, chunks(layer.matrix.tensor)
    return not is_overridable(layer.stored) and all((np.abs(x) <= largest).all() for x in values)
