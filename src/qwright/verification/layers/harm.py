"""What one layer's own error does to the outputs, when it alone is added to the original."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qwright.report import progress
from qwright.runtime.parts import Nudge, Part, needed_after
from qwright.runtime.session import Feed, RunError
from qwright.verification.judge import Comparison, Judge, Measurement
from qwright.verification.layers.noise import counted_places, decibels, difference
from qwright.verification.layers.spill import Spill
from qwright.verification.layers.twins import Pair, Twins


class Harm(NamedTuple):
    output_db: float  # at the output that suffers most
    loss: float  # the task's, with the noise of the outputs that it leaves to their SQNR


def output_harm(
    pair: Pair, twins: Twins, names: Sequence[str], samples: Sequence[int], judge: Judge
) -> dict[str, Harm]:
    """Return what each layer's own error does. The runs share each part while it is loaded."""
    side, outputs = pair.original, set(judge.loss_outputs)
    judge = replace(judge, names=judge.loss_outputs)
    points = [twins[name].original for name in names]
    nudged = {p.tail: Nudge(p.tail, None, p.dtype) for p in points if p.values[-1].index() == 0}
    errors = _own_errors(pair, twins, list(nudged), samples)
    if not (outputs and (pieces := side.pieces_run(0))):
        return {}
    places = [[x for x in nudged.values() if x.node in piece.outputs] for piece in pieces]
    parts = [
        Part(piece, side.cut, (), own, side.scratch)
        for piece, own in zip(pieces, places, strict=True)
    ]
    carried = needed_after(parts, {parts[-1]: outputs})
    comparisons: dict[str, list[Comparison]] = defaultdict(list)
    refused: set[str] = set()
    states = Spill(side.scratch)
    for sample in samples:
        states[sample, None] = side.feeds[sample]
    for index, part in enumerate(parts):
        progress(f"Following each layer's error through part {index + 1:,} of {len(parts):,}")
        before, states, later = states, Spill(side.scratch), carried[part] | outputs
        for sample in samples:
            plain: Feed = before[sample, None]
            states[sample, None] = expected = part.run(plain, later, ())[0]
            for name, nudge in nudged.items():
                is_new = nudge in part.nudges and (sample, name) in errors
                if not is_new and (sample, name) not in before:
                    continue
                nudges = {nudge: errors[sample, name]} if is_new else None
                try:
                    found, _ = part.run(
                        plain if is_new else before[sample, name], later, (), nudges
                    )
                except RunError:  # the error made an index or a size that the model refuses
                    refused.add(name)
                    continue
                if part is parts[-1] or outputs <= found.keys():
                    comparisons[name].append(judge.compare(side.feeds[sample], expected, found))
                else:
                    states[sample, name] = found
        before.discard()
        part.release()
    harm = {name: _harm(judge.measurement(own)) for name, own in comparisons.items()}
    return harm | dict.fromkeys(refused, Harm(0, math.inf))


def _harm(measured: Measurement) -> Harm:
    """An output that is lost, or has another shape, counts as all noise."""
    noise = max((output.noise.value for output in measured.amounts), default=0)
    return Harm(decibels(1, noise if noise < math.inf else 1), measured.loss())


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
            places = counted_places(point, original, pair.original.kept(original, sample))
            error = difference(found, local)
            errors[sample, name] = error if places is None else np.where(places, error, 0)
    return errors
