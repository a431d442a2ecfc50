"""The attention family, with its caches and rotary embeddings."""

from onnx_ir import DataType

from qwright.shapes.call import Call
from qwright.shapes.dim import Size, maximum
from qwright.shapes.registry import Output, Outputs, infers, infers_contrib, type_of_optional


@infers("Attention", [0, 0, 2, 0])
def attention(call: Call) -> Outputs:
    def by_heads(index: int, attribute: str) -> tuple[Size, ...]:
        if len(call.shape(index)) == 4:
            return call.shape(index)
        batch, length, width = call.shape(index, rank=3)
        return (batch, call.attribute(attribute), length, width // call.attribute(attribute))

    batch, heads, length, size = by_heads(0, "q_num_heads")
    _, kv_heads, total, value_size = by_heads(2, "kv_num_heads")
    if call.has(4):
        total += call.shape(4, rank=4)[2]
    packed = len(call.shape()) == 3
    return [
        (batch, length, heads * value_size) if packed else (batch, heads, length, value_size),
        (batch, kv_heads, total, size),
        (batch, kv_heads, total, value_size),
        (batch, heads, length, total),
    ]


def _value_width(call: Call) -> Size:
    """Of operators that project their input to query, key and value with one weight."""
    widths = call.attribute("qkv_hidden_sizes")
    return int(widths[2]) if widths else call.shape(1, rank=2)[1] // 3


@infers_contrib("Attention DecoderMaskedSelfAttention")
@infers_contrib("QAttention", 2)
def projecting_attention(call: Call) -> Outputs:
    (batch, length, _), width = call.shape(0, rank=3), _value_width(call)
    past_index, heads = 8 if call.node.op_type == "QAttention" else 4, call.attribute("num_heads")
    total = length
    if call.has(past_index):
        past = call.shape(past_index, rank=5)[3]
        total = past if call.attribute("past_present_share_buffer") else past + length
    return [(batch, length, width), (2, batch, heads, total, width // heads)]


@infers_contrib("PackedAttention")
def packed_attention(call: Call) -> Output:
    return (call.shape(0, rank=2)[0], _value_width(call))


@infers_contrib("MultiHeadAttention")
def multi_head_attention(call: Call) -> Outputs:
    # The length of the past is only given when past and present share one buffer.
    return _multi_head(call, past_index=6, shares_buffer=call.has(8))


@infers_contrib("DecoderMaskedMultiHeadAttention")
def decoder_masked_attention(call: Call) -> Outputs:
    return _multi_head(call, 5, bool(call.attribute("past_present_share_buffer")))


def _multi_head(call: Call, past_index: int, shares_buffer: bool) -> Outputs:
    query, heads = call.shape(), call.attribute("num_heads")
    batch, length = query[:2]
    if not call.has(1):  # query, key and value packed together
        total = length
        size = value_size = query[4] if len(query) == 5 else query[2] // (3 * heads)
    elif len(key := call.shape(1)) == 5:  # key and value packed together
        total, size, value_size = key[1], key[4], key[4]
    elif len(key) == 4:  # already a cache
        total, size, value_size = key[2], key[3], call.shape(2, rank=4)[3]
    else:
        total, size, value_size = key[1], query[2] // heads, call.shape(2, rank=3)[2] // heads
    if call.has(past_index):
        past = call.shape(past_index, rank=4)[2]
        total = past if shares_buffer else past + total
    return [
        (batch, length, heads * value_size),
        (batch, heads, total, size),
        (batch, heads, total, value_size),
        (batch, heads, length, None if shares_buffer else total),
    ]


@infers_contrib("PackedMultiHeadAttention")
def packed_multi_head_attention(call: Call) -> Output:
    query = call.shape()
    return (query[0], query[1] * query[3] if len(query) == 4 else call.shape(2, rank=2)[1])


def _grouped_output(call: Call) -> tuple[tuple[Size, ...], Size]:
    """The output's shape and the head size, where the query may hold key and value too."""
    *tokens, width = call.shape()
    heads, kv_heads = call.attribute("num_heads"), call.attribute("kv_num_heads")
    if call.has(1):
        return (*tokens, width), width // heads
    size = width // (heads + 2 * kv_heads)
    return (*tokens, heads * size), size


@infers_contrib("GroupQueryAttention", [0, type_of_optional(3, 0), type_of_optional(4, 0), 0])
def group_query_attention(call: Call) -> Outputs:
    output, size = _grouped_output(call)
    (batch, length, _), total = output, call.item(6)
    kept = total
    if call.has(3):
        *_, past, past_size = call.shape(3, rank=4)
        size = (
            past_size if call.attribute("kv_cache_bit_width") == 4 else call.same(size, past_size)
        )
        if call.attribute("sliding_window_cache"):
            kept = past
        elif total is not None:  # a shared buffer is longer than all the tokens so far
            kept = maximum(past, total)
    kept = call.engine.fresh(call.node) if kept is None else kept
    cache = (batch, call.attribute("kv_num_heads"), kept, size)
    return [output, cache, cache, (batch, call.attribute("num_heads"), length, total)]


@infers_contrib("SparseAttention PagedAttention SparsePagedAttention", [0, 3, 4])
def attention_in_place(call: Call) -> Outputs:
    output, _ = _grouped_output(call)
    if value_size := call.attribute("v_head_size"):
        output = (*output[:-1], call.attribute("num_heads") * value_size)
    return [output, call[3].shape, call[4].shape if call.has(4) else None]


@infers_contrib("DecoderAttention")
def decoder_attention(call: Call) -> Outputs:
    _, batch, width = query = call.shape(0, rank=3)
    heads = call.attribute("num_heads")
    cache = (batch, heads, call.engine.fresh(call.node), width // heads)
    return [query, cache, cache]


@infers_contrib(
    "LongformerAttention MRotaryEmbedding QOrderedAttention QOrderedLongformerAttention"
    " RotaryEmbedding"
)
def same_shape(call: Call) -> Output:
    return call[0].shape


@infers_contrib("GemmaRotaryEmbedding", 1)
def gemma_rotary_embedding(call: Call) -> Outputs:
    return [call[1].shape, call[3].shape]


@infers_contrib("GatedRelativePositionBias")
def gated_relative_position_bias(call: Call) -> Output:
    batch, length = call.shape(6, rank=2) if call.has(6) else call.shape(0, rank=3)[:2]
    return (batch, call.attribute("num_heads"), length, length)


@infers_contrib("RemovePadding", [0, DataType.INT32])
def remove_padding(call: Call) -> Outputs:
    batch, length, width = call.shape(0, rank=3)
    return [(None, width), (batch, length), (batch + 1,), (1,)]


@infers_contrib("RestorePadding")
def restore_padding(call: Call) -> Output:
    return (*call.shape(1, rank=2), call.shape(0, rank=2)[1])
