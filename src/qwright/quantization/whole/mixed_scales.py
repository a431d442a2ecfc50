"""Find the nodes that join parts of different scales, which no one range can serve.

A detector ends by joining boxes in pixels to scores under 1. Left in float, that Concat reads each
part with a scale of its own.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import is_weight
from qwright.graph.operators import MOVES_DATA, operator
from qwright.graph.skeleton import Skeleton
from qwright.quantization.samples import Samples
from qwright.runtime.taps import Taps
from qwright.verification.output_parts import OutputParts

MIXED_SCALES = "the parts of its tensor differ too much in size to share a scale"
_CARRIERS = MOVES_DATA | {"Concat", "Add", "Sub", "Mul", "Div", "Where"}
_SAMPLES = 4
_DEPTH = 8  # nodes before an output


def nodes_with_mixed_scales(model: ir.Model, samples: Samples, scratch: Path) -> set[ir.Node]:
    """Return the last nodes before an output that has parts, back to where those parts meet."""
    parts = samples.judge.parts
    ends = [v for v in model.graph.outputs if v.name in parts and parts[str(v.name)].is_mixed]
    candidates, front = dict.fromkeys(ends), ends
    for _ in range(_DEPTH):
        nodes = filter(_is_carrier, map(ir.Value.producer, front))
        front = [v for node in nodes if node for v in node.inputs if v and not is_weight(v)]
        candidates |= dict.fromkeys(front)
    names = {str(v.name): v for v in candidates if _is_carrier(v.producer())}
    if not names:
        return set()
    taps = Taps(Skeleton.of(model), names, scratch)
    runs = [taps.run(feed)[1] for feed in samples.spread(_SAMPLES).feeds]
    mixed = set(ends)
    for name, value in names.items():
        arrays = [array for run in runs for array in run[name] if array.dtype == np.float32]
        if OutputParts.of(arrays).is_mixed:
            mixed.add(value)
    found: set[ir.Node] = set()
    while ends:
        if (node := ends.pop().producer()) and _is_carrier(node) and node not in found:
            found.add(node)
            ends += (value for value in node.inputs if value in mixed)
    return found


def _is_carrier(node: ir.Node | None) -> bool:
    return operator(node) in _CARRIERS
