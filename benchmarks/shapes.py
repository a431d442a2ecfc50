"""Shape inference beside its rivals: how much is resolved, whether it is true, and how fast."""

import logging
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnx_shape_inference
import onnxruntime as ort
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import qwright
from benchmarks import harness, models, samples
from qwright.report import TensorInfo
from tests.shapes import onnx_cases, oracle


def load(path):
    return onnx.load(path, load_external_data=False)


TOOLS = {  # each takes a file, and gives the annotated model in its own form
    "qwright": lambda path: qwright.infer_shapes(path).model,
    "ORT's script": lambda path: SymbolicShapeInference.infer_shapes(load(path), auto_merge=True),
    "onnx-shape-inference": lambda path: onnx_shape_inference.infer_symbolic_shapes(ir.load(path)),
    "onnx": lambda path: onnx.shape_inference.infer_shapes(load(path), data_prop=True),
}


def erased(source, path):
    """Without value_info, and with its weights in a sidecar so that no tool pays for them."""
    model = onnx.load(source)
    del model.graph.value_info[:]
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    return path


def fused(source, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = str(path), 3
    config = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(config, f"{path.name}.data")
    ort.InferenceSession(source, options, ["CPUExecutionProvider"])
    return path


def tensors_of(model):
    model = model if isinstance(model, ir.Model) else ir.from_proto(model)
    dims = [d for value in model.graph.inputs for d in value.shape if not isinstance(d, int)]
    found = [
        TensorInfo(
            value.name,
            "?" if value.dtype is None else value.dtype.numpy().name,
            None if value.shape is None else [getattr(d, "value", d) for d in value.shape],
        )
        for node in model.graph
        for value in node.outputs
        if value.name and node.op_type != "Constant"
    ]
    return found, {dim.value for dim in dims}


def share_resolved(tensors, symbols):
    def is_resolved(dim):
        names = re.findall(r"[A-Za-z_]\w*\b(?!\()", str(dim))
        return isinstance(dim, int) or (dim is not None and set(names) <= symbols)

    known = [
        t.type != "?" and t.shape is not None and all(map(is_resolved, t.shape)) for t in tensors
    ]
    return sum(known) / len(known)


def count_contradicted(path, tensors):
    """Run at two input sizes, with every tensor as an output."""
    model, tapped = load(path), path.with_name("tapped.onnx")
    onnx.save(oracle.with_all_outputs(model), tapped)
    session, wrong = harness.session(tapped, optimized=False, threads=2), set()
    for feed in (samples.made_up(session, second) for second in (False, True)):
        names = [output.name for output in session.get_outputs()]
        found, sizes = (
            dict(zip(names, session.run(names, feed), strict=True)),
            oracle.input_sizes(model, feed),
        )
        for info in tensors:
            real = found[info.name]
            if isinstance(real, np.ndarray) and (fault := oracle.contradiction(info, real, sizes)):
                wrong.add(info.name)
                logging.debug(fault)
    return len(wrong)


def row(name, path):
    cells, runs = {}, {}
    for tool, infer in TOOLS.items():
        try:
            tensors, symbols = tensors_of(infer(path))
        except Exception:
            if tool == "qwright":
                raise
            cells[tool] = "raises"
            continue
        cells[tool], runs[tool] = f"{share_resolved(tensors, symbols):.1%}", lambda f=infer: f(path)
        if tool == "qwright":
            wrong = count_contradicted(path, tensors)
    times = harness.interleaved_ms(runs, rounds=3)
    rivals = [ms for tool, ms in times.items() if tool not in ("qwright", "onnx")]
    figures = [
        cell + (f", {times[tool]:.0f} ms" if tool in times else "") for tool, cell in cells.items()
    ]
    return [name, *figures, wrong, f"{times['qwright'] / min(rivals):.2f}" if rivals else ""]


def real_models(names):
    rows = []
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            source = models.ALL[name]()
            rows.append(row(name, erased(source, Path(folder, "plain.onnx"))))
            after = fused(source, Path(folder, "ort.onnx"))
            rows.append(row(f"{name}, fused", erased(after, Path(folder, "fused.onnx"))))
    harness.print_table(["model", *TOOLS, "contradicted", "share of fastest symbolic rival"], rows)


def operator_cases():
    rows = []
    for symbolic in (False, True):
        counts, _ = onnx_cases.tally(symbolic=symbolic)
        share = f"{counts['resolved'] / counts.total():.1%}"
        rows.append(
            ["symbolic" if symbolic else "as given", counts.total(), share, counts["wrong"]]
        )
    harness.print_table(["input dims", "operator cases", "resolved", "wrong"], rows)


def scaling():
    rows = []
    for nodes in (10_000, 100_000):
        model = models.chain(nodes)
        start = time.perf_counter()
        qwright.infer_shapes(model)
        rows.append([f"{nodes:,}", f"{time.perf_counter() - start:.2f}"])
    harness.print_table(["nodes", "seconds"], rows)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    harness.print_setting("onnx", "onnx-shape-inference")
    real_models(sys.argv[1:] or models.ALL)
    if not sys.argv[1:]:
        scaling()
        operator_cases()
