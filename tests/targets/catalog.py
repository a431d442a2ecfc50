"""A plain specimen of each operator that some table has a row for."""

from dataclasses import replace

import onnx

from tests.targets.specimens import Specimen, bias, fed, literal, stored

IMAGE, ROWS = fed(1, 4, 8, 8), fed(1, 4, 8)
_MASK = fed(1, 4, 8, dtype="bool")
_UNARY = """Abs Neg Sign Ceil Floor Round Exp Log Sqrt Reciprocal Sin Cos Tan Asin Acos Atan Erf
    Relu LeakyRelu Elu Selu Celu Sigmoid Tanh HardSigmoid HardSwish Softplus Softsign Mish Gelu
    ThresholdedRelu Softmax LogSoftmax LpNormalization Flatten Transpose Not com.microsoft.Gelu
    com.microsoft.QuickGelu"""
_BINARY = "Add Sub Mul Div Min Max Sum Mean And Or Xor"
_COMPARISONS = "Equal Greater GreaterOrEqual Less LessOrEqual"
_REDUCTIONS = "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL2 ReduceL1"
_WINDOW = {"kernel_shape": [2, 2]}
_FILTERS = stored(4, 4, 3, 3)

PLAIN = {
    specimen.operator: specimen
    for specimen in (
        *(Specimen(name, [ROWS]) for name in _UNARY.split()),
        *(Specimen(name, [ROWS, ROWS]) for name in _BINARY.split()),
        *(Specimen(name, [ROWS, ROWS], output_codes="none") for name in _COMPARISONS.split()),
        *(Specimen(name, [ROWS, literal([2])]) for name in _REDUCTIONS.split()),
        *(Specimen(name, [ROWS], output_codes="none") for name in ("IsNaN", "IsInf")),
        *(Specimen(n, [ROWS], {"axis": 2}, output_codes="none") for n in ("ArgMax", "ArgMin")),
        *(Specimen(name, [IMAGE], _WINDOW) for name in ("MaxPool", "AveragePool")),
        *(Specimen(name, [IMAGE]) for name in ("GlobalMaxPool", "GlobalAveragePool")),
        *(Specimen(name, [IMAGE, _FILTERS]) for name in ("Conv", "ConvTranspose")),
        *(Specimen(name, [IMAGE], {"blocksize": 2}) for name in ("DepthToSpace", "SpaceToDepth")),
        Specimen("MatMul", [ROWS, stored(8, 8)]),
        Specimen("Gemm", [fed(4, 8), stored(8, 8)]),
        Specimen("Einsum", [fed(4, 8), fed(8, 8)], {"equation": "ij,jk->ik"}),
        Specimen("Pow", [ROWS, stored(values=32)]),
        Specimen("Mod", [ROWS, ROWS]),
        Specimen("PRelu", [ROWS, stored(8)]),
        Specimen("Clip", [ROWS]),
        Specimen("Cast", [ROWS], {"to": 6}, output_codes="none"),
        Specimen("Where", [_MASK, ROWS, ROWS]),
        Specimen("LayerNormalization", [ROWS, stored(8)]),
        Specimen("InstanceNormalization", [IMAGE, stored(4), bias(4)]),
        Specimen("GroupNormalization", [IMAGE, stored(4), bias(4)], {"num_groups": 2}),
        Specimen(
            "BatchNormalization",
            [IMAGE, stored(4), bias(4), *[literal([1, 2, 3, 4], "float32")] * 2],
        ),
        Specimen("LRN", [IMAGE], {"size": 3}),
        Specimen("Resize", [IMAGE, None, None, literal([1, 4, 16, 16])], {"mode": "linear"}),
        Specimen("GridSample", [IMAGE, fed(1, 4, 4, 2)]),
        Specimen("Reshape", [ROWS, literal([4, 8])]),
        Specimen("Squeeze", [ROWS, literal([0])]),
        Specimen("Unsqueeze", [ROWS, literal([0])]),
        Specimen("Expand", [ROWS, literal([2, 4, 8])]),
        Specimen("Tile", [ROWS, literal([1, 2, 1])]),
        Specimen("Concat", [ROWS, ROWS], {"axis": 1}),
        Specimen("Split", [ROWS, literal([1, 3])], {"axis": 1}, outputs=2),
        Specimen("Slice", [ROWS, literal([1]), literal([3]), literal([1])]),
        Specimen("Pad", [IMAGE, literal([0, 0, 1, 1, 0, 0, 1, 1])]),
        Specimen("Gather", [fed(8, 4), fed(1, 3, dtype="int64")]),
        Specimen("GatherElements", [fed(8, 4), fed(2, 4, dtype="int64")]),
        Specimen("GatherND", [fed(8, 4), fed(2, 1, dtype="int64")]),
        Specimen("ScatterND", [fed(8, 4), fed(2, 1, dtype="int64"), fed(2, 4)]),
        Specimen("ScatterElements", [fed(8, 4), fed(2, 4, dtype="int64"), fed(2, 4)]),
        Specimen("CumSum", [ROWS, literal(2)]),
        Specimen("TopK", [ROWS, literal([2])], outputs=2),
        Specimen("Trilu", [ROWS]),
    )
}


def in_type(specimen, dtype):
    """The specimen on plain tensors."""
    inputs = [x and replace(x, codes=None) for x in specimen.inputs]
    return specimen.but(inputs=inputs, dtype=dtype)


def in_codes(specimen, codes):
    """The specimen as a node unit. Its stored operands have 8 bits if they are multiplied."""
    unit = specimen.but(codes=codes)
    multiplies = unit.operator in ("Conv", "ConvTranspose", "MatMul", "Gemm")
    if multiplies:
        return unit.given(1, stored(*unit.inputs[1].shape, codes="int8"))
    return unit


def is_valid(specimen, opset=21):
    """Whether the standard allows the operator on this type."""
    domain, _, name = specimen.operator.rpartition(".")
    spelled = {"float32": "float", "float64": "double"}.get(specimen.dtype, specimen.dtype)
    if domain:
        return spelled in ("float", "float16")
    schema = onnx.defs.get_schema(name, opset)
    return f"tensor({spelled})" in schema.inputs[1 if name == "Where" else 0].types
