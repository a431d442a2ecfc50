"""Observe the tensors that may be quantized and the layers' Hessians, unless they are cached."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from qwright.graph.names import Names
from qwright.kernels.formats import Array
from qwright.quantization.calibration.activations import Activation, images_between
from qwright.quantization.calibration.cache import ArrayFile, StatisticsCache, Tensors, fingerprint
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
    of_channels = {activation: _channel_observer(activation) for activation in activations}
    of_hessians = _hessian_observers(layers)
    # Fusions change last bits, so every format taps the same tensors, whatever the cache holds.
    images = images_between(calibration.model.graph, [layer for layer in layers if layer.window])
    kinds: list[Sequence[Observer[Any]]] = [
        list(of_channels.values()),
        list(dict.fromkeys(of_hessians.values())),
    ]
    found = _statistics(calibration, kinds, {str(image.value.name) for image in images})
    for activation, observer in of_channels.items():
        if tensors := found.get(repr(observer)):
            activation.statistics = ChannelStatistics.of([tensor.numpy() for tensor in tensors])
    names = {layer: repr(observer) for layer, observer in of_hessians.items()}
    hessians = {name: Hessian.of(name, found[name]) for name in names.values() if name in found}
    return {layer: hessians[name] for layer, name in names.items() if name in hessians}


def _statistics(
    calibration: Calibration, kinds: Sequence[Sequence[Observer[Any]]], tapped: set[str]
) -> Tensors:
    """Return each observer's arrays. The kinds that the cache lacks are gathered in one pass."""
    model, samples, cache = calibration.model, calibration.samples, calibration.cache
    taps = sorted(tapped.union(observer.tensor for kind in kinds for observer in kind))
    found: Tensors = {}
    waiting: dict[str, ArrayFile] = {}
    files: dict[Observer[Any], ArrayFile] = {}
    for kind in filter(None, kinds):
        key = fingerprint(list(map(repr, kind)), taps)
        if (cached := cache.fetch(key)) is not None:
            found |= cached
        else:
            waiting[key] = ArrayFile(cache.scratch)
            files |= dict.fromkeys(kind, waiting[key])
    require_room(cache.scratch, statistics=sum(observer.nbytes for observer in files))
    for observer, statistics in run_sequentially(model, list(files), samples, cache.scratch, taps):
        for array in statistics.arrays():
            files[observer].append(repr(observer), array)
        del statistics  # before the next part runs
    for key, file in waiting.items():
        found |= cache.keep(key, file)
    return found


def _channel_observer(activation: Activation) -> ChannelObserver:
    """Return its observer. An input of the model is seen in the part of its first reader."""
    name, readers = str(activation.value.name), activation.readers
    at = readers[0].name if readers and activation.value.producer() is None else name
    blocks = activation.fast_blocks
    size = blocks.size if blocks else 0
    return ChannelObserver(
        name, at, activation.rows, not activation.holds_mask, size, activation.is_image
    )


def _hessian_observers(layers: Sequence[Layer]) -> dict[Layer, HessianObserver]:
    """Return each layer's observer. Those of one graph that multiply the same rows share one."""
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
