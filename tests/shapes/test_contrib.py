"""Each contrib rule against real runs, at two sizes, wherever ONNX Runtime has a CPU kernel."""

import re

import numpy as np
import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema, get_all_opkernel_def

from qwright.shapes.registry import SHAPE_RULES
from tests import support
from tests.shapes.oracle import assert_holds, shapes_of

TYPES = {"f": "float", "h": "float16", "u": "uint8", "s": "int8", "i": "int32", "l": "int64"}
TYPES |= {"b": "bool", "w": "int16", "t": "string"}
Q = "f[] u[]"  # a scale and a zero point
NORM = "f[8] f[8]"

# An operator with its attributes, its inputs, and how many outputs it has. An input is a type's
# letter and a shape; `=` gives the value that fills it, `!` makes it a constant, and `_` omits it.
RUNS = f"""
Attention<num_heads=2> f[B,S,8] f[8,24] f[24] _ f[2,B,2,P,4] -> 2
Attention<num_heads=2,qkv_hidden_sizes=[4,4,6]> f[B,S,8] f[8,14] f[14] -> 1
QAttention<num_heads=2,unidirectional=1> u[B,S,8] u[8,24] f[24] f[] f[] _ u[] u[] f[2,B,2,P,4] -> 2
MultiHeadAttention<num_heads=2> f[B,S,8] f[B,S,8] f[B,S,8] _ _ _ f[B,2,P,4] f[B,2,P,4] -> 3
MultiHeadAttention<num_heads=2> f[B,S,8] f[B,P,8] f[B,P,6] -> 1
MultiHeadAttention<num_heads=2> f[B,S,8] f[B,2,P,4] f[B,2,P,4] -> 1
DecoderMaskedMultiHeadAttention<num_heads=2,past_present_share_buffer=1> f[B,1,8] f[B,1,8] f[B,1,8] _ _ f[B,2,P,4] f[B,2,P,4] i[1]=1 -> 3
GroupQueryAttention<num_heads=2,kv_num_heads=1> f[B,1,16] f[B,1,8] f[B,1,8] f[B,1,P,8] f[B,1,P,8] i[B]=3 i[]!4 -> 3
GroupQueryAttention<num_heads=2,kv_num_heads=1> f[B,4,32] _ _ _ _ i[B]=3 i[]!4 -> 3
RotaryEmbedding f[B,S,8] l[B,S]=0 f[9,2] f[9,2] -> 1
MRotaryEmbedding<num_heads=1,mrope_section=[2,1,1]> f[B,S,8] l[3,B,S]=0 f[9,4] f[9,4] -> 1
LinearAttention<q_num_heads=2,kv_num_heads=1,update_rule="linear"> f[B,S,8] f[B,S,4] f[B,S,3] -> 2
LinearAttentionGate f[B,S,8] {NORM} f[B,S,8] -> 2
GatedDeltaNet<update_rule="linear"> f[B,S,2,4] f[B,S,2,4] f[B,S,4,3] _ _ _ f[B,4,3,4] -> 2
CausalConvWithState f[B,8,S] f[8,1,4] -> 2
VarlenCausalConvWithState f[5,8] f[8,1,4] i[2]!0,5 _ f[1,8,3] -> 2
AttnLSTM<hidden_size=3> f[S,B,4] f[1,12,6] f[1,12,3] _ _ _ _ _ f[1,3,5] f[1,2,5] f[1,5] f[B,P,2] -> 3
DynamicQuantizeLSTM<hidden_size=3> f[S,B,4] u[1,4,12] u[1,3,12] _ _ _ _ _ f[1] u[1] f[1] u[1] -> 3
EmbedLayerNormalization i[B,S] i[B,S] f[9,8] f[9,8] f[2,8] {NORM} i[B,S] -> 3
QEmbedLayerNormalization i[B,S] i[B,S] u[9,8] u[9,8] u[2,8] u[8] u[8] i[B,S] f[] f[] f[] f[] f[] u[] u[] u[] u[] u[] -> 2
SkipLayerNormalization f[B,S,8] f[B,S,8] {NORM} -> 4
SkipSimplifiedLayerNormalization f[B,S,8] f[B,S,8] f[8] -> 4
.SimplifiedLayerNormalization f[B,S,8] f[8] -> 2
BranchwiseRMSNorm f[B,S,2,8] -> 1
GatedRMSNorm f[B,S,8] f[8] f[B,S,8] -> 1
GatedAdd f[B,S,8] f[B,S,8] f[B,S,1] -> 1
BiasGelu f[B,S,8] f[8] -> 1
FastGelu f[B,S,8] f[8] -> 1
Gelu f[B,S] -> 1
QuickGelu f[B,S] -> 1
ScaledSiLU f[B,S] -> 1
SampleOp f[B,S] -> 1
Inverse f[B,1,1] -> 1
Trilu f[B,S,P] -> 1
MurmurHash3<positive=0> i[B,S] -> 1
MurmurHash3 i[B,S] -> 1
NGramRepeatBlock<ngram_size=2> l[B,S] f[B,9] -> 1
MoE<k=1,activation_type="swiglu",swiglu_fusion=1> f[S,8] f[S,2] f[2,32,8] _ f[2,8,16] -> 1
QMoE<k=1,activation_type="swiglu",swiglu_fusion=1,expert_weight_bits=8> f[S,8] f[S,2] u[2,32,8] f[2,32] _ u[2,8,16] f[2,8] -> 1
QuantizeLinear f[B,S] f[] w[] -> 1
DequantizeLinear w[B,S] f[] w[] -> 1
QLinearAdd u[B,1,8] {Q} u[S,1] {Q} {Q} -> 1
QLinearMul u[B,1,8] {Q} u[S,1] {Q} {Q} -> 1
QLinearWhere b[S,1] u[B,1,8] {Q} u[8] {Q} {Q} -> 1
QLinearConcat<axis=1> {Q} u[B,S] {Q} u[B,P] {Q} -> 1
QLinearLeakyRelu u[B,S] {Q} {Q} -> 1
QLinearSigmoid u[B,S] {Q} {Q} -> 1
QLinearSoftmax<opset=13> u[B,S] {Q} {Q} -> 1
QLinearAveragePool<kernel_shape=[2,2],strides=[2,1],ceil_mode=1> u[B,3,S,P] {Q} {Q} -> 1
QLinearAveragePool<kernel_shape=[2,2],channels_last=1> u[B,S,P,3] {Q} {Q} -> 1
QLinearGlobalAveragePool<channels_last=1> u[B,S,P,3] {Q} {Q} -> 1
QLinearConv<channels_last=1,strides=[2,1]> u[B,S,P,3] {Q} u[4,3,2,3] {Q} {Q} -> 1
NhwcMaxPool<kernel_shape=[2,2],strides=[2,2]> u[B,S,P,3] -> 1
MaxpoolWithMask<kernel_shape=[2,2]> f[B,3,S,P] i[B,3,S,P] -> 1
FusedConv<activation="Relu",pads=[1,0,1,0]> f[B,3,S,P] f[4,3,3,2] -> 1
ConvTransposeWithDynamicPads<strides=[2,2]> f[B,3,S,P] f[3,2,3,3] l[4]!1,0,1,0 -> 1
WordConvEmbedding i[S,5] f[4,1,2,3] f[4] f[9,3] -> 1
QGemm<transB=1> u[S,8] {Q} u[4,8] {Q} _ {Q} -> 1
QGemm<transA=1> u[8,S] {Q} u[8,4] {Q} -> 1
FusedGemm<activation="Relu",transA=1> f[8,S] f[8,4] f[4] -> 1
FusedMatMul<transB=1> f[B,S,8] f[B,P,8] -> 1
FusedMatMul<transBatchA=1,transBatchB=1,transA=1> f[8,B,2,S] f[8,B,2,P] -> 1
TransposeMatMul<transA=1> f[B,8,S] f[8,4] -> 1
DynamicQuantizeMatMul f[B,S,8] s[8,4] f[4] -> 1
MatMulIntegerToFloat u[B,S,8] s[8,4] f[] f[4] -> 1
MatMulInteger16 w[S,8] w[8,4] -> 1
MatMulNBits<K=32,N=4,bits=4,block_size=16> f[B,S,32] u[4,2,8] f[4,2] -> 1
MatMulBnb4<K=32,N=4,block_size=16,quant_type=1> f[B,S,32] u[64] f[8] -> 1
CDist f[S,8] f[P,8] -> 1
GatherBlockQuantized<bits=4,block_size=16> u[9,16] l[B,S] f[9,2] -> 1
GatherBlockQuantized<bits=2,block_size=16> u[9,8] l[B,S] h[9,2] -> 1
GatherBlockQuantized<bits=8,block_size=16> u[9,32] i[S] f[9,2] -> 1
GatherND f[B,S,8] l[P,2]=0 -> 1
ExpandDims f[B,S] i[]!-1 -> 1
Pad f[B,S] l[4]!1,0,2,3 -> 1
Range l[]!2 l[]!11 l[]!4 -> 1
UnfoldTensor<dim=1,size=2,step=2> f[B,S,3] -> 1
GridSample f[B,3,S,P] f[B,P,5,2] -> 1
CropAndResize f[B,3,S,P] f[S,4] i[S]=0 i[2]!5,6 -> 1
Unique f[S] ~> 3
Tokenizer<mark=0,mincharnum=1,pad_value="",separators=["a"]> t[B,S] ~> 1
DynamicTimeWarping f[S,P] ~> 1
BifurcationDetector l[S] l[P] l[]=0 ~> 2
.Affine<alpha=1.0,beta=1.0> f[B,S] -> 1
.Scale<scale=2.0> f[B,S] -> 1
.ScaledTanh<alpha=1.0,beta=1.0> f[B,S] -> 1
.ParametricSoftplus<alpha=1.0,beta=1.0> f[B,S] -> 1
.Crop<border=[1,0,1,1]> f[B,3,S,P] -> 1
""".strip().splitlines()

# No CPU kernel, or one that needs a packed weight or a whole decoder: the shape is the spec's.
SPECIFIED = {
    "SparseAttention<num_heads=2,kv_num_heads=1,sparse_block_size=16> f[B,4,32] _ _ f[B,1,16,8] f[B,1,16,8] i[1,2]!0,1 i[1,1]!0 i[]=4 i[B]=4 -> 3": "float32[B, 4, 16]",
    "BiasSplitGelu f[B,S,8] f[8] -> 1": "float32[B, S, 4]",
    "GemmFastGelu f[B,S,8] f[8,4] -> 1": "float32[B, S, 4]",
    "NhwcConv<strides=[2,2]> f[B,8,8,3] f[4,2,2,3] -> 1": "float32[B, 4, 4, 4]",
    "QLinearReduceMean<axes=[1],keepdims=0> u[B,S,8] f[] u[] f[] u[] -> 1": "uint8[B, 8]",
    "ReduceSumInteger<axes=[1],keepdims=1> u[B,S] -> 1": "uint32[B, 1]",
    "MulInteger u[B,1] _ u[S] -> 1": "int32[B, S]",
    "PackedAttention<num_heads=2> f[S,8] f[8,24] f[24] i[B,P] i[3] -> 1": "float32[S, 8]",
    "PagedAttention<num_heads=2,kv_num_heads=1> h[S,32] _ _ h[P,4,1,8] h[P,4,1,8] -> 1": "float16[S, 16]",
    "RestorePadding f[P,8] i[B,S] -> 1": "float32[B, S, 8]",
    "RelativePositionBias f[32,4] l[]!5 l[]!7 -> 1": "float32[1, 4, 5, 7]",
    "MatMulFpQ4 f[B,S,8] u[99] l[2]!8,4 -> 1": "float32[B, S, 4]",
    "SparseToDenseMatMul<transB=1> f[S,8] f[4,8] -> 1": "float32[S, 4]",
    "GatherPacked<K=32> u[9,18] l[B,S] -> 1": "float32[B, S, 32]",
    "GreedySearch i[B,S] i[1]!20 -> 1": "int32[B, 20]",
    "Sampling i[B,S] i[1]!20 -> 1": "int32[B, 20]",
    "BeamSearch i[B,S] i[1]!20 _ i[1]!4 i[1]!2 -> 1": "int32[B, 2, 20]",
    "WhisperBeamSearch f[B,80,S] i[1]!20 _ i[1]!4 i[1]!2 -> 1": "int32[B, 2, 20]",
    "Rfft f[B,8] -> 1": "float32[B, 5, 2]",
}


def build(case):
    """The model of a case, and a feed for each of two sizes."""
    call, *operands, _, count = case.split()
    declared, names, weights, feeds = [], [], {}, [{}, {}]
    for index, operand in enumerate(operands):
        names.append('""' if operand == "_" else f"x{index}")
        if operand == "_":
            continue
        letter, dims, how, fill = re.fullmatch(r"(\w)\[(.*)\]([=!]?)(.*)", operand).groups()
        kind = getattr(onnx.TensorProto, TYPES[letter].upper())
        for feed, sizes in zip(
            feeds, ({"B": 1, "S": 4, "P": 3}, {"B": 2, "S": 7, "P": 6}), strict=True
        ):
            shape = [sizes.get(dim) or int(dim) for dim in dims.split(",") if dim]
            values = (
                [int(item) for item in fill.split(",")] if how else ["1" if letter == "t" else 1]
            )
            array = np.resize(values, shape).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
            (weights if how == "!" else feed)[names[-1]] = array
        if how != "!":
            declared.append(f"{TYPES[letter]}{f'[{dims}]' * bool(dims)} {names[-1]}")
    outputs = ", ".join(f"y{index}" for index in range(int(count)))
    call = call[1:] if call.startswith(".") else f"com.microsoft.{call}"
    graph = f"g ({', '.join(declared)}) => (y0) {{ {outputs} = {call}({', '.join(names)}) }}"
    retired = not call.startswith(("com.", "Simplified"))
    return support.parse(graph, weights=weights, opset=9 if retired else 21), feeds


def operator_of(case):
    return re.match(r"[.\w]+", case)[0]


@pytest.mark.parametrize("case", RUNS, ids=operator_of)
def test_against_real_runs(case):
    """`~>` marks an operator with an output whose size depends on data."""
    assert_holds(*build(case), resolved="->" in case)


@pytest.mark.parametrize("case", SPECIFIED, ids=operator_of)
def test_against_the_spec(case):
    assert shapes_of(build(case)[0])["y0"] == SPECIFIED[case]


def test_coverage():
    ruled = {name for domain, name in SHAPE_RULES if domain == "com.microsoft"}
    defined = {s.name for s in get_all_operator_schema() if s.domain == "com.microsoft"}
    on_cpu = {k.op_name for k in get_all_opkernel_def() if k.domain == "com.microsoft"}
    assert len(ruled & defined) >= 90
    assert {name for name in defined if re.match("Q[A-Z]|.*[Qq]uantize", name)} <= ruled
    assert ruled & on_cpu <= set(map(operator_of, [*RUNS, *SPECIFIED]))


@pytest.mark.parametrize("name", ["gather_block_uint8", "gather_block_int4"])
def test_the_true_width_of_a_packed_table(name):
    assert shapes_of(support.trap(name))["e"] == "float32[2, 3, 32]"
