"""Keep some samples away from all fitting, so that they can judge it."""

import pickle
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from qwright.report import counted
from qwright.runtime.data import Data
from qwright.runtime.session import Feed

_ONE_IN, _MOST_HELD_BACK = 4, 64


def hold_back(data: Data, can_judge: Callable[[Feed], bool] = bool) -> tuple[Data, Data]:
    """Return the samples to fit to, and those that judge. Too few to split serve as both.

    One is drawn from each stretch of the data, which often comes sorted by class or by length, or
    goes through the classes in turn. The copies of a sample all go the same way.
    """
    digests = list(map(digest_of_feed, data.feeds))
    firsts = {digest: index for index, digest in reversed(list(enumerate(digests)))}
    distinct = [digests[index] for index in sorted(firsts.values()) if can_judge(data.feeds[index])]
    if not (count := min(len(distinct) // _ONE_IN, _MOST_HELD_BACK)):
        return data, data.take(sorted(firsts.values()))
    edges = np.arange(count + 1) * len(distinct) // count
    held = [distinct[index] for index in np.random.default_rng(0).integers(edges[:-1], edges[1:])]
    fitted = [index for index, digest in enumerate(digests) if digest not in held]
    return data.take(fitted), data.take([firsts[digest] for digest in held])


def overlap_warnings(fitted: Sequence[Feed], judging: Sequence[Feed]) -> list[str]:
    known = set(map(digest_of_feed, fitted))
    if not (count := sum(digest_of_feed(feed) in known for feed in judging)):
        return []
    return [
        f"--data holds {counted(count, 'sample')} of --eval-data too, so the figures are better"
        " than new data will give."
    ]


def spread(total: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices."""
    count = min(count, total)
    return [index * total // count for index in range(count)]


def digest_of_feed(feed: Feed) -> bytes:
    digest = xxhash.xxh3_128()
    for name in sorted(feed):
        is_plain = isinstance(value := feed[name], np.ndarray) and value.dtype.kind != "O"
        digest.update(f"{name}{getattr(value, 'shape', '')}".encode())
        digest.update(value.tobytes() if is_plain else pickle.dumps(value))
    return digest.digest()
