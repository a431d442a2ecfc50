"""Give the main graph's inputs and outputs another type, with as few Casts as keep the values."""

import functools
from dataclasses import dataclass

import onnx
import onnx_ir as ir
from onnx_ir import DataType

from qwright.graph.constants import is_overridable
from qwright.graph.dtypes import (
    PLAIN_FLOATS,
    PLAIN_TYPES,
    cast,
    holds_all_of,
    misfit,
    name_of,
    tensor_dtype,
)
from qwright.graph.former_names import note_renaming
from qwright.graph.names import Names
from qwright.graph.operators import attribute, is_read, operator, producer, required
from qwright.graph.opset import opset_of
from qwright.graph.weights import deferred
from qwright.report import Fidelity, InputError
from qwright.shapes import Shapes

_FIRST_OPSET = 6  # before it, Cast named its type in text
_OLDEST_RUNNABLE = 7  # by ONNX Runtime


@dataclass
class Retyped:
    """What became of one input or output."""

    name: str
    is_input: bool
    fidelity: Fidelity  # for the values that the original takes or gives
    cancelled: int = 0  # Casts that were there, and went or took over the conversion
    stacked: int = 0  # Casts that were there, and now follow or precede another
    is_more_exact: bool = False  # a rounding to the old type has gone
    is_cast_inside: bool = False  # the model still narrows this input to the old type

    @property
    def role(self) -> str:
        return "input" if self.is_input else "output"


def interface_of(model: ir.Model) -> list[ir.Value]:
    """Each once. IR version 3 lists its constants as inputs, which no caller can give."""
    inputs = (v for v in model.graph.inputs if is_overridable(v) or not v.is_initializer())
    return list(dict.fromkeys((*inputs, *model.graph.outputs)))


def obstacle(value: ir.Value, new: DataType) -> str | None:
    """Why this input or output cannot take the type."""
    if isinstance(value.type, ir.SequenceType):
        return "it is a sequence, and Cast takes only tensors"
    if isinstance(value.type, ir.OptionalType):
        return "it is optional, and Cast takes only tensors"
    if tensor_dtype(value) is None:
        return "it is sparse, and Cast takes only dense tensors"
    default = value.const_value if is_overridable(value) else None
    if default is None or holds_all_of(new, default.dtype):
        return None
    if (outlier := misfit(default.numpy(), new)) is not None:
        return f"its default holds {outlier:g}, which {name_of(new)} cannot"
    return None


def retype(model: ir.Model, values: list[ir.Value], old: DataType, new: DataType) -> list[Retyped]:
    """Edit `model` in place. Returns the inputs and then the outputs, in their order."""
    _require_cast(model, old, new)
    editor, chosen = _Retyper(model, old, new), set(values)
    inputs = [value for value in interface_of(model) if value in chosen and _is_given(value)]
    outputs = [value for value in dict.fromkeys(model.graph.outputs) if value in chosen]
    # Outputs first: a Cast that one of them keeps may then cancel against an input's.
    given = [editor.output(value) for value in outputs]
    return [editor.input(value) for value in inputs] + given


def _is_given(value: ir.Value) -> bool:
    return is_overridable(value) or (value.is_graph_input() and not value.is_initializer())


def _require_cast(model: ir.Model, old: DataType, new: DataType) -> None:
    def converts(opset: int) -> bool:
        known = onnx.defs.get_schema("Cast", opset).type_constraints[0].allowed_type_strs
        return all(f"tensor({dtype.name.lower()})" in known for dtype in (old, new))

    pair, opset = f"{name_of(old)} to {name_of(new)}", opset_of(model)
    needed = next(filter(converts, range(_FIRST_OPSET, onnx.defs.onnx_opset_version() + 1)), None)
    if needed is None:
        raise InputError(f"No opset can cast {pair}. Choose another type.")
    advised = max(needed, _OLDEST_RUNNABLE)
    if not opset:  # it holds only operators of other domains
        model.opset_imports[""] = advised
    elif opset < needed:
        raise InputError(
            f"The model's opset {opset} cannot cast {pair}."
            f" Run `qwright optimize --opset {advised}` first."
        )


class _Retyper:
    def __init__(self, model: ir.Model, old: DataType, new: DataType) -> None:
        self._graph, self._old, self._new = model.graph, old, new
        self._names = Names(model)
        # Inferred before any edit, since a declared type may be stale or missing.
        shapes = functools.cache(lambda: Shapes(model))
        self._cast_from = {
            value: shapes()[required(node)].dtype
            for value in model.graph.outputs
            if (node := producer(value, "Cast"))
        }

    def input(self, value: ir.Value) -> Retyped:
        old, new = self._old, self._new
        casts = [node for node in value.consumers() if operator(node) == "Cast"]
        direct = {node: to for node in casts if self._reads_directly(to := _target(node))}
        others = [use for use in value.uses() if use.node not in direct]
        # If every reader converts to the new type, the caller merely takes over that Cast.
        moves_out = set(direct.values()) == {new} and not others and not value.is_graph_output()
        is_exact = holds_all_of(new, old) or (moves_out and _is_float(old) == _is_float(new))
        done = Retyped(
            str(value.name),
            is_input=True,
            fidelity=Fidelity.EXACT if is_exact else Fidelity.LOSSY,
            cancelled=len(direct),
            stacked=len(casts) - len(direct),
            is_more_exact=any(_only_rounds(new, old, to) for to in direct.values()),
            is_cast_inside=bool(others) and not holds_all_of(old, new),
        )
        if others:
            inner = ir.Value(name=self._inner_name(value), type=value.type, shape=value.shape)
            self._graph[0].prepend(self._node(value, inner, to=old))
            for reader, index in others:
                reader.replace_input_with(index, inner)
        for node in (node for node, to in direct.items() if to is new):
            _bypass(node)
        value.type = self._type_like(value)
        if (default := value.const_value) is not None:
            shape = default.shape.numpy()
            value.const_value = deferred(lambda: cast(default.numpy(), new), new, shape)
        return done

    def _reads_directly(self, to: DataType) -> bool:
        """Whether a Cast to this type still gives the same for all that the original takes."""
        old, new = self._old, self._new
        return _changes_nothing(old, new, to) or _can_skip(new, old, to)

    def output(self, value: ir.Value) -> Retyped:
        old, new, name = self._old, self._new, str(value.name)
        fidelity = Fidelity.EXACT if holds_all_of(new, old) else Fidelity.LOSSY
        done = Retyped(name, is_input=False, fidelity=fidelity)
        if _is_given(value):  # one name has one type, so it changes with the input
            return done
        source, origin, last = value, old, producer(value, "Cast")
        if last is not None and (found := self._cast_from[value]) and _can_skip(found, old, new):
            source, origin, done.cancelled = required(last), found, 1
            done.is_more_exact = _only_rounds(origin, old, new)
            if holds_all_of(new, origin):
                done.fidelity = Fidelity.EXACT
            elif fidelity is Fidelity.EXACT and not holds_all_of(old, origin):
                done.fidelity = Fidelity.ROUNDING  # verification rounds twice to compare
        elif last is not None:
            done.stacked = 1
        note_renaming(value)
        value.name = self._inner_name(value)
        self._put_in_place(value, self._as_output(source, origin), name)
        if last is not None and not is_read(value):
            self._graph.remove(last, safe=True)
        return done

    def _as_output(self, source: ir.Value, dtype: DataType) -> ir.Value:
        """`source` in the new type, as a value that is free to take an output's name."""
        if dtype is self._new and source.producer() and not source.is_graph_output():
            return source
        result = ir.Value(name=self._names.fresh("output"))
        self._graph.append(self._node(source, result, None if dtype is self._new else self._new))
        return result

    def _put_in_place(self, value: ir.Value, result: ir.Value, name: str) -> None:
        result.name, result.type, result.shape = name, self._type_like(value), value.shape
        result.doc_string, value.doc_string = value.doc_string, None
        result.metadata_props.update(value.metadata_props)
        for index, listed in enumerate(list(self._graph.outputs)):
            if listed is value:
                self._graph.outputs[index] = result

    def _node(self, source: ir.Value, result: ir.Value, to: DataType | None) -> ir.Node:
        op_type, attributes = ("Cast", {"to": int(to)}) if to else ("Identity", {})
        name = self._names.fresh_for_node(f"{source.name}_{op_type}")
        return ir.node(op_type, [source], attributes, outputs=[result], name=name)

    def _inner_name(self, value: ir.Value) -> str:
        return self._names.fresh(f"{value.name}_{name_of(self._old)}")

    def _type_like(self, value: ir.Value) -> ir.TensorType:
        return ir.TensorType(self._new, denotation=value.type.denotation if value.type else None)


def _target(cast_node: ir.Node) -> DataType:
    return next((t for t in DataType if t == attribute(cast_node, "to")), DataType.UNDEFINED)


def _bypass(node: ir.Node) -> None:
    """Remove a Cast that now reads the type that it gives."""
    assert node.graph is not None
    if node.outputs[0].is_graph_output():
        node.op_type = "Identity"
        node.attributes.clear()
    else:
        node.outputs[0].replace_all_uses_with(required(node))
        node.graph.remove(node, safe=True)


def _is_float(dtype: DataType) -> bool:
    return dtype.is_floating_point()


def _can_skip(source: DataType, middle: DataType, result: DataType) -> bool:
    """Whether one Cast may replace two. Truncating, wrapping and saturating may be the point."""
    if _changes_nothing(source, middle, result):
        return True
    ends_well = result in PLAIN_FLOATS or holds_all_of(result, source)
    return middle in PLAIN_FLOATS and {source, result} <= PLAIN_TYPES and ends_well


def _changes_nothing(source: DataType, middle: DataType, result: DataType) -> bool:
    if source is result:
        return holds_all_of(middle, source)
    # Out of range, an integer wraps around and a float does not.
    wraps = source.is_integer() and result.is_integer() and not holds_all_of(result, source)
    is_plain = {source, middle, result} <= PLAIN_TYPES
    return is_plain and holds_all_of(middle, source) and not (wraps and _is_float(middle))


def _only_rounds(source: DataType, middle: DataType, result: DataType) -> bool:
    """Whether the result gains by skipping `middle`."""
    return _is_float(middle) and not (holds_all_of(middle, source) or holds_all_of(middle, result))
