"""An attention mask's constant would take all of a static range, so it is made just low enough."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from qwright.graph.operators import operator, required
from qwright.graph.skeleton import Skeleton
from qwright.quantization.masks import Masks, clamp_masks, find_masks
from qwright.rewrite.editor import Editor
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, Signature
from qwright.runtime.taps import Taps

_HIDES = -1000.0  # no score is this low
_MARGIN = 16.0  # a hidden score then weighs under 1e-6 of any other


def clamp_for_static_ranges(edit: Editor, feeds: Sequence[Feed], scratch: Path) -> Masks:
    masks = find_masks(edit.model, _HIDES, infinite=True)
    softmaxes = (n for value in masks.values for n in value.consumers() if operator(n) == "Softmax")
    if not (names := sorted({str(required(node).name) for node in softmaxes})):
        return Masks()
    taps, spread = Taps(Skeleton.of(edit.model), names, scratch), 0.0
    for feed in feeds:
        for scores in (array for arrays in taps.run(feed)[1].values() for array in arrays):
            if (shown := scores[scores > _HIDES / 2]).size:
                spread = max(spread, float(np.ptp(shown)))
    clamp_masks(masks, -float(np.ceil(spread + _MARGIN)), edit, infinite=True)
    return masks


def with_padding(signature: Signature, feed: Feed) -> Feed | None:
    """Samples without padding would leave no room for it in the ranges."""
    changed = {}
    for name in signature.inputs_in(InputRole.MASK):
        mask, sense = feed[name], signature.inputs[name].sense
        kept = sense and sense.kept(mask)
        if sense is not None and kept is not None and kept.all() and kept.ndim in (2, 4):
            kept[..., (kept.shape[-1] + 1) // 2 :] = False
            changed[name] = sense.mask_for(kept).astype(mask.dtype)
    return {**feed, **changed} if changed else None
