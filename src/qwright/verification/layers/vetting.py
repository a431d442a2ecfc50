"""Tell a twin that is wrong from one that only means something else, such as a smoothed tensor.

A true error is passed on, so the next layers agree best when they read the twin as it is. If they
agree better with its channels scaled back, or without it, then the result undoes the difference.
"""

import math
from collections import ChainMap, deque
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from qwright.graph.operators import MOVES_DATA
from qwright.kernels.formats import Array
from qwright.verification.layers.noise import counted_places, power
from qwright.verification.layers.points import REAL, Point, readers
from qwright.verification.layers.twins import Pair, Twin, Twins

_CLOSE = 3e-3  # noise over signal, under which a twin needs no second look
_CLEARLY = 0.6  # of the misfit, which another reading must get under
_EXPLAINED = 0.25  # of a twin's error, which gains must get under to be its likely cause
_FEWEST = 8  # elements in a channel, to which a gain can be fitted
_WITNESSES, _FARTHEST = 2, 64
_PASSES_GAINS = MOVES_DATA | {"MaxPool", "AveragePool", "Pad", "Relu", "LeakyRelu", "Resize"}


def is_doubtful(pair: Pair, twin: Twin, local: Array) -> bool:
    found = pair.value(twin, 0)
    if found is None or found.shape != local.shape:
        return False
    misfit = _misfit(twin.original, local, found)
    if twin.is_named:
        return misfit > _CLOSE and _misfit_but_for_gains(local, found) < misfit / 2
    return misfit > (_CLOSE if twin.original.operator == twin.result.operator else _CLOSE**2)


def vetted(pair: Pair, twins: Twins, doubted: set[str]) -> dict[str, Twin]:
    """In order, since how one twin is read decides what the next should be."""
    kept = dict(twins)
    for name, twin in twins.items():
        if name not in doubted or twin.original.values[-1].is_graph_output():
            continue
        reading = _best_reading(pair, kept, twin)
        if reading is None:
            del kept[name]
        else:
            kept[name] = reading
        if reading is not twin:
            doubted.update(later.original.tail for later in next_twins(twin.original, kept))
    return kept


def _passes_gains(twin: Twin) -> bool:
    """A gated product that has taken AWQ's factors has lost its name."""
    operator = twin.original.operator
    return operator in _PASSES_GAINS or (operator == "Mul" and not twin.is_named)


def next_twins(
    point: Point, twins: Twins, past: Callable[[Twin], bool] = lambda _: False
) -> Iterator[Twin]:
    """The nearest first. The search goes on `past` some twins."""
    pending, seen = deque([point.values[-1]]), set[ir.Value]()
    while pending and len(seen) < _FARTHEST:
        for value in (v for node in readers(pending.popleft()) for v in node.outputs):
            if value not in seen:
                seen.add(value)
                if (twin := twins.get(str(value.name))) is not None:
                    yield twin
                if twin is None or past(twin):
                    pending.append(value)


def _best_reading(pair: Pair, twins: Twins, twin: Twin) -> Twin | None:
    point = twin.original
    local = dict(pair.excerpt(twins, {point.head, point.tail}, [0])).get(0)
    if not local or not is_doubtful(pair, twin, local[point.tail]):
        return twin
    later = list(next_twins(point, twins, _passes_gains))
    witnesses = [t for t in later if not _passes_gains(t)][:_WITNESSES]
    hidden = {point.tail, *(t.original.tail for t in later if _passes_gains(t))}
    others = {name: other for name, other in twins.items() if name not in hidden}

    def misfit(reading: Twin | None) -> float:
        known = others if reading is None else ChainMap({point.tail: reading}, others)
        values = dict(pair.excerpt(known, [t.original.tail for t in witnesses], [0])).get(0, {})
        total = 0.0
        for witness in witnesses:
            expected, found = values.get(witness.original.tail), pair.value(witness, 0)
            if expected is None or found is None or expected.shape != found.shape:
                return math.inf
            # A witness may have gains of its own, which are not known yet.
            plain = _misfit(witness.original, expected, found)
            total += math.sqrt(plain * min(plain, _misfit_but_for_gains(expected, found)))
        return total

    if not witnesses:
        return twin
    # The likeliest comes first, and wins where a witness is too wrong itself to tell.
    readings = [twin, *(replace(twin, gain=gain) for gain in _gains(pair, twin, local))]
    left = [_own_misfit(pair, reading, local[point.tail]) for reading in readings[:2]]
    best: Twin | None = readings.pop(left[-1] < _EXPLAINED * left[0])
    bar = _CLEARLY * misfit(best)
    for reading in (*readings, None):
        if (found := misfit(reading)) < bar:
            best, bar = reading, _CLEARLY * found
    return best


def _own_misfit(pair: Pair, twin: Twin, local: Array) -> float:
    found = pair.value(twin, 0)
    return math.inf if found is None else _misfit(twin.original, local, found)


def _gains(pair: Pair, twin: Twin, local: dict[str, Array]) -> list[Array]:
    """First without what all channels share, which is more likely a wrong scale than smoothing."""
    point = twin.original
    expected, found = local[point.head], pair.result.tensors[0].get(twin.result.head)
    if found is None or found.dtype not in [dtype.numpy() for dtype in REAL]:  # only codes
        expected, found = local[point.tail], pair.value(twin, 0)
    if found is None or not (fits := list(_fits(expected, found))):
        return []
    gain = min(fits, key=lambda fit: fit[0])[1]
    if not (known := np.isfinite(gain) & (gain > 0)).any():
        return []
    shared = np.median(gain[known])
    gain = np.where(known, gain, shared).astype(expected.dtype)
    return [gain / shared, gain]


def _fits(expected: Array, found: Array) -> Iterator[tuple[float, Array]]:
    """What is left by a line through each channel, and its slope, for each likely channel axis."""
    for axis in {1, expected.ndim - 1} if expected.ndim > 1 else ():
        if expected.size >= _FEWEST * expected.shape[axis]:
            rest = tuple(other for other in range(expected.ndim) if other != axis)
            x, y = (array - array.mean(rest, keepdims=True) for array in (expected, found))
            slope = (x * y).sum(rest, keepdims=True) / (x * x).sum(rest, keepdims=True)
            yield power(y - np.nan_to_num(slope) * x), slope


def _misfit(point: Point, expected: Array, found: Array) -> float:
    if (places := counted_places(point, expected)) is not None:
        expected, found = expected[places], found[places]
    return _share(power(found - expected), power(found))


def _misfit_but_for_gains(expected: Array, found: Array) -> float:
    left = min((noise for noise, _ in _fits(expected, found)), default=math.inf)
    return _share(left, power(found))


def _share(noise: float, signal: float) -> float:
    return 0 if noise == 0 else noise / signal if signal > 0 and noise >= 0 else math.inf
