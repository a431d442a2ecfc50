"""Each tool's int8 recipes, as a command: `python -m benchmarks.rivals RECIPE MODEL DATA OUT`."""

import logging
import sys

import numpy as np


def read(data):
    with np.load(data) as archive:
        arrays = dict(archive)
    count = len(next(iter(arrays.values())))
    return [{name: array[index] for name, array in arrays.items()} for index in range(count)]


def ort_dynamic(model, _data, out, **options):
    from onnxruntime.quantization import quantize_dynamic

    # Its dynamic Conv is several times slower than float.
    quantize_dynamic(model, out, ["MatMul", "Gemm", "Gather"], per_channel=True, **options)


def ort_static(model, data, out, method="MinMax", **options):
    from onnxruntime import quantization as q

    feeds = iter(read(data))

    class Reader(q.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    options |= {
        "activation_type": q.QuantType.QUInt8,
        "calibrate_method": q.CalibrationMethod[method],
    }
    q.quantize_static(model, out, Reader(), per_channel=True, **options)


def with_nncf(model, data, out, transformer=False):
    import nncf
    import onnx

    proto, feeds = onnx.load(model), read(data)
    if proto.opset_import[0].version < 17:
        proto = onnx.version_converter.convert_version(proto, 17)
    kind = nncf.ModelType.TRANSFORMER if transformer else None
    onnx.save(
        nncf.quantize(proto, nncf.Dataset(feeds), model_type=kind, subset_size=len(feeds)), out
    )


def with_qwright(model, data, out, **options):
    import qwright

    qwright.quantize(model, out, data=data, verify=False, **options)


RECIPES = {
    "qwright": (with_qwright, {}),
    "ORT dynamic": (ort_dynamic, {}),
    "ORT dynamic, 7-bit": (ort_dynamic, {"reduce_range": True}),
    "ORT static": (ort_static, {}),
    "ORT static, 7-bit": (ort_static, {"reduce_range": True}),
    "ORT static, 7-bit, percentile": (ort_static, {"reduce_range": True, "method": "Percentile"}),
    "NNCF": (with_nncf, {}),
    "NNCF transformer": (with_nncf, {"transformer": True}),
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    recipe, options = RECIPES[sys.argv[1]]
    recipe(*sys.argv[2:], **options)
