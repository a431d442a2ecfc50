"""Read a detector's outputs as boxes, whichever way it lays them out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.verification.tasks.task import Evidence, are_probabilities

_SAME_OBJECT = 0.5  # the overlap from which two boxes of one class show it
_MOST_BOXES = 300


class Boxes(NamedTuple):
    """Of one image, with a row for each candidate."""

    corners: Array
    scores: Array
    classes: Array

    def take(self, rows: Array) -> "Boxes":
        return Boxes(*(column[rows] for column in self))

    def overlaps(self, other: "Boxes") -> Array:
        """Return each pair's intersection over union, and 0 for those of different classes."""
        a, b = self.corners[:, np.newaxis], other.corners
        with np.errstate(all="ignore"):
            sides = np.minimum(a[..., 2:], b[:, 2:]) - np.maximum(a[..., :2], b[:, :2])
            shared = sides.clip(0).prod(axis=-1)
            areas = sum((x[..., 2:] - x[..., :2]).prod(axis=-1) for x in (a, b))
            overlap = np.where((a == b).all(axis=-1), 1, np.nan_to_num(shared / (areas - shared)))
        return np.where(self.classes[:, np.newaxis] == other.classes, overlap, 0)

    def confident(self, threshold: float, *, suppresses: bool) -> "Boxes":
        """Return the boxes that a user would keep, the best first."""
        order = np.argsort(-self.scores, kind="stable")[:_MOST_BOXES]
        boxes = self.take(order[self.scores[order] >= threshold])
        kept, overlaps = np.ones(len(boxes.scores), bool), boxes.overlaps(boxes)
        for index in range(len(kept) if suppresses else 0):
            if kept[index]:
                kept[index + 1 :] &= overlaps[index, index + 1 :] <= _SAME_OBJECT
        return boxes.take(kept)

    def matches(self, other: "Boxes") -> int:
        """Return how many boxes pair up with one of `other`, the best choosing first."""
        overlaps, count = self.overlaps(other), 0
        for row in overlaps if overlaps.size else ():
            if row.max() >= _SAME_OBJECT:
                overlaps[:, row.argmax()], count = 0, count + 1
        return count


@dataclass(frozen=True)
class Layout:
    """The outputs are laid side by side as one table, with a row for each candidate."""

    outputs: tuple[str, ...]
    is_transposed: tuple[bool, ...]
    is_batched: bool
    box_start: int = 0  # the first of four columns
    scores: tuple[int, int | None] = (4, None)  # a range of columns: one for each class, or one
    label: int | None = None  # a column
    has_objectness: bool = False  # in the first column of the scores
    has_logits: bool = False
    background: int | None = None  # the column of a softmax's scores that stands for no object
    has_centres: bool | None = None  # and sizes, in place of corners. None if no box has shown it.

    def tables(self, outputs: Feed) -> Array:
        """Return [images, candidates, columns]."""
        columns = []
        for name, is_transposed in zip(self.outputs, self.is_transposed, strict=True):
            array = outputs[name].astype(np.float64)
            array = array if self.is_batched else array[np.newaxis]
            array = array[..., np.newaxis] if array.ndim == 2 else array
            columns.append(array.swapaxes(1, 2) if is_transposed else array)
        return np.concatenate(columns, axis=2)

    def read(self, outputs: Feed) -> Iterator[Boxes]:
        for table in self.tables(outputs):
            boxes, scores = table[:, self.box_start :][:, :4], table[:, slice(*self.scores)]
            with np.errstate(all="ignore"):
                if self.has_logits:
                    is_sigmoid = self.background is None
                    scores = 1 / (1 + np.exp(-scores)) if is_sigmoid else _softmax(scores)
                if self.background is not None:
                    scores = np.delete(scores, self.background, axis=1)
                if self.has_objectness:
                    scores = scores[:, :1] * scores[:, 1:]
                if self.has_centres or (self.has_centres is None and not _are_corners(boxes)):
                    centres, halves = boxes[:, :2], boxes[:, 2:] / 2
                    boxes = np.hstack([centres - halves, centres + halves])
            classes = scores.argmax(axis=1) if self.label is None else table[:, self.label].round()
            yield Boxes(boxes, np.nan_to_num(scores.max(axis=1)), classes)


def find_layout(evidence: Evidence) -> Layout | None:
    """Return how the outputs hold boxes and scores, or None if they hold none."""
    for layout in (*_separate(evidence), *_joined(evidence)):
        try:
            tables = [layout.tables(outputs) for _, outputs in evidence.samples]
            rows = np.concatenate([table.reshape(-1, table.shape[2]) for table in tables])
        except ValueError:  # the outputs lack a row for each box, or the columns vary
            continue
        if found := _with_columns(layout, rows[np.isfinite(rows).all(axis=1)]):
            return found
    return None


def _separate(evidence: Evidence) -> Iterator[Layout]:
    floats, labels = evidence.floats, evidence.labels
    # Four classes look like boxes too.
    doubts = {
        n: ("box" not in n.lower(), are_probabilities([a])) for n, a in floats.items() if a.ndim
    }
    for name in sorted(doubts, key=doubts.__getitem__):
        boxes = floats[name]
        if boxes.ndim not in (2, 3) or 4 not in boxes.shape[boxes.ndim == 3 :][-boxes.ndim + 1 :]:
            continue
        is_batched, is_transposed = boxes.ndim == 3, boxes.shape[-1] != 4
        count = boxes.shape[-1 if is_transposed else -2]

        def has_rows(array: Array, axis: int = is_batched, count: int = count) -> bool:
            return array.ndim - axis in (1, 2) and count in array.shape[axis:]

        others = [n for n, a in floats.items() if n != name and has_rows(a)]
        whole = [n for n in others if floats[n].ndim < boxes.ndim and _is_whole(evidence.arrays(n))]
        classes = [n for n, a in labels.items() if has_rows(a) and a.ndim < boxes.ndim]
        classes += whole if len(whole) < len(others) else []
        for scores in (n for n in others if n not in classes):
            flips = is_transposed, floats[scores].shape[is_batched] != count
            layout = Layout((name, scores), flips, is_batched)
            if classes and floats[scores].ndim < boxes.ndim:
                names = (*layout.outputs, classes[0])
                layout = Layout(names, (*flips, False), is_batched, scores=(4, 5), label=5)
            yield layout


def _joined(evidence: Evidence) -> Iterator[Layout]:
    for name, array in evidence.floats.items():
        if array.ndim in (2, 3):
            is_batched = array.ndim == 3
            is_picked = evidence.signature.outputs[name].is_selected
            is_wide = is_batched and not is_picked and array.shape[1] < array.shape[2]
            for is_transposed in (is_wide, not is_wide)[: 1 + is_batched]:
                if array.shape[-1 - is_transposed] > 4 and (is_batched or is_picked):
                    yield Layout((name,), (is_transposed,), is_batched)


def _with_columns(layout: Layout, rows: Array) -> Layout | None:
    """Tell from the values what each column holds."""
    rows = rows[rows.any(axis=1)]  # zeros fill a list of a fixed length
    if not len(rows):
        return layout if len(layout.outputs) > 1 else None
    is_joined = len(layout.outputs) == 1
    if is_joined and rows.shape[1] == 6 and _is_whole([rows[:, 5]]):
        layout = replace(layout, scores=(4, 5), label=5)
    elif is_joined and rows.shape[1] == 7 and _is_whole([rows[:, 0], rows[:, 5]]):
        layout = replace(layout, box_start=1, scores=(6, 7), label=5)  # after the image's index
    boxes, scores = rows[:, layout.box_start :][:, :4], rows[:, slice(*layout.scores)]
    has_logits = scores.min() < 0 or scores.max() > 1
    has_corners = _are_corners(boxes)
    has_sizes = (boxes[:, 2:] >= 0).mean() > 0.98
    if (has_logits and is_joined) or not (has_corners or has_sizes):
        return None
    # Where a first column says if there is an object at all, the classes' scores need not be low.
    rest = np.median(scores[:, 1:].max(axis=1, initial=0))
    return replace(
        layout,
        has_logits=bool(has_logits),
        background=_background(_softmax(scores) if has_logits else scores),
        has_objectness=bool(is_joined and rest > max(0.2, 4 * np.median(scores[:, 0]))),
        has_centres=not has_corners,
    )


def _background(probabilities: Array) -> int | None:
    """Most candidates show nothing, so a class that most are sure of is the background."""
    typical = np.median(probabilities, axis=0)
    is_softmax = len(typical) > 1 and np.allclose(probabilities.sum(axis=1), 1, atol=0.05)
    return next((end for end in (-1, 0) if is_softmax and typical[end] > 0.5), None)


def _softmax(logits: Array) -> Array:
    return np.asarray(np.exp(logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)))


def _are_corners(boxes: Array) -> bool:
    return bool((boxes[:, 2:] >= boxes[:, :2]).sum() >= 0.98 * 2 * len(boxes))


def _is_whole(arrays: Sequence[Array]) -> bool:
    return all(np.array_equal(array, np.round(array)) for array in arrays)
