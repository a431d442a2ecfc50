"""Observe the tensors that may be quantized and the layers' Hessians, unless they are cached."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qwright.graph.names import Names
from qwright.kernels.formats import Array
from qwright.quantization.calibration.activations import Activation, images_between
from qwright.quantization.calibration.cache import StatisticsCache
from qwright.quantization.calibration.hessians import Hessian, HessianObserver, block_widths
from qwright.quantization.calibration.sequential import Observer, Sample, run_sequentially
from qwright.quantization.calibration.statistics import ChannelStatistics
from qwright.quantization.layers import Layer
from qwright.quantization.rows import Rows
from qwright.quantization.samples import Samples
from qwright.verification.room import require_room


@dataclass(frozen=True)
class Calibration:
    """A model with the samples to run it on."""

    model: ir.Model
    samples: Samples
    cache: StatisticsCache

    @staticmethod
    def cached(model: ir.Model, samples: Samples, cache: StatisticsCache) -> "Calibration":
        Names(model)  # observers know tensors by name
        return Calibration(model, samples, cache.of(model, samples.feeds))


@dataclass(frozen=True)
class ChannelObserver(Observer[ChannelStatistics]):
    rows: Rows
    is_masked: bool  # positions that a mask hides do not count
    block_size: int
    is_image: bool

    def start(self) -> ChannelStatistics:
        return ChannelStatistics(self.block_size, is_image=self.is_image)

    def add(self, statistics: ChannelStatistics, tensor: Array, sample: Sample) -> None:
        moved = self.rows.channels_last(tensor)
        rows = moved.reshape(-1, moved.shape[-1])
        if (kept := sample.kept(moved.shape[:-1]) if self.is_masked else None) is None:
            statistics.add(rows)
        elif kept.any():
            statistics.add(rows[kept], hidden=rows[~kept])


def observe(
    calibration: Calibration, activations: Sequence[Activation], layers: Sequence[Layer]
) -> dict[Layer, Hessian]:
    """Fill in each activation's statistics, and return the Hessians of these layers."""
    model, samples, cache = calibration.model, calibration.samples, calibration.cache
    of_channels = list(map(_channel_observer, activations))
    of_hessians = _hessian_observers(layers)
    # Fusions change last bits, so every format taps the same tensors, whatever the cache holds.
    images = images_between(model.graph, [layer for layer in layers if layer.window])
    every: tuple[Observer[Any], ...] = (*of_channels, *of_hessians.values())
    tapped = sorted({*(str(image.value.name) for image in images), *(x.tensor for x in every)})
    names = list(map(repr, of_channels))
    keys = ("channels", names, tapped), ("hessians", list(map(repr, of_hessians.values())), tapped)
    channels, hessians = map(cache.fetch, keys)
    observers: list[Observer[Any]] = [*of_channels] if channels is None else []
    observers += dict.fromkeys(of_hessians.values()) if hessians is None else ()
    require_room(cache.scratch, statistics=sum(observer.nbytes for observer in observers))
    gathered: list[tuple[str, Array]] = []

    def hessian_arrays() -> Iterator[tuple[str, Array]]:
        for observer, found in run_sequentially(model, observers, samples, cache.scratch, tapped):
            arrays = [(repr(observer), array) for array in found.arrays()]
            if isinstance(observer, HessianObserver):
                yield from arrays
            else:
                gathered.extend(arrays)
            del found, arrays  # before the next part runs

    if hessians is None and of_hessians:
        hessians = cache.keep(keys[1], hessian_arrays())
    else:
        list(hessian_arrays())
    if channels is None and activations:
        channels = cache.keep(keys[0], gathered)
    for activation, name in zip(activations, names, strict=True):
        if channels and name in channels:
            activation.statistics = ChannelStatistics.of([t.numpy() for t in channels[name]])
    found = {name: Hessian.of(name, tensors) for name, tensors in (hessians or {}).items()}
    return {x: found[repr(own)] for x, own in of_hessians.items() if repr(own) in found}


def _channel_observer(activation: Activation) -> ChannelObserver:
    """An input of the model is seen in the part of its first reader."""
    name, readers = str(activation.value.name), activation.readers
    at = readers[0].name if readers and activation.value.producer() is None else name
    blocks = activation.fast_blocks
    size = blocks.size if blocks else 0
    return ChannelObserver(
        name, at, activation.rows, not activation.holds_mask, size, activation.is_image
    )


def _hessian_observers(layers: Sequence[Layer]) -> dict[Layer, HessianObserver]:
    """Layers of one graph that multiply the same rows share their Hessian."""
    alike: dict[tuple[ir.Value, Rows, ir.Graph | None], list[Layer]] = defaultdict(list)
    for layer in layers:
        if layer.weight.rows is not None and layer.groups == 1:
            alike[layer.input, layer.weight.rows, layer.node.graph].append(layer)
    observers: dict[Layer, HessianObserver] = {}
    for (value, rows, _), readers in alike.items():
        widths = block_widths(*max(layer.matrix.shape for layer in readers))
        observers |= dict.fromkeys(
            readers, HessianObserver(str(value.name), readers[0].name, rows, widths)
        )
    return observers
