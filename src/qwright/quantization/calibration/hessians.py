"""The Hessian of a layer's squared error: the sum of outer products of the rows it multiplies."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import FLOAT32, FLOAT64, Array
from qwright.quantization.calibration.sequential import Observer, Sample
from qwright.quantization.calibration.statistics import finite, without_outlier_rows
from qwright.quantization.rows import Rows

# Only blocks along the diagonal are kept, so that memory and time go with the weight's own size.
_WIDTH_PER_COLUMN, _LEAST_WIDTH, _MOST_WIDTH = 4, 1 << 10, 1 << 14
_ALIGNMENT = 256  # no block of a weight lies in two of them
_WAITING_ELEMENTS = 1 << 21
_STEADY = 0.8  # of an input's energy, held by its mean


def block_widths(inner_size: int, columns: int) -> tuple[int, ...]:
    most = min(max(_WIDTH_PER_COLUMN * columns, _LEAST_WIDTH), _MOST_WIDTH)
    count = -(-inner_size // most)
    width = -(-inner_size // (count * _ALIGNMENT)) * _ALIGNMENT
    return tuple(min(width, inner_size - start) for start in range(0, inner_size, width))


class HessianSums:
    def __init__(self, widths: Sequence[int]) -> None:
        self.rows, self._ends = 0, np.cumsum(widths)[:-1]
        self._waiting: list[Array] = []
        self._sums: list[Array] = []  # of the rows, and then each block

    def add(self, rows: Array) -> None:
        """One tall product is far faster than many short ones, so rows wait for `flush`."""
        self._waiting.append(np.array(rows, order="C"))
        self.rows += len(rows)
        if sum(each.size for each in self._waiting) >= _WAITING_ELEMENTS:
            self.flush()

    @np.errstate(over="ignore", invalid="ignore")
    def flush(self) -> None:
        if self._waiting:
            rows, self._waiting = np.concatenate(self._waiting), []
            blocks = (part.T @ part for part in np.split(rows, self._ends, axis=1))
            self._include([rows.sum(axis=0), *blocks])

    def merge(self, other: "HessianSums") -> None:
        self.rows += other.rows
        self._include(other._sums)

    @np.errstate(over="ignore", invalid="ignore")
    def _include(self, sums: list[Array]) -> None:
        for own, more in zip(self._sums, sums, strict=False):
            own += more
        self._sums = self._sums or sums

    def arrays(self) -> Iterator[Array]:
        """Yield what `Hessian.of` takes, or nothing if no row was seen."""
        if self._sums:
            with np.errstate(over="ignore", invalid="ignore"):
                energy = sum(np.trace(block, dtype=FLOAT64) for block in self._sums[1:])
            yield np.array([self.rows, energy], FLOAT64)
            yield from self._sums


@dataclass(frozen=True)
class HessianObserver(Observer[HessianSums]):
    rows: Rows
    widths: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return sum(4 * width**2 for width in self.widths)

    def start(self) -> HessianSums:
        return HessianSums(self.widths)

    def add(self, statistics: HessianSums, tensor: Array, sample: Sample) -> None:
        moved = self.rows.channels_last(tensor)
        kept = sample.kept(moved.shape[:-1])
        if (window := self.rows.window) is not None:
            if kept is not None:
                tensor = np.where(kept.reshape(len(tensor), 1, -1), tensor, 0)
            statistics.add(finite(window.patches(tensor, sample.rng)))
        elif kept is None or kept.any():
            rows = moved.reshape(-1, moved.shape[-1])
            statistics.add(without_outlier_rows(finite(rows if kept is None else rows[kept])))

    def finish(self, statistics: HessianSums) -> None:
        statistics.flush()


@dataclass(frozen=True, eq=False)
class Hessian:
    """Its blocks stay on disk until they are read."""

    name: str
    rows: int
    energy: float
    total: Array  # of the rows
    blocks: Sequence[ir.TensorProtocol]

    @staticmethod
    def of(name: str, tensors: Sequence[ir.TensorProtocol]) -> "Hessian":
        (rows, energy), total = tensors[0].numpy(), tensors[1].numpy()
        return Hessian(name, int(rows), float(energy), total, tensors[2:])

    @property
    def widths(self) -> list[int]:
        return [block.shape.numpy()[0] for block in self.blocks]

    @functools.cached_property
    def mean(self) -> Array:
        return np.asarray(self.total / FLOAT32.type(self.rows))

    @property
    def is_steady(self) -> bool:
        """Whether the rows are mostly their mean."""
        return bool(_STEADY * self.energy < self.total.astype(float) @ self.mean)

    @np.errstate(over="ignore", invalid="ignore")
    def diagonal(self, *, centred: bool) -> Array:
        """Return each channel's energy."""
        energy = np.concatenate([np.diagonal(block.numpy()).copy() for block in self.blocks])
        return np.asarray(energy - self.total * self.mean if centred else energy)

    @np.errstate(over="ignore", invalid="ignore")
    def read(self, factors: Array | None, *, centred: bool) -> list[Array]:
        """Return the blocks for rows that are divided by `factors`, after any centring."""
        found, start = [], 0
        for tensor in self.blocks:
            block = tensor.numpy()
            own, start = slice(start, start + len(block)), start + len(block)
            if centred:
                block = block - np.outer(self.total[own], self.mean[own])
            if factors is not None:
                block = block / factors[own]
                block /= factors[own, np.newaxis]
            found.append(block)
        return found
