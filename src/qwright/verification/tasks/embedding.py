"""A vector for each sample, or for each token, of which the direction matters."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, Signature
from qwright.verification.estimates import Estimate
from qwright.verification.tasks.task import Evidence, Score, Task, kept_places

_NAMED = re.compile("embed|hidden|pooler|feature", re.IGNORECASE)
_NARROWEST = 8
# By sentence-transformers' names. The length of a vector does not count.
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.sum(axis=0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
    "weightedmean": lambda tokens: np.arange(1, len(tokens) + 1) @ tokens,
}


@dataclass(frozen=True)
class Embedding(Task):
    name: ClassVar[str] = "embedding"
    needs: ClassVar[str] = "a vector for each sample or each token"
    floor: ClassVar[float] = 0.99
    loss_as_noise: ClassVar[float] = 2
    decibels_per_decade: ClassVar[float] = 10

    pooling: str = "mean"

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        """A vector that the model has pooled itself is the one that its users read."""
        vectors = {n: a for n, a in evidence.floats.items() if a.ndim in (2, 3) and a.shape[-1] > 1}
        names = sorted(vectors, key=lambda n: (not _NAMED.search(n), vectors[n].ndim))
        pooling = evidence.config.get("pooling")
        return (
            cls(tuple(names[:1]), pooling=pooling if pooling in POOLINGS else "mean")
            if names
            else None
        )

    def clue(self, evidence: Evidence) -> str | None:
        name = self.outputs[0]
        head, array = evidence.signature.outputs[name].head, evidence.tensors[name]
        if array.shape[-1] < _NARROWEST or not array.size:
            return None
        if np.allclose(np.linalg.norm(array.astype(float), axis=-1), 1, atol=0.01):
            return f"the vectors in '{name}' have the length 1"
        has_content = evidence.reads(InputRole.IDS, InputRole.IMAGE, InputRole.SOUND)
        if head is Head.NORM and (has_content or _NAMED.search(name)):
            return f"'{name}' holds vectors from a normalization"
        if head is Head.POOL and has_content and array.shape[-1] % _NARROWEST == 0:
            return f"'{name}' holds pooled vectors"
        return f"the name of '{name}'" if _NAMED.search(name) else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        name = self.outputs[0]
        kept = kept_places(signature, name, feed, expected[name])
        tensors = expected[name], found[name], kept
        if name in signature.padding and 0 in signature.padding[name].axes:  # time comes first
            tensors = expected[name].swapaxes(0, 1), found[name].swapaxes(0, 1), kept.swapaxes(0, 1)
        for a, b, own in zip(*tensors, strict=True):
            a, b = (_pooled(each, own, self.pooling) for each in (a, b))
            if 0 < (length := np.linalg.norm(a)) < np.inf:
                with np.errstate(all="ignore"):
                    # Half the squared distance of the directions, which keeps its digits near 1.
                    distance = np.square(a / length - b / np.linalg.norm(b)).sum() / 2
                distance = float(distance) if distance < 1 else 1.0
                yield Score(distance, 1, distance)

    def disagreement(self, scores: Sequence[Score]) -> Estimate:
        return self.loss(scores)

    def summary(self, scores: Sequence[Score]) -> str:
        cosine = 1 - self.disagreement(scores).value
        return f"mean cosine {cosine:.4f} on {counted(len(scores), self.noun)}"

    def interval_text(self, low: float, high: float) -> str:
        return f"{low:.4f} to {high:.4f}"


def _pooled(vectors: Array, kept: Array, pooling: str) -> Array:
    tokens = np.atleast_2d(vectors)[np.atleast_2d(kept).any(axis=1)].astype(float)
    return np.asarray(POOLINGS[pooling](tokens) if len(tokens) else tokens.sum(axis=0))
