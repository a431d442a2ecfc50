"""A layer's weight as the plan wants it: smoothed, scaled and rounded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qwright.graph.constants import constant
from qwright.graph.operators import operand
from qwright.kernels.formats import FLOAT32, Array
from qwright.quantization.plan import Choice
from qwright.quantization.rounding import Feedback, Grid, column_scales, round_to_nearest
from qwright.quantization.settings import Settings
from qwright.targets import Scheme

_DAMPING, _BATCH = 0.01, 64
_HIGHEST_BIAS = 2**30  # the other half of int32 is room for the sum of products
_INTEGER_PRODUCTS = (Scheme.DYNAMIC_INT8, Scheme.STATIC_INT8)


@dataclass(frozen=True)
class RoundedWeight:
    codes: Array  # in the form of `Layer.matrix`
    scale: Array
    bias: Array | None  # a convolution's, where it has changed


def round_weight(sharing: Sequence[Choice], settings: Settings) -> RoundedWeight:
    """One rounding for all the layers that share a weight. Only an unshared one is smoothed."""
    choice, layer = sharing[0], sharing[0].layer
    matrix, factors = layer.matrix(), _row_factors(choice)
    if choice.smoothing is not None:
        matrix = matrix * (choice.smoothing if layer.is_depthwise else factors[:, np.newaxis])
    bias = None
    takes_bias = ("Conv", "Gemm") if settings.is_whole else ("Conv",)
    if layer.node.op_type in takes_bias and (choice.grid or choice.output_smoothing is not None):
        stated = constant(operand(layer.node, 2))
        bias = np.zeros(matrix.shape[1], FLOAT32) if stated is None else stated.ravel()
    if choice.output_smoothing is not None and bias is not None:
        matrix, bias = matrix / choice.output_smoothing, bias / choice.output_smoothing

    multiplied = any(each.scheme in _INTEGER_PRODUCTS for each in sharing)
    highest = settings.highest_weight if multiplied else 127
    pair_limit = (
        settings.target.weight_pair_limit if multiplied and not layer.is_depthwise else None
    )
    scale = column_scales(matrix, highest, pair_limit)
    if bias is not None and choice.grid is not None:
        scale = np.maximum(scale, np.abs(bias) / (choice.grid.scale * _HIGHEST_BIAS))

    observed = list(dict.fromkeys(each.moments for each in sharing if each.moments is not None))
    if not observed:
        return RoundedWeight(round_to_nearest(matrix, scale), scale, bias)
    rows = sum(moments.rows for moments in observed)
    mean, second = (sum(part) / rows for part in zip(*(m.sums() for m in observed), strict=True))
    mean, second = mean / factors, second / factors / factors[:, np.newaxis]
    is_centred = all(each.shift is not None for each in sharing if each.moments)
    if is_centred or _can_correct_bias(bias):  # a bias sees to the mean, and feedback to the rest
        second -= np.outer(mean, mean)
    if (feedback := Feedback.of(second, 2, _DAMPING)) is None:
        codes = round_to_nearest(matrix, scale)
    else:
        grid = Grid(scale, -highest, highest)
        codes = feedback.round(matrix, _BATCH, lambda *_: grid, pair_limit).astype(np.int8)
    if _can_correct_bias(bias):
        bias = bias + mean @ (matrix - codes * scale)
    return RoundedWeight(codes, scale, bias)


def _can_correct_bias(bias: Array | None) -> bool:
    """A product's bias lies in another node, so there feedback works on the mean too."""
    return bias is not None


def _row_factors(choice: Choice) -> Array:
    layer = choice.layer
    if choice.smoothing is None or layer.is_depthwise:
        return np.ones(layer.inner_size, FLOAT32)
    return np.tile(choice.smoothing, math.prod(layer.kernel))
