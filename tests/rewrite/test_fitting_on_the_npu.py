import json

import numpy as np
import pytest

import qwright
from tests import backends
from tests.rewrite import fitting
from tests.support import random_feed, run, sqnr

pytestmark = pytest.mark.backend

MISFITS = {
    "gelu": fitting.spelled_gelu(opset=13),
    "int8 gain": fitting.norm_with("g = DQ(gq, fine, zi) b = LayerNormalization(a, g)"),
    "uint8 bias": fitting.norm_with(
        "g = DQ(uq, fine, z0) u = DQ(uq, s, z) b = LayerNormalization(a, g, u)"
    ),
    "codes with two scales": fitting.two_constants(),
    "codes with two zero points": fitting.two_constants("full, fine, z"),
    "zero point for each channel": fitting.skewed_weight(),
    "pool on codes": fitting.pool_on_codes(),
    "rank 6": fitting.pixel_shuffle(),
    "Tanh of rank 5": fitting.quantized([2] * 5, [2] * 5, "t = Tanh(a) b = Add(t, a)"),
    "ceil_mode": fitting.ceil_pool(),
    "ceil_mode that counts pads": fitting.ceil_pool(", count_include_pad = 1, pads = [1, 1]"),
    "Pad with axes": fitting.padded_by_axes(),
    "wrap": fitting.padded("wrap", [0, 0, 1, 0, 0, 2], fitting.TOKENS),
    "crop and reflect": fitting.padded("reflect", [0, 0, -1, 1, 0, 0, 2, 0]),
    "edge of a volume": fitting.padded("edge", [0, 0, 1, 1, 1, 0, 0, 1, 2, 1], [1, 2, 3, 3, 3]),
}


def runs_whole_and_right(model, original, min_sqnr=29, seed=0):
    session, feed = (
        backends.session(model, "qnn", optimized=False),
        random_feed(original, seed=seed),
    )
    if [part.on_cpu for part in backends.assignment(session)] != [False]:
        return False
    return sqnr(run(original, feed)["y"], session.run(None, feed)[0]) > min_sqnr


def fitted(model):
    return qwright.optimize(model, target="qnn", verify=False)


@pytest.mark.parametrize("name", MISFITS)
def test_a_misfit_is_mended(name):
    model = MISFITS[name]
    assert runs_whole_and_right(fitted(model), model)
    if name in ("zero point for each channel", "pool on codes", "edge of a volume"):
        with pytest.raises(Exception, match=r"NHWC|finalize"):
            backends.session(model, "qnn", optimized=False)
    else:
        # Another input, since a window that the NPU skips keeps the last run's result.
        assert not runs_whole_and_right(model, model, seed=1)


def test_equal_codes_with_other_scales_stay_right():
    model = fitting.two_constants(second="twin, fine, z0", twin=np.uint8(255))
    assert runs_whole_and_right(fitted(model), model)


def test_a_fused_layer_norm_runs_whole():
    model = fitting.spelled_layer_norm(opset=13)
    assert runs_whole_and_right(fitted(model), model, min_sqnr=22)


def convolution_types(model, folder):
    """The types that the NPU's Conv reads, from the graph that its provider compiled."""
    dump = {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": str(folder)}
    backends.session(model, "qnn", optimized=False, **dump)
    dumps = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    (graph,) = [found["graph"] for found in dumps if "graph" in found]
    (conv,) = [node for node in graph["nodes"].values() if node["type"] == "Conv2d"]
    return [graph["tensors"][name]["data_type"] for name in conv["input_names"]]


@pytest.mark.parametrize("zero_point", [0, 128])
def test_a_conv_with_a_float_weight_and_a_relu_runs_on_codes(zero_point, tmp_path_factory):
    model = fitting.float_weight(z=np.uint8(zero_point))
    float32, uint8, int8, int32 = 0x232, 0x408, 0x308, 0x332  # as QNN numbers them
    assert convolution_types(model, tmp_path_factory.mktemp("before")) == [float32] * 3
    after = convolution_types(fitted(model), tmp_path_factory.mktemp("after"))
    assert after == [uint8, int8, int32]
    assert runs_whole_and_right(fitted(model), model)
