"""A streaming model in a Loop, so that one run of it is one whole recording."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.runtime.streaming import Stream

_INNER = "qwright:"


def unrolled(model: Skeleton, stream: Stream) -> Skeleton:
    """Return a model that runs this one through a recording, in a Loop.

    Its outputs are those that are no state, or else the states, as [batch, time, ...].
    """
    proto = model.copy_of_proto()
    step = proto.graph
    stored = {tensor.name for tensor in step.initializer}
    inputs = {value.name: value for value in step.input if value.name not in stored}
    outputs = {value.name: value for value in step.output}
    chunks = [value for name, value in inputs.items() if name not in stream.states]
    shown = [x for name, x in outputs.items() if name not in stream.states.values()]
    shown = shown or list(outputs.values())
    outer = _Outer()
    count = outer.op("Gather", outer.op("Shape", chunks[0].name), outer.constant(np.int64(0)))
    carried = [
        outer.constant(x.astype(helper.tensor_dtype_to_np_dtype(_type_of(inputs[name]))))
        for name, x in stream.initial.items()
    ]
    body = _body(step, chunks, {x: inputs[x] for x in stream.states}, stream.states, shown)
    results = [f"{_INNER}result{index}" for index in range(len(carried) + len(shown))]
    go = outer.constant(np.True_)
    outer.nodes.append(helper.make_node("Loop", [count, go, *carried], results, body=body))
    for value, stacked in zip(shown, results[len(carried) :], strict=True):
        outer.along_time(stacked, value)
    declared = [_info(x.name, x, [f"{_INNER}steps", *_dims(x)]) for x in chunks]
    proto.graph.CopyFrom(
        helper.make_graph(outer.nodes, "recording", declared, outer.outputs, outer.constants)
    )
    proto.ir_version = max(proto.ir_version, 4)
    return Skeleton(proto, model.weights)


def _body(
    step: onnx.GraphProto,
    chunks: Sequence[onnx.ValueInfoProto],
    states: Mapping[str, onnx.ValueInfoProto],
    feeding: Mapping[str, str],
    shown: Iterable[onnx.ValueInfoProto],
) -> onnx.GraphProto:
    """Return the step as a Loop's body. The outer graph has the names of its inputs and outputs."""
    body = onnx.GraphProto(name="step", node=step.node, initializer=step.initializer)
    body.sparse_initializer.extend(step.sparse_initializer)
    inner = {x.name: f"{_INNER}step:{x.name}" for x in (*chunks, *step.output)}
    _rename(body, inner)
    index, go = f"{_INNER}index", f"{_INNER}go"
    for chunk in chunks:
        body.node.insert(0, helper.make_node("Gather", [chunk.name, index], [inner[chunk.name]]))
    body.input.append(helper.make_tensor_value_info(index, TensorProto.INT64, []))
    body.input.append(helper.make_tensor_value_info(go, TensorProto.BOOL, []))
    body.input.extend(_info(inner.get(name, name), x, _dims(x)) for name, x in states.items())
    given = [(inner[feeding[name]], x) for name, x in states.items()]
    for place, (source, like) in enumerate(
        [(go, body.input[1]), *given, *((inner[x.name], x) for x in shown)]
    ):
        body.node.append(helper.make_node("Identity", [source], [f"{_INNER}given{place}"]))
        body.output.append(_info(f"{_INNER}given{place}", like, None if place else []))
    return body


def _rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename(attribute.g, names)
    for value in (*graph.input, *graph.output, *graph.initializer):
        value.name = names.get(value.name, value.name)  # type: ignore[attr-defined]


class _Outer:
    """The nodes around the Loop."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def constant(self, array: Array | np.generic) -> str:
        name = f"{_INNER}constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def op(self, op_type: str, *inputs: str, perm: Sequence[int] | None = None) -> str:
        name = f"{_INNER}value{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, inputs, [name], perm=perm))
        return name

    def along_time(self, stacked: str, like: onnx.ValueInfoProto) -> None:
        """Give the steps' outputs as a task reads them. Frames of a chunk follow one another."""
        dims = _dims(like)
        if len(dims) > 1:
            stacked = self.op("Transpose", stacked, perm=[1, 0, *range(2, len(dims) + 1)])
        if len(dims) == 3 and isinstance(dims[2], int):
            stacked = self.op("Reshape", stacked, self.constant(np.array([0, -1, dims[2]])))
            dims = [dims[0], None, dims[2]]
        elif len(dims) > 1:
            dims = [dims[0], None, *dims[1:]]
        else:
            stacked = self.op("Reshape", stacked, self.constant(np.array([1, -1, 1])))
            dims = [1, None, 1]
        self.nodes.append(helper.make_node("Identity", [stacked], [like.name]))
        self.outputs.append(_info(like.name, like, dims))


def _type_of(value: onnx.ValueInfoProto) -> int:
    return value.type.tensor_type.elem_type


def _dims(value: onnx.ValueInfoProto) -> list[int | str | None]:
    dims = value.type.tensor_type.shape.dim
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in dims]


def _info(
    name: str, like: onnx.ValueInfoProto, dims: Sequence[int | str | None] | None
) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _type_of(like), dims)
