"""`Workload`: the sample on which models are timed, and what a report says of it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from qwright.report import Timing
from qwright.runtime.decoder import Decoder
from qwright.runtime.resizing import DimNames, shapes_of, sizes_in
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature
from qwright.verification.latency import Median
from qwright.verification.speed import PROMPT_TOKENS, THREADS


@dataclass(frozen=True)
class Workload:
    feed: Feed
    names: DimNames
    signature: Signature
    on_data: bool
    asked: Collection[str] = ()  # the dims whose sizes the user gave

    def as_prompt(self, decoder: Decoder) -> "Workload":
        """Return the text's beginning, unless the user gave its length."""
        if self.names.get(decoder.ids, {}).get(self.feed[decoder.ids].ndim - 1) in self.asked:
            return self
        return replace(self, feed=decoder.shortened(self.feed, PROMPT_TOKENS))

    def record(self, ratio: Median, runs: int, *, in_turns: bool) -> Timing:
        shapes = shapes_of(self.feed)
        real, total = padding_of(self.feed, self.signature) or (None, None)
        return Timing(
            THREADS,
            "data" if self.on_data else "generated",
            sizes_in(shapes, self.names),
            {name: list(shape) for name, shape in shapes.items()},
            runs,
            in_turns,
            *ratio,
            tokens=total,
            real_tokens=real,
        )


def padding_of(feed: Feed, signature: Signature) -> tuple[int, int] | None:
    """Return how many tokens are real and how many there are, or None if none is padding."""
    masks = (signature.kept_positions(mask, feed) for mask in signature.masks)
    padded = (kept for kept in masks if kept is not None and not kept.all())
    return next(((int(kept.sum()), kept.size) for kept in padded), None)
