"""An attention mask's constant would take all of a static range, so it is made just low enough."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from qwright.graph.operators import operator, required
from qwright.kernels.formats import Array
from qwright.quantization.calibration.sequential import Observer, Sample, run_sequentially
from qwright.quantization.masks import Masks, clamp_masks, find_masks
from qwright.quantization.samples import Samples
from qwright.rewrite.editor import Editor
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, Signature

_HIDES = -1000.0  # no score is this low
_MARGIN = 16.0  # a hidden score then weighs under 1e-6 of any other


@dataclass
class _Spread:
    """The widest range of scores that no mask hides."""

    width: float = 0

    def merge(self, other: "_Spread") -> None:
        self.width = max(self.width, other.width)


class _SpreadObserver(Observer[_Spread]):
    def start(self) -> _Spread:
        return _Spread()

    def add(self, statistics: _Spread, tensor: Array, sample: Sample) -> None:
        if (shown := tensor[tensor > _HIDES / 2]).size:
            statistics.merge(_Spread(float(np.ptp(shown))))


def clamp_for_static_ranges(edit: Editor, samples: Samples, scratch: Path) -> Masks:
    masks = find_masks(edit.model, _HIDES, infinite=True)
    softmaxes = (n for value in masks.values for n in value.consumers() if operator(n) == "Softmax")
    if not (names := sorted({str(required(node).name) for node in softmaxes})):
        return Masks()
    observers = [_SpreadObserver(name, name) for name in names]
    spread = max(x.width for _, x in run_sequentially(edit.model, observers, samples, scratch))
    clamp_masks(masks, -float(np.ceil(spread + _MARGIN)), edit, infinite=True)
    return masks


def with_padding(signature: Signature, feed: Feed) -> Feed | None:
    """Return an unpadded sample with padding added, so that the ranges leave room for it."""
    changed = {}
    for name in signature.inputs_in(InputRole.MASK):
        mask, sense = feed[name], signature.inputs[name].sense
        kept = sense and sense.kept(mask)
        if sense is not None and kept is not None and kept.all() and kept.ndim in (2, 4):
            kept[..., (kept.shape[-1] + 1) // 2 :] = False
            changed[name] = sense.mask_for(kept).astype(mask.dtype)
    return {**feed, **changed} if changed else None
