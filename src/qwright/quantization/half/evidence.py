"""What samples show: tensors out of range, and operators that would magnify their rounding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MOVES_DATA, operator
from qwright.kernels.formats import Array
from qwright.quantization.half.limits import Limits
from qwright.quantization.half.wiring import Wiring
from qwright.quantization.masks import Masks
from qwright.quantization.observe import parts_of
from qwright.quantization.sites import observable_nodes
from qwright.report import progress
from qwright.runtime.parts import needed_after
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed

_HEADROOM = 4  # over the largest value seen
_MAGNIFIED = 32  # times the usual rounding error: 30 dB
_ABSOLUTE = ("Sin", "Cos", "Tan", "Exp", "Softmax")  # an error passes through whatever the size
_LINEAR = MOVES_DATA | {"Add", "Sub", "Mul", "Div", "Concat", "Resize", "CumSum"}

OVERFLOW = "on the samples, its values come close to the largest {half}"
UNDERFLOW = "on the samples, its values are too small for {half}"
MAGNIFIED = "on the samples, the rounding of its values in {half} would be magnified later"


@dataclass
class Seen:
    peak: float = 0
    energy: float = 0
    count: int = 0

    def add(self, array: Array) -> None:
        flat = array.ravel()
        if not np.isfinite(peak := max(flat.max(), -flat.min())):
            flat = flat[np.isfinite(flat)]
            peak = np.abs(flat).max(initial=0)
        self.peak, self.count = max(self.peak, float(peak)), self.count + flat.size
        if peak:  # scaled, since a mask's square would overflow
            self.energy += float(np.einsum("i,i", flat / peak, flat / peak)) * float(peak) ** 2

    @property
    def size(self) -> float:
        return float(np.sqrt(self.energy / max(1, self.count)))


def observe_sizes(
    model: ir.Model, wiring: Wiring, feeds: Sequence[Feed], scratch: Path
) -> dict[ir.Value, Seen]:
    written = (value for node in observable_nodes(model.graph) for value in node.outputs)
    values = {
        str(value.name): value
        for value in (*model.graph.inputs, *written)
        if value in wiring.writer and wiring.is_tensor(value)
    }
    parts = parts_of(model, [], scratch, list(values))
    taps = {part: [name for name in values if name in part.defines] for part in parts}
    later, seen, states = needed_after(parts, taps), dict[ir.Value, Seen](), feeds

    def note(state: Feed, found: Mapping[str, Sequence[Array]]) -> Feed:
        for name, arrays in found.items():
            for array in arrays:
                seen.setdefault(values[name], Seen()).add(array)
        return state

    for feed in feeds:
        note(feed, {name: [a] for name, a in feed.items() if name in values and a.size})
    for index, part in enumerate(parts):
        progress(f"Observing part {index + 1:,} of {len(parts):,}")
        states = Spool(note(*part.run(state, later[part], taps[part])) for state in states)
        part.release()
    return seen


def observed_hazards(
    seen: Mapping[ir.Value, Seen], masks: Masks, limits: Limits
) -> dict[ir.Value, str]:
    found: dict[ir.Value, str] = {}
    sizes = {value: one.size for value, one in seen.items() if value not in masks.values}

    def protect(values: Sequence[ir.Value | None], larger_than: float) -> None:
        """And the earlier tensors that are as large, since their rounding does the same harm."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is not None and value not in found and sizes.get(value, 0) > larger_than:
                found[value] = MAGNIFIED
                if (node := value.producer()) is not None and operator(node) in _LINEAR:
                    pending += node.inputs

    for value, size in sizes.items():
        node = value.producer()
        if seen[value].peak * _HEADROOM > limits.largest:
            found[value] = OVERFLOW
        elif 0 < seen[value].peak < limits.smallest * _HEADROOM:
            found[value] = UNDERFLOW
        if node is not None and operator(node) in _ABSOLUTE:
            protect(node.inputs, _MAGNIFIED)
        elif node is not None and operator(node) in ("Add", "Sub") and size:  # they may cancel
            protect(node.inputs, _MAGNIFIED * size)
    return found
