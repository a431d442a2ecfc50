"""Each layer's noise, and that of its quantizers, added up over the samples."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import TensorHistogram
from qwright.runtime.session import Feed
from qwright.verification.layers.noise import Noise, counted_places, decibels
from qwright.verification.layers.quantizers import Quantizer, quantizers_before
from qwright.verification.layers.twins import Pair, Twin, Twins

_MOST_SAMPLES = 32
_SPILLED_BYTES = 512 << 20  # which bounds the time as well


@dataclass(eq=False)
class Layer:
    twin: Twin
    inputs: list[Quantizer]
    output: Quantizer | None
    noise: Noise = field(default_factory=Noise)

    @property
    def quantizers(self) -> list[Quantizer]:
        return [self.output, *self.inputs] if self.output else self.inputs

    @property
    def own_db(self) -> float:
        return decibels(self.noise.signal, self.noise.own)

    @property
    def is_spoiled_by_output(self) -> bool:
        """Whether most of its own error arises where its result is quantized."""
        output = self.output
        return output is not None and output.clipping + output.rounding > self.noise.own / 2


def measure(pair: Pair, twins: Twins, feeds: Sequence[Feed]) -> tuple[dict[str, Layer], list[int]]:
    """The layers that could be measured, and the samples on which they were."""
    stops = {twin.result.values[-1] for twin in twins.values()}
    layers = {
        name: Layer(
            twin,
            quantizers_before(twin.result, stops, pair.result.constants),
            Quantizer(twin.result.tail, twin.result.grid) if twin.result.grid else None,
        )
        for name, twin in twins.items()
    }
    samples, measured = _run_more(pair, layers, feeds), set()
    for sample, name, local in pair.local_values(twins, twins, samples):
        layer = layers[name]
        point = layer.twin.original
        original, found = pair.original.real(point, sample), pair.value(layer.twin, sample)
        if original is None or found is None or not original.shape == found.shape == local.shape:
            continue
        measured.add(name)
        kept = pair.original.kept(original, sample)
        layer.noise.add(original, local, found, counted_places(point, original, kept))
        if layer.output is not None:
            layer.output.add(local, counted_places(point, local, kept), layer.twin.gain)
        for quantizer in layer.inputs:
            if quantizer.grid and (given := _given(pair, quantizer, sample)) is not None:
                quantizer.add(given, counted_places(None, given, pair.result.kept(given, sample)))
    return {name: layer for name, layer in layers.items() if name in measured}, samples


def histograms(
    pair: Pair, layers: Iterable[Layer], twins: Twins, samples: Sequence[int]
) -> Iterator[TensorHistogram]:
    """Of the original's values. Where a quantizer's tensor has no twin, of the result's own."""
    by_tensor, seen = {twin.result.tail: twin for twin in twins.values()}, set()

    def arrays(quantizer: Quantizer) -> Iterator[Array]:
        twin = by_tensor.get(quantizer.tensor)
        for sample in samples:
            array = (
                pair.original.real(twin.original, sample)
                if twin
                else _given(pair, quantizer, sample)
            )
            if array is not None:
                places = counted_places(
                    twin.original if twin else None, array, pair.original.kept(array, sample)
                )
                array = array if twin is None or twin.gain is None else array * twin.gain
                yield array if places is None else np.where(places, array, np.nan)

    for quantizer in (quantizer for layer in layers for quantizer in layer.quantizers):
        if quantizer.tensor not in seen:
            seen.add(quantizer.tensor)
            twin = by_tensor.get(quantizer.tensor)
            name = twin.original.tail if twin else quantizer.tensor
            if found := quantizer.histogram(name, functools.partial(arrays, quantizer)):
                yield found


def _given(pair: Pair, quantizer: Quantizer, sample: int) -> Array | None:
    name, side = quantizer.tensor, pair.result
    given: Array | None = side.tensors[sample].get(name, side.feeds[sample].get(name))
    return given


def _run_more(pair: Pair, layers: Mapping[str, Layer], feeds: Sequence[Feed]) -> list[int]:
    """As many as their tensors' size allows. Those that take other branches are left out."""
    sides = pair.original, pair.result
    each = sum(side.tensors[0].nbytes for side in sides)
    count = min(len(feeds), _MOST_SAMPLES, 1 + _SPILLED_BYTES // max(each, 1))
    more = [feeds[index * len(feeds) // count] for index in range(1, count)]
    theirs = {layer.twin.result.tail for layer in layers.values()}
    theirs |= {quantizer.tensor for layer in layers.values() for quantizer in layer.inputs}
    pair.original.record(more, layers)
    pair.result.record(more, theirs)
    branches = [[p.guards for side in sides for p in side.pieces_run(i)] for i in range(count)]
    return [sample for sample in range(count) if branches[sample] == branches[0]]
