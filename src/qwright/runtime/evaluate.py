"""Compute one node whose inputs are constant, exactly as a run of the model would."""

from collections.abc import Callable, Sequence

import onnx
import onnx_ir as ir

from qwright.graph.constants import constant_tensor
from qwright.kernels.formats import Array
from qwright.runtime.session import Session


def evaluator(
    node: ir.Node, outputs: Sequence[ir.Value], model: ir.Model
) -> Callable[[], list[Array]]:
    """The function that this returns still works after the node has left its graph."""
    tensors = {str(v.name): tensor for v in node.inputs if v and (tensor := constant_tensor(v))}
    names = [str(value.name) for value in outputs]
    helper = onnx.helper
    graph = helper.make_graph(
        [ir.serde.serialize_node(node)],
        "constant",
        [
            helper.make_tensor_value_info(name, t.dtype, t.shape.numpy())
            for name, t in tensors.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in names],
    )
    opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
    alone = helper.make_model(graph, ir_version=model.ir_version, opset_imports=opsets)

    def evaluate() -> list[Array]:
        session = Session(alone.SerializeToString(), optimized=False, threads=1)
        results = session.run({name: tensor.numpy() for name, tensor in tensors.items()})
        return [results[name] for name in names]

    return evaluate
