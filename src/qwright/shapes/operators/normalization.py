"""Normalizations, with the statistics and sums that some also give."""

from onnx_ir import DataType

from qwright.shapes.call import Call
from qwright.shapes.registry import Output, Outputs, infers, infers_contrib, type_attribute


@infers("LayerNormalization", [0, type_attribute("stash_type")])
@infers("RMSNormalization SimplifiedLayerNormalization", [1, type_attribute("stash_type")])
def layer_norm(call: Call) -> Outputs:
    sizes = call.shape()
    axis = call.axis(call.attribute("axis", -1), len(sizes))
    statistics = sizes[:axis] + (1,) * (len(sizes) - axis)
    return [sizes, statistics, statistics]


@infers("BatchNormalization", [0, 3])
def batch_norm(call: Call) -> Outputs:
    return [call[0].shape, *[call[3].shape] * 4]


@infers_contrib(
    "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    [0, DataType.FLOAT, DataType.FLOAT, 0],
)
def skip_layer_norm(call: Call) -> Outputs:
    sizes = call.shape()
    return [sizes, (*sizes[:-1], 1), (*sizes[:-1], 1), sizes]


@infers_contrib("EmbedLayerNormalization", [2, DataType.INT32, 2])
@infers_contrib("QEmbedLayerNormalization", [8, DataType.INT32])
def embed_layer_norm(call: Call) -> Outputs:
    batch, length = call.shape(0, rank=2)
    embedded = (batch, length, call.shape(2, rank=2)[1])
    return [embedded, (batch,), embedded]


@infers_contrib("BranchwiseRMSNorm GatedRMSNorm GroupNorm QOrderedLayerNormalization SkipGroupNorm")
def same_shape(call: Call) -> Outputs:
    sizes: Output = call[0].shape
    return [sizes, sizes]
