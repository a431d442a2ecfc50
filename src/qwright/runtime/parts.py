"""Run a model a part at a time, so that only one part's weights are ever in memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from qwright.graph.cutting import Cut, Piece
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import graphs_under, proto_subgraphs, values_of
from qwright.kernels.formats import Array
from qwright.runtime.portable import Portable, Taken
from qwright.runtime.session import Feed
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind

__all__ = ["Nudge", "Part", "Taken", "cut_into_parts", "needed_after"]


class Nudge(NamedTuple):
    """A place where a run can add an array: to an input of a node, or to its first output."""

    node: str  # the name of that output
    slot: int | None
    dtype: ir.DataType
    shape: tuple[int, ...] | None = None  # of an input whose node needs to know it

    @property
    def name(self) -> str:
        return f"qwright:nudge:{self.slot}:{self.node}"


class Part:
    """A state holds what earlier parts gave on one sample. The first state is the sample itself.

    A run may be asked for the tensors in `watched`. It can add arrays at the `nudges`.
    """

    def __init__(
        self,
        piece: Piece,
        cut: Cut,
        watched: Collection[str],
        nudges: Iterable[Nudge],
        scratch: Path,
    ) -> None:
        self.defines, self.nbytes = piece.defines, piece.nbytes
        self._reads, self._guards, self._constants = piece.reads, piece.guards, cut.constants
        self.nudges = list(dict.fromkeys(x for x in nudges if x.node in piece.defines))
        watched = [name for name in watched if self.computes(name)]
        proto = cut.model_of(piece, watched)
        _add_nudges(proto.graph, self.nudges)
        proto.graph.input.extend(
            helper.make_tensor_value_info(x.name, x.dtype, None) for x in self.nudges
        )
        self._zeros = {nudge.name: np.zeros((), nudge.dtype.numpy()) for nudge in self.nudges}
        self._model = Portable(Skeleton(proto, cut.weights), scratch, watched)

    def computes(self, name: str) -> bool:
        return name in self.defines or name in self._constants

    def needs(self, later: Collection[str], taps: Collection[str]) -> set[str]:
        """What the state must hold before this part, to give `taps` here and `later` after it."""
        reads = self._reads if self._must_run(later, taps) else ()
        return {*later, *taps, *reads, *(condition for condition, _ in self._guards)}

    def runs_on(self, state: Feed) -> bool:
        """Return whether a sample takes the branch that the part lies in, if any."""
        return all(bool(np.all(state[name])) == wanted for name, wanted in self._guards)

    def run(
        self,
        state: Feed,
        later: Collection[str],
        taps: Collection[str],
        nudges: Mapping[Nudge, Array] | None = None,
    ) -> tuple[Feed, Taken]:
        """The next state, and the values of `taps`."""
        taken: Taken = {}
        if self.runs_on(state):
            taken = {name: [state[name]] for name in taps if name in state and state[name].size}
            if self._must_run(later, taps):
                given = (nudges or {}).items()
                added = {x.name: np.asarray(a, x.dtype.numpy(), order="C") for x, a in given}
                found, inner = self._model.run({**state, **self._zeros, **added})
                state, taken = {**state, **found}, taken | inner
        kept = {name: value for name, value in state.items() if name in later}
        return kept, {name: taken.get(name, []) for name in taps}

    def release(self) -> None:
        self._model.close()

    def _must_run(self, later: Collection[str], taps: Collection[str]) -> bool:
        return not self.defines.isdisjoint(later) or any(map(self.computes, taps))


def _add_nudges(graph: onnx.GraphProto, nudges: Sequence[Nudge]) -> None:
    by_node: dict[str, list[Nudge]] = {}
    for nudge in sorted(nudges, key=lambda nudge: nudge.slot is not None):
        by_node.setdefault(nudge.node, []).append(nudge)
    for index, node in reversed(list(enumerate(graph.node)) if nudges else []):
        for body in proto_subgraphs(node):
            _add_nudges(body, nudges)
        for nudge in by_node.get(next(filter(None, node.output), ""), ()):
            between, shape = f"{nudge.name}:between", f"{nudge.name}:shape"
            if nudge.slot is None:
                node.output[0] = between
                graph.node.insert(
                    index + 1, helper.make_node("Add", [between, nudge.name], [nudge.node])
                )
                continue
            added = [helper.make_node("Add", [node.input[nudge.slot], nudge.name], [between])]
            if nudge.shape is not None:
                graph.initializer.append(numpy_helper.from_array(np.array(nudge.shape), shape))
                added.append(helper.make_node("Reshape", [between, shape], [f"{between}:shaped"]))
            node.input[nudge.slot] = added[-1].output[0]
            for new in reversed(added):
                graph.node.insert(index, new)


def cut_into_parts(
    model: ir.Model,
    scratch: Path,
    watched: Collection[str],
    extra_bytes: Mapping[str, int],
    nudges: Collection[Nudge] = (),
    skeleton: Skeleton | None = None,
) -> list[Part]:
    """Cut the model, or a `skeleton` with its names, which must be unique."""
    shapes = Shapes(model)
    values = (value for graph in graphs_under(model.graph) for value in values_of(graph))
    others = {str(value.name) for value in values if shapes[value].kind is not Kind.TENSOR}
    cut = Cut(skeleton or Skeleton.of(model), others, extra_bytes)
    return [Part(piece, cut, list(dict.fromkeys(watched)), nudges, scratch) for piece in cut.pieces]


def needed_after(
    parts: Sequence[Part], taps: Mapping[Part, Iterable[str]], at_the_end: Iterable[str] = ()
) -> dict[Part, set[str]]:
    """What to carry out of each part, for the parts after it to give their taps."""
    needed, after = set(at_the_end), {}
    for part in reversed(parts):
        after[part] = needed
        needed = part.needs(needed, list(taps.get(part, ())))
    return after
