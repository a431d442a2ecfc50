"""Measure trials against the original, on samples whose outputs are computed once."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qwright.kernels.formats import Array
from qwright.quantization.workers import farm
from qwright.runtime.portable import Portable
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed, Session
from qwright.verification.measures import Meter

_SAMPLES_PER_JOB = 4
# Of the samples' figures in dB. Where those differ widely, rare samples hold most of the noise.
_STANDARD_ERRORS = 3
_MOST_BYTES = 512 << 20  # of outputs. Past that, more samples say nothing new.


@dataclass(frozen=True)
class Score:
    """Of the worst output."""

    sqnr_db: float
    cautious_db: float  # lower by a margin, since other samples will give another figure


class Bench:
    def __init__(self, original: Path, outputs: Sequence[str], feeds: Iterable[Feed]) -> None:
        session = Session(original, optimized=True)

        def pairs() -> Iterator[Feed]:
            nbytes = 0
            for feed in feeds:
                found = session.run(feed)
                yield {"feed": feed, "expected": {name: found[name] for name in outputs}}
                nbytes += sum(getattr(found[name], "nbytes", 0) for name in outputs)
                if nbytes > _MOST_BYTES:
                    return

        self._pairs = Spool(pairs())

    def __len__(self) -> int:
        return len(self._pairs)

    def energies(self, model: Portable, count: int | None = None) -> Array:
        """Signal and noise, as [sample, output, 2]."""
        stop, step = min(len(self), count or len(self)), _SAMPLES_PER_JOB
        jobs = (self._pairs[start : min(start + step, stop)] for start in range(0, stop, step))
        return np.concatenate(list(farm(_energies, jobs, model)))


def score(energies: Array) -> Score:
    with np.errstate(all="ignore"):
        signal, noise = energies.sum(axis=0).T
        pooled = np.where(noise == 0, np.inf, 10 * np.log10(signal / noise))
        pooled[np.isnan(pooled)] = -np.inf
        by_sample = np.ma.masked_invalid(10 * np.log10(energies[..., 0] / energies[..., 1]))
    margin = _STANDARD_ERRORS * by_sample.std(axis=0).filled(0) / math.sqrt(len(energies))
    return Score(float(pooled.min()), float((pooled - margin).min()))


def _energies(model: Portable, pairs: Sequence[Feed]) -> Array:
    def energies(name: str, expected: object, found: object) -> tuple[float, float]:
        meter = Meter(name)
        meter.add(expected, found)
        return meter.energies()

    runs = ((pair["expected"], model.run(pair["feed"])[0]) for pair in pairs)
    return np.array([[energies(n, want[n], found[n]) for n in want] for want, found in runs])
