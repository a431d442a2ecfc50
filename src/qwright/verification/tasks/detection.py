"""Boxes, matched by overlap and class, before or after non-maximum suppression."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, Signature
from qwright.verification.tasks.boxes import Boxes, Layout, find_layout
from qwright.verification.tasks.task import Evidence, Score, Task

# The scores from which users commonly keep a box.
_CONFIDENT, _CONFIDENT_BY_SOFTMAX = 0.25, 0.5
_ANY_SCORE = 1e-9  # after NMS. Rows with none only fill the list.
_FEWEST_WATCHED = 4  # boxes of an image, so that one without objects has a loss too


@dataclass(frozen=True)
class Detection(Task):
    name: ClassVar[str] = "detection"
    needs: ClassVar[str] = "boxes of four numbers and their scores, apart or in one output"
    floor: ClassVar[float] = 0.9
    sqnr_floor_db: ClassVar[None] = None

    layout: Layout | None = None

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        if (layout := find_layout(evidence)) is None:
            return None
        roles = evidence.signature.outputs
        picked = [n for n in evidence.names if roles[n].is_selected or roles[n].is_resized]
        return cls(layout.outputs, (*picked, *evidence.labels), layout=layout)

    def clue(self, evidence: Evidence) -> str | None:
        role, names = evidence.signature.outputs[self.outputs[0]], self.outputs
        if not (evidence.reads(InputRole.IMAGE) or (role.is_selected and role.is_resized)):
            return None
        assert self.layout is not None
        if role.head is Head.SOFTMAX or not (self.layout.is_batched or role.is_selected):
            return None  # four numbers for each image, and not for each object
        if len(names) > 1:
            return f"'{names[0]}' holds boxes and '{names[1]}' their scores"
        boxes = self.layout.tables(evidence.samples[0][1])[..., self.layout.box_start :][..., :4]
        is_certain = role.is_selected or boxes.max(initial=0) > 1  # or else all might be scores
        return f"'{names[0]}' holds boxes beside scores from 0 to 1" if is_certain else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        layout, role = self.layout, signature.outputs[self.outputs[0]]
        assert layout is not None
        threshold = _CONFIDENT if layout.background is None else _CONFIDENT_BY_SOFTMAX
        is_set = layout.has_logits and layout.background != 0  # as DETR predicts, without doubles
        suppresses = not (role.is_selected or is_set)
        for a, b in zip(layout.read(expected), layout.read(found), strict=False):
            lowest = _ANY_SCORE if role.is_resized else threshold
            kept, other = (x.confident(lowest, suppresses=suppresses) for x in (a, b))
            matched, count = kept.matches(other), (len(kept.scores) + len(other.scores)) / 2
            noise, watched = _noise(a, b, threshold, in_order=not role.is_selected)
            yield Score(count - matched, count, noise, watched, len(kept.scores))

    def summary(self, scores: Sequence[Score]) -> str:
        found, boxes = self.disagreement(scores), sum(score.detail for score in scores)
        among = f"{boxes:,} box{'es' * (boxes != 1)} in {counted(len(scores), self.noun)}"
        return f"box F1 {1 - found.value:.1%} on {among}"


def _noise(a: Boxes, b: Boxes, threshold: float, *, in_order: bool) -> tuple[float, int]:
    """Return the noise of the likely boxes' scores and corners, and how many those are.

    Corners count against their box's size, so pixels cannot drown the scores.
    """
    if not (len(a.scores) and len(b.scores)):
        return 0.0, 0
    best = np.maximum(a.scores, b.scores) if in_order else a.scores
    count = max(_FEWEST_WATCHED, int(np.count_nonzero(best > threshold / 2)))
    rows = np.argsort(-best, kind="stable")[:count]
    a = a.take(rows)
    b = b.take(rows if in_order else a.overlaps(b).argmax(axis=1))
    with np.errstate(all="ignore"):
        sizes = np.tile(a.corners[:, 2:] - a.corners[:, :2], 2)
        moved = np.square(np.nan_to_num((b.corners - a.corners) / sizes)).mean(axis=1)
    changed = np.square((b.scores - a.scores) / (2 * threshold))
    return float((np.minimum(moved, 0.25) + np.minimum(changed, 1)).sum()), len(rows)
