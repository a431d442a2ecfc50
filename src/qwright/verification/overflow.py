"""Find the float32 tensors that a target which computes them in float16 cannot hold."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from onnx import helper

from qwright.graph.operators import DQ, Q, operator
from qwright.graph.skeleton import Skeleton
from qwright.graph.units import NodeUnit
from qwright.graph.walk import label
from qwright.runtime.session import Feed
from qwright.runtime.taps import scratch_session
from qwright.shapes import Shapes

_MASK = 1e30  # a constant that stands for infinity, as float16's own would


@dataclass(frozen=True)
class Overflow:
    node: str
    peak: float


def overflows(
    skeleton: Skeleton,
    largest: float,
    on_cpu: Collection[str],
    feeds: Iterable[Feed],
    scratch: Path,
) -> list[Overflow]:
    """In the graph's order. Negative values do not count: the huge ones are attention masks."""
    model = skeleton.model()
    shapes = Shapes(model)
    watched = {
        f"qwright:peak{index}": node
        for index, node in enumerate(model.graph)
        if label(node) not in on_cpu
        and node.outputs[0].name
        and shapes[node.outputs[0]].dtype == ir.DataType.FLOAT
        and shapes[node.outputs[0]].static_shape() is not None
        and _computes_in_float(node)
    }
    if not watched:
        return []
    proto = skeleton.copy_of_proto()
    for name, node in watched.items():  # only a number leaves the runtime, whatever the tensor
        source = str(node.outputs[0].name)
        proto.graph.node.append(helper.make_node("ReduceMax", [source], [name], keepdims=0))
        proto.graph.output.add(name=name)
    session = scratch_session(Skeleton(proto, skeleton.weights), scratch)
    peaks = dict.fromkeys(watched, 0.0)
    for found in map(session.run, feeds):
        peaks = {name: max(peak, float(found[name])) for name, peak in peaks.items()}
    return [Overflow(label(watched[n]), x) for n, x in peaks.items() if largest < x < _MASK]


def _computes_in_float(node: ir.Node) -> bool:
    unit = NodeUnit.around(node)
    if operator(node) in (Q, DQ, "Constant") or (unit.output is not None and any(unit.inputs)):
        return False
    before = node.inputs[0].producer() if node.inputs and node.inputs[0] else None
    return operator(node) not in ("Relu", "Clip") or before is None or _computes_in_float(before)
