"""Small transformers as text, in the spellings of several exporters."""

import numpy as np

from tests.support import parse

WIDTH = 8
CONSTANTS = """<int64[4] heads = {0, 0, 2, 4}, int64[3] joined = {0, 0, 8},
    int64[2] middle = {1, 2}, int64[1] second = {1}, int64[1] third = {2},
    int64 first = {0}, int64 last = {-1},
    float zero = {0}, float one = {1}, float half = {0.5}, float root = {0.70710678},
    float lowest = {-3.4028234e38}, float old = {-10000}, float mild = {-5},
    float infinite = {-inf}>"""
MASKS = """
    by_key = Unsqueeze(mask, middle)
    shown = Cast<to = 9>(by_key)
    hidden = Not(shown)
    real = Cast<to = 1>(by_key)
    padding = Sub(one, real)
"""
_PRODUCT = "s{n} = MatMul(q{n}, k{n})"
_SOFTMAX = "p{n} = Softmax<axis = -1>(m{n})"
_GUARD = "u{n} = Softmax<axis = -1>(m{n}) nan{n} = IsNaN(u{n}) p{n} = Where(nan{n}, zero, u{n})"
_SDPA = (
    "a{n} = Mul(q{n}, root) b{n} = Mul(k{n}, root) s{n} = MatMul(a{n}, b{n}) m{n} = Add(s{n}, bias)"
)
_ADDED = f"{_PRODUCT} t{{n}} = Mul(s{{n}}, half) m{{n}} = Add(bias, t{{n}}) {_SOFTMAX}"
SPELLINGS = {
    "added": ("bias = Mul(padding, lowest)", _ADDED),
    "added, -10,000": ("bias = Mul(padding, old)", _ADDED),
    "added, -5": ("bias = Mul(padding, mild)", _ADDED),
    "sdpa": ("bias = Where(shown, zero, lowest)", f"{_SDPA} {_GUARD}"),
    "sdpa, -inf": ("bias = Where(shown, zero, infinite)", f"{_SDPA} {_GUARD}"),
    "filled": ("", f"{_PRODUCT} m{{n}} = Where(hidden, old, s{{n}}) {_SOFTMAX}"),
    "kept": ("", f"{_PRODUCT} m{{n}} = Where(shown, s{{n}}, lowest) {_SOFTMAX}"),
    "by head": ("hides = Mul(padding, lowest) bias = Add(hides, slopes)", _ADDED),
    "causal": (
        """square = Transpose<perm = [0, 1, 3, 2]>(real) pairs = Max(square, one)
        rows = Mul(pairs, real) lower = Trilu<upper = 0>(rows) allowed = Cast<to = 9>(lower)
        bias = Where(allowed, zero, lowest)""",
        _ADDED,
    ),
}
_LAYER = """
    xq{n} = MatMul(x{n}, wq{n}) rq{n} = Reshape(xq{n}, heads)
    q{n} = Transpose<perm = [0, 2, 1, 3]>(rq{n})
    xk{n} = MatMul(x{n}, wk{n}) rk{n} = Reshape(xk{n}, heads)
    k{n} = Transpose<perm = [0, 2, 3, 1]>(rk{n})
    xv{n} = MatMul(x{n}, wv{n}) rv{n} = Reshape(xv{n}, heads)
    v{n} = Transpose<perm = [0, 2, 1, 3]>(rv{n})
    {weights}
    h{n} = MatMul(p{n}, v{n}) j{n} = Transpose<perm = [0, 2, 1, 3]>(h{n})
    c{n} = Reshape(j{n}, joined)
    o{n} = MatMul(c{n}, wo{n}) r{n} = Add(o{n}, x{n})
    x{following} = LayerNormalization(r{n}, gain)
"""
_FLAGS = "column = Unsqueeze(mask, third) weight = Cast<to = 1>(column) flag = Cast<to = 9>(column)"
ENDINGS = {
    "first": "y = Gather<axis = 1>(x2, first)",
    "last": "y = Gather<axis = 1>(x2, last)",
    "mean": f"{_FLAGS} kept = Mul(x2, weight) y = ReduceSum<keepdims = 0>(kept, second)",
    "max": f"{_FLAGS} kept = Where(flag, x2, old) y = ReduceMax<keepdims = 0>(kept, second)",
    "unmasked mean": "y = ReduceMean<keepdims = 0>(x2, second)",
    "tokens": "y = Tanh(x2)",
}


def encoder(
    spelling="added", ending="first", *, tokens="n, m", edit=lambda text: text, width=WIDTH
):
    """Two layers with two heads. `edit` may change the text."""
    bias, weights = SPELLINGS[spelling]
    layers = (_LAYER.format(n=n, following=n + 1, weights=weights.format(n=n)) for n in range(2))
    result = "?, ?, ?" if ending == "tokens" else "?, ?"
    constants = CONSTANTS.replace("2, 4}", f"2, {width // 2}}}").replace("0, 8}", f"0, {width}}}")
    text = f"""g (float[{tokens}, {width}] x0, int64[{tokens}] mask) => (float[{result}] y)
        {constants} {{ {MASKS} {bias} {"".join(layers)} {ENDINGS[ending]} }}"""
    rng = np.random.default_rng(0)
    shapes = {f"w{name}{n}": (width, width) for name in "qkvo" for n in range(2)}
    shapes |= {"gain": (width,), "slopes": (1, 2, 1, 1)}
    arrays = {name: rng.normal(0, width**-0.5, shape).astype("f") for name, shape in shapes.items()}
    return parse(edit(text), weights=arrays | {"gain": 1 + arrays["gain"]})


PADDINGS = {
    "none": ["11111", "11111"],
    "right": ["11100", "11111", "10000"],
    "left": ["00111", "01111"],
    "holes": ["10101", "11011"],
    "an empty row": ["11000", "00000", "11110"],
    "one row": ["11100"],
    "one full row": ["11111"],
    "one token": ["1", "1"],
    "nothing": ["00000"],
}


def padded(rows, width=WIDTH, seed=0):
    mask = np.array([[int(flag) for flag in row] for row in rows])
    return {
        "x0": np.random.default_rng(seed).standard_normal((*mask.shape, width), "f"),
        "mask": mask,
    }


FEEDS = [padded(rows) for rows in PADDINGS.values()]
