"""What each of transformers' image processors does where its config says nothing."""

import re
from typing import Any

IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_OPENAI = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_BICUBIC = {"resample": 3}
_EDGE = {"default_to_square": False}  # a bare size is the shorter edge
_CROPPED = {"do_center_crop": True, "crop_size": 224}
_CLIP = _OPENAI | _BICUBIC | _EDGE | _CROPPED | {"size": 224}
_DETR = IMAGENET | _EDGE | {"size": 800, "max_size": 1333, "do_pad": True}
_MASKFORMER = _DETR | {"size_divisor": 32}
_MOBILENET = _HALVES | _EDGE | _CROPPED | {"size": 256}

# A key outside `COMMON` counts only for the processors that have it here, as in transformers.
DEFAULTS: dict[str, dict[str, Any]] = {
    "beit": _HALVES | _BICUBIC | {"size": 224, "crop_size": 224, "do_center_crop": False},
    "bit": _CLIP,
    "blip": _OPENAI | _BICUBIC | {"size": 384},
    "chineseclip": _CLIP,
    "clip": _CLIP | {"use_square_size": False},
    "conditionaldetr": _DETR,
    "convnext": _HALVES | _BICUBIC | _EDGE | {"size": 384, "crop_pct": 0.875},
    "deformabledetr": _DETR,
    "deit": _HALVES | _BICUBIC | _CROPPED | {"size": 256},
    "detr": _DETR,
    "donut": _HALVES
    | {"size": [1920, 2560], "do_thumbnail": True, "do_align_long_axis": False, "do_pad": True},
    "dpt": _HALVES
    | _BICUBIC
    | {"size": 384, "keep_aspect_ratio": False, "ensure_multiple_of": 1, "size_divisor": None},
    "efficientnet": _HALVES
    | _BICUBIC
    | {"size": 346, "crop_size": 289, "do_center_crop": False}
    | {"rescale_offset": False, "include_top": True},
    "glpn": {"do_normalize": False, "size_divisor": 32},
    "groundingdino": _DETR,
    "levit": _CLIP | IMAGENET,
    "mask2former": _MASKFORMER,
    "maskformer": _MASKFORMER,
    "mobilenetv1": _MOBILENET,
    "mobilenetv2": _MOBILENET,
    "mobilevit": _BICUBIC
    | _EDGE
    | _CROPPED
    | {"size": 224, "crop_size": 256, "do_flip_channel_order": True},
    "owlvit": _OPENAI | _BICUBIC | {"size": 768, "crop_size": 768, "do_center_crop": False},
    "poolformer": _CLIP | IMAGENET | {"crop_pct": 0.9},
    "pvt": IMAGENET | _BICUBIC | {"size": 224},
    "rtdetr": IMAGENET | _EDGE | {"size": [640, 640], "do_normalize": False},
    "sam": IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024},
    "segformer": IMAGENET | {"size": 512},
    "siglip": _HALVES | _BICUBIC | _EDGE | {"size": [224, 224]},
    "swin2sr": {"do_normalize": False, "do_pad": True, "size_divisor": 8},
    "vit": _HALVES | {"size": 224},
    "yolos": _DETR,
}
# For a config that names none of them.
UNNAMED: dict[str, Any] = {"crop_pct": None, "max_size": None, "do_flip_channel_order": False}

COMMON = re.compile(
    "do_(resize|center_crop|rescale|normalize|pad)|(crop_|pad_)?size|resample|rescale_factor"
    "|image_(mean|std)|default_to_square"
)
# Keys about labels, files and types, which change no pixel.
HARMLESS = re.compile(
    "_.*|.*_(type|class|version)|auto_map|do_convert_(rgb|annotations)|(do_)?reduce_labels"
    "|(input_)?data_format|format|device|return_tensors|disable_grouping|image_seq_length"
)
# Steps that a processor never takes, whatever its config says.
SKIPPED = {
    "do_center_crop": "segformer dpt glpn swin2sr maskformer mask2former detr conditionaldetr"
    " deformabledetr groundingdino rtdetr yolos",
    "do_normalize": "mobilevit swin2sr",
    "do_pad": "beit convnext efficientnet glpn mobilenetv2 mobilevit segformer",
    "do_resize": "swin2sr",
}
OLD_NAMES = {
    "do_flip_channels": "do_flip_channel_order",
    "pad_and_return_pixel_mask": "do_pad",
    "rescale": "do_rescale",
}
# These take other steps than their keys suggest.
REFUSED = ("perceiver",)


def family_of(processor: str) -> str:
    """Return `detr` for DetrImageProcessorFast or DetrFeatureExtractor."""
    return re.sub("(imageprocessor|featureextractor)(fast|pil)?$", "", processor.lower())
