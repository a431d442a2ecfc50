"""Operators whose output has an input's shape, or the broadcast of several."""

from onnx_ir import DataType

from qwright.shapes.call import Call, Contradiction
from qwright.shapes.facts import Fact, Kind
from qwright.shapes.registry import (
    Output,
    Outputs,
    infers,
    infers_contrib,
    type_attribute,
    type_of_optional,
)


def _dequantized_type(call: Call) -> DataType | None:
    scale = call[1].dtype
    return DataType.FLOAT if scale == DataType.FLOAT8E8M0 else scale


@infers(
    "Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh CumSum Elu Erf Exp"
    " Floor Gelu HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log LogSoftmax Mish Neg Not PRelu"
    " Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan Tanh"
    " Trilu GroupNormalization InstanceNormalization MeanVarianceNormalization"
)
@infers("Affine ImageScaler MemcpyFromHost MemcpyToHost ParametricSoftplus Scale ScaledTanh", 0)
@infers("Cast", type_attribute("to"))
@infers("CastLike", 1)
@infers("QuantizeLinear", type_of_optional(2, type_attribute("output_dtype", DataType.UINT8)))
@infers("DequantizeLinear", type_attribute("output_dtype", _dequantized_type))
@infers_contrib("QuantizeLinear", type_of_optional(2, DataType.UINT8))
@infers_contrib("DequantizeLinear", 1)
@infers_contrib("QuantizeWithOrder", DataType.INT8)
@infers_contrib("DequantizeWithOrder", type_attribute("to"))
@infers_contrib(
    "MurmurHash3", lambda c: DataType.UINT32 if c.attribute("positive", 1) else DataType.INT32
)
@infers_contrib(
    "BiasAdd BiasGelu BiasSoftmax FastGelu GatedAdd Gelu Inverse MoE MoEPacked QMoE"
    " QLinearLeakyRelu QLinearSigmoid QLinearSoftmax QOrderedGelu QuickGelu SampleOp ScaledSiLU"
    " Trilu"
)
def same_shape(call: Call) -> Output:
    return call[0].shape


@infers("Identity")
def identity(call: Call) -> Fact:
    return call[0]


@infers("Dropout", [0, lambda call: DataType.BOOL if call.opset >= 10 else call[0].dtype])
@infers_contrib("BiasDropout", [0, DataType.BOOL])
@infers_contrib("LinearAttentionGate")
def same_shape_twice(call: Call) -> Outputs:
    return [call[0].shape] * 2


@infers_contrib("BitmaskDropout BitmaskBiasDropout", [0, DataType.UINT32])
def bitmask_dropout(call: Call) -> Outputs:
    return [call[0].shape, (None,)]


@infers("DynamicQuantizeLinear")
def dynamic_quantize(call: Call) -> Outputs:
    return [call[0].shape, (), ()]


@infers_contrib("QuantizeBFP", [DataType.UINT8, DataType.INT64])
def quantize_bfp(call: Call) -> Outputs:
    return [(None,), (call[0].rank,), (call[0].rank,)]


@infers_contrib("DequantizeBFP", type_attribute("dtype"))
def dequantize_bfp(call: Call) -> Output:
    return tuple(call.items(1))


@infers(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less"
    " LessOrEqual Max Mean Min Mod Mul Or Sub Sum Xor"
)
@infers_contrib("ComplexMul ComplexMulConj")
def broadcast_one_type(call: Call) -> Output:
    types = {fact.dtype for fact in call.inputs if fact and fact.kind is Kind.TENSOR}
    if len(types - {None}) > 1:
        raise Contradiction("their types must be equal")
    if call.attribute("broadcast"):  # before opset 7, the second input stretches to the first
        return call.shape()
    return broadcast(call)


@infers("Pow Where")
def broadcast(call: Call) -> Output:
    return call.broadcast(*call.shapes())


@infers_contrib("QLinearAdd QLinearMul")
def quantized_binary(call: Call) -> Output:
    return call.broadcast(call.shape(0), call.shape(3))


@infers_contrib("QLinearWhere", 1)
def quantized_where(call: Call) -> Output:
    return call.broadcast(call.shape(0), call.shape(1), call.shape(4))


@infers_contrib("MulInteger", DataType.INT32)
def multiply_integers(call: Call) -> Output:
    return call.broadcast(call.shape(0), call.shape(2))


@infers_contrib("BiasSplitGelu")
def halve_last_axis(call: Call) -> Output:
    *leading, last = call.shape()
    return (*leading, last // 2)


@infers_contrib("SwiGLU")
def gated(call: Call) -> Output:
    return call.shape() if call.has(1) else halve_last_axis(call)
