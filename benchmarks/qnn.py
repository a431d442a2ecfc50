"""Models for the Qualcomm NPU beside ONNX Runtime's recipe, both run on the NPU's simulator."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import qwright
from benchmarks import harness, models, samples
from tests import backends

CALIBRATION, UNSEEN = 32, 6


def sentences():
    """Padded to 64 tokens, of which 24 to 64 are real."""
    names = ("input_ids", "attention_mask", "token_type_ids")
    feeds = samples.texts("sentence-transformers/all-MiniLM-L6-v2", names, CALIBRATION + UNSEEN, 0)
    for feed, length in zip(
        feeds, np.random.default_rng(0).integers(24, 65, len(feeds)), strict=True
    ):
        feed["input_ids"][:, length - 1] = 102  # [SEP]
        feed["input_ids"][:, length:] = feed["attention_mask"][:, length:] = 0
    return feeds


def with_ort(model, feeds, out, bits, repaired=False):
    """`repaired` sets the mask's constant to -100 first."""
    from onnxruntime import quantization as q
    from onnxruntime.quantization.execution_providers import qnn

    proto = onnx.load(model)
    constants = [a.t for n in proto.graph.node for a in n.attribute if n.op_type == "Constant"]
    for tensor in (*constants, *proto.graph.initializer) if repaired else ():
        if (array := onnx.numpy_helper.to_array(tensor)).size == 1 and array.item() < -1e30:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.full_like(array, -100), tensor.name))
    onnx.save(proto, prepared := out.with_name("prepared.onnx"))
    qnn.qnn_preprocess_model(prepared, prepared, fuse_layernorm=True)
    waiting = iter(feeds)

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(waiting, None)

    activations = q.QuantType[f"QUInt{bits}"]
    q.quantize(
        prepared, out, qnn.get_qnn_qdq_config(prepared, Reader(), activation_type=activations)
    )


def with_qwright(model, feeds, out, **options):
    qwright.quantize(model, out, target="qnn", data=feeds, verify=False, **options)


CASES = {
    "minilm": (
        sentences,
        {
            "qwright": (with_qwright, {}),
            "ORT, 16 bits": (with_ort, {"bits": 16}),
            "ORT, 16 bits, mask repaired": (with_ort, {"bits": 16, "repaired": True}),
        },
    ),
    "resnet50": (
        lambda: samples.photos(CALIBRATION + UNSEEN, seed=0),
        {
            "qwright": (with_qwright, {}),
            "qwright, 8 bits": (with_qwright, {"activations": "uint8"}),
            "ORT, 8 bits": (with_ort, {"bits": 8}),
        },
    ),
}


def fixed(model, feed, out):
    from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_input_shape_fixed

    proto = onnx.load(model)
    for name, array in feed.items():
        make_input_shape_fixed(proto.graph, name, array.shape)
    fix_output_shapes(proto)
    onnx.save(proto, out)
    return out


def outputs(running, feeds):
    """Of the tokens that the mask keeps."""
    kept = (feed["attention_mask"] == 1 if "attention_mask" in feed else ... for feed in feeds)
    found = (running.run(None, feed)[0] for feed in feeds)
    return np.concatenate([x[where].ravel() for x, where in zip(found, kept, strict=True)])


def rows(name, folder):
    make_feeds, recipes = CASES[name]
    feeds = make_feeds()
    model, unseen = fixed(models.ALL[name](), feeds[0], folder / "float.onnx"), feeds[CALIBRATION:]
    expected = outputs(harness.session(model), unseen)
    for label, (recipe, options) in recipes.items():
        recipe(model, feeds[:CALIBRATION], out := folder / "out.onnx", **options)
        npu = backends.session(out, "qnn")
        places = npu.get_provider_graph_assignment_info()
        on_cpu = sum(len(p.get_nodes()) for p in places if p.ep_name == "CPUExecutionProvider")
        partitions = sum(p.ep_name != "CPUExecutionProvider" for p in places)
        scores = (harness.sqnr(expected, outputs(s, unseen)) for s in (npu, harness.session(out)))
        size = f"{harness.megabytes(out):.1f}"
        yield [name, label, partitions, on_cpu, *(f"{score:.1f}" for score in scores), size]


if __name__ == "__main__":
    harness.print_setting("onnxruntime-qnn")
    headers = [
        "model",
        "recipe",
        "partitions",
        "nodes on the CPU",
        "simulator, dB",
        "CPU, dB",
        "MB",
    ]
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            harness.print_table(headers, rows(case, Path(scratch)))
