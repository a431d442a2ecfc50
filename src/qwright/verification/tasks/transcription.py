"""The text that a CTC model spells out, frame by frame."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, Signature
from qwright.verification.alignment import edit_distance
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

_BLANK_SHARE = 0.25  # of the frames, at the least
_FEWEST_FRAMES, _FEWEST_TOKENS = 16, 8


@dataclass(frozen=True)
class Transcription(Task):
    name: ClassVar[str] = "transcription"
    needs: ClassVar[str] = "logits of the shape [batch, frames, tokens]"
    floor: ClassVar[float] = 0.99  # one wrong letter in a hundred spoils one word in twenty
    loss_as_noise: ClassVar[float] = KL_AS_NOISE

    blank: int = 0
    is_probability: bool = False
    is_time_first: bool = False

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        for name, array in evidence.floats.items():
            if array.ndim == 3 and array.size and array.shape[2] > 1:
                counts = _token_counts(evidence.arrays(name))
                # The blank is first or last in nearly every vocabulary, and fills most frames.
                end = max((0, len(counts) - 1), key=counts.__getitem__)
                blank = end if 2 * counts[end] > counts.max() else int(counts.argmax())
                return cls(
                    (name,),
                    blank=blank,
                    is_probability=are_probabilities(evidence.arrays(name)),
                    is_time_first=array.shape[1] == 1 < array.shape[0],
                )
        return None

    def clue(self, evidence: Evidence) -> str | None:
        name = self.outputs[0]
        counts, head = _token_counts(evidence.arrays(name)), evidence.signature.outputs[name].head
        frames = evidence.tensors[name].shape[not self.is_time_first]
        is_long = frames >= _FEWEST_FRAMES and len(counts) >= _FEWEST_TOKENS
        if evidence.reads(InputRole.IDS) or head not in (Head.LINEAR, Head.SOFTMAX) or not is_long:
            return None
        is_at_end = self.blank in (0, len(counts) - 1)
        is_spoken = is_at_end or evidence.reads(InputRole.SOUND)
        is_blank = counts[self.blank] >= max(_BLANK_SHARE, 3 / len(counts)) * counts.sum()
        if is_spoken and is_blank and np.count_nonzero(counts) >= _FEWEST_TOKENS:
            return f"'{name}' scores each frame, and token {self.blank} fills them as a blank does"
        return None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        name = self.outputs[0]
        kept = kept_places(signature, name, feed, expected[name])[..., 0]
        both = [as_logits(outputs[name], self.is_probability) for outputs in (expected, found)]
        rows = (x.swapaxes(0, 1) if self.is_time_first else x for x in (*both, kept))
        for a, b, own in zip(*rows, strict=True):
            if (own := own & ~np.isnan(a).any(axis=1)).any():
                text, other = self._decoded(a[own]), self._decoded(b[own])
                divergence = float(compare_logits(a[own], b[own])[0].sum())
                errors = edit_distance(text, other)
                yield Score(errors, max(len(text), errors), divergence, own.sum())

    def summary(self, scores: Sequence[Score]) -> str:
        errors, count = (round(sum(score[i] for score in scores)) for i in (0, 1))
        same = f"{count - errors:,} of {counted(count, 'decoded token')} unchanged"
        return f"{same} in {counted(len(scores), self.noun)}"

    def _decoded(self, logits: Array) -> Array:
        tokens = logits.argmax(axis=1)
        return np.extract((np.diff(tokens, prepend=-1) != 0) & (tokens != self.blank), tokens)


def _token_counts(arrays: Sequence[Array]) -> Array:
    likeliest = np.concatenate([array.argmax(axis=-1).ravel() for array in arrays if array.size])
    return np.bincount(likeliest, minlength=arrays[0].shape[-1])
