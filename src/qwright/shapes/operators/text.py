"""Operators that split text or generate tokens."""

from onnx_ir import DataType

from qwright.shapes.call import Call
from qwright.shapes.registry import Output, Outputs, infers_contrib


@infers_contrib("Tokenizer")
def tokenizer(call: Call) -> Output:
    return (*call.shape(), None)


@infers_contrib("GreedySearch Sampling", [DataType.INT32, DataType.FLOAT])
def greedy_search(call: Call) -> Output:
    return (call.shape()[0], call.item(1))


@infers_contrib("BeamSearch WhisperBeamSearch", [DataType.INT32, DataType.FLOAT])
def beam_search(call: Call) -> Outputs:
    batch, returned = call.shape()[0], call.item(4)
    return [(batch, returned, call.item(1)), (batch, returned), (None, batch, call.item(3), None)]


@infers_contrib("NGramRepeatBlock", 1)
def block_repeats(call: Call) -> Output:
    return call[1].shape


@infers_contrib("BifurcationDetector")
def bifurcation_detector(call: Call) -> Outputs:
    return [(None,), call[2].shape]
