"""One of the two models, run a part at a time, with what its tensors held on each sample."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.cutting import PIECE_BYTES, Cut, Piece
from qwright.graph.names import Names
from qwright.graph.skeleton import Skeleton
from qwright.graph.walk import graphs_under, values_of
from qwright.kernels.formats import FLOAT32, Array
from qwright.runtime.emulation import HALVES, element_types, rounding_twin
from qwright.runtime.parts import Part, needed_after
from qwright.runtime.session import Feed, RunError
from qwright.runtime.signature import Signature
from qwright.shapes import Shapes
from qwright.shapes.facts import Kind
from qwright.verification.layers.points import REAL, Point, constant_values, points_of
from qwright.verification.layers.spill import Spill

_POINTS_IN_A_PART = 64  # all of which are in memory at once


class Side:
    def __init__(self, skeleton: Skeleton, signature: Signature, scratch: Path) -> None:
        self._signature = signature
        model = skeleton.inlined_model()
        shapes = Shapes(model)
        if any(dtype in HALVES for dtype in element_types(model, shapes).values()):
            model = _with_wide_outputs(rounding_twin(skeleton).model())
            shapes = Shapes(model)
        Names(model)
        values = [value for graph in graphs_under(model.graph) for value in values_of(graph)]
        others = {v for v in values if shapes[v].kind is not Kind.TENSOR}
        types = {v: t for v, t in element_types(model, shapes).items() if v not in others}
        points = list(points_of(model, types))
        room = {point.head: PIECE_BYTES // _POINTS_IN_A_PART for point in points}
        self.model, self.scratch, self.constants = model, scratch, constant_values(model)
        self.cut = Cut(Skeleton.of(model), {str(value.name) for value in others}, room)
        outside_loops = {name for piece in self.cut.pieces for name in piece.outputs}
        self.points = [point for point in points if point.tail in outside_loops]
        self.feeds: list[Feed] = []
        self.tensors: list[Spill] = []  # for each of the feeds
        self._conditions = {name for piece in self.cut.pieces for name, _ in piece.guards}

    def record(self, feeds: Sequence[Feed], names: Collection[str]) -> None:
        """Run more samples, and keep these tensors."""
        feeds = [self._fitted(feed) for feed in feeds]
        tensors = [Spill(self.scratch) for _ in feeds]
        wanted = {*names, *self._conditions}
        taps = [piece.outputs & wanted for piece in self.cut.pieces]
        parts = [
            Part(piece, self.cut, sorted(own), {}, self.scratch)
            for piece, own in zip(self.cut.pieces, taps, strict=True)
        ]
        carried = needed_after(parts, dict(zip(parts, taps, strict=True)))
        for part, own in zip(parts, taps, strict=True):
            needed = part.needs(carried[part], own)
            for feed, kept in zip(feeds, tensors, strict=True):
                state = {**feed, **{name: kept[name] for name in needed if name in kept}}
                for name, value in part.run(state, carried[part] | own, ())[0].items():
                    if name not in state:
                        kept[name] = value
            part.release()
        self.feeds += feeds
        self.tensors += tensors

    def pieces_run(self, sample: int) -> list[Piece]:
        """Without the branches that this sample did not take."""
        known = (self.feeds[sample], self.tensors[sample])
        held = {n: bool(np.all(k[n])) for n in self._conditions for k in known if n in k}
        return [p for p in self.cut.pieces if all(held.get(n) == x for n, x in p.guards)]

    def real(self, point: Point, sample: int) -> Array | None:
        """As real numbers, also where the model has only codes."""
        array: Array | None = self.tensors[sample].get(point.tail)
        if array is None or point.dtype in REAL or point.grid is None:
            return array
        return point.grid.dequantize(array, FLOAT32)

    def kept(self, array: Array, sample: int) -> Array | None:
        """Return where a tensor holds no padding, or None if it holds none."""
        kept = self._signature.kept_inside(array.shape[:-1], self.feeds[sample])
        return None if kept is None else kept.reshape(*array.shape[:-1], 1)

    def _fitted(self, feed: Feed) -> Feed:
        """In the types that this model takes, such as float16 in place of float32."""
        fitted = {}
        for value in self.model.graph.inputs:
            if (name := str(value.name)) not in feed:
                continue
            given = fitted[name] = feed[name]
            if (
                isinstance(given, np.ndarray)
                and value.dtype is not None
                and given.dtype.kind != "O"
            ):
                if given.dtype.kind == "f" and value.dtype.is_integer():
                    raise RunError(ValueError(f"'{name}' takes codes in only one of the models"))
                if given.dtype.kind not in "US":
                    fitted[name] = given.astype(value.dtype.numpy(), copy=False)
        return fitted


def _with_wide_outputs(twin: ir.Model) -> ir.Model:
    """A rounding twin widens each 16-bit output for its other readers. That takes its place."""
    for index, output in enumerate(twin.graph.outputs):
        casts = (node.outputs[0] for node in output.consumers() if node.op_type == "Cast")
        if output.dtype in HALVES and (wide := next(casts, None)) is not None:
            twin.graph.outputs[index], wide.dtype = wide, ir.DataType.FLOAT
            wide.name, output.name = output.name, wide.name
    return twin
