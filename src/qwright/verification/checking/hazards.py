"""Faults that lie in the numbers of a model's scales, which no table's row can name."""

from collections.abc import Iterator

import numpy as np

from qwright.graph.operators import DQ, Q
from qwright.targets.rows import REQUANTIZE, Effect
from qwright.verification.checking.complaints import Complaint
from qwright.verification.checking.sites import Codes, Site

_ABSURD_SCALE = 1e15  # only a mask's constant gives a range that needs it


def scale_hazards(site: Site) -> Iterator[Complaint]:
    if site.operator not in (Q, DQ):
        return
    codes = Codes(site.node, site.folded)
    if (scale := codes.scale) is None or not scale.size:
        return
    is_stored = site.folded.is_constant(codes.stored)
    if site.operator == DQ and not is_stored and _has_quantizer(codes):
        return  # its Q is named
    # A stored channel of zeros may well have a scale of zero.
    if not np.isfinite(scale).all() or not (is_stored or scale.all()):
        yield Complaint(Effect.WRONG, "its scale is zero or not finite", REQUANTIZE, True)
    elif not is_stored and np.abs(scale).max() > _ABSURD_SCALE:
        reason = f"its scale is over {_ABSURD_SCALE:.0e}, so all ordinary values become 0"
        yield Complaint(Effect.WRONG, reason, REQUANTIZE, True)


def _has_quantizer(codes: Codes) -> bool:
    before = codes.stored.producer()
    return before is not None and before.op_type == Q and before.inputs[1] is codes.node.inputs[1]
