"""Round the weights of a plan: by GPTQ where there is a Hessian, and otherwise to nearest."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qwright.kernels.blocks import BlockFormat
from qwright.kernels.execute import on_threads, thread_count
from qwright.kernels.formats import UINT8, Array
from qwright.quantization.algorithms import rtn
from qwright.quantization.algorithms.gptq import Gptq
from qwright.quantization.calibration.cache import StatisticsCache, fingerprint
from qwright.quantization.calibration.hessians import Hessian
from qwright.quantization.layers import ALL, Layer, WeightMatrix
from qwright.quantization.model_copy import ModelCopy
from qwright.quantization.plan import Choice
from qwright.quantization.quantized_weight import QuantizedWeight, packed
from qwright.quantization.settings import Settings
from qwright.quantization.workers import ALL_ROOM, parallel_map
from qwright.report import Progress

_HIGHEST_BIAS = 2**30  # the other half of int32 is room for the sum of products


@dataclass(frozen=True, eq=False)
class _Request:
    """One weight, for all the layers that read it in one form."""

    key: str
    matrix: WeightMatrix
    blocks: BlockFormat | None
    highest: int
    pair_limit: int | None
    row_factors: Array | None
    column_factors: Array | None
    least_scale: Array | float


@dataclass(frozen=True)
class _Inputs:
    """Weights with equal inputs, such as query, key and value, share one factored Hessian."""

    hessians: tuple[tuple[Hessian, bool], ...]  # each with whether that input is centred
    blocks: BlockFormat | None
    smoothing: str

    @property
    def rows(self) -> int:
        return sum(hessian.rows for hessian, _ in self.hessians)

    def summed(self, row_factors: Array | None) -> list[Array]:
        each = (hessian.read(row_factors, centred=centred) for hessian, centred in self.hessians)
        return [sum(rest, first) for first, *rest in zip(*each, strict=True)]


class Rounder:
    """Rounds each weight once, however many layers and plans ask for it in that form."""

    def __init__(
        self, settings: Settings, cache: StatisticsCache, hessians: Mapping[Layer, Hessian]
    ) -> None:
        self._settings, self._cache, self._hessians = settings, cache, hessians
        self._done: dict[str, QuantizedWeight] = {}

    def round(
        self, choices: Iterable[Choice], copy: ModelCopy | None = None
    ) -> dict[Layer, QuantizedWeight]:
        """Return each choice's weight, by its layer in the model or in this copy."""
        readers: dict[Hashable, list[Choice]] = defaultdict(list)
        for choice in choices:
            readers[choice.layer.weight_key, choice.scheme.blocks].append(choice)
        keys: dict[Layer, str] = {}
        waiting: dict[Hashable, tuple[_Inputs, list[_Request]]] = {}
        for sharing in readers.values():
            inputs, request = self._inputs(sharing[0], sharing), self._request(sharing)
            keys |= {choice.layer: request.key for choice in sharing}
            if request.key not in self._done:
                job = inputs if inputs.hessians else request
                waiting.setdefault(job, (inputs, []))[1].append(request)
        if waiting:
            self._round_all(sorted(waiting.values(), key=lambda job: -job[1][0].matrix.tensor.size))
        return {copy.layer(x) if copy else x: self._done[key] for x, key in keys.items()}

    def _round_all(self, jobs: Sequence[tuple[_Inputs, list[_Request]]]) -> None:
        requests = [request for _, own in jobs for request in own]
        largest = max(4 * request.matrix.tensor.size for request in requests)
        if all(own[0].blocks and not inputs.hessians for inputs, own in jobs):
            largest = ALL_ROOM  # one at a time, since each is spread over the cores in slabs

        def compute() -> Iterator[tuple[str, Array]]:
            loaded = ((inputs.summed(own[0].row_factors), inputs.rows, own) for inputs, own in jobs)
            results = (x for own in parallel_map(_round, loaded, nbytes=largest) for x in own)
            step = Progress("Rounding the weights", sum(r.matrix.tensor.size for r in requests))
            for index, arrays in enumerate(results):
                step.advance(requests[index].matrix.tensor.size)
                yield from ((str(index), array) for array in arrays)

        found = self._cache.tensors(("rounded", [r.key for r in requests]), compute, lasting=True)
        for index, request in enumerate(requests):
            self._done[request.key] = QuantizedWeight(
                request.matrix, request.blocks, request.row_factors, *found[str(index)]
            )

    def _inputs(self, first: Choice, sharing: Sequence[Choice]) -> _Inputs:
        """Return a weight's Hessians. Beside 4-bit weights, GPTQ gains too little at 8 bits."""
        blocks, narrowest = first.scheme.blocks, self._settings.bits
        fitted = sharing if narrowest == 8 or (blocks and blocks.bits < 8) else ()
        pairs = (
            (self._hessians.get(c.layer), c.shift is not None) for c in fitted if c.uses_hessian
        )
        hessians = tuple({(hessian, centred): 0 for hessian, centred in pairs if hessian})
        hessians = tuple(x for x in hessians if x[0].widths == hessians[0][0].widths)
        return _Inputs(hessians, blocks, fingerprint(first.row_factors()))

    def _request(self, sharing: Sequence[Choice]) -> _Request:
        """Return how to round a weight for all its readers. A shared one is never smoothed."""
        settings, first, layer = self._settings, sharing[0], sharing[0].layer
        is_multiplied = any(choice.is_integer_product for choice in sharing)
        least_scale: Array | float = 0
        for choice in sharing:
            takes_bias = choice.input_params and (layer.window or settings.is_static_qdq)
            if takes_bias and choice.input_params and (bias := choice.bias()) is not None:
                needed = np.abs(bias) / (choice.input_params.scale * _HIGHEST_BIAS)
                least_scale = np.maximum(least_scale, needed)
        fields = (
            first.scheme.blocks,
            settings.highest_weight if is_multiplied else 127,
            settings.target.weight_pair_limit if is_multiplied and not layer.is_depthwise else None,
            first.row_factors(),
            first.column_factors(),
            least_scale,
        )
        hessians = [(h.name, centred) for h, centred in self._inputs(first, sharing).hessians]
        return _Request(fingerprint(layer.number, hessians, *fields), layer.matrix, *fields)


def scaled(matrix: Array, row_factors: Array | None, column_factors: Array | None) -> Array:
    """Return the matrix with the factors of smoothing and equalization applied."""
    matrix = matrix if row_factors is None else matrix * row_factors[:, np.newaxis]
    return matrix if column_factors is None else matrix * column_factors


def _round(job: tuple[Sequence[Array], int, Sequence[_Request]]) -> list[Sequence[Array]]:
    hessian, rows, requests = job
    gptq = Gptq.of(hessian, rows, requests[0].blocks) if hessian else None
    return [
        _in_blocks(each, each.blocks, gptq) if each.blocks else _in_columns(each, gptq)
        for each in requests
    ]


def _in_columns(request: _Request, gptq: Gptq | None) -> Sequence[Array]:
    matrix = scaled(request.matrix.read(), request.row_factors, request.column_factors)
    limits = request.highest, request.pair_limit
    scale = np.maximum(rtn.column_scales(matrix, *limits), request.least_scale)
    values = (
        gptq.round_columns(matrix, scale, *limits) if gptq else rtn.round_columns(matrix, scale)
    )
    return request.matrix.arranged(values, request.matrix.kept_axes), scale


def _in_blocks(request: _Request, form: BlockFormat, gptq: Gptq | None) -> Sequence[Array]:
    """Round a slab at a time, so that no big weight is ever whole in memory."""
    matrix, factors, bits = request.matrix, request.row_factors, form.packed_bits
    (rows, columns), dtype = matrix.shape, matrix.dtype.numpy()
    blocks = -(-rows // form.size)
    values = np.empty((columns, blocks, form.size * bits // 8), UINT8)
    scales, zero_points = np.empty((columns, blocks), dtype), np.empty((columns, blocks), UINT8)

    def put(slab: tuple[slice, slice], found: Array, scale: Array, zero_point: Array) -> None:
        first = (slab[0].start or 0) // form.size
        place = slab[1], slice(first, first + len(scale))
        values[place] = packed(found.T, bits, form.size).reshape(values[place].shape)
        scales[place], zero_points[place] = scale.T, zero_point.T

    def to_nearest(slab: tuple[slice, slice]) -> None:
        part = scaled(matrix.read(*slab), None if factors is None else factors[slab[0]], None)
        put(slab, *rtn.round_blocks(part, form, dtype))

    if gptq is None:
        slabs = matrix.slabs(form.size)
        on_threads(to_nearest, slabs, min(len(slabs), thread_count(None, rows * columns)))
    else:
        for some, part in matrix.by_columns():
            put((ALL, some), *gptq.round_blocks(scaled(part, factors, None), form, dtype))
    if form.prefers_float16:
        with np.errstate(over="ignore"):
            halves = scales.astype(np.float16)
        scales = halves if np.array_equal(halves, scales) else scales
    return values, scales, packed(zero_points, bits, 8 // bits)
