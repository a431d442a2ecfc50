"""Compare the outputs of one sample as their roles ask: masked, matched, and part by part."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.signature import Output, OutputRole, Signature
from qwright.verification.alignment import aligned_spectra, edit_distance, match_rows, warp
from qwright.verification.measures import Meter, has_non_finite
from qwright.verification.output_parts import OutputParts

MATCHED, WARPED, SPECTRA = "the rows that match", "aligned frames", "aligned spectra"
LABELS = "labels, as one-hot vectors"
_SHORTEST_SOUND = 1024


@dataclass(frozen=True)
class Compared:
    """One output on one sample."""

    meters: list[Meter]  # one for each part
    how: str | None = None
    differing: float = 0  # labels, or rows without a match
    count: float = 0


_Arrays: TypeAlias = Mapping[str, tuple[Array, Array]]  # the original's and the result's, by output


def compare_outputs(
    signature: Signature,
    parts: Mapping[str, OutputParts],
    feed: Feed,
    pairs: Mapping[str, tuple[Any, Any]],
) -> dict[str, Compared]:
    """Compare the original's and the result's value of each output in `pairs`."""
    roles = {name: signature.outputs.get(name, Output()) for name in pairs}
    selected = {name: pair for name, pair in pairs.items() if _has_rows(roles[name], *pair)}
    compared = dict(_compare_rows(selected, roles, parts))
    for name in (name for name in pairs if name not in compared):
        (expected, found), own = pairs[name], parts.get(name, OutputParts())
        if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
            compared[name] = Compared([_meter(name, expected, found)])
        elif roles[name].is_resized and (aligned := _align(name, roles[name], expected, found)):
            compared[name] = aligned
        elif expected.shape != found.shape:
            compared[name] = Compared([_meter(name, expected, found)])
        elif roles[name].role is OutputRole.LABELS:
            kept = signature.kept(name, expected.shape, feed)
            ((a, b),) = OutputParts().split(expected, found, kept)
            compared[name] = _labels(name, int((a != b).sum()), a.size)
        else:
            pieces = own.split(expected, found, signature.kept(name, expected.shape, feed))
            compared[name] = Compared([_meter(name, *piece) for piece in pieces])
    return {name: compared[name] for name in pairs}


def is_sound(array: Array) -> bool:
    """Return whether an array is one long row of samples."""
    return array.size >= _SHORTEST_SOUND and array.size == max(array.shape)


def _meter(name: str, expected: Any, found: Any) -> Meter:
    meter = Meter(name)
    meter.add(expected, found)
    return meter


def _labels(name: str, differing: float, count: float) -> Compared:
    return Compared([Meter.of_labels(name, int(differing), int(count))], LABELS, differing, count)


def _has_rows(role: Output, expected: Any, found: Any) -> bool:
    if not (role.is_selected and isinstance(expected, np.ndarray) and expected.ndim):
        return False
    axis = _row_axis(role, expected)
    return np.ndim(found) == expected.ndim and _alike_but_for(axis, expected, found)


def _alike_but_for(axis: int, a: Array, b: Array) -> bool:
    return np.array_equal(np.delete(a.shape, axis), np.delete(b.shape, axis))


def _row_axis(role: Output, array: Array) -> int:
    """Rows follow the batch, unless their number is open and there is no batch before it."""
    open_axes = [axis for axis, size in enumerate(role.sizes[:2]) if size is None]
    if role.is_resized and (open_axes or not role.sizes):
        return max(open_axes, default=0)
    return int(array.ndim > 2 or (array.ndim == 2 and not (role.is_resized and len(array) > 1)))


def _compare_rows(
    selected: _Arrays, roles: Mapping[str, Output], parts: Mapping[str, OutputParts]
) -> Iterator[tuple[str, Compared]]:
    """Outputs with as many rows, such as boxes, scores and classes, are matched together."""
    groups: dict[object, dict[str, list[Array]]] = defaultdict(dict)
    for name, pair in selected.items():
        axis = _row_axis(roles[name], pair[0])
        tables = [
            x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
            for x in pair
        ]
        groups[tables[0].shape[:2], tables[1].shape[:2]][name] = tables
    for group in groups.values():
        expected, found = zip(*group.values(), strict=True)
        matches = [
            match_rows([table[batch] for table in expected], [table[batch] for table in found])
            for batch in range(len(expected[0]))
        ]
        count = sum(math.prod(tables[0].shape[:2]) for tables in (expected, found)) / 2
        unmatched = count - sum(len(rows) for rows, _ in matches)
        for name, (a, b) in group.items():
            if roles[name].role is OutputRole.LABELS:
                yield name, _labels(name, math.ceil(unmatched), math.ceil(count))
                continue
            own = parts.get(name, OutputParts())
            meters = [Meter(name) for _ in range(own.count)]
            for batch, (rows, others) in enumerate(matches):
                pieces = own.split(a[batch, rows], b[batch, others], None)
                for meter, piece in zip(meters, pieces, strict=True):
                    meter.add(*piece)
            if has_non_finite(b) and not has_non_finite(a):
                meters[0].add(np.zeros(np.count_nonzero(~np.isfinite(b))), b[~np.isfinite(b)])
            yield name, Compared(meters, MATCHED, unmatched, count)


def _rows_of(role: Output, array: Array) -> Array:
    """Return a selected output as [rows, features], which is how its parts are found."""
    return array.reshape(-1, math.prod(array.shape[_row_axis(role, array) + 1 :]) or 1)


def _align(name: str, role: Output, expected: Array, found: Array) -> Compared | None:
    """None where the two differ in more than a length."""
    if not (expected.size and found.size and expected.ndim == found.ndim > 0):
        return None
    differing = [axis for axis in range(expected.ndim) if expected.shape[axis] != found.shape[axis]]
    open_axes = [axis for axis, size in enumerate(role.sizes) if size is None]
    axis = max(differing or open_axes or range(expected.ndim), key=lambda a: expected.shape[a])
    if not _alike_but_for(axis, expected, found):
        return None
    length, other = expected.shape[axis], found.shape[axis]
    if role.role is OutputRole.LABELS:
        a, b = (np.moveaxis(x, axis, -1).reshape(-1, x.shape[axis]) for x in (expected, found))
        return _labels(name, min(sum(map(edit_distance, a, b)), a.size), a.size)
    if has_non_finite(found) or has_non_finite(expected):
        common = [slice(None)] * axis + [slice(min(length, other))]
        meter = _meter(name, expected[tuple(common)], found[tuple(common)])
        return Compared([meter], WARPED, abs(length - other), max(length, other))
    if is_sound(expected):
        how, (a, b) = SPECTRA, aligned_spectra(expected, found)
    else:
        a, b = (np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1) for x in (expected, found))
        how, b = WARPED, b[warp(a, b)]
    return Compared([_meter(name, a, b)], how, abs(length - other), max(length, other))


def counted_values(signature: Signature, name: str, feed: Feed, array: Array) -> Array:
    """Return an output in floats, with NaN where a mask hides it."""
    role = signature.outputs.get(name, Output())
    values = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    if role.is_selected and values.ndim:
        return _rows_of(role, values)
    kept = signature.kept(name, array.shape, feed)
    return values if kept is None else np.where(kept, values, np.nan)


def find_parts(
    signature: Signature, name: str, samples: Sequence[tuple[Feed, Feed]]
) -> OutputParts:
    """Find one output's parts from feeds and the original's outputs on them."""
    role = signature.outputs.get(name, Output())
    is_aligned = role.is_resized and not role.is_selected
    if is_aligned or role.role in (OutputRole.LABELS, OutputRole.PROBABILITIES):
        return OutputParts()
    if not all(
        isinstance(x := out[name], np.ndarray) and x.dtype.kind not in "OUS" for _, out in samples
    ):
        return OutputParts()
    parts = OutputParts.of([counted_values(signature, name, f, out[name]) for f, out in samples])
    # The rows that a threshold picks are alike because of it.
    return replace(parts, centres=None) if role.is_selected else parts
