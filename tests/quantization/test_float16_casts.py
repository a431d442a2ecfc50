"""The cut is held against brute force."""

import itertools
import random
import time

import pytest

from qwright.quantization.allocation.min_cut import NEVER, Network
from tests.quantization.halves import assert_close, model_of, why
from tests.support import operators, parse


def subsets(items):
    sizes = range(len(items) + 1)
    return (set(chosen) for n in sizes for chosen in itertools.combinations(items, n))


@pytest.mark.parametrize("seed", range(30))
def test_the_cut_is_the_smallest_of_the_cheapest(seed):
    rng, network = random.Random(seed), Network()
    links = [(*rng.sample(range(8), 2), rng.randint(1, 9)) for _ in range(12)]
    groups = [(set(rng.sample(range(8), 3)), rng.randint(1, 9)) for _ in range(4)]
    for link in links:
        network.link(*link)
    for group in groups:
        network.link_all(*group)

    def cost(side):
        cut = sum(price for tail, head, price in links if tail in side and head not in side)
        return cut + sum(price for group, price in groups if group & side and group - side)

    sides = (side | {0} for side in subsets(range(1, 7)))
    assert network.source_side(0, 7) & set(range(8)) == min(sides, key=lambda s: (cost(s), len(s)))


@pytest.mark.parametrize("seed", range(12))
def test_no_choice_of_types_needs_fewer_casts(seed):
    """Node 0 is a MatMul, two others are kept, and each other node may take either type."""
    rng = random.Random(seed)
    reads = {n: (n - 1, rng.randrange(n)) for n in range(1, 6)}
    kept = set(rng.sample(sorted(reads), 2))
    body = " ".join(f"[n{n}] v{n} = Add(v{a}, v{b})" for n, (a, b) in reads.items())
    model = model_of(
        f"g (float[4,8] x) => (float[4,8] y) {{ v0 = MatMul(x, w) {body} y = MatMul(v5, w) }}"
    )

    def casts(wide):
        crossing = {v for n, pair in reads.items() for v in pair if (v in wide) != (n in wide)}
        return 2 + len(crossing) + (5 in wide)

    result = assert_close(model, keep=[f"^n{n}$" for n in kept])
    fewest = min(casts(kept | more) for more in subsets(sorted(reads)))
    assert operators(result).count("Cast") == fewest


@pytest.mark.parametrize(("middle", "casts"), [("Relu(a)", 2), ("MatMul(a, w)", 4)])
def test_only_a_cheap_node_joins_its_neighbours(middle, casts):
    model = model_of(
        f"""g (float[4,8] x) => (float[4,8] y) {{
            h = MatMul(x, w)  [stay] a = Neg(h)  b = {middle}  [stay2] y = Abs(b)
        }}"""
    )
    result = assert_close(model, keep="stay")
    assert operators(result).count("Cast") == casts
    assert ("more Casts" in why(result)) == (casts == 2)


def test_a_cheap_model_is_still_converted():
    model = parse("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    assert operators(assert_close(model)) == ["Cast", "Relu", "Cast"]


@pytest.mark.parametrize("apart", [10, 20_000])
def test_the_cut_of_20_000_nodes_is_quick(apart):
    network, count = Network(), 20_000
    for node in range(count):
        network.link(node, "half", 1 if node % 3 else 30)
        network.link_all([node, node + 1] if node % 4 else [node, node + 1, node + 3], 100)
        if node % apart == 0:
            network.link("float", node, NEVER)
    start = time.process_time()
    wide = network.source_side("float", "half")
    assert time.process_time() - start < 10
    assert 0 in wide and (count // 2 + 1 in wide) == (apart == 10)
