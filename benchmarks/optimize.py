"""`qwright optimize` beside onnxslim, onnxsim and onnxscript, each as a whole command."""

import filecmp
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

import qwright
from benchmarks import harness, models, samples

ONNXSCRIPT = (
    "import sys, onnx_ir as ir, onnxscript.optimizer as o; m = ir.load(sys.argv[1]); o.optimize(m);"
    " ir.save(m, sys.argv[2], external_data='model.onnx.data')"
)
BIN = Path(sys.executable).parent
TOOLS = {
    "qwright": lambda a, b: [BIN / "qwright", "optimize", a, "-o", b, "--no-verify"],
    "onnxslim": lambda a, b: [BIN / "onnxslim", a, b],
    "onnxsim": lambda a, b: [BIN / "onnxsim", a, b],
    "onnxscript": lambda a, b: [sys.executable, "-c", ONNXSCRIPT, a, b],
}


def count_nodes(path):
    return sum(node.op_type != "Constant" for node in ir.load(path).graph.all_nodes())


def row(name, folder):
    source, results, seconds = models.ALL[name](), {}, {}
    for tool, command in TOOLS.items():
        (folder / tool).mkdir()
        if cost := harness.run_command(command(source, folder / tool / "model.onnx")):
            results[tool], seconds[tool] = folder / tool / "model.onnx", cost.seconds
    ours, again = results["qwright"], folder / "model.onnx"
    settled = not qwright.optimize(ours, again, verify=False).report.changes
    feed = samples.made_up(harness.session(source), second=False)
    rounds = 3 if name.startswith("kokoro") else 25
    times = harness.latencies_ms({"before": source, "after": ours}, feed, rounds)
    cells = [
        f"{count_nodes(results[t]):,}; {seconds[t]:.1f}" if t in results else "fails" for t in TOOLS
    ]
    return seconds, [
        name,
        f"{count_nodes(source):,}",
        *cells,
        f"{harness.megabytes(ours) / harness.megabytes(source):.3f}",
        f"{times['after'] / times['before']:.2f}",
        settled and filecmp.cmp(ours, again, shallow=False),
    ]


def real_models(names):
    rows, shares = [], []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            seconds, cells = row(name, Path(folder))
        rows.append(cells)
        if "onnxslim" in seconds:
            shares.append(seconds["qwright"] / seconds["onnxslim"])
    harness.print_table(["model", "nodes", *TOOLS, "bytes", "latency", "second run same"], rows)
    print(f"Share of onnxslim's time, geometric mean: {statistics.geometric_mean(shares):.2f}\n")


def scaling():
    rows = []
    for nodes in (10_000, 100_000):
        model = models.chain(nodes)
        start = time.perf_counter()
        after = qwright.optimize(model, verify=False).report.after.nodes
        rows.append([f"{nodes:,}", f"{after:,}", f"{time.perf_counter() - start:.2f}"])
    harness.print_table(["nodes", "after", "seconds"], rows)


def write_big_model(path, layers=38, width=4096, transposed=True):
    """2.5 GB of weights, by default each behind a Transpose that the optimizer folds."""
    weights, nodes, rng = [], [], np.random.default_rng(0)
    with path.with_name(f"{path.name}.data").open("wb") as sidecar:
        for i in range(layers):
            weight = onnx.TensorProto(
                name=f"w{i}", data_type=1, dims=[width, width], data_location=1
            )
            place = {"location": Path(sidecar.name).name, "offset": sidecar.tell()}
            place["length"] = 4 * width * width
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            sidecar.write((rng.random((width, width), np.float32) - 0.5).data)
            weights.append(weight)
            if transposed:
                nodes.append(f"t{i} = Transpose(w{i})")
            operand = f"t{i}" if transposed else f"w{i}"
            nodes.append(f"m{i} = MatMul(x{i}, {operand})  x{i + 1} = Tanh(m{i})")
    ends = [f"(float[batch,{width}] x{index})" for index in (0, layers)]
    header = '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(f"{header} big {ends[0]} => {ends[1]} {{ {' '.join(nodes)} }}")
    model.graph.initializer.extend(weights)
    path.write_bytes(model.SerializeToString())


def memory():
    with tempfile.TemporaryDirectory() as folder:
        write_big_model(source := Path(folder, "big.onnx"))
        cost = harness.run_command(TOOLS["qwright"](source, Path(folder, "out.onnx")))
        size = harness.megabytes(source)
    figures = [
        f"{size:,.0f}",
        f"{cost.peak_mb:.0f}",
        f"{cost.peak_mb / size:.2f}",
        f"{cost.seconds:.0f}",
    ]
    harness.print_table(["model, MB", "peak memory, MB", "share", "seconds"], [figures])


if __name__ == "__main__":
    harness.print_setting("onnxslim", "onnxsim", "onnxscript")
    real_models(sys.argv[1:] or models.REAL)
    if not sys.argv[1:]:
        scaling()
        memory()
