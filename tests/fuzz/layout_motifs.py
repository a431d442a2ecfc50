"""Motifs that move data or compute shapes."""

import numpy as np

from tests.fuzz.builder import I64, motif, size_of

NO_END = 2**63 - 1


def with_size(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def transposed(g, x, order=None):
    order = g.shuffled(range(x.rank)) if order is None else order
    perm = None if order == list(range(x.rank))[::-1] and g.chance(0.5) else order
    return g.op("Transpose", x, shape=[x.shape[axis] for axis in order], perm=perm)


def sliced(g, x, axis=None, cut=None):
    axis = g.random.randrange(x.rank) if axis is None else axis
    size = x.shape[axis]
    if cut is None:
        cuts = [(0, NO_END, 1), (0, 2, 1), (0, 9, 2), (-2, NO_END, 1), (-1, -NO_END, -1)]
        if isinstance(size, int) and size > 1:
            cuts += [(1, NO_END, 1), (1, 4, 2), (0, -1, 1)]
        cut = g.one_of(*cuts)
    left = len(range(size)[slice(*cut)]) if isinstance(size, int) else None
    lists = [cut[0], cut[1], g.either_sign(axis, x.rank), cut[2]]
    bounds = [g.integers([item]) for item in lists[: 3 if cut[2] == 1 and g.chance(0.5) else 4]]
    return g.op("Slice", x, *bounds, shape=with_size(x.shape, axis, left))


def reshaped(g, x):
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    kind = g.one_of("Unsqueeze", "Flatten", "Reshape", "Reshape", "Squeeze")
    if kind == "Squeeze" and ones and x.rank > 1:
        axis = g.one_of(*ones)
        shape = x.shape[:axis] + x.shape[axis + 1 :]
        return g.with_axes(kind, x, [g.either_sign(axis, x.rank)], shape)
    axis = g.random.randrange(x.rank + 1)
    head, tail = x.shape[:axis], x.shape[axis:]
    if kind == "Flatten":
        return g.op(kind, x, shape=(size_of(head), size_of(tail)), axis=axis)
    if kind == "Reshape":
        target = [g.one_of(0, size) if isinstance(size, int) else 0 for size in head]
        return g.op(kind, x, g.integers([*target, -1]), shape=(*head, size_of(tail)))
    return g.with_axes("Unsqueeze", x, [g.either_sign(axis, x.rank + 1)], (*head, 1, *tail))


def gathered(g, x):
    axis, indices = g.random.randrange(x.rank), g.integers(g.one_of([0], [-1, 0], [[0], [-1]]))
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    return g.op("Gather", x, indices, shape=shape, axis=g.either_sign(axis, x.rank))


def repeated(g, x):
    if g.chance(0.5):
        return g.op("Expand", x, g.integers([2] + [1] * x.rank), shape=(2, *x.shape))
    axis = g.random.randrange(x.rank)
    shape = with_size(x.shape, axis, size_of((2, x.shape[axis])))
    return g.op("Tile", x, g.integers(with_size((1,) * x.rank, axis, 2)), shape=shape)


def moved(g, x):
    return g.one_of(transposed, transposed, reshaped, reshaped, sliced, gathered, repeated)(g, x)


def joined(g, parts, axis):
    sizes = [part.shape[axis] for part in parts]
    size = sum(sizes) if all(isinstance(size, int) for size in sizes) else None
    shape = with_size(parts[0].shape, axis, size)
    return g.op("Concat", *parts, shape=shape, axis=g.either_sign(axis, len(shape)))


def split(g, x, axis):
    first = g.random.randrange(1, x.shape[axis])
    sizes = [first, x.shape[axis] - first]
    shapes = [with_size(x.shape, axis, size) for size in sizes]
    if g.opset < 13:
        return g.node("Split", [x], shapes, axis=axis, split=sizes)
    return g.node("Split", [x, g.integers(sizes)], shapes, axis=axis)


def shape_of(g, x):
    return g.op("Shape", x, shape=[x.rank], dtype=I64)


def size_along(g, x, axis):
    if g.opset >= 15 and g.chance(0.3):
        return g.op("Shape", x, shape=[1], dtype=I64, start=axis, end=axis + 1)
    if g.chance(0.3):
        return sliced(g, shape_of(g, x), 0, (axis, axis + 1, 1))
    return g.op("Gather", shape_of(g, x), g.integers([g.either_sign(axis, x.rank)]), shape=[1])


@motif(weight=6)
def chain_of_moves(g):
    x, move = g.pick(), g.one_of(reshaped, reshaped, transposed, sliced, sliced, moved)
    for _ in range(g.one_of(2, 2, 3)):
        x = move(g, x)
    return [x]


@motif(weight=2)
def computed_reshape(g):
    x = g.pick(2, 3)
    order = g.shuffled(range(x.rank))
    sizes = [size_along(g, x, axis) for axis in order]
    shape = [x.shape[axis] for axis in order]
    if g.chance(0.4):
        sizes[-2:], shape[-2:] = [g.op("Mul", *sizes[-2:])], [size_of(shape[-2:])]
    return [g.op("Reshape", x, joined(g, sizes, 0), shape=shape)]


@motif()
def computed_expand(g):
    x = g.pick(1, 2, 3)
    other = g.one_of(g.pick(), x)
    size, first = g.usually((g.integers([2]), 2), (size_along(g, other, 0), other.shape[0]))
    target = joined(g, [size, shape_of(g, x)], 0)
    return [g.op("Expand", x, target, shape=(first, *x.shape))]


@motif(weight=2)
def size_arithmetic(g):
    x = g.pick()
    x = moved(g, x) if g.chance(0.5) else x
    sizes = [size_along(g, x, g.one_of(0, g.random.randrange(x.rank))) for _ in range(2)]
    for _ in range(g.one_of(1, 2, 3)):
        op_type = g.one_of("Add", "Sub", "Mul", "Div", "Mod", *["Min", "Max"] * (g.opset > 11))
        numbers = (1, 2, 3, -2)
        other = g.one_of(*numbers, *(() if op_type in ("Div", "Mod") else (0, *sizes)))
        sizes.append(g.op(op_type, g.one_of(*sizes, sizes[-1]), other))
    return sizes[-2:]


@motif()
def transpose_of_joined_axes(g):
    x = g.pick(3, fixed=(1, 2))
    first, rows, columns = x.shape
    flat = g.op("Reshape", x, g.integers([0, rows * columns]), shape=(first, rows * columns))
    parted = g.usually((rows, columns), (columns, rows))
    turned = transposed(g, flat, [1, 0])
    return [g.op("Reshape", turned, g.integers([*parted, -1]), shape=(*parted, first))]


def between_transposes(g, functions):
    x = g.pick(2, 3, 4)
    order = g.shuffled(range(x.rank))
    y = g.op(g.one_of(*functions), transposed(g, x, order))
    if g.chance(0.5):
        shape = [size if isinstance(size, int) else 1 for size in y.shape]
        other = g.normal(shape[g.random.randrange(y.rank + 1) :], x.dtype)
        y = g.commuted(g.one_of("Add", "Sub", "Mul"), y, other)
    elif g.chance(0.5):
        y = g.commuted("Add", y, transposed(g, g.op("Abs", x), order))
    return [transposed(g, y, g.usually(np.argsort(order).tolist(), order))]


@motif(weight=2)
def transposes_around_arithmetic(g):
    return between_transposes(g, ("Relu", "Neg", "Abs", "LeakyRelu"))


@motif(rounds=True, weight=3)
def transposes_around_functions(g):
    return between_transposes(g, ("Sigmoid", "Tanh", "Erf", "Softsign", "Softmax"))


@motif()
def slices_of_one_axis(g):
    x = g.pick(fixed=(-1,))
    middle = g.random.randrange(1, x.shape[-1])
    cuts = [(0, middle, 1), (g.usually(middle, middle - 1), g.one_of(NO_END, x.shape[-1]), 1)]
    return [sliced(g, x, x.rank - 1, cut) for cut in g.shuffled(cuts)]


@motif(weight=2)
def concats(g):
    x = g.pick(fixed=(-1,))
    last, kind = x.rank - 1, g.one_of("nested", "split", "empty")
    if kind == "split":
        parts = split(g, x, last)
        return [joined(g, g.usually(parts, parts[::-1]), last)]
    if kind == "empty":
        return [joined(g, g.shuffled([x, sliced(g, x, last, (1, 1, 1)), x]), last)]
    inner = joined(g, [x, g.op("Neg", x)], g.usually(last, 0))
    return [joined(g, [inner, g.op("Abs", inner) if inner.shape[0] != x.shape[0] else x], last)]
