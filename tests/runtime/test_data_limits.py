"""Data past a limit is refused, in a process with little memory and time."""

import json
import os
import subprocess
import sys

import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

PROGRAM = """
import pathlib, resource, sys
import onnx_ir as ir
import qwright
from qwright.runtime.data import DataOptions, read_data

data = pathlib.Path(sys.argv[1])
header = '<ir_version: 10, opset_import: ["": 21]>'
model = ir.from_onnx_text(f"{header} g ({sys.argv[2]}) => (float y) {{ y = Identity(x) }}")
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
resource.setrlimit(resource.RLIMIT_FSIZE, (2**26, 2**26))
try:
    print(read_data(data, model, DataOptions(beside=data.parent)).feeds[0]["x"].shape)
except qwright.InputError as error:
    print(error)
"""
OPEN, FIXED, IDS = "uint8[1, 3, h, w] x", "uint8[1, 3, 224, 224] x", "int64[n, s] x"


def outcome(data, inputs):
    command = [sys.executable, "-c", PROGRAM, data, inputs]
    env = os.environ | {"TOKENIZERS_PARALLELISM": "false"}
    return subprocess.check_output(command, text=True, timeout=120, env=env)


@pytest.mark.parametrize(
    ("size", "inputs", "config", "expected"),
    [
        ((20_000, 1), FIXED, None, "4,480,000 x 224 pixels is past the limit"),
        ((1, 20_000), OPEN, {"size": {"shortest_edge": 224}}, "past the limit"),
        ((20_000, 1), OPEN, {"size": 224}, "(1, 3, 224, 224)"),
        ((1, 90_000), OPEN, {"size": [1, 90_000]}, "past the limit of 50,000,000"),
        ((1, 200_000), OPEN, {"size": 224}, "past the limit of 100,000 on a side"),
        ((8, 8), "uint8[1, 3, 60000, 60000] x", None, "past the limit"),
        ((8, 8), OPEN, {"size": 60_000}, "past the limit"),
        ((8, 8), OPEN, {"size": 8, "crop_pct": 1e-9}, "past the limit"),
        ((8, 8), OPEN, {"crop_size": 60_000}, "past the limit"),
        ((8, 8), OPEN, {"do_pad": True, "pad_size": 60_000}, "past the limit"),
        ((13_300, 13_300), FIXED, None, "past the limit of 175,000,000"),
    ],
)
def test_images(tmp_path, size, inputs, config, expected):
    Image.new("1", size).save(tmp_path / "a.png")
    if config:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    assert expected in outcome(tmp_path / "a.png", inputs)


@pytest.mark.parametrize(
    ("words", "lines", "inputs", "expected"),
    [
        (4_900_000, 1, IDS, "(1, 512)"),
        (5_100_000, 1, IDS, "past the limit of 10,000,000 characters"),
        (1, 3_000_000, IDS, "past the limit of 250,000 lines"),
        (4_900_000, 26, IDS, "or 250,000,000 characters"),
        (1, 1, "int64[1, 1000000000] x", "past the limit of 1,048,576"),
        (1, 200_000, "int64[1, 4096] x", "past the limit of 134,217,728 tokens"),
        (1, 1, f"{IDS}, float[1, 8, 100000000, 64] past_key", "past the limit of 268,435,456"),
    ],
)
def test_text(tmp_path, words, lines, inputs, expected):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"model_max_length": 1e30}')
    (data := tmp_path / "d.txt").write_bytes((b"a " * words + b"\n") * lines)
    try:
        assert expected in outcome(data, inputs)
    finally:
        data.unlink()  # pytest keeps its folders
