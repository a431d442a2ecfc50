"""Run a model a part at a time, so that only one part's weights are ever in memory."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qwright.graph.cutting import Cut, Piece
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.runtime.portable import Portable, Taken
from qwright.runtime.session import Feed

__all__ = ["Part", "Taken", "needed_after"]


class Part:
    """A state holds what earlier parts gave on one sample. The first state is the sample itself.

    A run may be asked for the tensors in `watched`. It can add an array to those in `nudged`.
    """

    def __init__(
        self,
        piece: Piece,
        cut: Cut,
        watched: Collection[str],
        nudged: Mapping[str, ir.DataType],
        scratch: Path,
    ) -> None:
        self.defines, self.nbytes = piece.defines, piece.nbytes
        self._reads, self._guards, self._constants = piece.reads, piece.guards, cut.constants
        self.nudged = {name: dtype for name, dtype in nudged.items() if name in piece.outputs}
        watched = [name for name in watched if self.computes(name)]
        proto = cut.model_of(piece, watched)
        _add_nudges(proto.graph, self.nudged)
        self._model = Portable(Skeleton(proto, cut.weights), scratch, watched)

    def computes(self, name: str) -> bool:
        return name in self.defines or name in self._constants

    def needs(self, later: Collection[str], taps: Collection[str]) -> set[str]:
        """What the state must hold before this part, to give `taps` here and `later` after it."""
        reads = self._reads if self._must_run(later, taps) else ()
        return {*later, *taps, *reads, *(condition for condition, _ in self._guards)}

    def run(
        self,
        state: Feed,
        later: Collection[str],
        taps: Collection[str],
        nudges: Mapping[str, Array] | None = None,
    ) -> tuple[Feed, Taken]:
        """The next state, and the values of `taps`."""
        taken: Taken = {}
        if all(bool(np.all(state[name])) == wanted for name, wanted in self._guards):
            taken = {name: [state[name]] for name in taps if name in state and state[name].size}
            if self._must_run(later, taps):
                added = {
                    _nudge(name): np.asarray((nudges or {}).get(name, 0), dtype.numpy())
                    for name, dtype in self.nudged.items()
                }
                found, inner = self._model.run({**state, **added})
                state, taken = {**state, **found}, taken | inner
        kept = {name: value for name, value in state.items() if name in later}
        return kept, {name: taken.get(name, []) for name in taps}

    def release(self) -> None:
        self._model.close()

    def _must_run(self, later: Collection[str], taps: Collection[str]) -> bool:
        return not self.defines.isdisjoint(later) or any(map(self.computes, taps))


def _add_nudges(graph: onnx.GraphProto, nudged: Mapping[str, ir.DataType]) -> None:
    for index, node in reversed(list(enumerate(graph.node))):
        if node.output and (name := node.output[0]) in nudged:
            node.output[0] = f"{_nudge(name)}:before"
            add = helper.make_node("Add", [node.output[0], _nudge(name)], [name])
            graph.node.insert(index + 1, add)
            graph.input.append(helper.make_tensor_value_info(_nudge(name), nudged[name], None))


def _nudge(name: str) -> str:
    return f"qwright:nudge:{name}"


def needed_after(parts: Sequence[Part], taps: Mapping[Part, Iterable[str]]) -> dict[Part, set[str]]:
    """What to carry out of each part, for the parts after it to give their taps."""
    needed: set[str] = set()
    after = {}
    for part in reversed(parts):
        after[part] = needed
        needed = part.needs(needed, list(taps.get(part, ())))
    return after
