"""Convolutions and pools: operators that slide a window."""

from collections.abc import Sequence

from onnx_ir import DataType

from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.dim import Size, ceil_divide, minimum
from qwright.shapes.facts import Shape
from qwright.shapes.registry import Output, Outputs, infers, infers_contrib


class _Image:
    """An input's sizes, wherever its channels lie."""

    def __init__(self, call: Call, rank: int | None) -> None:
        name, sizes = call.node.op_type, call.shape(0, rank)
        self._channels_last = name.startswith("Nhwc") or call.attribute("channels_last")
        self.batch, self.channels = sizes[0], sizes[-1 if self._channels_last else 1]
        self.spatial = sizes[1:-1] if self._channels_last else sizes[2:]

    def resized(self, channels: Size, spatial: Sequence[Size]) -> Shape:
        if self._channels_last:
            return (self.batch, *spatial, channels)
        return (self.batch, channels, *spatial)


def _per_axis(
    call: Call, kernel: Sequence[Size], pads: Sequence[Size] | None = None
) -> list[tuple[Size, int, Size, Size]]:
    """The span of the dilated window, the stride and both pads."""
    rank = len(kernel)
    dilations, strides = (call.attribute(name) or [1] * rank for name in ("dilations", "strides"))
    pads = pads or call.attribute("pads")
    if not pads or call.attribute("auto_pad") == "VALID":
        pads = [0] * 2 * rank
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    return list(zip(spans, strides, pads[:rank], pads[rank:], strict=True))


def _is_padded_to_fit(call: Call) -> bool:
    return bool(call.attribute("auto_pad", "").startswith("SAME"))


def _slid(call: Call, spatial: Shape, kernel: Sequence[Size]) -> list[Size]:
    result = []
    for size, (span, stride, before, after) in zip(spatial, _per_axis(call, kernel), strict=True):
        room = size + before + after - span
        if _is_padded_to_fit(call):
            count = ceil_divide(size, stride)
        elif call.attribute("ceil_mode"):  # a window may not start in the padding at the end
            count = minimum(ceil_divide(room, stride) + 1, ceil_divide(size + before, stride))
        else:
            count = room // stride + 1
        if isinstance(room, int) and room < 0 and not _is_padded_to_fit(call):
            if "Pool" in call.node.op_type:
                raise Unknown("runtimes disagree on a window that is larger than its input")
            raise Contradiction(f"a window of {span} does not fit in {size}")
        result.append(count)
    return result


def _convolved(call: Call, weight_index: int) -> Output:
    rank = call[weight_index].rank or len(call.shape())
    image, (filters, *rest) = _Image(call, rank), call.shape(weight_index, rank)
    if call.node.op_type == "NhwcConv":
        rest = [rest[-1], *rest[:-1]]
    call.same(image.channels, rest[0] * call.attribute("group", 1))
    return image.resized(
        filters, _slid(call, image.spatial, call.attribute("kernel_shape") or rest[1:])
    )


@infers("Conv ConvInteger DeformConv")
@infers_contrib("FusedConv NhwcConv NhwcFusedConv")
def convolution(call: Call) -> Output:
    return _convolved(call, 1)


@infers("QLinearConv")
@infers_contrib("QLinearConv", 7)
def quantized_convolution(call: Call) -> Output:
    return _convolved(call, 3)


@infers("ConvTranspose")
@infers_contrib("ConvTransposeWithDynamicPads")
def transposed_convolution(call: Call) -> Output:
    rank = call[1].rank or len(call.shape())
    image, (channels, filters, *kernel) = _Image(call, rank), call.shape(1, rank)
    call.same(image.channels, channels)
    filters *= call.attribute("group", 1)
    if stated := call.attribute("output_shape"):
        return image.resized(filters, stated[-len(kernel) :])
    pads = call.integers(2) if call.node.domain and call.has(2) else None
    extras = call.attribute("output_padding") or [0] * len(kernel)
    spatial = []
    for size, extra, window in zip(
        image.spatial, extras, _per_axis(call, kernel, pads), strict=True
    ):
        span, stride, before, after = window
        full = (size - 1) * stride + span + extra
        spatial.append(
            minimum(size * stride, full) if _is_padded_to_fit(call) else full - before - after
        )
    return image.resized(filters, spatial)


@infers("AveragePool LpPool MaxPool", [0, DataType.INT64])
@infers_contrib("MaxpoolWithMask NhwcMaxPool QLinearAveragePool")
def pool(call: Call) -> Outputs:
    kernel = call.attribute("kernel_shape")
    image = _Image(call, len(kernel) + 2)
    if _is_padded_to_fit(call) and any(step != 1 for step in call.attribute("dilations", ())):
        raise Unknown("runtimes disagree on auto_pad beside dilations")
    return [image.resized(image.channels, _slid(call, image.spatial, kernel))] * 2


@infers("GlobalAveragePool GlobalLpPool GlobalMaxPool")
@infers_contrib("QLinearGlobalAveragePool")
def global_pool(call: Call) -> Output:
    image = _Image(call, None)
    return image.resized(image.channels, [1] * len(image.spatial))


@infers("MaxUnpool")
def unpool(call: Call) -> Output:
    if call.has(2):
        return tuple(call.items(2))
    kernel = call.attribute("kernel_shape")
    image = _Image(call, len(kernel) + 2)
    windows = zip(image.spatial, _per_axis(call, kernel), strict=True)
    spatial = [(n - 1) * stride + span - a - b for n, (span, stride, a, b) in windows]
    return image.resized(image.channels, spatial)


@infers("CausalConvWithState")
@infers_contrib("CausalConvWithState")
def causal_convolution(call: Call) -> Outputs:
    sizes = call.shape()
    if call.attribute("input_channels"):
        sizes = (*sizes[:-1], call.attribute("input_channels"))
    extended = ("channels_last", "state_channels_last", "state_window", "state_length")
    if any(map(call.attribute, extended)) or call.attribute("ndim", 1) != 1:
        return [sizes, call[3].shape if call.has(3) else None]
    return [sizes, (*sizes[:2], (call.shape(1)[-1] - 1) * call.attribute("dilation", 1))]


@infers_contrib("VarlenCausalConvWithState")
def ragged_causal_convolution(call: Call) -> Outputs:
    return [call[0].shape, call[4].shape]


@infers_contrib("WordConvEmbedding", 1)
def word_convolution(call: Call) -> Output:
    return (call.shape(0, rank=2)[0], call.shape(1, rank=4)[0])
