"""Pairs of tensors that mean the same, and the original's layers run on the result's tensors."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from qwright.graph.cutting import Piece, proto_reads
from qwright.kernels.formats import Array
from qwright.runtime.parts import Part
from qwright.runtime.session import RunError
from qwright.verification.layers.points import REAL, Point
from qwright.verification.layers.side import Side


@dataclass(frozen=True, eq=False)
class Twin:
    original: Point
    result: Point
    is_named: bool = False  # and not merely alike in its values
    gain: Array | None = None  # by which the result scales each channel, and its readers undo it


Twins = Mapping[str, Twin]  # by the original's tensor


class Pair:
    """Both sides must have run one sample, and all is seen along the branches that it took."""

    def __init__(self, original: Side, result: Side) -> None:
        self.original, self.result = original, result
        pieces = original.pieces_run(0)
        self._nodes = [node for piece in pieces for node in piece.nodes]
        self._reads = [list(dict.fromkeys(proto_reads(node))) for node in self._nodes]
        self._writer = {name: i for i, node in enumerate(self._nodes) for name in node.output}
        self.points = {p.tail: p for p in original.points if p.dtype in REAL}
        self.points = {n: self.points[n] for n in self._writer if n in self.points}
        self._batches = [[n for n in self.points if n in piece.outputs] for piece in pieces]

    def value(self, twin: Twin, sample: int) -> Array | None:
        """The result's tensor, in the original's terms."""
        array = self.result.real(twin.result, sample)
        if array is not None and twin.gain is not None:
            array = array / twin.gain
        return None if array is None else np.asarray(array, twin.original.dtype.numpy())

    def local_values(
        self, twins: Twins, names: Collection[str], samples: Collection[int]
    ) -> Iterator[tuple[int, str, Array]]:
        """What the original's nodes make of the twins before each of these points."""
        for batch in self._batches:
            if wanted := [name for name in batch if name in names]:
                for sample, found in self.excerpt(twins, wanted, samples):
                    while found:
                        yield sample, *found.popitem()

    def excerpt(
        self, twins: Twins, names: Collection[str], samples: Collection[int]
    ) -> Iterator[tuple[int, dict[str, Array]]]:
        """The same for a few tensors, all at once. A sample on which it fails is left out."""
        piece = self._piece(twins, names)
        taps = {_local(name) if name in twins else name: name for name in names}
        part = Part(piece, self.original.cut, taps, {}, self.original.scratch)
        try:
            for sample in samples:
                given = {n: self.value(twins[n], sample) for n in piece.reads if n in twins}
                if any(array is None for array in given.values()):
                    continue
                found = {}
                with contextlib.suppress(RunError):  # sizes that hang on values may not agree
                    state, _ = part.run({**self.original.feeds[sample], **given}, taps, ())
                    found = {taps[tap]: array for tap, array in state.items()}
                yield sample, found
        finally:
            part.release()

    def _piece(self, twins: Twins, names: Collection[str]) -> Piece:
        chosen, pending = set[int](), [self._writer[name] for name in names]
        while pending:
            if (index := pending.pop()) not in chosen:
                chosen.add(index)
                inner = (name for name in self._reads[index] if name not in twins)
                pending += (self._writer[name] for name in inner if name in self._writer)
        piece = Piece(())
        for index in sorted(chosen):
            node = onnx.NodeProto()
            node.CopyFrom(self._nodes[index])
            node.output[:] = [_local(name) if name in twins else name for name in node.output]
            piece.nodes.append(node)
            piece.reads |= dict.fromkeys(n for n in self._reads[index] if n not in piece.defines)
            piece.defines.update(node.output)
        return piece


def _local(name: str) -> str:
    return f"qwright:local:{name}"
