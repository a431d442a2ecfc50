"""Find out before the work whether the disk holds the result and the original's outputs."""

import math
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.report import InputError, byte_size
from qwright.runtime.session import Feed
from qwright.runtime.sizes import dims_of


def require_room(
    scratch: Path, *, result: int = 0, outputs: int = 0, spent: int = 0, statistics: int = 0
) -> None:
    """In bytes. Of the `outputs`, `spent` are on the disk already."""
    free = shutil.disk_usage(scratch).free + spent
    if result + outputs + statistics <= free:
        return
    needs = [f"{byte_size(result)} for the result"] * bool(result)
    needs += [f"{byte_size(outputs)} for the original's outputs on the samples"] * bool(outputs)
    needs += [f"{byte_size(statistics)} for the layers' Hessians"] * bool(statistics)
    raise InputError(
        f"The disk of {scratch.parent} has {byte_size(free)} free, and the work needs"
        f" {' and '.join(needs)}. Make room{' or give fewer samples' * bool(outputs)}."
    )


def declared_output_bytes(model: ir.Model, feeds: Iterable[Feed]) -> int:
    """A lower bound that needs no run: a size that no input gives counts as 1."""
    outputs = [
        (dims_of(value), value.type.dtype.itemsize)
        for value in model.graph.outputs
        if isinstance(value.type, ir.TensorType)
        and value.shape is not None
        and value.type.dtype not in (ir.DataType.STRING, ir.DataType.UNDEFINED)
    ]
    total = 0.0
    for feed in feeds:
        sizes = {
            dim: size
            for value in model.graph.inputs
            if isinstance(given := feed.get(str(value.name)), np.ndarray)
            for dim, size in zip(dims_of(value), given.shape, strict=False)
            if isinstance(dim, str) and not dim.startswith("?")
        }
        for dims, itemsize in outputs:
            total += itemsize * math.prod(
                sizes.get(d, 1) if isinstance(d, str) else d for d in dims
            )
    return int(total)


def extrapolated_bytes(first: int, feeds: Sequence[Feed], grows_with: str | None) -> int:
    """All samples' outputs, from the `first` one's, which are in proportion to input `grows_with`.

    Without that knowledge it errs low: a smaller sample may give less, and a larger one no more.
    """
    if grows_with is not None:
        sizes = [feed[grows_with].size for feed in feeds]
    else:
        sizes = [sum(getattr(value, "size", 1) for value in feed.values()) for feed in feeds]
        sizes = [min(size, sizes[0]) for size in sizes]
    return first * sum(sizes) // sizes[0] if sizes[0] else first
