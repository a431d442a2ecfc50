import numpy as np
import onnx_ir as ir
import pytest

import qwright
from qwright.report import InputError
from qwright.runtime.generate import Generator
from tests.support import parse, run


def feeds(model):
    return [next(sample) for sample in Generator(ir.from_proto(model)).samples(stress=True)]


def with_inputs(inputs):
    return parse(f"g ({inputs}) => (int64 y) {{ y = Constant<value_int=0>() }}")


def test_inputs_are_seeded_and_each_symbol_takes_two_sizes():
    model = with_inputs("float[B,S,T] x, float[B,S] v, float[B,3,H,W] image")
    first, again = feeds(model), feeds(model)
    np.testing.assert_equal(first, again)
    assert all(feed["x"].shape[:2] == feed["v"].shape for feed in first)
    for name, axis in (("x", 0), ("x", 1), ("x", 2), ("image", 2), ("image", 3)):
        assert len({feed[name].shape[axis] for feed in first}) == 2


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(table, i)",
        "c = Cast<to=6>(i) t = Transpose(c) y = Gather(table, t)",
        "t = Identity(table) y = Gather(t, i)",
        "long = Gather(wide, i) y = Gather(table, i)",
    ],
)
def test_indices_cover_their_table_and_stay_inside(body):
    weights = {"table": np.ones((5, 9), "f"), "wide": np.ones((99, 2), "f")}
    model = parse(f"g (int64[B,S] i) => (float[?,?,9] y) {{ {body} }}", weights=weights)
    assert {int(i) for feed in feeds(model) for i in feed["i"].flat} == set(range(5))
    assert run(model, feeds(model)[1])["y"].all()


def test_a_decoder_gets_a_mask_and_positions_that_fit_its_cache():
    inputs = "int64[B,S] ids, int64[B,T] attention_mask, int64[B,S] position_ids"
    for feed in feeds(with_inputs(f"{inputs}, float[B,2,P,4] past_key")):
        new, past, mask = feed["ids"].shape[1], feed["past_key"].shape[2], feed["attention_mask"]
        assert mask.shape[1] == past + new
        assert set(mask.flat) <= {0, 1} and mask[:, 0].all()
        assert feed["position_ids"][0].tolist() == list(range(past, past + new))


def test_a_cache_of_open_width_gets_a_head_size_that_runs():
    model = parse("""g (float[B,2,1,96] key, float[B,2,P,D] past_key) => (float[B,2,T,96] y)
        { y = Concat<axis=2>(past_key, key) }""")
    assert qwright.optimize(model).report.verification.status == "verified"


def test_a_flag_takes_both_values():
    assert {bool(feed["flag"]) for feed in feeds(with_inputs("bool flag"))} == {False, True}


def test_other_sizes_are_tried_until_the_model_runs():
    model = parse("g (float[B,S] a, float[C,T] b) => (float[B,S] y) { y = Add(a, b) }")
    record = qwright.optimize(model).report.verification
    assert (record.status, record.samples) == ("verified", 4)


def test_huge_inputs_are_refused():
    with pytest.raises(InputError, match="limit of 1 GiB"):
        qwright.optimize(with_inputs("float[100000,100000] x"))
