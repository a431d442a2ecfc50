"""What a few samples show in one part of a model. It is all plain data, so it can run anywhere."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qwright.graph.operators import attribute, required
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.layers import Layer
from qwright.quantization.statistics import ChannelStatistics, Moments
from qwright.runtime.parts import Part
from qwright.runtime.session import Feed
from qwright.runtime.signature import Signature

# Fixed, so that sums are taken in one order however many workers there are.
_SAMPLES_PER_SHARD = 8
_PATCHES_PER_SAMPLE = 192
_LOUDEST_ROW = 4  # times the energy of a sample's median row


@dataclass(frozen=True)
class Lens:
    """A tensor whose channels get statistics."""

    tensor: str
    is_image: bool
    is_masked: bool  # positions that a mask hides do not count


@dataclass(frozen=True)
class Window:
    """The rows that a layer's weight multiplies. A product's has no kernel."""

    tensor: str
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[int, ...] | None  # None keeps the image's size

    @staticmethod
    def of(layer: Layer) -> "Window":
        node, rank = layer.node, len(layer.kernel)
        strides, dilations = (attribute(node, n) or [1] * rank for n in ("strides", "dilations"))
        is_same = attribute(node, "auto_pad", "").startswith("SAME")
        pads = None if is_same else tuple(attribute(node, "pads") or [0] * 2 * rank)
        name = str(required(node).name)
        return Window(name, layer.kernel, tuple(strides), tuple(dilations), pads)

    def patches(self, image: Array, rng: np.random.Generator) -> Array:
        """Some of the windows, each as a row with channels innermost."""
        rank = len(self.kernel)
        spans = [(size - 1) * d + 1 for size, d in zip(self.kernel, self.dilations, strict=True)]
        pads = self.pads or [span // 2 for span in spans] * 2
        if any(pads):
            image = np.pad(image, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = sliding_window_view(np.moveaxis(image, 1, -1), spans, tuple(range(1, rank + 1)))
        steps = (slice(None, None, step) for step in (1, *self.strides, 1, *self.dilations))
        windows = np.moveaxis(windows[tuple(steps)], rank + 1, -1)
        places = windows.shape[: rank + 1]
        chosen = rng.permutation(np.prod(places))[: _PATCHES_PER_SAMPLE * len(image)]
        patches: Array = windows[np.unravel_index(chosen, places)]
        return patches.reshape(len(chosen), -1)


@dataclass(frozen=True)
class Watch:
    """With `levels_rows`, no row counts for much more than the others. In a language model, the
    first token can be a thousand times louder than the rest, and would be all that moments show.
    """

    lenses: list[Lens]
    windows: list[Window]
    signature: Signature
    later: set[str]  # what the next state must hold
    levels_rows: bool

    @property
    def taps(self) -> list[str]:
        return [lens.tensor for lens in self.lenses] + [window.tensor for window in self.windows]


@dataclass(frozen=True)
class Shard:
    first: int  # the number of its first sample
    states: Sequence[Feed]


@dataclass(frozen=True)
class Seen:
    states: list[Feed]
    statistics: list[ChannelStatistics]  # by lens
    moments: dict[Window, Moments]


def shards(states: Sequence[Feed]) -> Iterator[Shard]:
    for first in range(0, len(states), _SAMPLES_PER_SHARD):
        yield Shard(first, states[first : first + _SAMPLES_PER_SHARD])


def observe_shard(part: Part, watch: Watch, shard: Shard) -> Seen:
    statistics = [ChannelStatistics() for _ in watch.lenses]
    seen = Seen([], statistics, {window: Moments() for window in watch.windows})
    rng = np.random.default_rng(shard.first)
    for state in shard.states:
        state, tensors = part.run(state, watch.later, watch.taps)
        seen.states.append(state)
        kept_in = functools.cache(functools.partial(watch.signature.kept_inside, feed=state))
        for lens, own in zip(watch.lenses, statistics, strict=True):
            for tensor in tensors[lens.tensor]:
                rows, positions = _rows(tensor, lens.is_image)
                if (kept := kept_in(positions) if lens.is_masked else None) is None:
                    own.add(_finite(rows))
                elif kept.any():
                    own.add(_finite(rows[kept]), hidden=rows[~kept])
        for window, sums in seen.moments.items():
            for tensor in tensors[window.tensor]:
                rows, positions = _rows(tensor, bool(window.kernel))
                kept = kept_in(positions)
                if window.kernel:
                    if kept is not None:
                        tensor = np.where(kept.reshape(len(tensor), 1, -1), tensor, 0)
                    rows = window.patches(tensor, rng)
                elif kept is not None:
                    rows = rows[kept]
                if len(rows):
                    sums.add(_levelled(_finite(rows)) if watch.levels_rows else _finite(rows))
    for sums in seen.moments.values():
        sums.flush()
    return seen


def _levelled(rows: Array) -> Array:
    energy = np.einsum("rc,rc->r", rows, rows, dtype=np.float64)
    most = _LOUDEST_ROW * np.median(energy)
    if not 0 < most < energy.max():
        return rows
    levelled: Array = rows * np.sqrt(most / np.maximum(energy, most)).astype(FLOAT32)[:, np.newaxis]
    return levelled


def _rows(tensor: Array, is_image: bool) -> tuple[Array, tuple[int, ...]]:
    """Return a row of channels for each position, and the shape in which the positions lie."""
    if is_image:
        channels_first = tensor[0] if len(tensor) == 1 else tensor.swapaxes(0, 1)
        return channels_first.reshape(tensor.shape[1], -1).T, (len(tensor), *tensor.shape[2:])
    return tensor.reshape(-1, *tensor.shape[-1:] or [1]), tensor.shape[:-1]


def _finite(rows: Array) -> Array:
    """0 in place of NaN and infinity: every range holds 0 in any case."""
    rows = rows.astype(FLOAT32, copy=False)
    finite = np.isfinite(rows)
    return rows if finite.all() else np.where(finite, rows, FLOAT32.type(0))
