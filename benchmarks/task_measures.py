"""What users lose, in each task's own terms. Each takes feeds, and both models' outputs on them."""

import itertools

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import log_softmax, softmax

from benchmarks import harness

WORD_GAP, BLANK = 4, 0  # in wav2vec2's vocabulary
CONFIDENT, OVERLAP = 0.5, 0.5


def real_tokens(feeds, outputs):
    kept = (feed["attention_mask"] == 1 for feed in feeds)
    return np.concatenate([found[0][mask] for mask, found in zip(kept, outputs, strict=True)])


def token_sqnr(feeds, expected, found):
    return harness.sqnr(real_tokens(feeds, expected), real_tokens(feeds, found))


def pooled_cosine(feeds, expected, found):
    def pooled(outputs):
        pairs = zip(feeds, outputs, strict=True)
        means = np.array([real_tokens([feed], [output]).mean(axis=0) for feed, output in pairs])
        return means / np.linalg.norm(means, axis=1, keepdims=True)

    return (pooled(expected) * pooled(found)).sum(axis=1).mean()


def same_top1(_feeds, expected, found):
    return np.mean([a[0].argmax() == b[0].argmax() for a, b in zip(expected, found, strict=True)])


def same_token_labels(feeds, expected, found):
    return np.mean(real_tokens(feeds, expected).argmax(1) == real_tokens(feeds, found).argmax(1))


def same_order(_feeds, expected, found):
    a, b = (np.ravel([output[0] for output in outputs]) for outputs in (expected, found))
    pairs = np.triu_indices(len(a), 1)
    return np.mean((np.sign(a - a[:, None]) == np.sign(b - b[:, None]))[pairs])


def token_kl(feeds, expected, found):
    a, b = (log_softmax(real_tokens(feeds, outputs), axis=1) for outputs in (expected, found))
    return (np.exp(a) * (a - b)).sum(axis=1).mean()


def words_changed(_feeds, expected, found):
    def words(outputs):
        letters = [token for token, _ in itertools.groupby(outputs[0][0].argmax(-1))]
        spelled = (token for token in letters if token != BLANK)
        groups = itertools.groupby(spelled, lambda token: token == WORD_GAP)
        return [tuple(word) for is_gap, word in groups if not is_gap]

    pairs = [(words(a), words(b)) for a, b in zip(expected, found, strict=True)]
    return sum(edit_distance(*pair) for pair in pairs) / sum(len(a) for a, _ in pairs)


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def box_f1(_feeds, expected, found):
    """Of DETR's confident boxes, matched by class and overlap."""

    def detections(outputs):
        scores, boxes = softmax(outputs[0][0], axis=1)[:, :-1], outputs[1][0]
        kept = scores.max(axis=1) > CONFIDENT
        centre, half = boxes[kept, :2], boxes[kept, 2:] / 2
        return scores[kept].argmax(axis=1), centre - half, centre + half

    matched = total = 0
    for pair in zip(expected, found, strict=True):
        (class_a, low_a, high_a), (class_b, low_b, high_b) = map(detections, pair)
        sides = np.minimum(high_a[:, None], high_b) - np.maximum(low_a[:, None], low_b)
        shared = sides.clip(0).prod(axis=2)
        union = (high_a - low_a).prod(axis=1)[:, None] + (high_b - low_b).prod(axis=1) - shared
        fits = (shared >= OVERLAP * union) & (class_a[:, None] == class_b)
        matched += fits[linear_sum_assignment(fits, maximize=True)].sum()
        total += len(class_a) + len(class_b)
    return 2 * matched / total
