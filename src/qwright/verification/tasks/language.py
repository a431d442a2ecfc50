"""The next token, along the original's text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.report import PredictionError, counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, OutputRole, Signature
from qwright.verification.language import compare_logits
from qwright.verification.tasks.task import KL_AS_NOISE, Evidence, Score, Task, kept_places


@dataclass(frozen=True)
class Language(Task):
    """Its floor is on the KL divergence. Even a faithful model flips tokens that nearly tie."""

    name: ClassVar[str] = "language"
    needs: ClassVar[str] = "logits of the shape [batch, positions, vocabulary]"
    sqnr_floor_db: ClassVar[None] = None  # a shift of all logits, for one, changes no prediction
    loss_as_noise: ClassVar[float] = KL_AS_NOISE

    ids: str | None = None  # the text that the logits predict

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        signature = evidence.signature
        named = [n for n in signature.outputs_in(OutputRole.TOKEN_LOGITS) if n in evidence.names]
        ranked = [name for name, array in evidence.floats.items() if array.ndim == 3]
        if not (logits := [n for n in named if n in ranked or not evidence.samples] or ranked):
            return None
        caches = tuple(signature.outputs_in(OutputRole.CACHE))
        return cls((logits[0],), caches, ids=next(iter(signature.inputs_in(InputRole.IDS)), None))

    def clue(self, evidence: Evidence) -> str | None:
        name, signature = self.outputs[0], evidence.signature
        contents = [one for one in signature.inputs.values() if one.is_content]
        is_right_kind = (len(contents) > 1) == isinstance(self, Generation)
        if is_right_kind and signature.outputs[name].role is OutputRole.TOKEN_LOGITS:
            return "an output scores each row of the embedding table"
        return None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        a, b = (outputs[self.outputs[0]] for outputs in (expected, found))
        if a.ndim != 3 or not a.size:
            return
        divergence, *normalizers = compare_logits(a, b)
        kept = kept_places(signature, self.outputs[0], feed, a)[..., 0]
        counts, differs = kept & np.isfinite(normalizers[0]), a.argmax(-1) != b.argmax(-1)
        ids = np.asarray(feed.get(str(self.ids), ()))
        for row in np.flatnonzero(counts.any(axis=1)):
            surprise = np.zeros(3)  # of either model at the tokens that came next, and their count
            if ids.shape == a.shape[:2]:
                is_target = kept[row] & (ids[row] >= 0) & (ids[row] < a.shape[2])
                (places,) = np.nonzero(counts[row, :-1] & is_target[1:])
                for side, logits in enumerate((a, b)):
                    chosen = logits[row, places, ids[row, places + 1]].astype(float)
                    with np.errstate(invalid="ignore"):
                        surprise[side] = (normalizers[side][row, places] - chosen).sum()
                surprise[2] = len(places)
            own, count = counts[row], int(counts[row].sum())
            yield Score(differs[row, own].sum(), count, divergence[row, own].sum(), count, surprise)

    def summary(self, scores: Sequence[Score]) -> str:
        errors, count = (round(sum(score[i] for score in scores)) for i in (0, 1))
        same = f"same next token at {count - errors:,} of {counted(count, 'position')}"
        return f"{same} in {counted(len(scores), self.noun)}"

    def predictions(self, scores: Sequence[Score], *, with_perplexity: bool) -> PredictionError:
        found = self.disagreement(scores)
        count, divergence = round(found.weights.sum()), self.loss(scores).value
        error = PredictionError(self.outputs[0], count, divergence, 1 - found.value)
        *surprise, predicted = np.sum([score.detail for score in scores], axis=0)
        if with_perplexity and predicted:
            with np.errstate(over="ignore"):
                perplexities = np.exp(np.divide(surprise, predicted)).tolist()
            error.perplexity_before, error.perplexity_after = perplexities
        return error


@dataclass(frozen=True)
class Generation(Language):
    """A decoder that also reads an encoder's state."""

    name: ClassVar[str] = "generation"
