import numpy as np
import pytest

from tests.rewrite.qdq import CONTRIB, build, check, check_declines, optimize_twice, outline
from tests.support import assert_same_outputs, fired, trap

SINK, HOIST, GIVE = "sink-dequantize", "hoist-quantize", "give-each-reader-its-dq"
LISTS = {"flat": [4, 16], "cube": [2, 2, 16], "zero": [0], "two": [2], "one": [1], "ids": [[3, 0]]}
LISTS |= {"grown": [2, 1, 4, 4, 4], "twice": [1, 1, 2, 1]}
CONSTANTS = {name: np.int64(items) for name, items in LISTS.items()}
CONSTANTS["zoom"] = np.float32([1, 1, 2, 2])
MOVERS = {  # each with the rank of its result, and whether it leaves axis 1 whole
    "Reshape(@, flat)": (2, True),
    "Reshape(@, cube)": (3, False),
    "Flatten<axis=2>(@)": (2, True),
    "Squeeze(@, zero)": (3, True),
    "Unsqueeze(@, zero)": (5, True),
    "Transpose<perm=[0,2,3,1]>(@)": (4, True),
    "Transpose(@)": (4, True),
    "Gather<axis=-1>(@, ids)": (5, True),
    "Gather<axis=1>(@, ids)": (5, False),
    "Slice(@, zero, two, two)": (4, True),
    "Slice(@, zero, two, one)": (4, False),
    "Expand(@, grown)": (5, True),
    "Tile(@, twice)": (4, True),
    "MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(@)": (4, True),
    "DepthToSpace<blocksize=2>(@)": (4, False),
    "SpaceToDepth<blocksize=2>(@)": (4, False),
    "Resize(@, , zoom)": (4, False),
}
RESHAPE, TRANSPOSE, POOL = (list(MOVERS)[index] for index in (0, 5, 13))
both_rules = pytest.mark.parametrize("rule", [SINK, HOIST])


def around(rule, mover, scale=0.05, storage="int8", real="float32", how="", **options):
    """The mover after a Q -> DQ for sinking, or before one for hoisting."""
    pair = f"q = Q{how}(@, s, z) d = DQ{how}(q, s, z)"
    if rule == SINK:
        body = f"{pair.replace('@', 'x')} m = {mover.replace('@', 'd')} y = Neg(m)"
    else:
        body = f"n = Neg(x) m = {mover.replace('@', 'n')} {pair.replace('@', 'm')} y = Neg(d)"
    constants = {"s": np.array(scale, real), "z": np.ones(np.shape(scale), storage)}
    kind, dims = real.replace("32", ""), ",".join("?" * MOVERS.get(mover, [4])[0])
    signature = f"({kind}[1,4,4,4] x) => ({kind}[{dims}] y)"
    return build(signature, body, CONSTANTS | constants, **options)


def check_moved(rule, mover, **options):
    name = mover.replace("<", "(").partition("(")[0]
    check(around(rule, mover, **options), rule, f"{'Neg ' * (rule == HOIST)}Q {name} DQ Neg")


@both_rules
@pytest.mark.parametrize("storage", ["int8", "uint8", "int16", "uint16", "int4", "uint4"])
@pytest.mark.parametrize("mover", MOVERS)
def test_only_what_runs_on_the_codes_is_crossed(rule, mover, storage):
    eight_only = mover.startswith(("MaxPool", "Depth", "Space", "Resize"))
    if "8" in storage or mover.startswith("Transpose") or ("16" in storage and not eight_only):
        check_moved(rule, mover, storage=storage)
    else:
        check_declines(around(rule, mover, storage=storage), rule, "does not run on")


@both_rules
@pytest.mark.parametrize(
    "options",
    [
        {"real": "float16"},
        {"domain": CONTRIB, "opset": 17, "storage": "uint16"},
        {"domain": CONTRIB, "opset": 11},
        {"scale": [0.05]},
        {"scale": -0.05},
    ],
    ids=str,
)
def test_other_kinds_of_quantizer(rule, options):
    check_moved(rule, RESHAPE, **options)


@pytest.mark.parametrize("axis", [1, -3])
@pytest.mark.parametrize("mover", MOVERS)
def test_sinking_remaps_the_axis(mover, axis):
    options = {"scale": [0.1, 0.2, 0.3, 0.4], "how": f"<axis={axis}>"}
    if MOVERS[mover][1]:
        check_moved(SINK, mover, **options)
    else:
        check_declines(around(SINK, mover, **options), SINK, "axis")


@pytest.mark.parametrize(
    ("mover", "axis"), [(RESHAPE, 0), (TRANSPOSE, -1), (TRANSPOSE, 1), ("Expand(@, grown)", 2)]
)
def test_hoisting_remaps_the_axis(mover, axis):
    check_moved(HOIST, mover, scale=[0.1, 0.2, 0.3, 0.4], how=f"<axis={axis}>")


@both_rules
def test_blocks_cross_a_transpose(rule):
    scale = np.linspace(0.1, 0.9, 32).reshape(1, 4, 4, 2)
    check_moved(rule, TRANSPOSE, scale=scale, storage="int4", how="<axis=3, block_size=2>")


@both_rules
@pytest.mark.parametrize(
    ("mover", "scale", "why"),
    [
        (POOL, -0.05, "not positive"),
        ('Resize<mode="linear">(@, , zoom)', 0.05, "new values"),
        ("Abs(@)", 0.05, ""),
    ],
)
def test_what_does_more_than_move_data(rule, mover, scale, why):
    check_declines(around(rule, mover, scale), rule, why)


@pytest.mark.parametrize(
    ("node", "more", "expected"),
    [
        ("y, v = Split<axis=2, num_outputs=2>(d)", ", float[1,1,2] v", "Split DQ DQ"),
        ('y, "" = MaxPool<kernel_shape=[3]>(d)', "", "MaxPool DQ"),
        ("y, v = MaxPool<kernel_shape=[3]>(d)", "", "MaxPool DQ"),
        ("y, v = MaxPool<kernel_shape=[3]>(d)", ", int64[1,1,2] v", None),
        ("y = MaxPool<kernel_shape=[3]>(d)", ", float[1,1,4] d", None),
    ],
)
def test_several_outputs(node, more, expected):
    signature = f"(int8[1,1,4] x) => (float[1,1,2] y{more})"
    model = build(signature, f"d = DQ(x, s) {node}", {"s": np.float32(0.1)})
    check(model, SINK, expected) if expected else check_declines(model, SINK)


def test_an_int32_dq_never_becomes_a_q():
    body = "d = DQ(x, s) y = Transpose(d)"
    model = build("(int32[2,3] x) => (float[3,2] y)", body, {"s": np.float32(0.1)})
    result = optimize_twice(model, target="cpu")
    assert "Q" not in outline(result).split()
    assert_same_outputs(model, result)


@pytest.mark.parametrize("domain", ["", CONTRIB])
@pytest.mark.parametrize(
    ("more", "expected"), [("", "DQ Sin DQ Mul"), (", float[4] d", "DQ DQ Sin DQ Mul")]
)
def test_each_reader_gets_a_dq_and_keeps_it(domain, more, expected):
    body = "d = DQ(x, s) a = Sin(d) y = Mul(a, d)"
    model = build(f"(uint8[4] x) => (float[4] y{more})", body, {"s": np.float32(0.1)}, domain)
    check(model, GIVE, expected, target="cpu")
    assert outline(optimize_twice(model, target="cpu")) == expected
    check_declines(model, GIVE, target="onnx")


@pytest.mark.parametrize(
    ("name", "rule", "fires"),
    [
        ("contrib_qdq", SINK, True),
        ("dq_no_zero_point_reshape", SINK, True),
        ("maxpool_negative_scale", SINK, False),
        ("maxpool_negative_scale", HOIST, False),
        ("dq_is_graph_output", GIVE, True),
        ("if_outer_scales", GIVE, False),
    ],
)
def test_traps(name, rule, fires):
    result = optimize_twice(trap(name), target="cpu")
    assert (rule in fired(result)) == fires
    assert_same_outputs(trap(name), result)
