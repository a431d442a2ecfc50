"""The same top-1 class, for each sample or for each token."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, Output, OutputRole, Signature
from qwright.verification.language import compare_logits
from qwright.verification.tasks.task import (
    KL_AS_NOISE,
    Evidence,
    Score,
    Task,
    are_probabilities,
    as_logits,
    kept_places,
)

_NAMED = re.compile("logit|prob|class", re.IGNORECASE)
_ROUND_WIDTH = 16  # embeddings come in multiples of it, and classes seldom do
_RIVALS = 4  # whose scores show how far a margin moves
_OTHER_RIVALS = 1.25  # more flips than the runner-up alone explains
_CAUTION = 1.3  # standard errors, which leave one chance in ten


@dataclass(frozen=True)
class Classification(Task):
    name: ClassVar[str] = "classification"
    needs: ClassVar[str] = "scores of two classes or more on the last axis, or labels"
    floor: ClassVar[float] = 0.9
    loss_as_noise: ClassVar[float] = KL_AS_NOISE

    probabilities: tuple[str, ...] = ()  # the outputs that are no logits
    has_only_labels: bool = False

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        roles = evidence.signature.outputs
        picked = tuple(name for name in evidence.tensors if roles[name].is_selected)
        labels = tuple(n for n, array in evidence.labels.items() if array.ndim <= 2)
        scored = [
            name
            for name, array in evidence.floats.items()
            if name not in picked and _squeezed(array).ndim <= 3 and array.ndim
            if _squeezed(array).shape[-1] > 1 or _is_yes_or_no(roles[name], array)
        ]
        likely = [n for n in scored if roles[n].head is Head.SOFTMAX or _NAMED.search(n)]
        if labels and not likely:
            return cls(labels[:1], picked, has_only_labels=True)
        names = tuple(likely or [n for n in scored if roles[n].head is Head.LINEAR] or scored[:1])
        soft = (n for n in names if are_probabilities(list(map(_squeezed, evidence.arrays(n)))))
        return cls(names, (*labels, *picked), probabilities=tuple(soft)) if names else None

    def clue(self, evidence: Evidence) -> str | None:
        name = self.outputs[0]
        role, array = evidence.signature.outputs[name], _squeezed(evidence.tensors[name])
        if self.has_only_labels:
            is_top = role.head is Head.ARGMAX or (role.is_selected and not role.is_resized)
            return f"'{name}' holds the indices of the highest scores" if is_top else None
        if _is_yes_or_no(role, array):
            return f"'{name}' holds one probability for each position"
        if role.head is Head.SOFTMAX and (name in self.probabilities or array.max(initial=0) <= 0):
            return f"'{name}' comes from a Softmax"
        if name in self.probabilities:
            return f"each row of '{name}' adds up to 1"
        if role.head in (Head.NORM, Head.OTHER) or (array.ndim == 3 and role.head is Head.POOL):
            return None
        is_text = evidence.reads(InputRole.IDS)
        is_whole = array.ndim == 2 and evidence.reads(InputRole.IMAGE, InputRole.SOUND)
        if (is_text or is_whole) and role.head is Head.LINEAR and array.shape[-1] % _ROUND_WIDTH:
            return f"'{name}' holds {array.shape[-1]:,} scores from a linear layer"
        return f"the name of '{name}'" if _NAMED.search(name) else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        by_output = []
        for name in self.outputs:
            a, b = expected[name], found[name]
            kept = kept_places(signature, name, feed, a)
            if self.has_only_labels:
                is_ranked = signature.outputs[name].is_selected and a.ndim > 0
                top = (np.atleast_1d(x[..., 0] if is_ranked else x) for x in (a, b, kept))
                by_output.append(list(map(_score_labels, *top)))
            else:
                role = signature.outputs[name]
                is_sigmoid = role.role is OutputRole.PROBABILITIES and role.head is Head.SIGMOID
                if is_sigmoid or _is_yes_or_no(role, a):
                    a, b = (as_logits(x, True) - as_logits(1 - x, True) for x in (a, b))
                    if _is_yes_or_no(role, a):
                        a, b = (np.concatenate([np.zeros_like(x), x], axis=-1) for x in (a, b))
                        kept = np.broadcast_to(kept, a.shape)
                else:
                    a, b = (as_logits(x, name in self.probabilities) for x in (a, b))
                rows = (np.atleast_2d(_squeezed(x)) for x in (a, b, kept))
                by_output.append(list(map(_score_logits, *rows)))
        for heads in zip(*by_output, strict=False):  # such as the start and the end of an answer
            errors, count, loss, positions = np.sum([head[:4] for head in heads], axis=0)
            if count:
                margins = [pair for head in heads for pair in head.detail or ()]
                yield Score(errors, count, loss, positions, margins)

    def cautious_disagreement(self, scores: Sequence[Score]) -> float:
        """A few dozen samples show few flips. How near they came to one says far more.

        The margins between the top two classes are taken to be exponential, as their smaller half
        shows them. A sample flips if its margin shrinks by more than it has.
        """
        margins, shifts = np.reshape([p for s in scores for p in s.detail], (-1, 2)).T
        counted_flips = super().cautious_disagreement(scores)
        if len(margins) < 2 or len(margins) > 8 * len(scores) or not np.isfinite(shifts).all():
            return counted_flips
        half = (len(margins) + 1) // 2
        closest = np.argsort(margins, kind="stable")[:half]
        mean_margin, shifts = (
            np.minimum(margins, margins[closest[-1]]).sum() / half,
            shifts[closest],
        )
        if not (mean_margin and shifts.any()):
            return counted_flips
        chances = -_OTHER_RIVALS * np.expm1(-shifts / mean_margin) / 2
        doubt = math.sqrt(1 / half + chances.var() / chances.mean() ** 2 / len(chances))
        found = self.disagreement(scores)
        return max(chances.mean() * math.exp(_CAUTION * doubt), found.value - found.standard_error)

    def summary(self, scores: Sequence[Score]) -> str:
        errors, count = (round(sum(score[i] for score in scores)) for i in (0, 1))
        same = f"same top-1 on {count - errors:,} of"
        if count == len(scores):
            return f"{same} {counted(count, self.noun)}"
        return f"{same} {counted(count, 'label')} in {counted(len(scores), self.noun)}"


def _is_yes_or_no(output: Output, array: Array) -> bool:
    """As voice activity is, frame by frame."""
    return output.role is OutputRole.PROBABILITIES and array.shape[2:] == (1,)


def _squeezed(array: Array) -> Array:
    """A convolutional head gives [batch, classes, 1, 1]."""
    return array[..., 0, 0] if array.shape[2:] == (1, 1) else array


def _score_labels(expected: Array, found: Array, kept: Array) -> Score:
    errors, count = int(((expected != found) & kept).sum()), int(kept.sum())
    return Score(errors, count, errors, count)


def _score_logits(expected: Array, found: Array, kept: Array) -> Score:
    """A mask may hide whole rows, or classes, where those are the positions of an answer."""
    expected, found, kept = map(np.atleast_2d, (expected, found, kept))
    rows = kept.any(axis=1) & ~np.isnan(np.where(kept, expected, 0)).any(axis=1)
    a, b = (np.where(kept, logits, -np.inf)[rows] for logits in (expected, found))
    if not len(a):
        return Score(0, 0, 0, 0)
    top = np.argsort(-a, axis=1, kind="stable")[:, : 1 + _RIVALS]
    with np.errstate(invalid="ignore"):
        scores = (np.take_along_axis(logits, top, axis=1) for logits in (a, b))
        before, after = (x[:, :1] - x[:, 1:] for x in scores)
        is_rival = np.isfinite(before)
        shifts = np.abs(after - before).sum(axis=1, where=is_rival) / is_rival.sum(axis=1)
    margins = np.stack([before[:, 0], shifts], axis=1)[is_rival[:, 0] & (before[:, 0] > 0)]
    errors = int((top[:, 0] != b.argmax(axis=1)).sum())
    return Score(errors, len(a), float(compare_logits(a, b)[0].sum()), len(a), margins.tolist())
