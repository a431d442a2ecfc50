"""Small models on which one SQNR over raw outputs misleads. Each gives a model and its data."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

F32, I64, BOOL = 1, 7, 9


class Graph:
    def __init__(self, seed=0):
        self.rng, self.nodes, self.constants = np.random.default_rng(seed), [], []

    def normal(self, *shape, fan=1):
        return (self.rng.standard_normal(shape) / np.sqrt(fan)).astype("f")

    def const(self, value):
        array = np.float32(value) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, op, *inputs, out=None, **attributes):
        names = (out or f"t{len(self.nodes)}").split()
        inputs = [i if isinstance(i, str) else self.const(i) for i in inputs]
        self.nodes.append(
            helper.make_node(op, inputs, names, f"{op}{len(self.nodes)}", **attributes)
        )
        return names[0]

    def dense(self, x, rows, columns, **options):
        return self("MatMul", x, self.normal(rows, columns, fan=rows), **options)

    def mlp(self, x, *sizes, **options):
        for rows, columns in itertools.pairwise(sizes[:-1]):
            x = self("Relu", self.dense(x, rows, columns))
        return self.dense(x, *sizes[-2:], **options)

    def conv(self, x, inputs, outputs, size, *, gain=1.4, bias=0.0, group=1, **options):
        weight = gain * self.normal(
            outputs, inputs // group, size, size, fan=inputs // group * size**2
        )
        return self(
            "Conv",
            x,
            weight,
            np.full(outputs, bias, "f"),
            pads=[size // 2] * 4,
            group=group,
            **options,
        )

    def model(self, inputs, outputs):
        ends = [[helper.make_tensor_value_info(*v) for v in values] for values in (inputs, outputs)]
        domains = sorted({"", *(node.domain for node in self.nodes)})
        opsets = [helper.make_opsetid(domain, 1 if domain else 17) for domain in domains]
        graph = helper.make_graph(self.nodes, "g", *ends, self.constants)
        return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def detector(g):
    """Boxes in pixels [1, 4, 64], scores mostly near 0 [1, 8, 64], and images with patches."""
    x = "x"
    for inputs, outputs in (3, 16), (16, 32), (32, 32):
        x = g.conv(x, inputs, outputs, 3, gain=1.8, strides=[2, 2])
        x = g("Mul", x, g("Sigmoid", x))
    rows, columns = np.mgrid[:8, :8].reshape(2, 64) * 80
    offsets = g("Mul", g("Reshape", g("Sigmoid", g.conv(x, 32, 4, 1, gain=0.5)), [1, 4, 64]), 100.0)
    boxes = g("Add", offsets, np.stack([columns, rows, *np.full((2, 64), 20)])[None].astype("f"))
    scores = g("Sigmoid", g("Reshape", g.conv(x, 32, 8, 1, gain=2, bias=-4), [1, 8, 64]))
    images = 0.3 * g.normal(128, 3, 64, 64)
    for image in images:
        for top, left in g.rng.integers(0, 52, (3, 2)):
            image[:, top : top + 12, left : left + 12] += 1.5 * g.normal(3, 1, 1)
    return boxes, scores, {"x": images}


IMAGE = [("x", F32, [1, 3, 64, 64])]


def joined_boxes_and_scores(g):
    """One output holds boxes in pixels beside scores under 1."""
    boxes, scores, data = detector(g)
    g("Concat", boxes, scores, axis=1, out="y")
    return g.model(IMAGE, [("y", F32, [1, 12, 64])]), data


def suppressed_boxes(g):
    """Non-maximum suppression gives one box more or fewer at the least change."""
    boxes, scores, data = detector(g)
    boxes = g("Transpose", boxes, perm=[0, 2, 1])
    kept = g(
        "NonMaxSuppression",
        boxes,
        scores,
        [100],
        np.float32([0.5]),
        np.float32([0.25]),
        center_point_box=1,
    )
    g("Gather", g("Squeeze", boxes, [0]), g("Gather", kept, 2, axis=1), out="boxes")
    g("GatherND", scores, kept, out="scores")
    return g.model(IMAGE, [("boxes", F32, ["n", 4]), ("scores", F32, ["n"])]), data


def predicted_durations(g):
    """The sound's length is predicted, and rounded."""
    x = g("Gather", g.normal(60, 128), "ids")
    x = g("Add", x, g.mlp(x, 128, 256, 128))
    durations = g(
        "Ceil",
        g("Exp", g("Add", g("Reshape", g("MatMul", x, g.normal(128, 1, fan=800)), [-1]), 1.2)),
    )
    ends = g("CumSum", g("Cast", durations, to=I64), 0)
    frames = g("Unsqueeze", g("Range", 0, g("ReduceMax", ends, keepdims=0), 1), [1])
    owners = g("ReduceSum", g("Cast", g("GreaterOrEqual", frames, ends), to=I64), [1], keepdims=0)
    g("Reshape", g("Tanh", g.dense(g("Gather", x, owners, axis=1), 128, 64)), [1, -1], out="audio")
    return g.model([("ids", I64, [1, "t"])], [("audio", F32, [1, "n"])]), {
        "ids": g.rng.integers(0, 60, (72, 50))
    }


def forbidden_class(g):
    """One logit is masked to -1e9."""
    g("Add", g.mlp("x", 64, 64, 64), np.float32([-1e9] + [0] * 63), out="y")
    return g.model([("x", F32, ["b", 64])], [("y", F32, ["b", 64])]), {"x": g.normal(256, 64)}


def missing_feature(g):
    """One column of the data is NaN."""
    g.mlp("x", 64, 64, 64, out="y")
    x = g.normal(64, 64)
    x[:, 3] = np.nan
    return g.model([("x", F32, ["b", 64])], [("y", F32, ["b", 64])]), {"x": x}


def true_means_padding(g):
    """The mask has PyTorch's sense, in which True hides a position."""
    g("Where", g("Unsqueeze", "key_padding_mask", [2]), 0.0, g.dense("x", 64, 64), out="y")
    padding, x = np.tile(np.arange(20) >= 16, (64, 1)), g.normal(64, 20, 64)
    x[padding] *= 0.4
    inputs = [("x", F32, [1, 20, 64]), ("key_padding_mask", BOOL, [1, 20])]
    return g.model(inputs, [("y", F32, [1, 20, 64])]), {"x": x, "key_padding_mask": padding}


def log_spectrum(g):
    """Two filter banks feed a logarithm, which magnifies their weights' rounding."""
    angle = np.outer(np.arange(128), np.arange(256)) * 2 * np.pi / 256
    real, imaginary = (
        g("Conv", "x", (f(angle) * np.hanning(256))[:, None].astype("f"), strides=[128])
        for f in (np.cos, np.sin)
    )
    power = g("Add", g("Add", g("Mul", real, real), g("Mul", imaginary, imaginary)), 1e-10)
    x = g(
        "Relu",
        g(
            "Conv",
            g("Mul", g("Add", g("Log", power), 8.0), 0.3),
            g.normal(64, 128, 3, fan=192),
            pads=[1, 1],
        ),
    )
    g("Conv", x, g.normal(8, 64, 3, fan=96), pads=[1, 1], out="y")
    tones = np.sin(g.rng.uniform(0.03, 1, (64, 4, 1)) * np.arange(8192)).sum(
        1, keepdims=True
    ) * g.rng.uniform(0.01, 0.2, (64, 1, 1))
    return g.model([("x", F32, [1, 1, 8192])], [("y", F32, [1, 8, 63])]), {
        "x": tones.astype("f") + 3e-4 * g.normal(64, 1, 8192)
    }


def split(data, count):
    """The first samples as data, and the others as feeds."""
    rest = range(count, len(next(iter(data.values()))))
    return {n: a[:count] for n, a in data.items()}, [
        {n: a[i : i + 1] for n, a in data.items()} for i in rest
    ]
