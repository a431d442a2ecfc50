"""A layer's weight as the plan wants it: smoothed, scaled and rounded."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from qwright.graph.constants import constant
from qwright.graph.operators import operand
from qwright.graph.store import WeightStore
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.plan import Choice
from qwright.quantization.rounding import Feedback, Grid, column_scales, round_to_nearest
from qwright.quantization.settings import Settings
from qwright.quantization.workers import farm
from qwright.report import progress
from qwright.rewrite.editor import Editor
from qwright.targets import Scheme

_DAMPING, _BATCH = 0.01, 64
_HIGHEST_BIAS = 2**30  # the other half of int32 is room for the sum of products
_INTEGER_PRODUCTS = (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)


@dataclass(frozen=True, eq=False)
class RoundedWeight:
    codes: ir.TensorProtocol  # a convolution's as it is stored, and others as `Layer.matrix`
    scale: Array
    bias: Array | None  # where the integer kernel takes it, or it has changed


@dataclass(frozen=True)
class _Kernels:
    """What the target's integer kernels ask of a weight."""

    highest: int
    pair_limit: int | None
    with_bias: tuple[str, ...]  # the operators that take it as int32


class Roundings:
    """Rounds each weight once, however many layers and plans ask for it in that form."""

    def __init__(self, settings: Settings, store: WeightStore) -> None:
        with_bias = ("Conv", "Gemm") if settings.is_whole else ("Conv",)
        self._kernels = _Kernels(
            settings.highest_weight, settings.target.weight_pair_limit, with_bias
        )
        self._store, self._done = store, dict[Hashable, RoundedWeight]()

    def of(self, choices: Iterable[Choice]) -> dict[ir.Node, RoundedWeight]:
        by_weight: dict[Hashable, list[Choice]] = defaultdict(list)
        for choice in choices:  # a bias bounds the scales, so such a layer shares no codes
            layer = choice.layer
            is_alone = layer.kernel or layer.node.op_type in self._kernels.with_bias
            by_weight[layer.node if is_alone else layer.weight_key].append(choice)
        groups = {tuple(map(_key, sharing)): sharing for sharing in by_weight.values()}
        new = {key: sharing for key, sharing in groups.items() if key not in self._done}
        largest = max((sharing[0].layer.size for sharing in new.values()), default=0)
        results = farm(_round, new.values(), self._kernels, nbytes=4 * largest)
        for (key, sharing), weight in zip(new.items(), results, strict=True):
            progress(f"Rounding {sharing[0].layer.stored.name}")
            self._done[key] = replace(weight, codes=self._store.keep(weight.codes.numpy()))
        return {c.layer.node: self._done[key] for key, sharing in groups.items() for c in sharing}


def smooth_in_float(choice: Choice, edit: Editor, store: WeightStore) -> None:
    """A float convolution between equalized ones must take its share of their factors."""
    layer, node = choice.layer, choice.layer.node
    if layer.kernel and not (choice.smoothing is None and choice.output_smoothing is None):
        (matrix, bias), name = _smoothed(choice, takes_bias=False), layer.stored.name
        weight = store.keep(layer.stored_form(matrix))
        edit.set_input(node, 1, edit.constant(node, weight, f"{name}_smoothed"))
        if bias is not None:
            edit.set_input(node, 2, edit.constant(node, bias, f"{name}_bias"))


def _key(choice: Choice) -> Hashable:
    arrays = choice.smoothing, choice.output_smoothing, choice.shift
    is_multiplied = choice.scheme in _INTEGER_PRODUCTS
    return choice.layer, is_multiplied, choice.grid, choice.moments, *map(id, arrays)


def _smoothed(choice: Choice, *, takes_bias: bool) -> tuple[Array, Array | None]:
    layer, bias = choice.layer, None
    matrix = layer.matrix()
    if choice.smoothing is not None:
        factors = choice.smoothing if layer.is_depthwise else _row_factors(choice)[:, np.newaxis]
        matrix = matrix * factors
    if takes_bias or choice.output_smoothing is not None:
        stated = constant(operand(layer.node, 2))
        bias = np.zeros(matrix.shape[1], FLOAT32) if stated is None else stated.ravel()
    if choice.output_smoothing is not None and bias is not None:
        matrix, bias = matrix / choice.output_smoothing, bias / choice.output_smoothing
    return matrix, bias


def _round(kernels: _Kernels, sharing: Sequence[Choice]) -> RoundedWeight:
    layer = sharing[0].layer
    codes, scale, bias = _codes_scale_and_bias(kernels, sharing)
    stored = layer.stored_form(codes) if layer.kernel else np.ascontiguousarray(codes)
    return RoundedWeight(ir.Tensor(stored), scale, bias)


def _codes_scale_and_bias(
    kernels: _Kernels, sharing: Sequence[Choice]
) -> tuple[Array, Array, Array | None]:
    """One rounding for all the layers that share a weight. Only an unshared one is smoothed."""
    choice, layer = sharing[0], sharing[0].layer
    takes_bias = layer.node.op_type in kernels.with_bias and choice.grid is not None
    (matrix, bias), factors = _smoothed(choice, takes_bias=takes_bias), _row_factors(choice)
    multiplied = any(each.scheme in _INTEGER_PRODUCTS for each in sharing)
    highest = kernels.highest if multiplied else 127
    pair_limit = kernels.pair_limit if multiplied and not layer.is_depthwise else None
    scale = column_scales(matrix, highest, pair_limit)
    if bias is not None and choice.grid is not None:
        scale = np.maximum(scale, np.abs(bias) / (choice.grid.scale * _HIGHEST_BIAS))

    observed = list(dict.fromkeys(each.moments for each in sharing if each.moments is not None))
    if not observed:
        return round_to_nearest(matrix, scale), scale, bias
    rows = sum(moments.rows for moments in observed)
    mean, second = (sum(part) / rows for part in zip(*(m.sums() for m in observed), strict=True))
    mean, second = mean / factors, second / factors / factors[:, np.newaxis]
    is_centred = all(each.shift is not None for each in sharing if each.moments)
    # A bias sees to the mean. A product's lies in another node, so there feedback does.
    if is_centred or bias is not None:
        second -= np.outer(mean, mean)
    if (feedback := Feedback.of(second, 2, _DAMPING)) is None:
        codes = round_to_nearest(matrix, scale)
    else:
        grid = Grid(scale, -highest, highest)
        codes = feedback.round(matrix, _BATCH, lambda *_: grid, pair_limit).astype(np.int8)
    if bias is not None:
        bias = bias + mean @ (matrix - codes * scale)
    return codes, scale, bias


def _row_factors(choice: Choice) -> Array:
    layer = choice.layer
    if choice.smoothing is None or layer.is_depthwise:
        return np.ones(layer.inner_size, FLOAT32)
    return np.tile(choice.smoothing, math.prod(layer.kernel))
