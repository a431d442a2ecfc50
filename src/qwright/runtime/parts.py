"""Run a model a part at a time, so that only one part's weights are ever in memory."""

import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from qwright.graph.cutting import Cut, Piece
from qwright.graph.skeleton import Skeleton
from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.taps import Taps

Taken = dict[str, list[Array]]  # each value that each tensor took, if it had any elements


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
        self._piece, self._cut, self._scratch = piece, cut, scratch
        self.defines = piece.defines
        self._watched = [name for name in watched if self.computes(name)]
        self.nudged = {name: dtype for name, dtype in nudged.items() if name in piece.outputs}
        self._loaded: tuple[Taps, list[str], Path] | None = None

    def computes(self, name: str) -> bool:
        return name in self.defines or name in self._cut.constants

    def needs(self, later: Collection[str], taps: Collection[str]) -> set[str]:
        """What the state must hold before this part, to give `taps` here and `later` after it."""
        reads = self._piece.reads if self._must_run(later, taps) else ()
        return {*later, *taps, *reads, *(condition for condition, _ in self._piece.guards)}

    def run(
        self,
        state: Feed,
        later: Collection[str],
        taps: Collection[str],
        nudges: Mapping[str, Array] | None = None,
    ) -> tuple[Feed, Taken]:
        """The next state, and the values of `taps`."""
        taken: Taken = {}
        if all(bool(np.all(state[name])) == wanted for name, wanted in self._piece.guards):
            taken = {name: [state[name]] for name in taps if name in state and state[name].size}
            if self._must_run(later, taps):
                session, inputs, _ = self._loaded = self._loaded or self._load(state)
                feed = {name: state[name] for name in inputs if name in state}
                for name, dtype in self.nudged.items():
                    feed[_nudge(name)] = np.asarray((nudges or {}).get(name, 0), dtype.numpy())
                found, inner = session.run(feed)
                state, taken = {**state, **found}, taken | inner
        kept = {name: value for name, value in state.items() if name in later}
        return kept, {name: taken.get(name, []) for name in taps}

    def release(self) -> None:
        if self._loaded is not None:
            folder, self._loaded = self._loaded[2], None
            shutil.rmtree(folder)

    def _must_run(self, later: Collection[str], taps: Collection[str]) -> bool:
        return not self.defines.isdisjoint(later) or any(map(self.computes, taps))

    def _load(self, state: Feed) -> tuple[Taps, list[str], Path]:
        proto = self._cut.model_of(self._piece, self._watched, lambda n: _type_of(state[n]))
        graph, inputs = proto.graph, [value.name for value in proto.graph.input]
        for index, node in reversed(list(enumerate(graph.node))):
            if node.output and (name := node.output[0]) in self.nudged:
                node.output[0] = f"{_nudge(name)}:before"
                add = helper.make_node("Add", [node.output[0], _nudge(name)], [name])
                graph.node.insert(index + 1, add)
                graph.input.append(
                    helper.make_tensor_value_info(_nudge(name), self.nudged[name], None)
                )
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        return Taps(Skeleton(proto, self._cut.weights), self._watched, folder), inputs, folder


def _nudge(name: str) -> str:
    return f"qwright:nudge:{name}"


def _type_of(array: Any) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), None)


def needed_after(parts: Sequence[Part], taps: Mapping[Part, Iterable[str]]) -> dict[Part, set[str]]:
    """What to carry out of each part, for the parts after it to give their taps."""
    needed: set[str] = set()
    after = {}
    for part in reversed(parts):
        after[part] = needed
        needed = part.needs(needed, list(taps.get(part, ())))
    return after
