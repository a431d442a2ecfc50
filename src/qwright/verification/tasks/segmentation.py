"""A class for each pixel."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, OutputRole, Signature
from qwright.verification.estimates import Estimate
from qwright.verification.language import compare_logits
from qwright.verification.tasks.task import (
    KL_AS_NOISE,
    Evidence,
    Score,
    Task,
    are_probabilities,
    as_logits,
)

_NAMED = re.compile("logit|mask|seg", re.IGNORECASE)
_RARE = 2e-3  # of the foreground. A class with fewer pixels comes and goes by chance.
_MOST_CLASSES = 255


@dataclass(frozen=True)
class Segmentation(Task):
    name: ClassVar[str] = "segmentation"
    needs: ClassVar[str] = "scores of the shape [batch, classes, height, width], or a map of labels"
    floor: ClassVar[float] = 0.9
    loss_as_noise: ClassVar[float] = KL_AS_NOISE

    class_axis: int | None = 1  # None for a map of labels
    is_probability: bool = False

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        maps = tuple(name for name, array in evidence.labels.items() if array.ndim >= 3)
        is_channels_last = any(
            one.role is InputRole.IMAGE and one.sizes[-1] in (1, 3)
            for one in evidence.signature.inputs.values()
        )
        for name, array in evidence.floats.items():
            if array.ndim >= 4 and array.size and array.shape[2:] != (1, 1):
                axis, role = -1 if is_channels_last else 1, evidence.signature.outputs[name].role
                is_soft = are_probabilities(evidence.arrays(name), axis)
                is_soft |= role is OutputRole.PROBABILITIES
                return cls((name,), maps, class_axis=axis, is_probability=is_soft)
        return cls(maps[:1], class_axis=None) if maps else None

    def clue(self, evidence: Evidence) -> str | None:
        name = self.outputs[0]
        role, array = evidence.signature.outputs[name], evidence.tensors[name]
        if not evidence.reads(InputRole.IMAGE) or role.is_selected:
            return None
        if self.class_axis is None:
            return f"'{name}' holds a label for each pixel"
        classes = array.shape[self.class_axis]
        if self.is_probability and (role.head is Head.SOFTMAX or classes == 1):
            return f"'{name}' holds probabilities for each pixel"
        if role.head is not Head.CONVOLUTION or classes > _MOST_CLASSES:
            return None
        image = evidence.samples[0][0][evidence.signature.inputs_in(InputRole.IMAGE)[0]]
        a, b = (np.delete(x.shape, self.class_axis) for x in (image, evidence.arrays(name)[0]))
        # Denoisers and depth models give one or three channels, and backbones multiples of 8.
        if classes not in (1, 3, 4) and classes % 8 and np.array_equal(a, b):
            return f"'{name}' holds {classes} scores for each pixel of the image"
        return f"the name of '{name}'" if _NAMED.search(name) else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        for a, b in zip(expected[self.outputs[0]], found[self.outputs[0]], strict=True):
            if self.class_axis is None:
                a, b = a.ravel().astype(int), b.ravel().astype(int)
                loss = float(np.count_nonzero(a != b))
            else:
                a, b = self._logits(a), self._logits(b)
                loss, a, b = float(compare_logits(a, b)[0].sum()), a.argmax(1), b.argmax(1)
            # A pixel that differs is in the union of both its classes.
            wrong = np.unique(np.append(a[a != b], b[a != b]), return_counts=True)
            right = np.unique(a[a == b], return_counts=True)
            yield Score(0, 0, loss, a.size, [dict(zip(*x, strict=True)) for x in (wrong, right)])

    def disagreement(self, scores: Sequence[Score]) -> Estimate:
        """Return 1 - the mean IoU, with each class's intersection and union over all samples."""
        classes = sorted({label for score in scores for side in score.detail for label in side})
        table = [[[side.get(label, 0) for label in classes] for side in s.detail] for s in scores]
        wrong, right = np.moveaxis(np.array(table, float), 1, 0)
        unions = (wrong + right).sum(axis=0)
        weights = (unions >= _RARE * (unions.sum() - unions.max())) / unions
        return Estimate(wrong @ weights, (wrong + right) @ weights)

    def summary(self, scores: Sequence[Score]) -> str:
        overlap = 1 - self.disagreement(scores).value
        return f"mean IoU {overlap:.1%} on {counted(len(scores), self.noun)}"

    def _logits(self, scores: Array) -> Array:
        """Return [pixels, classes]. A single score is that of the foreground."""
        rows = np.moveaxis(scores, 0 if self.class_axis == 1 else -1, -1).astype(np.float32)
        rows = rows.reshape(-1, rows.shape[-1])
        if rows.shape[1] == 1:
            rows = np.hstack([1 - rows if self.is_probability else np.zeros_like(rows), rows])
        return as_logits(rows, self.is_probability)
