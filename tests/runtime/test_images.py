import json
import sys

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

import qwright
from qwright.runtime.data import DataOptions, read_data
from tests.support import parse

NOISE = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))
NORMALIZE = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}


@pytest.fixture
def read(tmp_path):
    def read(declared, image=NOISE, config=None, exif=b"", **options):
        (tmp_path / "images/cat").mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / "images/cat/1.PNG", exif=exif)
        if config is not None:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        model = ir.from_proto(parse(f"g ({declared} x) => (float y) {{ y = custom.Op(x) }}"))
        data = read_data(tmp_path / "images", model, DataOptions(beside=tmp_path, **options))
        return data.feeds[0]["x"]

    return read


@pytest.mark.parametrize(
    ("size", "config", "resized", "box"),
    [
        ("h, w", {"size": 8}, (8, 8), None),
        ("h, w", {"size": 8, "crop_pct": 0.8}, (15, 10), (3, 1, 11, 9)),
        ("h, w", {"size": {"shortest_edge": 10}, "crop_size": 8}, (15, 10), (3, 1, 11, 9)),
        ("h, w", {"size": {"shortest_edge": 10, "longest_edge": 12}}, (12, 8), None),
        ("h, w", {"size": 8, "do_resize": False}, (30, 20), None),
        ("16, 16", {"size": 8, "crop_pct": 0.8}, (30, 20), (7, 2, 23, 18)),
        ("4, 6", {"size": {"height": 8, "width": 8}}, (6, 4), None),
        ("10, 10", {}, (15, 10), (2, 0, 12, 10)),
    ],
)
def test_the_config_and_the_model_set_the_view(read, size, config, resized, box):
    pixels = np.asarray(NOISE.resize(resized, Image.Resampling.BILINEAR).crop(box)) / 255
    expected = ((pixels - [0.1, 0.2, 0.3]) / 0.5).transpose(2, 0, 1)[None]
    found = read(f"float[n, 3, {size}]", config=config | NORMALIZE)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_options_override_the_config(read):
    config = NORMALIZE | {"do_rescale": False}
    found = read("float[n, h, w, 3]", config=config, mean=[0], std=[2])
    np.testing.assert_allclose(found[0], np.asarray(NOISE) / 510, atol=1e-6)


@pytest.mark.parametrize(
    ("declared", "image", "expected"),
    [
        ("uint8[1, 1, 1, 3]", Image.new("RGBA", (1, 1)), [[[[255, 255, 255]]]]),
        ("uint8[3, h, w]", Image.new("RGB", (1, 1), (1, 2, 3)).quantize(), [[[1]], [[2]], [[3]]]),
        ("uint8[n, 1, h, w]", Image.new("I;16", (1, 1), 257 * 100), [[[[100]]]]),
        ("uint8[n, 2, 2]", Image.new("RGB", (4, 4), (7, 7, 7)), [[[7, 7], [7, 7]]]),
    ],
)
def test_kinds_of_image(read, declared, image, expected):
    assert read(declared, image).tolist() == expected


def test_a_photo_is_turned_upright(read):
    (exif := Image.Exif())[0x0112] = 6
    np.testing.assert_array_equal(read("uint8[h, w, 3]", exif=exif), np.rot90(NOISE, -1))


@pytest.mark.parametrize(
    ("declared", "options", "message"),
    [
        ("float[n, 3, 8, 8]", {}, "--preprocessor .* --mean and --std"),
        ("float[n, 3, 8, 8]", {"mean": [0]}, "std is unknown"),
        ("float[n, 3, 8, 8]", {"mean": [0], "std": [0]}, "std cannot be"),
        ("float[n, 1, 8, 8]", {"config": NORMALIZE}, "--mean one number"),
        ("float[n, 3, 8, 8]", {"config": {"size": "big"}}, "as a preprocessor's config"),
        ("uint8[n, 4, 8, 8]", {}, r"1\.PNG has the shape \[3, 8, 8\]"),
        ("float[n, 8]", {}, "no input takes one"),
    ],
)
def test_images_that_cannot_be_used(read, declared, options, message):
    with pytest.raises(qwright.InputError, match=message):
        read(declared, **options)


def test_a_broken_image_and_a_missing_extra(read, tmp_path, monkeypatch):
    (tmp_path / "images").mkdir()
    (tmp_path / "images/bad.jpg").write_text("<html>")
    with pytest.raises(qwright.InputError, match=r"image .*bad\.jpg"):
        read("uint8[h, w, 3]")
    monkeypatch.setattr(NOISE, "save", lambda *args, **options: None)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(qwright.InputError, match=r'pip install "\.\[images\]"'):
        read("uint8[h, w, 3]")
