"""Recurrent layers and linear attention, which carry a state of fixed size."""

from onnx_ir import DataType

from qwright.shapes.call import Call
from qwright.shapes.dim import maximum
from qwright.shapes.registry import Outputs, infers, infers_contrib, type_of_optional


@infers("GRU LSTM RNN")
@infers_contrib("AttnLSTM DynamicQuantizeLSTM")
def recurrent(call: Call) -> Outputs:
    first, second, _ = call.shape(0, rank=3)
    directions = 2 if call.attribute("direction") == "bidirectional" else 1
    hidden = call.attribute("hidden_size") or call.shape(2, rank=3)[1 if call.node.domain else 2]
    if call.attribute("layout"):
        return [(first, second, directions, hidden), *[(first, directions, hidden)] * 2]
    return [(first, directions, second, hidden), *[(directions, second, hidden)] * 2]


@infers("LinearAttention", [0, type_of_optional(3, 0)])
def standard_linear_attention(call: Call) -> Outputs:
    batch, length, width = call.shape(0, rank=3)
    heads, stated = call.attribute("q_num_heads"), call.attribute("v_num_heads")
    value_heads = stated or call.attribute("kv_num_heads")
    value_size = call.shape(2, rank=3)[2] // value_heads
    state = (value_heads, width // heads, value_size)
    output = (batch, length, max(heads, value_heads) * value_size)
    return [output, (batch, *state), (batch, length, *state)]


@infers_contrib("LinearAttention", [0, type_of_optional(3, 0)])
def linear_attention(call: Call) -> Outputs:
    batch, length, width = call.shape(0, rank=3)
    heads, kv_heads = call.attribute("q_num_heads"), call.attribute("kv_num_heads")
    value_size = call.shape(2, rank=3)[2] // kv_heads
    window = [call.attribute("state_window")] if call.attribute("state_window") else []
    state = (*window, batch, kv_heads, width // heads, value_size)
    return [(batch, length, max(heads, kv_heads) * value_size), state]


@infers_contrib("GatedDeltaNet", [0, DataType.FLOAT])
def gated_delta_net(call: Call) -> Outputs:
    state = call[6].shape if call.has(6) else None
    if not call.has(2):  # query, key and value are packed together
        return [None, state]
    *tokens, heads, size = call.shape(2)
    return [(*tokens, maximum(heads, call.shape()[-2]), size), state]
