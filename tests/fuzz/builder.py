"""A graph under construction, which knows each value's type, shape and how it may be judged."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

F16, F32, F64, I64, BOOL = map(np.dtype, ("float16", "float32", "float64", "int64", "bool"))
MICROSOFT = "com.microsoft"
# These make no new number, so it does not matter in which precision a runtime does them.
KEEPS_FLOAT16_EXACT = {
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Concat"),
    *("Gather", "Expand", "Tile", "Pad", "Identity", "Dropout", "MaxPool", "Resize"),
    *("Relu", "Clip", "Neg", "Abs", "DequantizeLinear"),
}


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple  # of numbers, symbols, and None for a size that is neither
    rounded: bool = False  # a rounding rule may change it
    coarse: bool = False  # it went through float16 arithmetic
    slack: float = 0.0  # how far the lossy rule under test may move it

    @property
    def rank(self):
        return len(self.shape)

    @property
    def fixed_axes(self):
        return [axis for axis, size in enumerate(self.shape) if isinstance(size, int)]

    def info(self, *, sizes=True):
        shape = self.shape if sizes else [None] * self.rank
        return helper.make_tensor_value_info(self.name, type_code(self.dtype), shape)


@dataclass(frozen=True)
class Motif:
    """`append(builder)` adds a rule's pattern, or a near miss of it, and returns its results."""

    append: Callable
    rounds: bool  # a rounding rule may rewrite it
    steps: bool  # it quantizes, compares or narrows, and so must not read a rounded value
    quantizes: bool
    bounds: tuple[str, ...]  # the on-request rules that it is made for
    weight: int
    fits: bool  # it is made for the rules that only a target with fixed shapes gets
    opset: int  # the oldest that it can be written in


MOTIFS = []


def motif(*, rounds=False, steps=False, quantizes=False, bounds=(), weight=1, fits=False, opset=0):
    def register(append):
        MOTIFS.append(
            Motif(append, rounds, steps or quantizes, quantizes, bounds, weight, fits, opset)
        )
        return append

    return register


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def broadcast(shapes):
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def size_of(shape):
    """The number of elements, where that is a number or a lone symbol."""
    sizes = [size for size in shape if size != 1]
    if all(isinstance(size, int) for size in sizes):
        return math.prod(sizes)
    return sizes[0] if len(sizes) == 1 else None


class Builder:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.one_of(11, 13, 17, 18, 19, 21, 21, 23, 23, 25)
        self.float_type = self.one_of(F32, F32, F32, F32, F32, F16)
        self.inputs, self.initializers, self.functions = [], [], []
        self.values = {}  # all of them, by name
        self.pool = []  # those that the next motif may read
        self.begin(None)

    def begin(self, motif):
        """What follows belongs to this motif, and moves with it if that is wrapped."""
        self.motif, self.nodes, self.made, self.own_initializers = motif, [], [], []

    def chance(self, probability):
        return self.random.random() < probability

    def one_of(self, *options):
        return self.random.choice(options)

    def usually(self, usual, *near_misses):
        return usual if self.chance(0.85) else self.one_of(*near_misses)

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def either_sign(self, axis, rank):
        return self.one_of(axis, axis - rank)

    def value(self, dtype, shape, **marks):
        value = Value(f"v{len(self.values)}", np.dtype(dtype), tuple(shape), **marks)
        self.values[value.name] = value
        return value

    def input(self, dtype, shape):
        self.inputs.append(self.value(dtype, shape))
        return self.inputs[-1]

    def pick(self, *ranks, fixed=(), dtype=None):
        """A float value of one of these ranks, with at least 2 along the `fixed` axes."""
        ranks = ranks or (1, 2, 3, 4)
        fitting = [
            value
            for value in self.pool
            if value.rank in ranks
            and (dtype is None or value.dtype == dtype)
            and all(isinstance(value.shape[axis], int) and value.shape[axis] > 1 for axis in fixed)
            and not (self.motif.steps and (value.rounded or value.coarse))
        ]
        if fitting and self.chance(0.9):
            return self.one_of(*fitting, fitting[-1])
        shape = [self.one_of(1, 2, 3, 4, 4, 5, "m") for _ in range(self.one_of(*ranks))]
        shape[0] = self.one_of("n", "n", shape[0])
        for axis in fixed:
            shape[axis] = self.one_of(2, 3, 4, 4, 6)
        self.pool.append(self.input(self.float_type if dtype is None else dtype, shape))
        return self.pool[-1]

    def constant(self, array, dtype=None):
        """A Constant node, or an initializer of this or the main graph, which may be shared."""
        array = np.asarray(array, dtype)
        tensor = numpy_helper.from_array(array)
        for other in self.initializers if self.chance(0.8) else ():
            tensor.name = other.name
            if tensor == other and self.values[other.name] not in self.inputs:
                return self.values[other.name]
        value = self.value(array.dtype, array.shape)
        tensor.name = value.name
        if self.chance(0.1):
            self.nodes.append(helper.make_node("Constant", [], [value.name], value=tensor))
        else:
            self.one_of(self.initializers, self.own_initializers).append(tensor)
        return value

    def integers(self, items):
        return self.constant(items, I64)

    def normal(self, shape, dtype, spread=1.0):
        return self.constant(spread * self.numbers.standard_normal(shape), dtype)

    def node(self, op_type, inputs, shapes, dtype=None, **attributes):
        """A Python number among the inputs becomes a constant of the first value's type."""
        like = next(value for value in inputs if isinstance(value, Value))
        inputs = [self.constant(v, like.dtype) if isinstance(v, int | float) else v for v in inputs]
        while inputs[-1] is None:
            inputs.pop()
        read, dtype = list(filter(None, inputs)), like.dtype if dtype is None else dtype
        marks = {
            "rounded": self.motif.rounds or any(value.rounded for value in read),
            "coarse": any(value.coarse for value in read)
            or (dtype == F16 and op_type not in KEEPS_FLOAT16_EXACT),
        }
        shapes = shapes or [broadcast([value.shape for value in read])]
        outputs = [self.value(dtype, shape, **marks) for shape in shapes]
        names = [value.name if value else "" for value in inputs], [v.name for v in outputs]
        self.nodes.append(helper.make_node(op_type, *names, **attributes))
        self.made += outputs
        return outputs

    def op(self, op_type, *inputs, shape=None, dtype=None, **attributes):
        """A node with one output, whose shape is by default that of an elementwise operator."""
        shapes = None if shape is None else [shape]
        return self.node(op_type, inputs, shapes, dtype, **attributes)[0]

    def commuted(self, op_type, a, b):
        return self.op(op_type, *self.shuffled([a, b]))

    def with_axes(self, op_type, x, axes, shape):
        if self.opset < (18 if op_type == "ReduceMean" else 13):
            return self.op(op_type, x, shape=shape, axes=axes)
        return self.op(op_type, x, self.integers(axes), shape=shape)

    def cast(self, x, dtype):
        return self.op("Cast", x, dtype=dtype, to=type_code(dtype))
