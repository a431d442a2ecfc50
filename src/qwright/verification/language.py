"""The KL divergence of logits, and whether a language model is causal."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.decoder import Decoder
from qwright.runtime.session import Feed

_CHUNK = 1 << 16  # logits worked on at once, or one position's if more: they stay in the cache
_LEAK = 1e-3  # of the largest logit. A causal model's do not move at all with later tokens.


def kl_divergence(expected_logits: Array, found_logits: Array) -> Array:
    """KL(expected || found) in nats, for each position. The last axis is the vocabulary."""
    return np.asarray(compare_logits(expected_logits, found_logits)[0])


def compare_logits(expected: Array, found: Array) -> Array:
    """Return, stacked, each position's KL divergence and the log-sum-exp of either's logits."""
    *positions, vocabulary = expected.shape
    expected, found = expected.reshape(-1, vocabulary), found.reshape(-1, vocabulary)
    figures = np.empty((3, len(expected)))
    step = max(1, _CHUNK // vocabulary)
    with np.errstate(all="ignore"):
        for start in range(0, len(expected), step):
            rows = slice(start, start + step)
            figures[:, rows] = _compared_rows(expected[rows], found[rows])
    return figures.reshape(3, *positions)


def _compared_rows(expected: Array, found: Array) -> tuple[Array, Array, Array]:
    (a, top_a), (b, top_b) = _below_top(expected), _below_top(found)
    weights = np.exp(a)
    sum_a, sum_b = (w.sum(axis=1).astype(np.float64) for w in (weights, np.exp(b)))
    a -= b
    a *= weights
    gap = a.sum(axis=1)
    if np.isnan(gap).any():  # a token that the original rules out with -inf adds nothing
        gap = a.sum(axis=1, where=weights != 0)
    divergence = np.maximum(gap / sum_a + np.log(sum_b / sum_a), 0)
    return divergence, top_a + np.log(sum_a), top_b + np.log(sum_b)


def _below_top(logits: Array) -> tuple[Array, Array]:
    shifted = logits.astype(np.float32)
    top = shifted.max(axis=1)
    shifted -= top[:, None]
    return shifted, top


def _scores(logits: Array, ids: Array) -> bool:
    """Whether the logits are laid out as the model's interface suggested."""
    fits = logits.ndim == 3 and ids.ndim == 2 and len(logits) == len(ids)
    return fits and logits.size > 0 and logits.shape[1] <= ids.shape[1]


def is_causal(
    decoder: Decoder, run: Callable[[Feed], Mapping[str, Any]], feed: Feed, logits: Array
) -> bool | None:
    """Whether the first token's logits ignore later tokens. None if this feed cannot tell.

    Those of a masked language model do not, so it neither decodes nor has a perplexity.
    """
    ids = feed[decoder.ids]
    if not _scores(logits, ids):
        return False
    if decoder.cache or logits.shape[1] < ids.shape[1] or decoder.sizes[decoder.ids][1:] == [1]:
        return True
    places = np.flatnonzero(decoder.kept(feed)[0])
    if len(places) < 2:
        return None
    first, later, other = places[0], places[1:], ids.copy()
    other[0, later] = np.where(ids[0, later] > 0, ids[0, later] - 1, 1)
    again = run({**feed, decoder.ids: other})[decoder.logits]
    before, after = (scores[0, first].astype(np.float64) for scores in (logits, again))
    finite = np.isfinite(before)
    scale = np.abs(before[finite]).max(initial=0)
    return bool(np.allclose(before[finite], after[finite], rtol=0, atol=_LEAK * scale))
