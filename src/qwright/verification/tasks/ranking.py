"""One score for each sample, of which only the order matters."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, Signature
from qwright.verification.estimates import Estimate, Share
from qwright.verification.tasks.task import Evidence, Score, Task, kept_places


@dataclass(frozen=True)
class Ranking(Task):
    name: ClassVar[str] = "ranking"
    needs: ClassVar[str] = "one score for each sample"
    floor: ClassVar[float] = 0.95

    variance: float = 1  # of the original's scores

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        for name, array in evidence.floats.items():
            role = evidence.signature.outputs[name]
            if array.size and array.shape[1:] in ((), (1,)) and not role.is_resized:
                scores = np.concatenate([a.ravel() for a in evidence.arrays(name)]).astype(float)
                scores = np.append(scores[np.isfinite(scores)], [0] * (scores.size < 2))
                return cls((name,), variance=float(scores.var()) if scores.size else 1)
        return None

    def clue(self, evidence: Evidence) -> str | None:
        name = self.outputs[0]
        batches = {len(x) for x in evidence.samples[0][0].values() if np.ndim(x) > 1}
        is_scored = evidence.signature.outputs[name].head in (Head.LINEAR, Head.SIGMOID)
        is_alone = len(evidence.tensors) == 1 and evidence.arrays(name)[0].size in batches
        return f"'{name}' holds one score for each sample" if is_scored and is_alone else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        a, b = (outputs[self.outputs[0]].astype(float) for outputs in (expected, found))
        kept = kept_places(signature, self.outputs[0], feed, a) & np.isfinite(a)
        for x, y in zip(a[kept], np.nan_to_num(b[kept], posinf=0, neginf=0), strict=True):
            yield Score(0, 0, (x - y) ** 2 / (self.variance or 1), 1, (x, y))

    def disagreement(self, scores: Sequence[Score]) -> Estimate:
        """Each pair counts half for either sample. One that the original ties does not count."""
        a, b = np.array([score.detail for score in scores]).T
        swapped, pairs = np.zeros((2, len(a)))
        for index in range(len(a)):
            order = np.sign(a - a[index])
            swapped[index] = np.count_nonzero((order != 0) & (np.sign(b - b[index]) != order))
            pairs[index] = np.count_nonzero(order)
        return Share(swapped / 2, pairs / 2, dependence=4)

    def summary(self, scores: Sequence[Score]) -> str:
        found = self.disagreement(scores)
        swapped, pairs = round(found.errors.sum()), round(found.weights.sum())
        among = counted(len(scores), self.noun)
        return f"same order in {pairs - swapped:,} of {counted(pairs, 'pair')} of {among}"
