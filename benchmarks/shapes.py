"""Shape inference beside its rivals: how much is resolved, whether it is true, and how fast."""

import contextlib
import gc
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
from qwright.graph.load import open_model
from qwright.report import TensorInfo
from qwright.shapes import annotate
from tests.shapes import onnx_cases, oracle


def load(path):
    return onnx.load(path, load_external_data=False)


def ours(model):
    annotate(model)
    return model


def with_ort(model):
    return SymbolicShapeInference.infer_shapes(model, auto_merge=True)


TOOLS = {  # how each tool loads a file, and how it then annotates the model
    "qwright": (lambda path: open_model(path).load(), ours),
    "ORT's script": (onnx.load, with_ort),  # it reads the weights, so it needs them loaded
    "onnx-shape-inference": (ir.load, onnx_shape_inference.infer_symbolic_shapes),
    "onnx": (load, lambda model: onnx.shape_inference.infer_shapes(model, data_prop=True)),
}


def timed(tool, path):
    """The annotated model, and the milliseconds to load and to infer."""
    gc.collect()
    start = time.perf_counter()
    model = TOOLS[tool][0](path)
    loaded = time.perf_counter()
    model = TOOLS[tool][1](model)
    return model, 1000 * (loaded - start), 1000 * (time.perf_counter() - loaded)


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
    shares, times = {}, {}
    for tool in TOOLS:
        try:
            tensors, symbols = tensors_of(timed(tool, path)[0])
        except Exception:
            if tool == "qwright":
                raise
            continue
        shares[tool], times[tool] = share_resolved(tensors, symbols), []
        if tool == "qwright":
            wrong = count_contradicted(path, tensors)
    for _ in range(3):
        for tool, taken in times.items():
            taken.append(timed(tool, path)[1:])
    median = {tool: np.median(taken, axis=0) for tool, taken in times.items()}
    cells = [
        f"{shares[tool]:.1%}; {median[tool][0]:.0f} + {median[tool][1]:.0f}"
        if tool in shares
        else "raises"
        for tool in TOOLS
    ]
    rivals = [ms for tool, ms in median.items() if tool not in ("qwright", "onnx")]
    alone = median["qwright"][1] / min((ms[1] for ms in rivals), default=np.nan)
    whole = median["qwright"].sum() / min((ms.sum() for ms in rivals), default=np.nan)
    return [name, *cells, wrong, f"{alone:.2f}; {whole:.2f}"]


def real_models(names):
    rows = []
    for name in names:
        # ORT's script leaves files in the working folder when it fails.
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            source = models.ALL[name]()
            rows.append(row(name, erased(source, Path(folder, "plain.onnx"))))
            after = fused(source, Path(folder, "ort.onnx"))
            rows.append(row(f"{name}, fused", erased(after, Path(folder, "fused.onnx"))))
    harness.print_table(["model", *TOOLS, "contradicted", "time: inferring; with loading"], rows)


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
    real_models(sys.argv[1:] or models.REAL)
    if not sys.argv[1:]:
        scaling()
        operator_cases()
