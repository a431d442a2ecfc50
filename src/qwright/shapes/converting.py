"""Opset conversion, with adapters for the operators that onnx's converter gets wrong."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.former_names import inline_functions
from qwright.graph.names import Names
from qwright.graph.operators import attribute, operand, operator, required
from qwright.graph.opset import convert_opset, opset_of, set_aside
from qwright.graph.walk import label, nodes_under
from qwright.report import InputError
from qwright.shapes.queries import Shapes


def with_opset(model: ir.Model, version: int) -> ir.Model:
    """Return the model at another opset. The one that is given is used up."""
    own = opset_of(model)
    if version == own:
        return model
    if model.functions:
        inline_functions(model)
    found = [
        (node, _ADAPTERS[operator(node)][1])
        for node in nodes_under(model.graph)
        if operator(node) in _ADAPTERS
        and min(own, version) < _ADAPTERS[operator(node)][0] <= max(own, version)
    ]
    if found:
        conversion = _Conversion(model, version)
        for node, adapt in found:
            adapt(node, conversion)
    return convert_opset(model, version)


class _Conversion:
    """The nodes that it adds are of the model's present opset, and are converted with the rest."""

    def __init__(self, model: ir.Model, version: int) -> None:
        self.own, self.version = opset_of(model), version
        self.is_upward = version > self.own
        self._names, self.shapes = Names(model), Shapes(model)

    def op(self, before: ir.Node, op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = ir.Value(name=self._names.fresh(f"{before.outputs[0].name}_{op_type}"))
        before.prepend(ir.node(op_type, inputs, attributes, outputs=[result], name=""))
        return result

    def constant(self, before: ir.Node, values: Any, dtype: Any = np.int64) -> ir.Value:
        return self.op(before, "Constant", value=ir.tensor(np.array(values, dtype)))

    def refuse(self, node: ir.Node, reason: str) -> NoReturn:
        raise InputError(
            f"Cannot convert the model from opset {self.own} to {self.version}: {node.op_type} node"
            f" '{label(node)}' {reason}. Export it with opset {self.version}."
        )


def _softmax(node: ir.Node, conversion: _Conversion) -> None:
    """Before opset 13 it works on all axes from `axis` on. Only for the last is that the same."""
    value = required(node)
    fact, axis = conversion.shapes[value], attribute(node, "axis", -1)
    if value.shape is None and fact.dtype and fact.rank is not None:  # or reshapes would be added
        value.type, value.shape = ir.TensorType(fact.dtype), ir.Shape([None] * fact.rank)
    if conversion.is_upward:
        return
    if fact.rank is None:
        if axis != -1 or conversion.version < 11:
            conversion.refuse(node, "changes its meaning there, and its input's rank is not known")
    elif axis % fact.rank != fact.rank - 1:
        order = list(range(fact.rank))
        order[axis], order[-1] = order[-1], order[axis]
        swapped = conversion.op(node, "Transpose", value, perm=order)
        node.replace_input_with(0, swapped)
        result = conversion.op(node, node.op_type, swapped, axis=fact.rank - 1)
        _hand_over(node, result, "Transpose", perm=order)
        return
    node.attributes.add(ir.AttrInt64("axis", -1 if fact.rank is None else fact.rank - 1))
    set_aside(node)


def _hand_over(node: ir.Node, result: ir.Value, op_type: str, **attributes: Any) -> None:
    """Make `node` another operator on `result`, whose producer takes its name and its place."""
    twin = result.producer()
    assert twin is not None
    twin.name, node.name = node.name, ""
    twin.metadata_props.update(node.metadata_props)
    set_aside(twin)
    node.op_type = op_type
    node.attributes.clear()
    for given in ir.convenience.convert_attributes(attributes):
        node.attributes.add(given)
    node.replace_input_with(0, result)


def _group_normalization(node: ir.Node, conversion: _Conversion) -> None:
    """Before opset 21 the scale and the bias have a number for each group, not each channel."""
    if not conversion.is_upward:
        return
    op, groups = conversion.op, attribute(node, "num_groups")
    channels = op(node, "Shape", required(node), start=1, end=2)
    each = op(node, "Div", channels, conversion.constant(node, [groups]))
    for index in (1, 2):
        column = op(node, "Reshape", required(node, index), conversion.constant(node, [-1, 1]))
        node.replace_input_with(
            index, op(node, "Reshape", op(node, "Expand", column, each), channels)
        )
    set_aside(node)


def _resize(node: ir.Node, conversion: _Conversion) -> None:
    """In opset 10, ONNX Runtime rounds a nearest position up on an axis that shrinks."""
    scales = constant(operand(node, 1))
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    if not (conversion.is_upward and is_nearest) or scales is None or (scales >= 1).all():
        return
    region, source = conversion.constant(node, [], np.float32), required(node)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if (scales > 1).any():
        growth = conversion.constant(node, np.maximum(scales, 1), np.float32)
        source = conversion.op(node, "Resize", source, region, growth, **modes)
        set_aside(source.producer())
    node.resize_inputs(3)
    shrinking = conversion.constant(node, np.minimum(scales, 1), np.float32)
    for index, value in enumerate((source, region, shrinking)):
        node.replace_input_with(index, value)
    for name, mode in (modes | {"nearest_mode": "ceil"}).items():
        node.attributes.add(ir.AttrString(name, mode))
    set_aside(node)


def _attributes_to_inputs(node: ir.Node, conversion: _Conversion) -> None:
    """The converter makes float32 inputs of Clip's bounds and Pad's value, whatever the type."""
    dtype = conversion.shapes[required(node)].dtype
    if not conversion.is_upward or dtype in (None, ir.DataType.FLOAT) or conversion.own < 6:
        return
    assert dtype is not None
    names = ("min", "max") if node.op_type == "Clip" else ("pads", "value")
    node.resize_inputs(3)
    for index, name in enumerate(names, 1):
        if name in node.attributes:
            given, own = node.attributes.pop(name).value, dtype.numpy()
            with np.errstate(over="ignore"):  # a bound may become infinite
                value = conversion.constant(node, given, np.int64 if name == "pads" else own)
            node.replace_input_with(index, value)
    set_aside(node)


def _pool(node: ir.Node, conversion: _Conversion) -> None:
    """Runtimes skip a window that starts in the padding. onnx infers so only from opset 22 on."""
    if (
        attribute(node, "ceil_mode")
        and conversion.is_upward
        and conversion.own >= _POOLS[node.op_type]
    ):
        set_aside(node)


def _scan(node: ir.Node, conversion: _Conversion) -> None:
    """The converter strips the batch axis off the model's own inputs and outputs, or adds one."""
    conversion.refuse(node, "has a batch axis up to opset 8, and none from opset 9 on")


_POOLS = {"MaxPool": 12, "AveragePool": 10, "LpPool": 18}  # since which only their types changed
# For each operator, the opset at which it changes.
_ADAPTERS: dict[str, tuple[int, Callable[[ir.Node, _Conversion], None]]] = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13, _softmax)),
    **dict.fromkeys(("Clip", "Pad"), (11, _attributes_to_inputs)),
    **dict.fromkeys(_POOLS, (22, _pool)),
    "GroupNormalization": (21, _group_normalization),
    "Resize": (11, _resize),
    "Scan": (9, _scan),
}
