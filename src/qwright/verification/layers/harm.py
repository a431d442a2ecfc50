"""What one layer's own error does to the outputs, when it alone is added to the original."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from qwright.graph.randomness import random_values
from qwright.kernels.formats import Array
from qwright.report import progress
from qwright.runtime.decoder import Decoder
from qwright.runtime.parts import Part, needed_after
from qwright.runtime.session import Feed, RunError
from qwright.verification.layers.noise import counted_places, decibels, difference, power
from qwright.verification.layers.side import Side
from qwright.verification.layers.spill import Spill
from qwright.verification.layers.twins import Pair, Twins


def output_decibels(
    pair: Pair, twins: Twins, names: Sequence[str], samples: Sequence[int]
) -> dict[str, float]:
    """At the output that suffers most. The runs share each part while it is loaded."""
    side, outputs = pair.original, _outputs(pair.original)
    points = [twins[name].original for name in names]
    nudged = {p.tail: p.dtype for p in points if p.values[-1].index() == 0}
    errors = _own_errors(pair, twins, list(nudged), samples)
    pieces = side.pieces_run(0)
    taps = [piece.outputs & outputs for piece in pieces]
    parts = [Part(p, side.cut, t, nudged, side.scratch) for p, t in zip(pieces, taps, strict=True)]
    carried = needed_after(parts, dict(zip(parts, taps, strict=True)))
    sums: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(lambda: [0.0, 0.0]))
    states = Spill(side.scratch)
    for sample in samples:
        states[sample, None] = side.feeds[sample]
    for index, (part, own) in enumerate(zip(parts, taps, strict=True)):
        progress(f"Following each layer's error through part {index + 1:,} of {len(parts):,}")
        before, states = states, Spill(side.scratch)
        for sample in samples:
            plain: Feed = before[sample, None]
            states[sample, None], expected = part.run(plain, carried[part], own)
            for name in nudged:
                is_new = name in part.nudged and (sample, name) in errors
                if not is_new and (sample, name) not in before:
                    continue
                nudges = {name: errors[sample, name]} if is_new else None
                try:
                    state = plain if is_new else before[sample, name]
                    states[sample, name], found = part.run(state, carried[part], own, nudges)
                except RunError:  # the error made an index or a size that the model refuses
                    found = {}
                for output, arrays in expected.items():
                    for array in arrays:
                        _add(sums[name][output], array, found.get(output, []))
        before.discard()
        part.release()
    return {name: min(decibels(*both) for both in own.values()) for name, own in sums.items()}


def _add(sums: list[float], expected: Array, found: Sequence[Array]) -> None:
    """An output that is lost, or has another shape, counts as all noise."""
    places = np.isfinite(expected)
    signal = power(expected[places])
    sums[0] += signal
    if found and found[0].shape == expected.shape:
        sums[1] += power(found[0][places].astype(np.float64) - expected[places])
    else:
        sums[1] += signal


def _outputs(side: Side) -> set[str]:
    """A decoder is judged by its logits, and labels count only where there is nothing else."""
    if (decoder := Decoder.of(side.model)) is not None:
        return {decoder.logits}
    chance = random_values(side.model)
    types = {
        str(value.name): value.type.dtype
        for value in side.model.graph.outputs
        if value not in chance and isinstance(value.type, ir.TensorType)
    }
    real = {name for name, dtype in types.items() if dtype.is_floating_point()}
    return real or {name for name, dtype in types.items() if dtype.is_integer()}


def _own_errors(pair: Pair, twins: Twins, names: Sequence[str], samples: Sequence[int]) -> Spill:
    errors = Spill(pair.original.scratch)
    for sample, name, local in pair.local_values(twins, names, samples):
        point = twins[name].original
        original, found = pair.original.real(point, sample), pair.value(twins[name], sample)
        if (
            original is not None
            and found is not None
            and original.shape == found.shape == local.shape
        ):
            places, error = counted_places(point, original), difference(found, local)
            errors[sample, name] = error if places is None else np.where(places, error, 0)
    return errors
