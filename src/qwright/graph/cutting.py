"""Cut a model's nodes into pieces that can run one after another."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import helper

from qwright.graph.operators import MASKED_BRANCH
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import proto_subgraphs

Guards = tuple[tuple[str, bool], ...]  # conditions of If nodes, and what each must be

PIECE_BYTES = 64 << 20
# Each piece that reads what these make of constants computes that for itself.
_REPEATABLE = ("Constant", "Identity", "Transpose", "Reshape", "Cast", "DequantizeLinear")


@dataclass
class Piece:
    guards: Guards
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    reads: dict[str, None] = field(default_factory=dict)  # from outside it, in order
    outputs: set[str] = field(default_factory=set)  # of its nodes
    defines: set[str] = field(default_factory=set)  # those, and all in its nodes' subgraphs
    nbytes: int = 0


class Cut:
    """The names must be unique in the model. Only tensors pass between pieces.

    An If's branches are cut too, since a merged decoder is one If. `extra_bytes` is the memory that
    goes with a node besides its weights, by the name of its first output.
    """

    def __init__(
        self, skeleton: Skeleton, not_tensors: Collection[str], extra_bytes: Mapping[str, int]
    ) -> None:
        self._proto, self.weights = skeleton.proto, skeleton.weights
        self._skeleton, self._opens_ifs = skeleton, not not_tensors
        self._inputs = {value.name: value for value in self._proto.graph.input}
        self._stored: dict[str, onnx.TensorProto | onnx.SparseTensorProto | onnx.NodeProto] = {}
        steps = list(self._flatten(self._proto.graph, ()))
        self.constants = self._stored.keys() - self._inputs.keys()
        last_read = {name: i for i, (node, _) in enumerate(steps) for name in proto_reads(node)}
        self.pieces = [Piece(())]  # every sample passes the first, even if that is empty
        busy_until = -1
        for index, (node, guards) in enumerate(steps):
            reads = list(proto_reads(node))
            nbytes = sum(map(self._weight_bytes, reads))
            nbytes += sum(extra_bytes.get(name, 0) for name in _defines(node))
            piece = self.pieces[-1]
            is_full = piece.nbytes and nbytes and piece.nbytes + nbytes > PIECE_BYTES
            if piece.guards != guards or (is_full and index > busy_until):
                self.pieces.append(piece := Piece(guards))
            piece.nodes.append(node)
            piece.nbytes += nbytes
            piece.reads |= dict.fromkeys(name for name in reads if name not in piece.defines)
            piece.outputs.update(filter(None, node.output))
            piece.defines.update(_defines(node))
            held = (last_read.get(name, 0) for name in node.output if name in not_tensors)
            busy_until = max([busy_until, *held])
        self._crossing = {name for piece in self.pieces for name in piece.reads}
        self._crossing |= {name for piece in self.pieces for name, _ in piece.guards}
        self._crossing |= {value.name for value in self._proto.graph.output}

    def model_of(self, piece: Piece, also: Iterable[str]) -> onnx.ModelProto:
        """It gives all that other pieces read, and holds the constants among `also` too.

        What it takes from other pieces has no type yet.
        """
        model = onnx.ModelProto(
            ir_version=max(self._proto.ir_version, 4),
            opset_import=self._proto.opset_import,
            functions=self._proto.functions,
        )
        graph, included = model.graph, set(piece.defines)
        graph.name = "part"

        def include(name: str) -> None:
            if name in included:
                return
            included.add(name)
            stored = self._stored.get(name)
            if isinstance(stored, onnx.NodeProto):
                for source in proto_reads(stored):
                    include(source)
                graph.node.append(stored)
            elif isinstance(stored, onnx.TensorProto):
                graph.initializer.append(stored)
            elif stored is not None:
                graph.sparse_initializer.append(stored)
            if name in self._inputs and (stored is None or self._proto.ir_version > 3):
                graph.input.append(self._inputs[name])
            elif stored is None:
                graph.input.add(name=name)

        for name in (*piece.reads, *also):
            include(name)
        graph.node.extend(piece.nodes)
        for name in sorted(piece.outputs & self._crossing):
            graph.output.add(name=name)
        return model

    def _flatten(
        self, graph: onnx.GraphProto, guards: Guards
    ) -> Iterator[tuple[onnx.NodeProto, Guards]]:
        self._stored |= {tensor.name: tensor for tensor in graph.initializer}
        self._stored |= {tensor.values.name: tensor for tensor in graph.sparse_initializer}
        for node in graph.node:
            kind = "" if node.domain else node.op_type
            if kind in _REPEATABLE and all(map(self._is_constant, proto_reads(node))):
                self._stored[node.output[0]] = node
            elif kind == "If" and self._opens(node):
                for branch in node.attribute:
                    inner = (*guards, (node.input[0], branch.name == "then_branch"))
                    yield from self._flatten(branch.g, inner)
                    for result, name in zip(branch.g.output, node.output, strict=True):
                        if name:
                            yield helper.make_node("Identity", [result.name], [name]), inner
            else:
                yield node, guards

    def _opens(self, choice: onnx.NodeProto) -> bool:
        holds_layers = all(body.name != MASKED_BRANCH for body in proto_subgraphs(choice))
        return self._opens_ifs and holds_layers and choice.input[0] not in self._stored

    def _is_constant(self, name: str) -> bool:
        return name in self._stored and (name not in self._inputs or self._proto.ir_version <= 3)

    def _weight_bytes(self, name: str) -> int:
        stored = self._stored.get(name)
        tensors = [stored] if isinstance(stored, onnx.TensorProto) else []
        total = 0
        if isinstance(stored, onnx.NodeProto):
            tensors = [attribute.t for attribute in stored.attribute]
            total = sum(map(self._weight_bytes, proto_reads(stored)))
        apart = (t for t in tensors if t.data_location == onnx.TensorProto.EXTERNAL)
        return total + sum(self._skeleton.weight_of(tensor).nbytes for tensor in apart)


def proto_reads(node: onnx.NodeProto) -> Iterator[str]:
    """With what its subgraphs read from outside it."""
    yield from filter(None, node.input)
    for body in proto_subgraphs(node):
        own = set(defined_in(body))
        yield from (name for inner in body.node for name in proto_reads(inner) if name not in own)
        yield from (value.name for value in body.output if value.name not in own)


def _defines(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.output)
    yield from defined_inside(node)


def defined_in(graph: onnx.GraphProto) -> Iterator[str]:
    yield from (value.name for value in graph.input)
    yield from (tensor.name for tensor in graph.initializer)
    yield from (name for node in graph.node for name in node.output)


def defined_inside(node: onnx.NodeProto) -> Iterator[str]:
    for body in proto_subgraphs(node):
        yield from defined_in(body)
        yield from (name for inner in body.node for name in defined_inside(inner))
