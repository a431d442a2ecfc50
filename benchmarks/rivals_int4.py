"""Each tool's 4-bit recipes, as a command. `python -m benchmarks.rivals_int4` takes
`RECIPE MODEL OUT [TEXT TOKENIZER]`: a passage on each line, and a tokenizer.json."""

import logging
import sys
from pathlib import Path

BLOCK = 32
SIZES = (105.5, 98.3, 91.7, 80)  # MB. The first three are llama.cpp's, for SmolLM2-135M.


def with_qwright(model, out, text=None, tokenizer=None, verify=False, **options):
    import qwright

    data = {"data": text, "tokenizer": tokenizer}
    qwright.quantize(model, out, verify=verify, **data, **{"to": "int4"} | options)


def with_ort(model, out, k_quant=False, **options):
    from onnxruntime.quantization import matmul_nbits_quantizer as q

    config = q.KQuantWeightOnlyQuantConfig() if k_quant else None
    quantizer = q.MatMulNBitsQuantizer(model, block_size=BLOCK, algo_config=config, **options)
    quantizer.process()
    quantizer.model.save_model_to_file(out, use_external_data_format=True)


def with_nncf(model, out, text, tokenizer):
    import nncf
    import onnx
    from tokenizers import Tokenizer

    from benchmarks import decoders

    proto, encode = onnx.load(model), Tokenizer.from_file(tokenizer).encode
    shapes = {
        v.name: [d.dim_value for d in v.type.tensor_type.shape.dim] for v in proto.graph.input
    }
    cache = decoders.empty_cache(shapes)
    feeds = [
        decoders.feed(encode(line).ids, cache)
        for line in Path(text).read_text("utf-8").splitlines()
    ]
    compressed = nncf.compress_weights(
        proto,
        mode=nncf.CompressWeightsMode.INT4_ASYM,
        group_size=BLOCK,
        dataset=nncf.Dataset(feeds),
        subset_size=len(feeds),
        awq=True,
        scale_estimation=True,
    )
    onnx.save(compressed, out)


RECIPES = {
    "qwright": (with_qwright, {}),
    "qwright, verified": (with_qwright, {"verify": True}),
    "qwright, int2": (with_qwright, {"to": "int2"}),
    "qwright, low effort": (with_qwright, {"effort": "low"}),
    **{f"qwright, {mb} MB": (with_qwright, {"verify": True, "max_size": mb}) for mb in SIZES},
    "qwright, level 0": (with_qwright, {"accuracy_level": 0, "effort": "low"}),
    "qwright, level 4": (with_qwright, {"accuracy_level": 4, "effort": "low"}),
    "ORT nearest": (with_ort, {"is_symmetric": True}),  # the defaults of its command line
    "ORT nearest, asymmetric, level 4": (with_ort, {"is_symmetric": False, "accuracy_level": 4}),
    "ORT k-quant": (with_ort, {"k_quant": True}),
    "NNCF": (with_nncf, {}),
}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    recipe, options = RECIPES[sys.argv[1]]
    recipe(*sys.argv[2:], **options)
