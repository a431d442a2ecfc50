"""The only way in which rules change a graph. It keeps the graph valid and notes what changed."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant_tensor, is_overridable
from qwright.graph.former_names import note_renaming, remember
from qwright.graph.names import Names
from qwright.graph.operators import is_read, is_understood, operator, reader_count, required
from qwright.graph.opset import opset_of
from qwright.graph.qdq import QuantBoundary, quant_params
from qwright.graph.walk import all_nodes, graphs_under, nodes_under, subgraphs
from qwright.graph.weights import BIG
from qwright.kernels.formats import Array
from qwright.kernels.params import QuantParams
from qwright.rewrite.lineage import Lineage
from qwright.shapes import Shapes
from qwright.targets import Target

_FEW_READERS = 8
_DEFAULT_OPSET = 13  # for a model that has no standard operator yet
# ONNX Runtime has no Identity for these.
_NO_IDENTITY = ("INT4", "INT2", "FLOAT4", "FLOAT6", "FLOAT8E8", "COMPLEX")
_OLD_CONSTANT_TYPES = (ir.DataType.FLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)  # before opset 9


class Editor:
    """A name keeps its meaning: a tensor whose values change beyond rounding gets a new one.

    What an edit leaves unread is erased with it.
    """

    def __init__(self, model: ir.Model, target: Target) -> None:
        self.model = model
        self.target = target
        self.opset = opset_of(model) or _DEFAULT_OPSET
        self.edits = 0
        self.touched: list[ir.Node] = []
        self.boundaries: list[QuantBoundary] = []
        self.seen: dict[Hashable, Any] = {}  # where rules note what they have met in this sweep
        self.lineage = Lineage()
        self._names = Names(model)
        self._erased: set[ir.Node] = set()
        self._small_constants: dict[tuple[Any, ...], ir.Value] = {}
        self._function_of: dict[ir.Graph | None, ir.Function] = {
            graph: function
            for function in model.functions.values()
            for graph in graphs_under(function.graph)
        }

    def refresh(self) -> None:
        """Forget what was found out about the graph, which edits may have made more precise."""
        self.flush()
        self.seen.clear()
        for name in ("shapes", "_positions"):
            self.__dict__.pop(name, None)

    @cached_property
    def shapes(self) -> Shapes:
        self.flush()
        return Shapes(self.model)

    @cached_property
    def _positions(self) -> dict[ir.Node, tuple[float, ...]]:
        return {node: (index, math.inf) for index, node in enumerate(all_nodes(self.model))}

    def position(self, node: ir.Node) -> tuple[float, ...]:
        """Sorts the nodes of one graph in their order. A new node's extends its successor's."""
        return self._positions[node]

    def params(self, node: ir.Node) -> QuantParams | None:
        """The parameters of a Q or DQ, if they are constant."""
        data = self.shapes[required(node)]
        return quant_params(node, data.dtype, data.rank)

    def fresh_name(self, stem: str) -> str:
        return self._names.fresh(stem)

    def pass_names_on(self) -> None:
        """End an edit: the nodes that it made inherit the names of those that it erased."""
        self.lineage.settle(self.is_erased)

    def is_erased(self, node: ir.Node) -> bool:
        return node.graph is None or node in self._erased

    def add(
        self,
        before: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        *,
        domain: str = "",
        outputs: int = 1,
        **attributes: Any,
    ) -> ir.Node:
        """A new node, named after the one that it is put before."""
        stem = f"{before.outputs[0].name}_{op_type}"
        results = [ir.Value(name=self._names.fresh(stem)) for _ in range(outputs)]
        name = self._names.fresh_for_node(f"{before.name}_{op_type}") if before.name else ""
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=results, name=name)
        self._insert(node, before)
        self.lineage.added(node)
        return node

    def op(
        self, before: ir.Node, op_type: str, *inputs: ir.Value | None, **attributes: Any
    ) -> ir.Value:
        return self.add(before, op_type, inputs, **attributes).outputs[0]

    def copy(
        self, node: ir.Node, before: ir.Node, inputs: Sequence[ir.Value | None], **changes: Any
    ) -> ir.Node:
        """Another such node, on other inputs. An attribute that is changed to None is left out."""
        attributes = {n: a for n, a in {**node.attributes, **changes}.items() if a is not None}
        used = max(index for index, value in enumerate(node.outputs) if value.name) + 1
        twin = self.add(
            before, node.op_type, inputs, domain=node.domain, outputs=used, **attributes
        )
        self.lineage.added(twin, node)
        twin.doc_string = node.doc_string
        twin.metadata_props.update(node.metadata_props)
        for old, new in zip(node.outputs, twin.outputs, strict=False):
            new.name = old.name and new.name
        return twin

    def has_initializers(self, node: ir.Node) -> bool:
        """Whether the node's graph can hold a constant other than as a Constant node."""
        return node.graph not in self._function_of and self.model.ir_version > 3

    def constant(
        self,
        reader: ir.Node,
        data: Array | np.generic | ir.TensorProtocol,
        stem: str,
        *,
        may_share: bool = True,
    ) -> ir.Value:
        """A constant that `reader` can read. Equal small ones are stored once."""
        graph = reader.graph
        assert graph is not None
        tensor = ir.Tensor(np.asarray(data)) if isinstance(data, np.ndarray | np.generic) else data
        is_shared = may_share and tensor.dtype != ir.DataType.STRING and tensor.nbytes < BIG
        key = (graph, tensor.dtype, tensor.shape.numpy(), tensor.tobytes()) if is_shared else None
        known = self._small_constants.get(key) if key else None
        if known is not None and is_read(known) and not known.is_graph_output():
            return known
        value = ir.val(self._names.fresh(stem), tensor.dtype, tensor.shape.numpy())
        if self.has_initializers(reader):
            value.const_value = tensor
            graph.register_initializer(value)
        elif (
            self.opset < 9
            and tensor.dtype not in _OLD_CONSTANT_TYPES
            and graph not in self._function_of
        ):
            value.const_value = tensor
            self.model.graph.inputs.append(value)  # as IR version 3 wants every initializer
            self.model.graph.register_initializer(value)
        else:
            node = ir.node("Constant", [], {"value": tensor}, outputs=[value], name="")
            self._insert(node, graph[0])
            self._positions[node] = (-self.edits, math.inf)  # or each would be longer than the last
        if key:
            self._small_constants[key] = value
        return value

    def inline(self, node: ir.Node, body: ir.Graph) -> None:
        """Replace a node by a subgraph of its own that takes no inputs."""
        assert node.graph is not None
        self.flush()
        self.position(node)  # numbers the nodes while the body still holds them
        results, inner = list(body.outputs), list(body)
        body.outputs.clear()
        body.remove(inner)
        for value in list(body.initializers.values()):
            note_renaming(value)
            del body.initializers[str(value.name)]
            assert value.const_value is not None
            moved = self.constant(node, value.const_value, str(value.name))
            value.replace_all_uses_with(moved)
            results = [moved if result is value else result for result in results]
        for moved_node in inner:
            name = moved_node.name
            moved_node.name = name and self._names.fresh_for_node(name)
            remember(moved_node, [name])
            self._insert(moved_node, node)
        copies = [self._copy_of(result, node) for result in results]
        for old, new in zip(node.outputs, copies, strict=True):
            self.replace(old, new)
        if not self.is_erased(node):  # the other branch holds a custom operator, which never runs
            self.erase(node)

    def subgraph(
        self,
        near: ir.Node,
        name: str,
        inputs: Sequence[ir.Value],
        fill: Callable[[ir.Node], Sequence[ir.Value]],
    ) -> ir.Graph:
        """A new body. `fill` adds nodes before the one it is given, and returns the outputs."""
        end = ir.node("Identity", [], outputs=[ir.Value(name=near.outputs[0].name)], name="")
        body = ir.Graph(inputs, [], nodes=[end], name=name)
        self._positions[end] = self.position(near)
        body.outputs.extend(fill(end))
        body.remove(end)
        return body

    def sort(self, graph: ir.Graph) -> None:
        """Put the nodes in order again, after edits that made some read what comes later."""
        self.flush()
        graph.sort()
        self.__dict__.pop("_positions", None)

    def resize(self, node: ir.Node, suffix: str) -> None:
        """Note that a node now gives its outputs in other shapes, also those that are not read."""
        for value in node.outputs:
            if value.name:
                note_renaming(value)
                value.name, value.shape = self._names.fresh(f"{value.name}_{suffix}"), None
                self.shapes.forget(value)

    def rescale(self, value: ir.Value) -> None:
        """Note that each channel of `value` is now divided by a factor."""
        note_renaming(value)
        value.name = self._names.fresh(f"{value.name}_smoothed")

    def set_output_apart(self, value: ir.Value) -> ir.Node:
        """Return an Identity of `value` that is the output in its place, once it is sorted."""
        node = value.producer()
        assert node is not None and node.graph is not None
        copy, outputs = self.op(node, "Identity", value), node.graph.outputs
        copy.name, value.name = value.name, copy.name
        copy.type, copy.shape, copy.doc_string = value.type, value.shape, value.doc_string
        copy.metadata_props.update(value.metadata_props)
        for index in [index for index, output in enumerate(outputs) if output is value]:
            outputs[index] = copy
        identity = copy.producer()
        assert identity is not None
        return identity

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.lineage.rewired(node, old)
        self._changed(node)
        self.release(old)

    def set_attribute(self, node: ir.Node, name: str, value: Any) -> None:
        node.attributes.add(ir.convenience.convert_attribute(name, value))
        self._changed(node)

    def retype(self, value: ir.Value, dtype: ir.DataType) -> None:
        """Note that a node now gives `value` in another type."""
        value.name = self._names.fresh(f"{value.name}_{dtype.numpy().name}")
        value.type = ir.TensorType(dtype)
        self.shapes.forget(value)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Make all that reads a node's output read `new`, which must be defined before it.

        Nothing changes if a graph's output would need an Identity that does not exist.
        """
        node = old.producer()
        assert node is not None and node.graph is not None
        is_fresh = not is_read(new) and not new.is_graph_input()
        if old.is_graph_output() and not self.can_be_output(new, node.graph):
            if constant_tensor(new) is None and not self._has_identity(old):
                return
            new, is_fresh = self._copy_of(new, node), True
        self.lineage.may_go(node)
        if new.is_initializer() or operator(new.producer()) == "Constant":
            self.lineage.folded(node, old)
        if old.name and (old.is_graph_output() or is_fresh):
            if not is_fresh:
                note_renaming(new)
            name, old.name = old.name, self._names.fresh(old.name)
            new.name = name
            if not new.is_initializer():
                new.type, new.shape, new.doc_string = old.type, old.shape, old.doc_string
                new.metadata_props.update(old.metadata_props)
        self.redirect(old, new)

    def redirect(self, old: ir.Value, new: ir.Value) -> None:
        if old.is_initializer():
            note_renaming(old)
        self._changed(*old.consumers())
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.release(old, new)

    def take_codes(self, value: ir.Value, boundary: QuantBoundary) -> None:
        """Make an input give what the Q nodes that read it gave."""
        for q in value.consumers():
            self.replace(q.outputs[0], value)
        value.type = ir.TensorType(ir.DataType.from_numpy(boundary.params.storage))
        self.shapes.forget(value)
        self.boundaries.append(boundary)

    def give_codes(self, dq: ir.Node, boundary: QuantBoundary) -> None:
        """Make the output that a DQ computes give what that DQ reads."""
        old, new = dq.outputs[0], self.op(dq, "Identity", required(dq))
        for reader, index in old.uses():
            self.set_input(reader, index, self.copy(dq, dq, dq.inputs).outputs[0])
        self.replace(old, new)
        new.type = ir.TensorType(ir.DataType.from_numpy(boundary.params.storage))
        self.boundaries.append(boundary)

    def can_be_output(self, value: ir.Value, graph: ir.Graph) -> bool:
        """Whether `value` is free to take over the name of one of the graph's outputs."""
        node = value.producer()
        return node is not None and node.graph is graph and not value.is_graph_output()

    def erase(self, node: ir.Node) -> None:
        """Remove a node whose outputs nothing reads."""
        self.release(*self._detach(node))

    def release(self, *values: ir.Value | None) -> None:
        """Erase what only served these values, which have each lost a reader."""
        pending = [value for value in values if value is not None]
        while pending:
            value = pending.pop()
            node = value.producer()
            if node is not None and not self.is_erased(node):
                is_dead = not any(map(is_read, node.outputs))
                if is_dead and is_understood(node, self.model.functions):
                    pending += self._detach(node)
                elif reader_count(value) <= _FEW_READERS:  # a rule may now find it unshared
                    self.touched += [node, *value.consumers()]
            elif value.is_initializer() and not is_read(value) and not is_overridable(value):
                self._drop_initializer(value)

    def freeze(self, value: ir.Value) -> None:
        """Turn an input that has a default into a constant."""
        self.model.graph.inputs.remove(value)
        assert value.const_value is not None
        value.shape = ir.Shape(value.const_value.shape.numpy())
        self.shapes.forget(value)
        self._changed(*value.consumers())

    def flush(self) -> None:
        """Take erased nodes out of their graphs. One call each, since a call scans the outputs."""
        by_graph: dict[ir.Graph, list[ir.Node]] = defaultdict(list)
        for node in self._erased:
            assert node.graph is not None
            by_graph[node.graph].append(node)
        for graph, nodes in by_graph.items():
            graph.remove(nodes)
        self._erased.clear()

    def _has_identity(self, value: ir.Value) -> bool:
        declared = value.type
        if isinstance(declared, ir.SequenceType | ir.OptionalType):
            since = 14 if isinstance(declared, ir.SequenceType) else 16
            return self.opset >= since and self.shapes[value].element is not None
        dtype = self.shapes[value].dtype
        return dtype is None or not dtype.name.removeprefix("U").startswith(_NO_IDENTITY)

    def _copy_of(self, value: ir.Value, before: ir.Node) -> ir.Value:
        """Return a new output with the same contents."""
        if (tensor := constant_tensor(value)) is None or self._has_identity(value):
            return self.op(before, "Identity", value)
        copy = self.add(before, "Constant", [], value=tensor).outputs[0]
        self.release(value)
        return copy

    def _insert(self, node: ir.Node, before: ir.Node) -> None:
        for owner in (self.model, self._function_of.get(before.graph, self.model)):
            if node.domain or "ai.onnx" not in owner.opset_imports:
                owner.opset_imports.setdefault(node.domain, 1 if node.domain else self.opset)
        self._positions[node] = (*self.position(before)[:-1], self.edits, math.inf)
        before.prepend(node)
        self._changed(node)

    def _changed(self, *nodes: ir.Node) -> None:
        self.edits += 1
        self.touched += nodes

    def _detach(self, node: ir.Node) -> list[ir.Value]:
        read = []
        self.lineage.may_go(node)
        for doomed in (node, *(inner for graph in subgraphs(node) for inner in nodes_under(graph))):
            read += [value for value in doomed.inputs if value is not None]
            doomed.resize_inputs(0)
            self._erased.add(doomed)
        self.edits += 1
        return read

    def _drop_initializer(self, value: ir.Value) -> None:
        graph = value.graph
        assert graph is not None
        if value.is_graph_input():
            graph.inputs.remove(value)
        del graph.initializers[str(value.name)]
        self.edits += 1
