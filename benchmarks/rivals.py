"""Each tool's int8 recipes: `python -m benchmarks.rivals RECIPE MODEL DATA OUT [DB]`."""

import logging
import sys
from pathlib import Path

import numpy as np


def read(data):
    if Path(data).is_dir():  # a file for each sample, since their sizes may differ
        return [dict(np.load(file)) for file in sorted(Path(data).iterdir())]
    with np.load(data) as archive:
        arrays = dict(archive)
    count = len(next(iter(arrays.values())))
    return [{name: array[index] for name, array in arrays.items()} for index in range(count)]


def ort_dynamic(model, _data, out, **options):
    from onnxruntime.quantization import quantize_dynamic

    # Its dynamic Conv is several times slower than float.
    quantize_dynamic(model, out, ["MatMul", "Gemm", "Gather"], per_channel=True, **options)


def ort_optimized(model, _data, out, **options):
    """Its transformer optimizer first, which fuses attention, norms and Gelu where it can."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    fused = optimize_model(str(model), "bert", opt_level=0).model
    if all(entry.domain != "com.microsoft" for entry in fused.opset_import):
        fused.opset_import.add(domain="com.microsoft", version=1)
    options["extra_options"] = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    kinds = ["MatMul", "Gemm", "Gather", "Attention"]
    quantize_dynamic(fused, out, kinds, per_channel=True, **options)


def ort_static(model, data, out, method="MinMax", **options):
    import onnx
    from onnxruntime import quantization as q

    feeds, proto = iter(read(data)), onnx.load(model)
    if proto.opset_import[0].version < 13:  # which has no scale for each channel
        model = onnx.version_converter.convert_version(proto, 17)

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    options |= {
        "activation_type": q.QuantType.QUInt8,
        "calibrate_method": q.CalibrationMethod[method],
    }
    q.quantize_static(model, out, Reader(), per_channel=True, **options)


def with_nncf(model, data, out, transformer=False, min_sqnr=None):
    import nncf
    import onnx

    proto, feeds = onnx.load(model), read(data)
    if proto.opset_import[0].version < 17:
        proto = onnx.version_converter.convert_version(proto, 17)
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    dataset, options = nncf.Dataset(feeds), {"model_type": kind, "subset_size": len(feeds)}
    if min_sqnr is None:
        result = nncf.quantize(proto, dataset, **options)
    else:
        score, noise = less_noise(model, feeds), 10 ** (-min_sqnr / 10)
        # It ranks its layers again and again, and on all samples that takes far longer.
        options["advanced_accuracy_restorer_parameters"] = nncf.AdvancedAccuracyRestorerParameters(
            ranking_subset_size=8
        )
        result = nncf.quantize_with_accuracy_control(
            proto, dataset, dataset, score, max_drop=noise, **options
        )
    onnx.save(result, out)


def for_openvino(model, data, out, transformer=False):
    """NNCF's own route: OpenVINO's format, in a file whose name ends in .xml."""
    import nncf
    import openvino

    feeds, kind = read(data), nncf.ModelType.TRANSFORMER if transformer else None
    options = {"model_type": kind, "subset_size": len(feeds)}
    result = nncf.quantize(openvino.convert_model(model), nncf.Dataset(feeds), **options)
    openvino.save_model(result, out, compress_to_fp16=False)


def less_noise(model, feeds):
    """A metric for NNCF whose drop is noise over signal, for all samples and for each."""
    from benchmarks import harness

    original = harness.session(model, threads=0)
    expected = {id(feed): original.run(None, feed)[0].astype(np.float64) for feed in feeds}
    signal = np.mean([np.sum(array**2) for array in expected.values()])

    def score(proto, items):
        running = harness.session(proto.SerializeToString(), threads=0)
        errors = (running.run(None, feed)[0] - expected[id(feed)] for feed in items)
        each = [1 - float(np.sum(error**2) / signal) for error in errors]
        return float(np.mean(each)), each

    return score


def with_qwright(model, data, out, **options):
    import qwright

    qwright.quantize(model, out, data=data, verify="min_sqnr" in options, **options)


RECIPES = {
    "qwright": (with_qwright, {}),
    "ORT dynamic": (ort_dynamic, {}),
    "ORT dynamic, 7-bit": (ort_dynamic, {"reduce_range": True}),
    "ORT optimizer, dynamic": (ort_optimized, {}),
    "ORT optimizer, dynamic, 7-bit": (ort_optimized, {"reduce_range": True}),
    "ORT static": (ort_static, {}),
    "ORT static, 7-bit": (ort_static, {"reduce_range": True}),
    "ORT static, 7-bit, percentile": (ort_static, {"reduce_range": True, "method": "Percentile"}),
    "ORT static, percentile": (ort_static, {"method": "Percentile"}),
    "OpenVINO": (for_openvino, {}),
    "OpenVINO transformer": (for_openvino, {"transformer": True}),
    "NNCF": (with_nncf, {}),
    "NNCF transformer": (with_nncf, {"transformer": True}),
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    recipe, options = RECIPES[sys.argv[1]]
    goal = {"min_sqnr": float(sys.argv[5])} if sys.argv[5:] else {}
    recipe(*sys.argv[2:5], **options, **goal)
