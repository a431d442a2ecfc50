import dataclasses
import json
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qwright
from qwright.cli.commands import app
from qwright.graph.weights import WeightFile
from qwright.report import Status
from qwright.rewrite.rule import REGISTRY
from qwright.runtime.data import Data
from qwright.runtime.holding_back import hold_back
from qwright.verification.verify import Verdict, Verifier
from tests.graph.models import FEED, answer, linear, listing, store, weight
from tests.recipes.writing import HALVE_Y, OUT, WIDEN, write
from tests.support import fired, operators, parse, run, sqnr

DATA = "data = 'd.npz'"
QDQ = """g (float[n, 32] x) => (float[n, 32] y) <float s = {0.03}, uint8 z = {128}> {
    q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Sin(d)
    p = QuantizeLinear(t, s, z) y = DequantizeLinear(p, s, z) }"""
FOLDS = "g (float[n, 32] x) => (float[n, 32] y) { i = Identity(x) t = Gemm(i, w) y = Mul(t, k) }"

both_ways = pytest.mark.parametrize("cache", [True, False])


def use(graph, **weights):
    store(parse(graph, weights=weights), Path("m.onnx"))


def foldable():
    use(FOLDS, w=weight(), k=np.float32(0.3))


@both_ways
def test_a_recipe_gives_what_its_commands_give(cache):
    foldable()
    qwright.optimize("m.onnx", "a.onnx", target="cpu")
    qwright.quantize("a.onnx", "b.onnx", data="d.npz")
    last = qwright.cast_io("b.onnx", "c.onnx", source="float32", to="float16", match="y")
    result = qwright.run(
        write("optimize", "quantize", HALVE_Y, top=f"target = 'cpu'; {DATA}"), cache=cache
    )
    assert operators(result) == operators(last)
    assert answer(OUT) == answer(Path("c.onnx"))
    report = result.report
    assert (report.command, report.before.path, report.after.path) == ("run", "m.onnx", str(OUT))
    assert {"remove-identity", "cast-output"} <= fired(result).keys()
    assert [change.name for change in report.interface] == ["y"]
    assert set(listing(OUT.parent)) == {"o.onnx"}


def test_the_error_is_against_the_original_on_samples_held_back():
    report = qwright.run(write("quantize", HALVE_Y, top=DATA)).report
    rows = np.load("d.npz")["x"]
    unseen = {"x": rows[hold_back(Data([{"x": row} for row in rows]))[1].numbers]}
    feeds = [{"x": row[None]} for row in unseen["x"]]
    found = np.concatenate([run(OUT, feed, optimized=True)["y"] for feed in feeds])
    record = report.verification
    assert (record.status, record.promise, record.samples) == ("measured", "lossy", 4)
    expected = sqnr(run(Path("m.onnx"), unseen)["y"], found)
    assert record.outputs[0].sqnr_db == pytest.approx(expected, abs=0.5)
    assert sum("held back" in note for note in report.notes) == 1


@pytest.mark.parametrize(
    ("steps", "promise"),
    [
        (["shapes", WIDEN], "exact"),
        (["optimize; skip = 'fold-scale-or-shift'"], "exact"),
        (["optimize; skip = 'fold-scale-or-shift'; opset = 22"], "rounding"),
        (["optimize", WIDEN], "rounding"),
        (["optimize", HALVE_Y], "lossy"),
    ],
)
def test_the_weakest_promise_is_checked_once(monkeypatch, steps, promise):
    foldable()
    promises, verify = [], Verifier.verify
    monkeypatch.setattr(Verifier, "verify", lambda s, d, p: promises.append(p) or verify(s, d, p))
    record = qwright.run(write(*steps, top=DATA)).report.verification
    assert promises == [promise]
    assert (record.samples, record.status) == (16, "measured" if promise == "lossy" else "verified")


@both_ways
def test_samples_cross_a_change_of_interface_to_reach_calibration(cache):
    record = qwright.run(write(WIDEN, "quantize", top=DATA), cache=cache).report.verification
    assert min(error.sqnr_db for error in record.outputs) > 30
    assert run(OUT, {"x": FEED["x"].astype("d")})["y"].dtype == np.float64


def test_float16_is_verified_as_such_through_its_casts():
    steps = ["quantize; to = 'fp16'", "cast-io; from = 'float32'; to = 'float16'"]
    result = qwright.run(write(*steps, top=DATA))
    assert operators(result) == ["MatMul", "MatMul"]
    assert all(50 < error.sqnr_db < 80 for error in result.report.verification.outputs)


def test_codes_that_are_then_cast_are_verified_from_the_cache_too():
    use(QDQ)
    for wide in ("int32", "int64"):
        steps = ["optimize; allow = 'integer-io'", f"cast-io; from = 'uint8'; to = '{wide}'"]
        report = qwright.run(write(*steps)).report
        assert report.steps[0].cached == (wide == "int64")
        assert report.verification.status == "verified"
        assert report.verification.outputs[0].identical
        assert run(OUT, {"x": np.full((1, 32), 128, wide)})["y"].dtype == wide


def test_a_value_that_a_new_type_cannot_hold_fails():
    use("g (int64[n, 2] x) => (int64[n, 2] y) { y = Sign(x) }")
    with pytest.raises(qwright.VerificationError, match="which int32 cannot"):
        qwright.run(write("cast-io; from = 'int64'; to = 'int32'"), data={"x": [[1, 2**32 + 1]]})


def test_a_dim_that_the_last_step_fixes_holds_for_the_samples():
    report = qwright.run(write("quantize", "shapes; dim = { n = 2 }", top=DATA)).report
    assert (report.verification.status, report.verification.samples) == ("measured", 2)
    assert onnx.load(OUT).graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert qwright.run(write("optimize; dim.n = 5")).report.verification.status == "verified"


@pytest.mark.parametrize(
    ("step", "top", "message"),
    [
        ("quantize; min-sqnr = 200", "", r"In step 1 \(quantize\).*under 200 dB"),
        ("quantize; min-sqnr = 200", "verify = false", "under 200 dB"),
        ("quantize; min-sqnr = 20", "min-sqnr = 200", "^Nothing was written.*under 200 dB"),
        ("optimize", "min-sqnr = 200", "under 200 dB"),
    ],
)
def test_a_bar_that_is_missed_writes_nothing_however_often(step, top, message):
    foldable()
    for _ in range(2):
        with pytest.raises(qwright.VerificationError, match=message):
            qwright.run(write(step, "shapes", top=top))
        assert not OUT.parent.exists()


def test_a_steps_low_bar_lowers_the_floor():
    step = "quantize; to = 'int2'; symmetric = true; block-size = 32"
    use("g (float[n, 32] x) => (float[n, 32] y) { t = MatMul(x, w) y = Sin(t) }", w=weight())
    repaired, plain = (
        qwright.run(write(x, top=DATA)).report for x in (step, f"{step}; min-sqnr = -20")
    )
    assert plain.verification.outputs[0].sqnr_db < 10 < repaired.verification.outputs[0].sqnr_db
    assert plain.after.path == str(OUT) and plain.search is None


def test_a_broken_rule_is_named_through_a_change_of_interface(monkeypatch):
    use("g (float[n, 32] x) => (float[n, 32] y) { t = Neg(x) y = Sin(t) }")

    def broken(node, edit):
        if node.op_type == "Neg":
            edit.replace(node.outputs[0], node.inputs[0])

    rule = REGISTRY["remove-identity"]
    monkeypatch.setitem(
        REGISTRY, rule.name, dataclasses.replace(rule, apply=broken, roots=("Neg",))
    )
    with pytest.raises(qwright.VerificationError, match=r"step 2 \(optimize\).*remove-identity"):
        qwright.run(write(WIDEN, "optimize"))


def test_steps_that_pass_apart_but_not_together_are_measured(monkeypatch):
    foldable()
    verify = Verifier.verify

    def magnified(self, draft, promise) -> Verdict:
        verdict = verify(self, draft, promise)
        if promise == "rounding" and draft.boundaries:
            verdict.record.status, verdict.record.failure = Status.FAILED, "a step flipped"
        return verdict

    monkeypatch.setattr(Verifier, "verify", magnified)
    report = qwright.run(write("optimize", WIDEN)).report
    assert report.verification.status == "measured"
    assert "each step passed its own check" in report.notes[-1]


@pytest.mark.parametrize("step", ["cast-io", "quantize; keep = '.'", "shapes; dim = { k = 1 }"])
def test_only_an_optional_step_may_find_nothing_to_do(step):
    with pytest.raises(qwright.InputError, match=r"r\.toml, step 1"):
        qwright.run(write(step, WIDEN, top=DATA))
    for _ in range(2):
        report = qwright.run(write(f"{step}; optional = true", WIDEN, top=DATA)).report
        assert (report.verification.status, report.verification.samples) == ("verified", 16)
        assert "step 1" in report.warnings[0]
        assert report.steps[0].skipped == ("dim" not in step)


def test_an_optional_step_still_fails_for_other_causes():
    store(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", opset=9), Path("m.onnx"))
    with pytest.raises(qwright.InputError, match="opset"):
        qwright.run(write("cast-io; from = 'float32'; to = 'bfloat16'; optional = true"))


def test_the_recipes_target_yields_to_a_steps():
    for own, operator in (("", "DequantizeLinear"), ("; target = 'cpu'", "MatMulNBits")):
        recipe = write(f"quantize; to = 'int4'{own}", top="target = 'onnx'")
        assert operator in operators(qwright.run(recipe))


@pytest.mark.parametrize(
    ("table", "outside"),
    [
        ("", {"w": "o.onnx.data", "c": "o.onnx.data"}),
        ("enabled = false", {}),
        ("name = 'w.bin'; attributes = false", {"w": "w.bin"}),
        ("size-threshold = 4097", {}),
        ("size-threshold = 0", {"w": "o.onnx.data", "b": "o.onnx.data", "c": "o.onnx.data"}),
        ("one-file = false", {"w": "o.onnx.data.0", "c": "o.onnx.data.1"}),
    ],
)
def test_external_data(table, outside):
    body = "t = MatMul(x, w) u = MatMul(t, c) v = Add(u, b) r = Resize(v, , k) y = Reshape(r, s)"
    weights = {"w": weight(), "b": weight()[0], "s": [-1, 16], "k": np.float32([1, 2])}
    model = parse(f"g (float[n, 32] x) => (float[?, 16] y) {{ {body} }}", weights=weights)
    constant = onnx.numpy_helper.from_array(weight(1), "c")
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["c"], value=constant))
    expected = answer(model)
    store(model, Path("m.onnx"), "m.data")
    for before in ("optimize", "shapes", "optimize", "shapes"):  # over other files, then cached
        report = qwright.run(write(before, top=f"[external-data]; {table}")).report
    graph = onnx.load(OUT, load_external_data=False).graph
    tensors = [*graph.initializer, graph.node[0].attribute[0].t]
    assert {t.name: t.external_data[0].value for t in tensors if t.external_data} == outside
    assert answer(OUT) == expected
    assert not [name for name in listing(OUT.parent) if not name.startswith(("o.onnx", "w.bin"))]
    assert report.after.bytes == sum(
        (OUT.parent / n).stat().st_size for n in {"o.onnx", *outside.values()}
    )


@pytest.mark.parametrize("name", ["weights", "m.onnx"])
def test_a_named_sidecar_never_replaces_the_inputs_files(folder, name):
    recipe = write("optimize", top=f"[external-data]; name = '{name}'")
    qwright.run(recipe)  # so that the cache has it
    before = listing(folder)
    for cache in (True, False):
        with pytest.raises(qwright.InputError, match=r"Choose another"):
            qwright.run(recipe, "o.onnx", cache=cache)
    assert listing(folder) == before


@both_ways
def test_weights_that_no_step_changes_are_only_streamed(monkeypatch, cache_home, cache):
    store(linear(columns=250_000), Path("m.onnx"), "big")
    qwright.run(write("shapes"), cache=False, verify=False)  # imports all that is needed
    sizes, read = [], WeightFile.read
    monkeypatch.setattr(WeightFile, "read", lambda f, at, n: sizes.append(n) or read(f, at, n))
    tracemalloc.start()
    qwright.run(write("optimize", HALVE_Y, "shapes"), cache=cache, verify=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6 < 32e6 < sum(sizes) < 33e6
    assert sum(path.stat().st_size for path in cache_home.rglob("*")) < 33e6


def invoke(line):
    return CliRunner().invoke(app, line, prog_name="qwright", catch_exceptions=False)


def test_the_command():
    write("optimize", "cast-io; optional = true", "quantize")
    done = invoke("run r.toml --data d.npz")
    assert (done.exit_code, done.stderr) == (0, "")
    assert "steps: optimize, cast-io (skipped), quantize\n" in done.stdout
    assert done.stdout.endswith("of your data.\nWrote out/o.onnx\n")
    done = invoke("run r.toml --no-verify -o p.onnx")
    assert "steps: optimize (cached), cast-io (skipped), quantize\n" in done.stdout
    assert done.stdout.endswith("No output was checked.\nWrote p.onnx\n")
    shown = json.loads(invoke("run r.toml --no-cache --json").stdout)
    assert shown["steps"][0] == {"command": "optimize", "cached": False, "skipped": False}


def test_the_commands_exit_statuses():
    assert invoke(f"run {write('quantize; min-sqnr = 200')}").exit_code == 1
    done = invoke(f"run {write('optimise')}")
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert invoke(f"run {write('optimize')} --report {OUT}").exit_code == 2
    assert not OUT.exists()  # that was found before the work
    assert invoke(f"run {write('optimize')}").exit_code == 0
    assert answer(OUT) == answer(Path("m.onnx"))
