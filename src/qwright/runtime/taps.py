"""Run a model and see its inner tensors, those inside If and Loop bodies too."""

import itertools
import tempfile
from collections.abc import Collection
from pathlib import Path

import onnx
from onnx import helper

from qwright.graph.cutting import defined_in, defined_inside
from qwright.graph.save import Draft
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import proto_subgraphs
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed, Session

TAPPED_BODIES = ("If", "Loop")  # whose outputs can be sequences, from opset 13 on
_FLOAT = onnx.TensorProto.FLOAT


def scratch_session(skeleton: Skeleton, scratch: Path) -> Session:
    path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
    return Session(Draft(skeleton, path, external=True).written(), optimized=True, spins=False)


class Taps:
    """The names must be unique in the model."""

    def __init__(self, skeleton: Skeleton, names: Collection[str], scratch: Path) -> None:
        proto = skeleton.copy_of_proto()
        graph, self._names = proto.graph, names
        self._fresh = (f"qwright:tap{index}" for index in itertools.count())
        # A tensor in a body may be computed any number of times, so each gets a sequence.
        inner = {name for node in graph.node for name in defined_inside(node)}
        empty = {name: next(self._fresh) for name in names if name in inner}
        for sequence in empty.values():
            graph.node.insert(0, helper.make_node("SequenceEmpty", [], [sequence]))
        self._sequences = self._thread(graph, empty)
        given = {value.name for value in (*graph.input, *graph.output)}
        for name in dict.fromkeys(self._sequences.get(name, name) for name in names):
            if name not in given:
                graph.output.add(name=name)
        self._session = scratch_session(Skeleton(proto, skeleton.weights), scratch)

    def run(self, feed: Feed) -> tuple[Feed, dict[str, list[Array]]]:
        """The outputs, and each value that each tapped tensor took, if it had any elements."""
        found = {**self._session.run(feed), **feed}
        taken = {
            n: found[self._sequences[n]] if n in self._sequences else [found.get(n)]
            for n in self._names
        }
        return found, {
            name: [a for a in arrays if a is not None and a.size] for name, arrays in taken.items()
        }

    def _thread(self, graph: onnx.GraphProto, sequences: dict[str, str]) -> dict[str, str]:
        """Pass each sequence through the node that holds its tensor. Returns their last names."""
        sequences = dict(sequences)
        for node in graph.node:
            inside = set(defined_inside(node))
            passing = {name: sequence for name, sequence in sequences.items() if name in inside}
            if not passing:
                continue
            place = len(node.output)
            if node.op_type == "Loop":
                place = len(node.input) - 2  # after the values that it carries already
                node.input.extend(passing.values())
            for body in proto_subgraphs(node):
                given = passing if node.op_type == "If" else {n: next(self._fresh) for n in passing}
                if node.op_type == "Loop":
                    body.input.extend(map(_sequence_info, given.values()))
                for index, result in enumerate(self._append(body, self._thread(body, given))):
                    body.output.insert(
                        place + index + (node.op_type == "Loop"), _sequence_info(result)
                    )
            for index, name in enumerate(passing):
                sequences[name] = next(self._fresh)
                node.output.insert(place + index, sequences[name])
        return sequences

    def _append(self, body: onnx.GraphProto, sequences: dict[str, str]) -> list[str]:
        """A body that lacks the tensor appends an empty one: it must still give a sequence."""
        own, results = set(defined_in(body)), []
        for name, sequence in sequences.items():
            item, result = next(self._fresh), next(self._fresh)
            if name in own:
                body.node.append(helper.make_node("Cast", [name], [item], to=_FLOAT))
            else:
                nothing = helper.make_tensor("", _FLOAT, [0], [])
                body.node.append(helper.make_node("Constant", [], [item], value=nothing))
            body.node.append(helper.make_node("SequenceInsert", [sequence, item], [result]))
            results.append(result)
        return results


def _sequence_info(name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_sequence_value_info(name, _FLOAT, None)
