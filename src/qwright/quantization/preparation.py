"""Bring a model's weights within the quantizer's reach, before it looks for layers."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_overridable
from qwright.graph.operators import is_read, operator
from qwright.graph.retyping import converted
from qwright.graph.walk import all_nodes
from qwright.graph.weights import BIG, chunks
from qwright.quantization.layers import SEEN_THROUGH, Layer
from qwright.quantization.leftovers import readers_of
from qwright.quantization.operators import find_layers
from qwright.quantization.operators.spec import SPECS
from qwright.quantization.settings import Settings
from qwright.report import Fidelity
from qwright.rewrite.editor import Editor
from qwright.rewrite.rule import ANY_NODE, REGISTRY, Outcome, Rule

_FLOAT, _DOUBLE = ir.DataType.FLOAT, ir.DataType.DOUBLE


def default_weights(model: ir.Model, settings: Settings, fed: Collection[str]) -> set[ir.Value]:
    """Return the layers' parameters that are listed among the inputs, as old exporters do.

    An input that the samples feed, that is tiny, or that is no layer's stays a default.
    """
    defaults = {v for v in model.graph.inputs if is_overridable(v) and v.name not in fed}
    found: set[ir.Value | None] = set()
    for layer in find_layers(model) if defaults else ():
        if (
            layer.stored in defaults
            and layer.matrix.tensor.nbytes >= BIG
            and not settings.keeps(layer.node, layer.stored)
        ):
            norms = (
                n for n in layer.node.outputs[0].consumers() if n.op_type == "BatchNormalization"
            )
            found.update([layer.stored, layer.bias, *(v for norm in norms for v in norm.inputs)])
    return defaults & found


def rules_for_weights(model: ir.Model, settings: Settings, fed: Collection[str]) -> list[Rule]:
    """Return the rules that this model's layers need before they can be quantized."""
    frozen, freeze = default_weights(model, settings, fed), REGISTRY["freeze-default-input"]

    def freeze_weight(value: ir.Value, edit: Editor) -> Outcome:
        return freeze.apply(value, edit) if value in frozen else None

    def unfuse(node: ir.Node, edit: Editor) -> None:
        if not settings.keeps(node):
            SPECS[operator(node)].unfuse(node, edit)

    rules = [replace(freeze, apply=freeze_weight)] * bool(frozen)
    fused = {name for node in all_nodes(model) if (name := operator(node)) in SPECS}
    fused = {name for name in fused if SPECS[name].is_fused}
    if fused:
        rules.append(Rule("unfuse-layer", tuple(fused), Fidelity.ROUNDING, "", unfuse, False))
    return rules


def has_computed_weights(model: ir.Model) -> bool:
    """Return whether a float weight is read by a node whose result is a constant too."""
    derived: set[ir.Value | None] = {None}
    for node in all_nodes(model):
        tensors = [constant_tensor(value) for value in node.inputs]
        given = zip(node.inputs, tensors, strict=True)
        if all(tensor is not None or value in derived for value, tensor in given):
            derived.update(node.outputs)
    weights = {v for node in all_nodes(model) for v in node.inputs if v and _is_big_float(v)}
    readers = (reader for weight in weights for reader in readers_of(weight) if reader)
    return any(node.outputs[0] in derived for node, _ in readers)


def _is_big_float(value: ir.Value | None) -> bool:
    tensor = constant_tensor(value)
    return tensor is not None and tensor.dtype.is_floating_point() and tensor.nbytes >= BIG


def folding_rule() -> Rule:
    """Return `fold-constants`, but for the Transposes that a layer sees through.

    A weight that stays as it is stored can be read from its file a slab at a time.
    """
    fold = REGISTRY["fold-constants"]

    def apply(node: ir.Node, edit: Editor) -> Outcome:
        is_view = operator(node) in SEEN_THROUGH and _is_big_float(node.inputs[0])
        if is_view and all(x and operator(x[0]) in SPECS for x in readers_of(node.outputs[0])):
            return None
        return fold.apply(node, edit)

    return replace(fold, roots=(ANY_NODE,), apply=apply)


def narrow_float64(model: ir.Model, settings: Settings) -> int:
    """Make each layer with a float64 weight compute in float32. Returns how many there were."""
    layers = [x for x in find_layers(model) if x.matrix.dtype == _DOUBLE]
    nodes = {x.node: x for x in layers if not settings.keeps(x.node, x.stored) and _fits_float32(x)}
    edit = Editor(model, settings.target) if nodes else None
    made: dict[ir.Value, ir.Value] = {}

    def narrowed(node: ir.Node, value: ir.Value, edit: Editor) -> ir.Value:
        if edit.shapes[value].dtype not in (_DOUBLE, None):
            return value
        if (
            (step := value.producer())
            and operator(step) in ("Identity", "Transpose")
            and step.inputs[0]
        ):
            return edit.copy(step, node, [narrowed(node, step.inputs[0], edit)]).outputs[0]
        if (tensor := constant_tensor(value)) is None or value.graph is None:
            return edit.op(node, "Cast", value, to=_FLOAT)
        if value not in made:
            name = f"{value.name}_float32"
            made[value] = edit.constant(value.graph[0], converted(tensor, _FLOAT), name)
        return made[value]

    for node in nodes:
        assert edit is not None
        copy = edit.copy(
            node, node, [value and narrowed(node, value, edit) for value in node.inputs]
        )
        for old, new in _read_outputs(node, copy):
            edit.replace(old, edit.op(node, "Cast", new, to=_DOUBLE))
        edit.flush()
    return len(nodes)


def _read_outputs(node: ir.Node, copy: ir.Node) -> Iterator[tuple[ir.Value, ir.Value]]:
    pairs = zip(node.outputs, copy.outputs, strict=False)
    return iter([(old, new) for old, new in pairs if is_read(old)])


def _fits_float32(layer: Layer) -> bool:
    if is_overridable(layer.stored):
        return False
    largest = np.finfo(np.float32).max
    return all(np.abs(chunk).max(initial=0) <= largest for chunk in chunks(layer.matrix.tensor))
