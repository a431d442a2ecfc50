"""Sound, judged by its spectrum: a shift of its phase or of its timing is not heard."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from qwright.report import counted
from qwright.runtime.session import Feed
from qwright.runtime.signature import Head, InputRole, Signature
from qwright.verification.alignment import aligned_spectra
from qwright.verification.comparison import is_sound
from qwright.verification.estimates import Estimate
from qwright.verification.tasks.task import Evidence, Score, Task

_NAMED = re.compile("audio|wav|speech|pcm", re.IGNORECASE)
_OF_SOUND = re.compile("embed|feat|logit|prob|hidden", re.IGNORECASE)
_INAUDIBLE = 3e-3  # of the loudest band: 50 dB


@dataclass(frozen=True)
class Audio(Task):
    name: ClassVar[str] = "audio"
    needs: ClassVar[str] = "a waveform of 1,024 samples or more"
    floor: ClassVar[float] = 0.8
    sqnr_floor_db: ClassVar[None] = None

    @classmethod
    def fit(cls, evidence: Evidence) -> Self | None:
        for name, array in evidence.tensors.items():
            is_amount = name not in evidence.labels and array.size
            if is_amount and array.ndim and is_sound(array[0] if array.ndim > 1 else array):
                return cls((name,), noun="sound")
        return None

    def clue(self, evidence: Evidence) -> str | None:
        name, signature = self.outputs[0], evidence.signature
        role, (feed, outputs) = signature.outputs[name], evidence.samples[0]
        if role.is_resized and not role.is_selected:
            return f"'{name}' is a long signal of a predicted length"
        lengths = (feed[sound].shape[-1] for sound in signature.inputs_in(InputRole.SOUND))
        if any(0.9 < outputs[name].shape[-1] / length < 1.1 for length in lengths):
            return f"'{name}' is as long as the sound that goes in"
        is_named = _NAMED.search(name) and not _OF_SOUND.search(name) and role.head is not Head.NORM
        return f"the name of '{name}'" if is_named else None

    def scores(
        self, signature: Signature, feed: Feed, expected: Feed, found: Feed
    ) -> Iterator[Score]:
        name = self.outputs[0]
        kept = signature.kept(name, expected[name].shape, feed)
        both = [np.atleast_2d(outputs[name]) for outputs in (expected, found)]
        if kept is not None and both[0].shape == both[1].shape:
            both = [np.where(kept, sounds, 0) for sounds in both]
        for sound, other in zip(*both, strict=False):
            if not (np.isfinite(sound).all() and sound.any()):
                continue
            a, b = aligned_spectra(sound, np.nan_to_num(other, posinf=0, neginf=0))
            likeness = max(0, 1 - np.linalg.norm(a - b) / np.linalg.norm(a))
            likeness *= min(sound.size, other.size) / max(sound.size, other.size)
            quiet = _INAUDIBLE * a.max()
            distance = np.square(np.log((a + quiet) / (b + quiet))).mean()
            yield Score(1 - likeness, 1, float(distance))

    def disagreement(self, scores: Sequence[Score]) -> Estimate:
        return Estimate(*np.array([score[:2] for score in scores], float).T)

    def summary(self, scores: Sequence[Score]) -> str:
        likeness = 1 - self.disagreement(scores).value
        return f"spectra {likeness:.1%} alike on {counted(len(scores), self.noun)}"
