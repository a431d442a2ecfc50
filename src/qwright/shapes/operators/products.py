"""Matrix products, in float and quantized."""

from collections import Counter

from onnx_ir import DataType

from qwright.shapes.call import Call, Contradiction, Unknown
from qwright.shapes.dim import Size
from qwright.shapes.facts import Pattern, Shape
from qwright.shapes.registry import (
    Output,
    Outputs,
    infers,
    infers_contrib,
    type_attribute,
    type_of_optional,
)


def _matmul(call: Call, a: Shape, b: Shape) -> Output:
    if not a or not b:
        raise Contradiction("a scalar is no matrix")
    call.same(a[-1], b[-2] if len(b) > 1 else b[0])
    columns = b[-1:] if len(b) > 1 else ()
    return (*call.broadcast(a[:-2], b[:-2]), *a[-2:-1], *columns)


def _int16_product_type(call: Call) -> DataType:
    unsigned = call[0].dtype == call[1].dtype == DataType.UINT16
    return DataType.UINT32 if unsigned else DataType.INT32


@infers("MatMul MatMulInteger")
@infers_contrib("DynamicQuantizeMatMul GemmFastGelu")
@infers_contrib("MatMulIntegerToFloat", 2)
@infers_contrib("MatMulInteger16", _int16_product_type)
def matmul(call: Call) -> Output:
    return _matmul(call, call.shape(0), call.shape(1))


@infers("QLinearMatMul")
def quantized_matmul(call: Call) -> Output:
    return _matmul(call, call.shape(0), call.shape(3))


@infers_contrib("QOrderedMatMul")
def ordered_matmul(call: Call) -> Output:
    return _matmul(call, call.shape(0), call.shape(2))


def _operand(call: Call, index: int, letter: str, rank: int | None = None) -> Shape:
    sizes = call.shape(index, rank)
    if call.attribute(f"transBatch{letter}") and len(sizes) > 2:
        sizes = (*sizes[1:-1], sizes[0], sizes[-1])
    if call.attribute(f"trans{letter}") and len(sizes) > 1:
        sizes = (*sizes[:-2], sizes[-1], sizes[-2])
    return sizes


@infers_contrib("FusedMatMul FusedMatMulActivation TransposeMatMul")
@infers_contrib("SparseToDenseMatMul", 1)
def fused_matmul(call: Call) -> Output:
    return _matmul(call, _operand(call, 0, "A"), _operand(call, 1, "B"))


@infers("Gemm")
@infers_contrib("FusedGemm")
@infers_contrib("GemmFloat8", type_attribute("dtype"))
def gemm(call: Call) -> Output:
    rank = 2 if call.opset < 29 else None  # from opset 29 on, A may have batch axes
    return _matmul(call, _operand(call, 0, "A", rank), _operand(call, 1, "B", rank=2))


@infers_contrib("QGemm", type_of_optional(8, type_of_optional(7, DataType.FLOAT)))
def quantized_gemm(call: Call) -> Output:
    return _matmul(call, _operand(call, 0, "A", rank=2), _operand(call, 3, "B", rank=2))


def _projected(call: Call, columns: Size | None) -> Output:
    *leading, inner = call.shape()
    call.same(inner, call.attribute("K", inner))
    return (*leading, columns)


@infers_contrib("MatMulNBits MatMulNBitsMlp MatMulNBitsQLoRA MatMulPacked")
def packed_matmul(call: Call) -> Outputs:
    return [_projected(call, call.attribute("N")), call.shape()]


@infers_contrib("MatMulNBitsQkv")
def packed_qkv(call: Call) -> Outputs:
    return [*(_projected(call, call.attribute(n)) for n in ("Nq", "Nkv", "Nkv")), call.shape()]


@infers_contrib("MatMulBnb4")
def bnb4_matmul(call: Call) -> Output:
    return (*call.shape()[:-1], call.attribute("N" if call.attribute("transB", 1) else "K"))


@infers_contrib("MatMulFpQ4")
def fp_q4_matmul(call: Call) -> Output:
    return _matmul(call, call.shape(), tuple(call.integers(2)))


@infers_contrib("MatMulBlockQuantizedFp4Weight MatMulBlockQuantizedFp8Weight")
def block_float_matmul(call: Call) -> Output:
    return _projected(call, call.shape(1, rank=2)[0])


@infers_contrib("CDist")
def distances(call: Call) -> Output:
    return _matmul(call, call.shape(0, rank=2), call.shape(1, rank=2)[::-1])


@infers("Einsum")
def einsum(call: Call) -> Output:
    given, arrow, wanted = call.attribute("equation").replace(" ", "").partition("->")
    sizes: dict[str, Pattern] = {".": ()}
    terms = given.replace("...", ".").split(",")
    for term, shape in zip(terms, call.shapes(), strict=True):
        spare = len(shape) - len(term.replace(".", ""))
        if spare < 0 or (spare and "." not in term):
            raise Contradiction(f"'{term}' does not fit rank {len(shape)}")
        for letter in term:
            width = spare if letter == "." else 1
            sizes[letter] = call.broadcast(sizes.get(letter, ()), shape[:width])
            shape = shape[width:]
    if not arrow:
        counts = Counter("".join(terms).replace(".", ""))
        wanted = "." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    if not set(wanted) <= set(sizes):
        raise Unknown
    return tuple(size for letter in wanted.replace("...", ".") for size in sizes[letter])
