import itertools
import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from qwright.shapes.dim import Dim, at_most, bounds, equal, maximum, minimum, substitute
from qwright.shapes.dim_text import read_expression

NAMES = ("a", "b", "batch-size")
SYMBOLS = {name: Dim.symbol(name) for name in NAMES}
a, b, c = SYMBOLS.values()
POINTS = [dict(zip(NAMES, p, strict=True)) for p in itertools.product((0, 1, 2, 7, 12), repeat=3)]
OPERATIONS = [(f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv)]
OPERATIONS += [(operator.mod, operator.mod), (minimum, min), (maximum, max)]

trees = st.recursive(
    st.sampled_from(NAMES) | st.integers(-3, 8),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)


def evaluate(tree, values, plain):
    if not isinstance(tree, tuple):
        return values.get(tree, tree)
    return tree[0][plain](*(evaluate(operand, values, plain) for operand in tree[1:]))


def built(tree):
    """The tree as a size, and its plain value at each point where that is defined."""
    values = {}
    for index, point in enumerate(POINTS):
        try:
            values[index] = evaluate(tree, point, plain=True)
        except ZeroDivisionError:
            continue
    assume(values)
    return evaluate(tree, SYMBOLS, plain=False), values


@pytest.mark.parametrize(
    ("size", "plain"),
    [
        (a + b - b, a),
        ((a * b * 384) // (a * b), 384),
        ((a + b) * (a - b), a * a - b * b),
        ((a * a - b * b) // (a + b), a - b),
        ((6 * a + 7) // 3, 2 * a + 2),
        (((a + 1) // 2 + 1) // 2, (a + 3) // 4),
        ((4 * a) // 6, (2 * a) // 3),
        ((4 * a + 1) % 2, 1),
        ((a % 4) // 4, 0),
        (minimum(a, a + b), a),
        (minimum(a, minimum(512, b), 600), minimum(b, a, 512)),
        (maximum(a // 2, a), a),
        (maximum(minimum(a, 5), 5), 5),
    ],
)
def test_equal_values_have_one_form(size, plain):
    assert size == plain


def test_a_symbol_may_be_zero():
    assert (at_most(0, a), at_most(1, a), at_most(a + 1, a)) == (True, None, False)
    assert (equal(a, 0), equal(a + 1, 0), equal(a, b)) == (None, False, None)
    assert minimum(a, 1) != 1


@settings(max_examples=400)
@given(trees)
def test_a_size_means_what_it_was_built_from(tree):
    size, values = built(tree)
    low, high = bounds(size)
    text = read_expression(str(size), SYMBOLS)
    for index, value in values.items():
        assert substitute(size, POINTS[index]) == value == substitute(text, POINTS[index])
        assert low <= value <= high


@settings(max_examples=400)
@given(trees, trees)
def test_a_comparison_is_never_wrong(one, other):
    (x, xs), (y, ys) = built(one), built(other)
    for index in xs.keys() & ys.keys():
        assert at_most(x, y) in (None, xs[index] <= ys[index])
        assert equal(x, y) in (None, xs[index] == ys[index])


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("Min(512, a)", minimum(512, a)),
        ("floor(a/2 - 1/2) + 1", (a + 1) // 2),
        ("(((a - 1)//2)) + 1", (a + 1) // 2),
        ("CeilToInt(IntTrueDiv(a, 4))", (a + 3) // 4),
        ("Mod(a**2, b)", (a * a) % b),
        ("batch-size", c),
        ("2*'batch-size'", 2 * c),
        ("a/2", None),
        ("a-size", None),
        ("__import__('os').getcwd()", None),
        ("9**9**9", None),
        ("a//0", None),
        ("(" * 400, None),
        ("\0", None),
    ],
)
def test_reading_names(text, size):
    assert read_expression(text, SYMBOLS) == size
