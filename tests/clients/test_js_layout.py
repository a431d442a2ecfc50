"""The names and settings that transformers.js reads, in cases that need no client to check."""

import json

import onnx
import pytest

from qwright.graph.bundle import Bundle
from qwright.pipeline.folders.layouts import TRANSFORMERS_JS, Layout
from tests.support import parse

Q8 = Layout(TRANSFORMERS_JS, "q8")
DECODERS = "decoder_model decoder_model_merged decoder_with_past_model"


def bundle_of(folder, stems, inputs="input_ids"):
    declared = ", ".join(f"float[1] {name}" for name in inputs.split())
    model = parse(f"g ({declared}) => (float[1] y) {{ y = Relu({inputs.split()[0]}) }}")
    for stem in stems.split():
        onnx.save(model, folder / f"{stem}.onnx")
    return Bundle.open(folder)


@pytest.mark.parametrize(
    ("stems", "inputs", "expected"),
    [
        ("my_encoder", "input_ids", "model"),
        ("text_model", "input_ids", "text_model"),
        ("vision_encoder", "pixel_values", "vision_encoder"),
        ("decoder_model_merged", "input_ids", "model"),
        (DECODERS, "input_ids", "decoder_model model decoder_with_past_model"),
        ("decoder_model_merged", "input_ids encoder_hidden_states", "decoder_model_merged"),
        ("decoder_model_merged", "inputs_embeds", "decoder_model_merged"),
        ("decoder_model_merged model", "input_ids", "decoder_model_merged model"),
    ],
)
def test_graphs_get_the_names_that_it_asks_for(tmp_path, stems, inputs, expected):
    bundle = bundle_of(tmp_path, stems, inputs)
    found = [Q8.graph(bundle, f"{stem}.onnx") for stem in stems.split()]
    assert found == [f"onnx/{stem}_quantized.onnx" for stem in expected.split()]


def test_no_device_keeps_settings_for_files_that_are_gone(tmp_path):
    bundle, sizes = bundle_of(tmp_path, "model"), {"free_dimension_overrides": {"batch_size": 1}}
    devices = {"webnn": {"dtype": "fp16", "use_external_data_format": True, **sizes}}
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"transformers.js_config": {"device_config": devices}}))
    Q8.update_configs(bundle, tmp_path, None)
    assert json.loads(config.read_text())["transformers.js_config"] == {
        "dtype": "q8",
        "use_external_data_format": {},
        "device_config": {"webnn": sizes},
    }
