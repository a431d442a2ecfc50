"""Bounds on a run that nobody asked for: the original's on generated inputs, and the result's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from qwright.graph.walk import all_graphs
from qwright.report import byte_size
from qwright.runtime.interruption import interruptibly
from qwright.runtime.session import Feed, RunError
from qwright.shapes import Shapes

Run: TypeAlias = Callable[[Feed], dict[str, Any]]

SECONDS, SECONDS_PER_GB = 20.0, 60.0  # of weights
LARGEST_TENSOR = 1 << 30  # bytes
_WIDENING = 16  # a weight of 2 bits may be computed with as float32
_SLOWDOWN = 100  # float16 that is emulated, or a first run that packs the weights


class Limits:
    """For one run on generated inputs. Both grow with the model's weights."""

    def __init__(self, model: ir.Model, shapes: Shapes) -> None:
        tensors = (v.const_value for g in all_graphs(model) for v in g.initializers.values())
        weights = [x.nbytes for x in tensors if x is not None and x.dtype != ir.DataType.STRING]
        self.seconds = SECONDS + SECONDS_PER_GB * sum(weights) / 1e9
        self._largest = max(LARGEST_TENSOR, _WIDENING * max(weights, default=0))
        self._shapes = shapes

    def excess(self, sizes: Mapping[str, Sequence[int]]) -> str | None:
        """Say which tensor would be too big with inputs of these shapes, if one would."""
        name, nbytes = self._shapes.largest_tensor(sizes)
        if nbytes <= self._largest:
            return None
        limit = byte_size(self._largest)
        return f"'{name}' would take {byte_size(nbytes)}, past the limit of {limit}"

    def run(self, run: Run, feed: Feed) -> dict[str, Any]:
        """Raises `RunError` for a tensor that is too big, and `TimeoutError` for a slow run."""
        sizes = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
        if excess := self.excess(sizes):
            raise RunError(excess)
        return interruptibly(lambda: run(feed), self.seconds)


def seconds_for_result(original: float) -> float:
    """Return how long a result may run on a sample. A loop's end may hang on a rounded value."""
    return 3 * SECONDS + _SLOWDOWN * original
