"""Specimens on either side of each of the NPU's limits."""

from qwright.targets import TARGETS
from tests.targets.catalog import PLAIN, ROWS, in_codes, in_type, is_valid
from tests.targets.specimens import Specimen, bias, fed, literal, stored

_ANY_RANK = TARGETS["qnn"].operators.keys() - {"Expand", "Tile", "Unsqueeze", "Split", "Slice"}


def plain(operator):
    return in_type(PLAIN[operator], "float32")


def unit(operator, codes="uint8"):
    return in_codes(PLAIN[operator], codes)


def ranks():
    for rank in (0, 1, 4, 5, 6):
        x = fed(*[2] * rank)
        yield from (Specimen(name, [x]) for name in ("Sigmoid", "Relu", "Sqrt", "Tanh", "Gelu"))
        yield from (Specimen(name, [x, x]) for name in ("Add", "Mul", "Div", "Max"))
        yield from (Specimen(name, [x, x], codes="uint8") for name in ("Add", "Mul"))
        yield Specimen("Reshape", [x, literal([-1])])
    for rank in (2, 5, 6):
        x = fed(*[2] * rank)
        yield from (Specimen(name, [x]) for name in ("Softmax", "Transpose"))
        yield from (Specimen(name, [x], codes="uint8") for name in ("Softmax", "Transpose"))
        yield Specimen("MatMul", [x, x])
        yield Specimen("ReduceMean", [x, literal([1])])
        yield Specimen("LayerNormalization", [x, stored(2)])
        yield Specimen("Concat", [x, x], {"axis": 1})
        yield Specimen("Pad", [x, literal([0] * (2 * rank - 1) + [1])])
    for rank in (3, 5):
        x, window = fed(1, 4, *[4] * (rank - 2)), [2] * (rank - 2)
        yield from (Specimen(n, [x, stored(4, 4, *window)]) for n in ("Conv", "ConvTranspose"))
        yield from (Specimen(n, [x], {"kernel_shape": window}) for n in ("MaxPool", "AveragePool"))
        yield from (Specimen(n, [x]) for n in ("GlobalAveragePool", "GlobalMaxPool"))
        yield Specimen("InstanceNormalization", [x, stored(4), stored(4)])
        yield Specimen("Resize", [x, None, None, literal([1, 4, *[8] * (rank - 2)])])


def attributes():
    for name in ("Conv", "ConvTranspose", "MaxPool", "AveragePool"):
        yield plain(name).having(dilations=[2, 2])
        yield plain(name).having(pads=[0, 1, 1, 0], strides=[2, 2])
        yield from (plain(name).having(auto_pad=mode) for mode in ("SAME_LOWER", "VALID"))
    yield from (plain(name).having(ceil_mode=1) for name in ("MaxPool", "AveragePool"))
    yield plain("MaxPool").but(outputs=2)
    yield from (
        plain(n).given(1, stored(4, 2, 3, 3)).having(group=2) for n in ("Conv", "ConvTranspose")
    )
    yield plain("Gemm").having(transB=1)
    yield plain("Gemm").given(0, fed(8, 4)).having(transA=1)
    yield plain("Gemm").having(alpha=2.0)
    yield plain("Gemm").given(2, stored(8)).having(beta=2.0)
    yield from (plain("Gemm").given(2, stored(*shape)) for shape in ((8,), (1, 8), (4, 8)))
    yield from (plain("Pad").having(mode=mode) for mode in ("reflect", "edge", "wrap"))
    yield plain("Pad").given(1, literal([0, 0, -1, 1, 0, 0, 1, 1]))
    yield plain("Pad").given(1, literal([1, 1])).given(3, literal([3]))
    yield from (plain(name).having(axis=1) for name in ("Softmax", "LogSoftmax"))
    yield plain("LayerNormalization").given(1, stored(4, 8)).having(axis=1)
    yield plain("LayerNormalization").having(axis=2)
    yield plain("LayerNormalization").but(outputs=2)
    yield plain("ArgMax").having(select_last_index=1)
    yield from (plain("TopK").having(largest=0), plain("TopK").having(axis=1))
    yield from (plain("CumSum").having(**{name: 1}) for name in ("exclusive", "reverse"))
    yield plain("Gelu").having(approximate="tanh")
    yield plain("LpNormalization").having(p=1)
    yield plain("Einsum").having(equation="ij,jk->ki")
    yield plain("ReduceSum").given(1, None).having(noop_with_empty_axes=1)
    yield from (plain("ScatterND").having(reduction=how) for how in ("add", "max"))
    yield from (plain("ScatterElements").having(reduction=how) for how in ("add", "min"))
    yield from (plain(n).given(2, ROWS) for n in ("Max", "Sum", "Concat"))
    yield from (plain("GridSample").having(mode=mode) for mode in ("nearest", "cubic"))
    yield from (Specimen(name, [ROWS]) for name in ("Max", "Min"))
    yield plain("Slice").given(4, literal([2]))
    yield Specimen("Slice", [ROWS, *map(literal, ([3], [0], [1], [-1]))])
    resize = plain("Resize")
    yield from (resize.having(mode=mode) for mode in ("nearest", "cubic"))
    yield from (
        resize.having(mode="nearest", nearest_mode=m)
        for m in ("floor", "ceil", "round_prefer_ceil")
    )
    for mode in ("align_corners", "asymmetric", "pytorch_half_pixel", "half_pixel_symmetric"):
        yield resize.having(coordinate_transformation_mode=mode)
    yield from (resize.having(antialias=1), resize.having(mode="cubic", exclude_outside=1))
    yield from (plain("Cast").having(to=to) for to in (2, 3, 7, 9, 10, 11))


def computed_inputs():
    yield plain("Clip").given(1, stored())
    yield from (plain("Clip").given(index, fed()) for index in (1, 2))
    yield plain("Pad").given(2, fed())
    yield plain("CumSum").given(1, fed(dtype="int64"))
    for name in ("Conv", "MatMul", "PRelu", "Pow", "LayerNormalization", "BatchNormalization"):
        yield plain(name).given(1, fed(*PLAIN[name].inputs[1].shape))
    yield plain("Reshape").given(1, fed(2, dtype="int64"))
    yield plain("Gather").given(1, literal(-1))
    yield Specimen("Relu", [fed("batch", 4)])
    yield Specimen("Add", [fed(0, 4), fed(1, 4)])


def weights():
    for name in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        shape, axis = PLAIN[name].inputs[1].shape, int(name != "Conv")
        for codes in ("uint8", "uint16"):
            own = unit(name, codes)
            for kind in ("uint8", "int16", "uint16", "int4"):
                yield own.given(1, stored(*shape, codes=kind))
            for kind in ("int8", "uint8", "int4", "int16"):
                yield own.given(1, stored(*shape, codes=kind, axis=axis))
            yield own.given(1, stored(*shape, codes="int8", axis=axis, zero_point=3))
            yield own.given(1, stored(*shape, codes="int8", axis=1 - axis))
            yield own.given(1, stored(*shape, codes="none"))
            yield own.given(1, fed(*shape))
        yield unit(name).but(output_codes="none")
        yield unit(name).but(output_codes="uint16")
        yield plain(name).given(1, stored(*shape, codes="int8"))
        yield plain(name).given(1, stored(*shape, codes="int8", axis=axis))
    yield plain("MatMul").given(1, stored(8, 8, codes="int4"))
    yield plain("MatMul").given(1, stored(8, 8, codes="int4", axis=0, block=4))
    yield unit("MatMul").given(1, stored(8, 8, codes="int4", axis=0, block=4))
    yield unit("MatMul").given(1, fed(8, 8, codes="uint16"))
    yield unit("MatMul", "uint16").given(1, fed(8, 8, codes="uint8"))
    for name, size in (("Conv", 4), ("Gemm", 8)):
        yield from (unit(name).given(2, b) for b in (bias(size), bias(size, scale=0.5)))
        yield from (unit(name).given(2, stored(size, codes=c)) for c in ("none", "uint8"))


def units():
    for codes in ("uint8", "uint16"):
        norm = unit("LayerNormalization", codes)
        yield from (
            norm.given(1, stored(8, codes=c)) for c in ("int8", "uint8", "int16", "uint16", "none")
        )
        yield from (norm.given(2, b) for b in (bias(8), stored(8), stored(8, codes="none")))
        yield unit("Add", codes).given(1, stored(8, codes="none"))
        yield unit("Add", codes).given(1, stored(8, codes="int8"))
        yield unit("Add", codes).given(1, stored(8, codes="int32"))
        yield unit("Add", codes).given(1, fed(8, codes="none"))
        yield unit("Gather", codes).given(0, stored(8, 4))
        yield unit("Gather", codes).given(0, stored(8, 4, codes="int8"))
        yield unit("Gather", codes).given(0, stored(8, 4, codes="int8", axis=0))
        yield unit("Pow", codes).given(1, stored(codes="none", values=2))
    for name in ("Add", "Relu", "Sigmoid", "Softmax", "Reshape", "MaxPool", "Concat", "Erf"):
        yield unit(name).but(output_codes="uint16")
        yield unit(name).but(output_codes="none")
        yield unit(name).but(output_scale=0.25)
        yield plain(name).but(output_codes="uint8")
    yield unit("Relu").given(0, fed(1, 4, 8, axis=1))
    yield unit("Relu").but(dtype="float16")
    yield unit("Add").given(1, stored(8, axis=0))
    yield unit("Gather", "int8").given(0, stored(8, 4, axis=0))
    norm = unit("LayerNormalization", "uint16")
    yield norm.given(1, stored(8, zero_point=2**15)).given(2, bias(8))
    yield unit("LayerNormalization", "int8").given(1, stored(8, codes="uint8"))


def per_channel_units():
    """A DQ with several scales runs only within a unit, and so shows whether one formed."""
    conv = unit("Conv").given(1, stored(4, 4, 3, 3, codes="int8", axis=0))
    yield from (conv.but(clamp="Relu", output_zero_point=zero) for zero in (0, 9))
    yield from (conv.but(output_codes=codes) for codes in ("uint16", "int8"))
    yield from (conv.given(2, stored(4, codes=codes)) for codes in ("none", "uint8"))
    floats = (
        unit("Conv").given(1, stored(4, 4, 3, 3, codes="none")).given(2, stored(4, codes="none"))
    )
    yield from (floats.but(clamp="Relu", output_zero_point=zero) for zero in (0, 9))
    yield conv.given(1, stored(4, 4, 3, 3, codes="uint8", axis=0, zero_point=128))
    yield conv.given(1, stored(4, 4, 3, 3, codes="int8", axis=1, block=2))
    yield unit("MatMul").given(1, stored(1, 8, 8, codes="int8", axis=2)).but(clamp="Relu")


def fifth_axis():
    """Every operator whose plain specimen takes it."""
    for name, specimen in PLAIN.items():
        if ROWS in specimen.inputs and name in _ANY_RANK:
            inputs = [fed(1, 1, *x.shape) if x == ROWS else x for x in specimen.inputs]
            specimen = specimen.but(inputs=inputs)
            if is_valid(specimen):
                yield from (in_type(specimen, "float32"), in_codes(specimen, "uint8"))
            else:
                yield in_type(specimen, "bool")


def integers():
    byte = fed(4, 8, dtype="uint8")
    yield Specimen("MatMulInteger", [byte, stored(8, 8, dtype="int8")])
    yield Specimen("DynamicQuantizeLinear", [ROWS], outputs=3)
    yield Specimen("DequantizeLinear", [byte, fed()])
    for dtype in sorted(TARGETS["qnn"].operators["Cast"].types):
        yield from (in_type(PLAIN["Cast"], dtype).having(to=to) for to in (1, 2, 6, 7, 9, 10))
    yield from (in_type(PLAIN["Add"], dtype) for dtype in ("float64", "uint32"))


GROUPS = (
    ranks,
    fifth_axis,
    attributes,
    computed_inputs,
    weights,
    units,
    per_channel_units,
    integers,
)
