"""Small models in which it is known where the error comes from."""

import numpy as np

from tests.support import parse, run, sqnr

WIDTH, BRANCHES = 128, 6


def normal(seed, *shape, spread=1.0):
    return (spread * np.random.default_rng(seed).standard_normal(shape)).astype("f")


def branches(guilty=3, gain=12):
    """A sum of equal layers on inputs of their own, of which one counts for far more."""
    body, weights = "", {}
    for i in range(BRANCHES):
        body += f"a{i} = Mul(x, f{i}) t{i} = Sin(a{i}) m{i} = MatMul(t{i}, w{i}) "
        weights[f"f{i}"] = 1 + np.abs(normal(i, WIDTH))
        weights[f"w{i}"] = normal(10 + i, WIDTH, WIDTH, spread=gain if i == guilty else 1 + i / 8)
    body += "p = Add(m0, m1) q = Add(m2, m3) r = Add(m4, m5) s = Add(q, r) y = Add(p, s)"
    return parse(f"g (float[16,{WIDTH}] x) => (float[16,{WIDTH}] y) {{ {body} }}", weights=weights)


def rows(count, seed=100):
    return [{"x": normal(seed + i, 16, WIDTH)} for i in range(count)]


def convolutions():
    """Two residual blocks whose inner channels differ in loudness, so that they are equalized."""
    gains = np.geomspace(0.05, 2, 32, dtype="f")
    body, weights = "r0 = Conv(x, stem)", {"stem": normal(0, 32, 4, 1, 1)}
    for i in (1, 2):
        body += f""" a{i} = Conv<pads = [1, 1, 1, 1]>(r{i - 1}, u{i}, b{i}) c{i} = Relu(a{i})
            d{i} = Conv<pads = [1, 1, 1, 1]>(c{i}, v{i}) s{i} = Add(d{i}, r{i - 1})
            r{i} = Relu(s{i})"""
        weights[f"u{i}"] = normal(i, 32, 32, 3, 3, spread=0.06) * gains[:, None, None, None]
        weights[f"v{i}"] = normal(i + 5, 32, 32, 3, 3, spread=0.06) / gains[:, None, None]
        weights[f"b{i}"] = normal(i, 32) * gains
    weights["head"] = normal(9, 8, 32, 1, 1)
    graph = f"g (float[1,4,12,12] x) => (float[1,8,12,12] y) {{ {body} y = Conv(r2, head) }}"
    return parse(graph, weights=weights)


def images(count, seed=100):
    return [{"x": normal(seed + i, 1, 4, 12, 12)} for i in range(count)]


def quality(model, result, feeds, name="y", judge=lambda m, feed: run(m, feed, optimized=True)):
    expected = np.concatenate([run(model, feed)[name].ravel() for feed in feeds])
    return sqnr(expected, np.concatenate([judge(result, feed)[name].ravel() for feed in feeds]))
