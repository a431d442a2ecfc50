"""Bring a sample to other sizes by repeating or cutting it, so that it can be timed there."""

from collections.abc import Mapping
from typing import TypeAlias

import numpy as np

from qwright.kernels.formats import Array
from qwright.runtime.session import Feed
from qwright.runtime.signature import InputRole, Signature

Shape: TypeAlias = tuple[int, ...]
DimNames: TypeAlias = Mapping[str, Mapping[int, str]]
"""For each input, the name of each of its open axes."""


def shapes_of(feed: Feed) -> dict[str, Shape]:
    return {name: value.shape for name, value in feed.items() if isinstance(value, np.ndarray)}


def sizes_in(shapes: Mapping[str, Shape], names: DimNames) -> dict[str, int]:
    """Return the size that each named dim has in inputs of these shapes."""
    return {
        dim: shapes[name][axis]
        for name, axes in names.items()
        for axis, dim in axes.items()
        if axis < len(shapes.get(name, ()))
    }


def shapes_at(
    shapes: Mapping[str, Shape], names: DimNames, sizes: Mapping[str, int], signature: Signature
) -> dict[str, Shape]:
    """Return the shapes with these sizes in place. A mask over a cache grows with the tokens."""
    new = {
        name: tuple(
            sizes.get(names.get(name, {}).get(axis, ""), size) for axis, size in enumerate(shape)
        )
        for name, shape in shapes.items()
    }
    if signature.inputs_in(InputRole.CACHE):
        before, after = (token_count(each, signature) for each in (shapes, new))
        for mask in (name for name in signature.masks if "encoder" not in name):
            covered, declared = shapes.get(mask, ())[-1:], signature.inputs[mask].sizes[-1:]
            is_given = names.get(mask, {}).get(len(shapes.get(mask, ())) - 1) in sizes
            if covered == (before,) and not (any(declared) or is_given):
                new[mask] = (*new[mask][:-1], after)
    return new


def token_count(shapes: Mapping[str, Shape], signature: Signature) -> int:
    """Return the tokens of a row, with those in the cache."""
    ids = (shapes[name][-1] for name in signature.inputs_in(InputRole.IDS) if shapes.get(name))
    return max(ids, default=0) + _cached(shapes, signature)


def resized(feed: Feed, shapes: Mapping[str, Shape], signature: Signature) -> Feed:
    """Return the feed in these shapes. Its padding stays, and the added positions are real."""
    masks = (signature.kept_positions(mask, feed) for mask in signature.masks)
    padded = [kept for kept in masks if kept is not None]
    result = dict(feed)
    for name, shape in shapes.items():
        for axis, (old, new) in enumerate(zip(feed[name].shape, shape, strict=True)):
            if old != new:
                is_batch = axis == 0 and len(shape) > 1
                kept = next((x for x in padded if x.shape[1] == old and not is_batch), None)
                result[name] = _along(result[name], axis, new, kept)
    before = shapes_of(feed)
    if token_count(before, signature) != token_count(shapes, signature):
        for name in signature.inputs_in(InputRole.POSITIONS):
            if (shape := shapes.get(name, ())) and feed[name].dtype.kind in "iu":
                positions = _cached(shapes, signature) + np.arange(shape[-1])
                result[name] = np.broadcast_to(positions, shape).astype(feed[name].dtype, order="C")
    for name in signature.inputs_in(InputRole.LENGTHS):
        result[name] = _lengths(result[name], before, shapes, signature)
    return result


def _cached(shapes: Mapping[str, Shape], signature: Signature) -> int:
    """Return the tokens in the cache, which lie along its first open axis after the batch."""
    for name in signature.inputs_in(InputRole.CACHE):
        sizes = signature.inputs[name].sizes
        axes = [axis for axis in range(1, len(sizes)) if sizes[axis] is None]
        if axes and name in shapes and "encoder" not in name:
            return shapes[name][axes[0]]
    return 0


def _along(array: Array, axis: int, size: int, kept: Array | None) -> Array:
    """`kept` says which positions of this axis are real, for each row."""
    if (old := array.shape[axis]) == 0:  # an empty cache has nothing to repeat
        return np.zeros((*array.shape[:axis], size, *array.shape[axis + 1 :]), array.dtype)
    rows = np.ones(old) if kept is None else kept.sum(axis=0)
    real = np.flatnonzero(rows == rows.max())  # in every row, as a rule
    if size < old:
        indices = min(real[0], old - size) + np.arange(size)
    else:
        indices = np.insert(np.arange(old), real[-1] + 1, np.resize(real, size - old))
    return np.asarray(array.take(indices, axis))


def _lengths(
    lengths: Array, before: Mapping[str, Shape], after: Mapping[str, Shape], signature: Signature
) -> Array:
    """Return each row's length, once the axis that it counts along has changed."""
    for name in (name for name, one in signature.inputs.items() if one.is_content):
        for old, new in zip(before.get(name, ())[1:], after.get(name, ())[1:], strict=True):
            if old != new and old >= lengths.max(initial=0):
                return np.asarray(np.minimum(lengths + max(new - old, 0), new), lengths.dtype)
    return lengths
