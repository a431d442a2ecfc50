import numpy as np

from tests.page.reports import MARKUP
from tests.support import parse


def marked_up_model():
    """Its nodes and its output are named in HTML."""
    graph = "g (float[N,64] x) => (float[N,64] y) { h = MatMul(x, w) r = Relu(h) y = MatMul(r, v) }"
    w, v = np.random.default_rng(0).standard_normal((2, 64, 64), "f")
    model = parse(graph, weights={"w": w, "v": v})
    for index, node in enumerate(model.graph.node):
        node.name = f"{index}{MARKUP}"
    model.graph.node[-1].output[0] = model.graph.output[0].name = MARKUP
    return model
