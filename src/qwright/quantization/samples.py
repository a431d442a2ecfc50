"""The samples that a plan is fitted to. Those that judge it never enter this package."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from qwright.quantization.settings import PROBING
from qwright.runtime.decoder import Decoder
from qwright.runtime.holding_back import spread
from qwright.runtime.readers.spool import Spool
from qwright.runtime.session import Feed
from qwright.verification.judge import Judge

_PASSAGE = 48  # tokens. Many short texts rank the layers better than one long one.


@dataclass(frozen=True)
class Samples:
    feeds: Sequence[Feed]
    judge: Judge = field(default_factory=Judge)  # made from these samples alone

    def plus(self, more: Sequence[Feed]) -> "Samples":
        return replace(self, feeds=Spool(itertools.chain(self.feeds, more))) if more else self

    def spread(self, count: int) -> "Samples":
        """Return up to `count` of them, evenly spaced."""
        return replace(self, feeds=[self.feeds[i] for i in spread(len(self.feeds), count)])

    def passages(self, model: ir.Model, effort: str, multiply_adds: float) -> Sequence[Feed]:
        """Return the starts of a language model's texts, given all probes' work on one token."""
        limits, decoder = PROBING[effort], Decoder.of(model, self.judge.signature)
        if decoder is None or decoder.has_fixed_length or not limits.samples:
            return ()
        tokens = max(int(limits.text_multiply_adds / max(multiply_adds, 1)), limits.tokens)
        feeds, found = self.spread(min(max(tokens // _PASSAGE, 1), limits.samples)).feeds, []
        for feed in (decoder.shortened(feed, min(tokens, _PASSAGE)) for feed in feeds):
            if tokens > 0 and decoder.kept(feed).any():  # padding may come first
                found.append(feed)
                tokens -= feed[decoder.ids].size
        return found

    def for_probing(self, model: ir.Model, effort: str, multiply_adds: float) -> Sequence[Feed]:
        """Return the samples for sensitivity probes, given the work of all probes on one.

        If even one is too much, it is that with the least padding, and text is cut short.
        """
        limits, signature = PROBING[effort], self.judge.signature
        if count := int(limits.multiply_adds / multiply_adds):
            return self.spread(min(count, limits.samples)).feeds
        decoder = Decoder.of(model, signature)

        def content(feed: Feed) -> float:
            masks = (signature.kept_positions(mask, feed) for mask in signature.masks)
            share = min((float(kept.mean()) for kept in masks if kept is not None), default=1)
            return share * (np.size(feed[decoder.ids]) if decoder else 1)

        feed = max(self.feeds, key=content)
        return [decoder.shortened(feed, limits.tokens) if decoder else feed]
