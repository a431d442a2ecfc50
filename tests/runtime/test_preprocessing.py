"""Our pixels are those of transformers' Pillow back end, and of timm."""

import json

import numpy as np
import onnx_ir as ir
import pytest
import transformers
from PIL import Image

import qwright
from qwright.runtime.data import DataOptions, read_data
from qwright.runtime.readers.processors import DEFAULTS, family_of
from tests.support import parse

RNG = np.random.default_rng(0)
IMAGES = [
    Image.fromarray(RNG.integers(256, size=(*size, 3), dtype=np.uint8))
    for size in [(47, 70), (101, 63), (48, 48), (41, 173), (150, 37)]
]
PROCESSORS = """Beit Bit Blip ChineseCLIP CLIP ConditionalDetr ConvNext DeformableDetr DeiT Detr
Donut DPT EfficientNet GLPN GroundingDino Levit MobileNetV1 MobileNetV2
MobileViT OwlViT PoolFormer Pvt RTDetr Sam Segformer Siglip Swin2SR ViT Yolos""".split()  # noqa: SIM905
NEED_TORCH = ["MaskFormer", "Mask2Former"]
BOX = {"height": 64, "width": 48}
EDGES = {"shortest_edge": 48, "longest_edge": 80}
NUMBERS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
CONFIGS = [
    ("MobileViT", {"size": 36, "crop_size": 32, "resample": 2, "do_flip_channels": True}),
    ("MobileViT", {"size": 36, "crop_size": 41, "do_normalize": True, **NUMBERS}),
    ("MobileViT", {"size": 36, "crop_size": 32, "do_flip_channel_order": False}),
    ("EfficientNet", {"size": BOX, "crop_size": 289, "resample": 0, **NUMBERS}),
    ("EfficientNet", {"size": 40, "rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ("EfficientNet", {"size": 40, "include_top": False, "do_center_crop": True, "crop_size": 33}),
    ("EfficientNet", {"size": 40, "do_normalize": False, **NUMBERS}),
    *[(name, {"size": EDGES}) for name in ("Yolos", "Detr", "ViT")],
    *[(name, {"size": 96}) for name in ("Yolos", "Detr", "Siglip", "Levit")],
    *[(name, {"size": 48, "max_size": 90}) for name in ("Yolos", "Detr")],
    ("Yolos", {"size": {"shortest_edge": 800, "longest_edge": 149}}),
    ("Detr", {"size": {"shortest_edge": 800, "longest_edge": 149}}),
    ("Detr", {"size": EDGES, "pad_size": {"height": 90, "width": 96}}),
    ("Detr", {"size": {"max_height": 64, "max_width": 48}, "do_pad": True, "pad_size": BOX}),
    ("RTDetr", {"size": BOX, **NUMBERS}),
    ("Donut", {"size": [48, 64]}),
    ("Donut", {"size": BOX, "do_align_long_axis": True, "resample": 3}),
    ("Donut", {"size": {"height": 48, "width": 64}, "do_align_long_axis": True}),
    ("Donut", {"size": BOX, "do_thumbnail": False, "do_pad": False}),
    ("ConvNext", {"size": 40, "crop_pct": 0.9}),
    ("PoolFormer", {"size": {"height": 40, "width": 40}, "crop_size": 39}),
    ("PoolFormer", {"size": BOX, "do_center_crop": False}),
    ("CLIP", {"size": 33, "crop_size": 40}),
    ("CLIP", {"use_square_size": True}),
    ("ViT", {"size": 40, "crop_size": 30, "crop_pct": 0.5}),
    ("ViT", {"size": 40, "do_rescale": False, "do_center_crop": True, "crop_size": 31}),
    ("Segformer", {"size": 40, "reduce_labels": True, "do_center_crop": True, "crop_size": 31}),
    ("DPT", {"size": 70, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("DPT", {"do_resize": False, "do_pad": True, "size_divisor": 14}),
    ("Sam", {"size": {"longest_edge": 64}, "pad_size": {"height": 64, "width": 64}}),
    ("Swin2SR", {"pad_size": 6}),
]
TIMM = {"input_size": [3, 32, 32], "crop_pct": 0.9, "mean": [0.2] * 3, "std": [0.5] * 3}


@pytest.fixture
def read(tmp_path):
    def read(config, images=IMAGES, size="h, w", file="preprocessor_config.json", **options):
        (folder := tmp_path / "images").mkdir(exist_ok=True)
        for index, image in enumerate(images):
            image.save(folder / f"{index}.png")
        text = json.dumps(config, indent=1)
        (tmp_path / file).write_text(text, options.pop("encoding", "utf-8"), newline="\r\n")
        inputs = f"float[n, 3, {size}] pixel_values, int64[n, {size}] pixel_mask"
        graph = f"g ({inputs}) => (float y) {{ y = custom.Op(pixel_values) }}"
        options = DataOptions(**options or {"beside": tmp_path})
        return read_data(folder, ir.from_proto(parse(graph)), options)

    return read


def assert_as_transformers(data, name, config, images):
    theirs = getattr(transformers, f"{name}ImageProcessorPil").from_dict(config)
    for feed, image in zip(data.feeds, images, strict=True):
        expected = theirs(image)
        np.testing.assert_allclose(
            feed["pixel_values"][0], expected["pixel_values"][0], rtol=1e-5, atol=1e-5
        )
        if "pixel_mask" in expected:
            np.testing.assert_array_equal(feed["pixel_mask"][0], expected["pixel_mask"][0])


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_processors_defaults(read, name):
    saved = json.loads(getattr(transformers, f"{name}ImageProcessorPil")().to_json_string())
    bare = read({"feature_extractor_type": f"{name}FeatureExtractor"}, IMAGES[:1])
    assert_as_transformers(bare, name, {}, IMAGES[:1])
    found = read(saved, IMAGES[:1]).feeds[0]["pixel_values"]
    assert np.array_equal(found, bare.feeds[0]["pixel_values"])


def test_every_processor_that_we_know_is_compared():
    assert sorted(map(family_of, PROCESSORS + NEED_TORCH)) == sorted(DEFAULTS)


@pytest.mark.parametrize("name", NEED_TORCH)
def test_maskformer_is_detr_rounded_up_to_a_multiple(read, name):
    data = read({"image_processor_type": f"{name}ImageProcessor", "size": EDGES}, IMAGES[:1])
    assert_as_transformers(data, "Detr", {"size": {"height": 64, "width": 96}}, IMAGES[:1])


@pytest.mark.parametrize(("name", "config"), CONFIGS)
def test_a_processors_settings(read, name, config):
    data = read(config | {"image_processor_type": f"{name}ImageProcessorFast"})
    assert_as_transformers(data, name, config, IMAGES)


@pytest.mark.parametrize(
    ("name", "config", "same"),
    [
        ("Donut", {}, {"size": BOX}),
        ("Detr", {"size": EDGES}, {"size": BOX}),
        (
            "Detr",
            {
                "size": {"max_height": 128, "max_width": 96},
                "pad_size": {"height": 128, "width": 96},
            },
            {"size": {"max_height": 64, "max_width": 48}, "pad_size": BOX},
        ),
    ],
)
def test_a_fixed_size_keeps_the_view(read, name, config, same):
    data = read(config | {"image_processor_type": f"{name}ImageProcessor"}, size="64, 48")
    assert_as_transformers(data, name, same, IMAGES)


def test_a_processor_config_holds_that_of_images(read):
    inner = {"image_processor_type": "CLIPImageProcessor", "size": 40, "crop_size": 32}
    data = read({"image_processor": inner}, file="processor_config.json")
    assert_as_transformers(data, "CLIP", inner, IMAGES)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "ViTImageProcessor", "do_blur": True}, "not follow do_blur"),
        ({"image_processor_type": "Owlv2ImageProcessor", "do_pad": True}, "not follow do_pad"),
        ({"image_processor_type": "NewImageProcessor", "patch_size": 14}, "not follow patch_size"),
        ({"image_processor_type": "PerceiverImageProcessor"}, "not follow the Perceiver"),
        ({"size": 8, "keep_aspect_ratio": True}, "not follow keep_aspect_ratio"),
        ({"size": {"min_pixels": 8, "max_pixels": 9}}, "is no size"),
        ({"size": 8, "do_resize": "false"}, "do_resize must be true or false"),
        ({"size": 8, "resample": 9}, "resampling filters"),
        ({"size": 40, "do_pad": True, "pad_size": 8}, "cannot be padded to 8 x 8"),
        ({"pretrained_cfg": TIMM | {"crop_mode": "tile"}}, "crop_mode, 'tile'"),
        ({"pretrained_cfg": {}}, "lacks 'input_size'"),
    ],
)
def test_what_we_do_not_follow_is_refused(read, config, message):
    with pytest.raises(qwright.InputError, match=message):
        read(config | NUMBERS)


def test_an_unknown_processor_with_usual_keys_gets_a_note(read):
    config = {"size": 40, **NUMBERS}
    data = read(config | {"image_processor_type": "NewImageProcessor", "do_blur": False})
    assert_as_transformers(data, "ViT", config, IMAGES)
    assert any("does not know the NewImageProcessor" in note for note in data.notes)


# The sizes and boxes are those of timm's own transform, which needs torch.
@pytest.mark.parametrize(
    ("changes", "size", "resized", "box"),
    [
        ({}, "h, w", (52, 35), (10, 2, 42, 34)),
        ({"crop_mode": "squash"}, "32, 32", (35, 35), (2, 2, 34, 34)),
        ({"crop_mode": "border"}, "h, w", (35, 24), (2, -4, 34, 28)),
        ({"input_size": [3, 32, 40]}, "h, w", (52, 35), (6, 2, 46, 34)),
        ({}, "40, 40", (65, 44), (12, 2, 52, 42)),
        (
            {"test_input_size": [3, 40, 40], "test_crop_pct": 1.0},
            "40, 40",
            (59, 40),
            (10, 0, 50, 40),
        ),
    ],
)
def test_timms_config(read, changes, size, resized, box):
    data = read({"pretrained_cfg": TIMM | changes}, IMAGES[:1], size, "config.json")
    scaled = IMAGES[0].resize(resized, Image.Resampling.BICUBIC)
    inside = np.asarray(Image.new("1", resized, 1).crop(box))[..., None]
    expected = (np.asarray(scaled.crop(box)) / 255 - 0.2) / 0.5 * inside
    found = data.feeds[0]["pixel_values"][0].transpose(1, 2, 0)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_timms_config_may_be_named_and_another_is_ignored(read, tmp_path):
    for named in (tmp_path, tmp_path / "config.json"):
        data = read({"architecture": "a", **TIMM}, file="config.json", preprocessor=str(named))
        assert data.feeds[0]["pixel_values"].shape == (1, 3, 32, 32)
    with pytest.raises(qwright.InputError, match="mean is unknown"):
        read({"model_type": "vit"}, file="config.json")
    with pytest.raises(qwright.InputError, match=r"no preprocessor_config\.json in the folder"):
        read({"model_type": "vit"}, file="config.json", preprocessor=str(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("file", "config"),
    [
        ("preprocessor_config.json", {"size": 8, **NUMBERS}),
        ("config.json", {"pretrained_cfg": TIMM}),
    ],
)
def test_configs_as_windows_saves_them(read, file, config, encoding):
    clean, saved = (read(config, file=file, encoding=e).feeds[0] for e in ("utf-8", encoding))
    np.testing.assert_array_equal(saved["pixel_values"], clean["pixel_values"])
