"""Motifs of constants, duplicates, casts and nodes that do nothing."""

import numpy as np
from onnx import numpy_helper

from tests.fuzz.builder import BOOL, F16, F32, F64, motif
from tests.fuzz.layout_motifs import joined, moved, shape_of


@motif(weight=2)
def no_op(g):
    x = g.pick()
    options = [
        lambda: g.op("Identity", x),
        lambda: g.op("Dropout", x),
        lambda: g.cast(x, x.dtype),
        lambda: joined(g, [x], 0),
        lambda: g.op(g.one_of("Sum", "Mean", "Max"), x),
        lambda: g.op(g.one_of("Reshape", "Expand"), x, shape_of(g, x), shape=x.shape),
        lambda: g.op("Pad", x, g.integers([0] * 2 * x.rank), shape=x.shape),
    ]
    return [g.one_of(*options)() for _ in range(g.one_of(1, 2))]


@motif(weight=3)
def neutral_operand(g):
    x = g.pick()
    op_type, number = g.one_of(
        *[("Mul", 1), ("Div", 1), ("Sub", 0), ("Add", 0), ("Add", 0), ("Add", -0.0), ("Pow", 1)]
    )
    if g.chance(0.3):
        x = g.op("Neg", g.op("Relu", x))  # makes -0
    if op_type != "Pow":
        number = g.usually(number, number + 0.001, -float(number))
    shape = g.usually(g.one_of((), (1,)), (2,) + (1,) * x.rank)
    operands = [x, g.constant(np.full(shape, number), x.dtype)]
    return [g.op(op_type, *(operands if op_type in ("Div", "Pow") else g.shuffled(operands)))]


@motif(steps=True, weight=2)
def where(g):
    x = g.pick()
    if g.chance(0.6):
        condition = g.constant(np.full(g.usually((), (2,) + (1,) * x.rank), g.chance(0.5)))
    else:
        positive = g.op("Greater", x, 0.0, dtype=BOOL)
        condition = g.commuted(g.one_of("And", "Or"), positive, g.constant(g.chance(0.5)))
    return [g.op("Where", condition, x, g.op("Neg", x), dtype=x.dtype)]


@motif(steps=True, weight=3)
def casts(g):
    x = g.pick()
    y = g.cast(x, g.one_of(F64, F64, F32, F16, np.int32, np.int64, BOOL))
    if g.opset >= 15 and g.chance(0.5):
        like = g.op("CastLike", y, x, shape=x.shape, dtype=x.dtype)
        g.made.remove(like)  # ONNX Runtime may lose this value if a subgraph reads it
        return [g.op("Neg", like)]
    return [g.cast(y, x.dtype if y.coarse else g.one_of(x.dtype, F32, F64, np.int32))]


@motif(weight=2)
def duplicates(g):
    x = g.pick()
    slopes = [0.25, g.usually(0.25, 0.5)]
    if g.chance(0.5):
        twins = [g.op("LeakyRelu", x, alpha=slope) for slope in slopes]
    else:
        twins = [g.op("Mul", x, slope) for slope in slopes]
    return twins if g.chance(0.5) else [g.op("Add", *twins)]


@motif(weight=2)
def constant_expression(g):
    x = g.pick(fixed=(-1,))
    folded = g.op(g.one_of("Neg", "Tanh", "Abs"), g.normal(x.shape[-1:], x.dtype))
    folded = g.op(g.one_of("Add", "Mul", "Div"), folded, 1.5)
    return [g.commuted("Add", x, folded), *[moved(g, folded)] * g.chance(0.3)]


@motif()
def dead_code(g):
    x = g.pick()
    g.op("Add", g.op("Neg", x), 2.0)
    g.initializers.append(numpy_helper.from_array(np.ones(2, F32), g.value(F32, [2]).name))
    return [g.op("Abs", x)]


@motif(bounds=("freeze-default-input",))
def input_with_default(g):
    x = g.pick()
    default = g.input(x.dtype, ())
    g.initializers.append(numpy_helper.from_array(np.array(g.one_of(1, 2), x.dtype), default.name))
    return [g.op("Mul", x, g.op("Abs", default) if g.chance(0.5) else default)]
