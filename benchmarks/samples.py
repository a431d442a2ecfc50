"""Real inputs for the benchmarks: text, photos and speech that come with packages."""

import gzip
import re
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

TEXT_INPUTS = ("input_ids", "attention_mask")
PHOTOS = ("astronaut", "chelsea", "coffee", "rocket", "hubble_deep_field", "immunohistochemistry")
FORTUNES = ("literature", "people", "science", "wisdom", "work")
SCENE_SIZE = (480, 640)
OPENCV = Path("/usr/share/doc/opencv-doc/examples")
# Photos in which a detector trained on COCO finds something, and others.
SCENES = (
    *("data/aloeL.jpg", "data/apple.jpg", "data/fruits.jpg", "data/left.jpg", "data/messi5.jpg"),
    *("data/licenseplate_motion.jpg", "data/orange.jpg", "data/basketball1.png"),
    *("data/leuvenA.jpg", "text/scenetext01.jpg", "alphamat/input_images/plant.jpg"),
    *("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "camera.png"),
)
SUBJECTS = (
    *("data/baboon.jpg", "data/building.jpg", "data/butterfly.jpg", "data/home.jpg"),
    *("data/squirrel_cls.jpg", "data/board.jpg", "data/chicky_512.png", "data/stuff.jpg"),
    *("data/rubberwhale1.png", "text/scenetext06.jpg", "reg/home.png", "rocket.jpg"),
)
PROMPTS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def texts(tokenizer_name, input_names, count, seed, tokens=64):
    """Passages of exactly `tokens` tokens, each as a batch of one."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    paragraphs = {" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n")}
    long_enough = sorted(p for p in paragraphs if len(p.split()) >= tokens * 3 // 4)
    batches = []
    for index in np.random.default_rng(seed).permutation(len(long_enough)):
        ids = tokenizer(long_enough[index], truncation=True, max_length=tokens)["input_ids"]
        if len(ids) == tokens and len(batches) < count:
            ids = np.array([ids], np.int64)
            known = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
            batches.append({name: known.get(name, np.zeros_like(ids)) for name in input_names})
    return batches


def manual():
    """The words of Python's manual. Its topics overlap, so each paragraph is taken once."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return " ".join(dict.fromkeys(paragraphs)).split()


def fortunes():
    """The words of sayings and quotations, from Debian's `fortunes`."""
    files = [Path("/usr/share/games/fortunes", name) for name in FORTUNES]
    return [word for file in files for word in file.read_text("utf-8").split() if word != "%"]


def passages(words, tokenizer, count, tokens):
    """Disjoint lines of text, each of which a `tokenizers.Tokenizer` turns into `tokens` ids."""
    found = []
    for start in np.random.default_rng(0).permutation(len(words) // tokens) * tokens:
        ids = tokenizer.encode(" ".join(words[start : start + tokens])).ids[:tokens]
        line = tokenizer.decode(ids).strip()
        if tokenizer.encode(line).ids == ids:
            found.append(line)
        if len(found) == count:
            return found
    raise ValueError(f"The text has only {len(found)} passages of {tokens} tokens.")


def photos(count, seed):
    """Random 224 x 224 crops, normalized as ImageNet models expect, each as a batch of one."""
    from skimage import data

    rng = np.random.default_rng(seed)
    originals = [getattr(data, name)() for name in PHOTOS]
    batches = []
    for index in range(count):
        photo = originals[index % len(originals)]
        top, left = (rng.integers(size - 224) for size in photo.shape[:2])
        crop = photo[top : top + 224, left : left + 224].astype(np.float32) / 255
        pixels = ((crop - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1)
        batches.append({"pixel_values": np.ascontiguousarray(pixels[None])})
    return batches


def crops(names, count, seed, size=(224, 224)):
    """Random parts of photos, of 40 to 100% of each side, mirrored or not, and normalized."""
    from PIL import Image, ImageOps
    from skimage import data

    folders = {True: OPENCV, False: Path(data.__file__).parent}
    originals = [Image.open(folders["/" in name] / name).convert("RGB") for name in names]
    rng, batches = np.random.default_rng(seed), []
    for _ in range(count):
        photo = originals[rng.integers(len(originals))]
        extent = np.array(photo.size) * rng.uniform(0.4, 1)
        corner = rng.uniform(0, np.array(photo.size) - extent)
        crop = photo.resize(size[::-1], Image.BICUBIC, (*corner, *(corner + extent)))
        crop = np.asarray(ImageOps.mirror(crop) if rng.integers(2) else crop, np.float32) / 255
        pixels = ((crop - IMAGENET_MEAN) / IMAGENET_STD).transpose(2, 0, 1)
        batches.append({"pixel_values": np.ascontiguousarray(pixels[None])})
    return batches


def sentences(count, seed):
    """Of 5 to 60 words, from the manual and from `fortunes`."""
    found = re.split(r"(?<=[.?!]) (?=[A-Z])", " ".join(manual() + fortunes()))
    fitting = sorted({text for text in found if 5 <= len(text.split()) <= 60})
    return [fitting[i] for i in np.random.default_rng(seed).permutation(len(fitting))[:count]]


def padded(tokenizer_name, input_names, texts, tokens=64):
    """Each text, or pair of texts, cut or padded to `tokens`, as a batch of one."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"padding": "max_length", "truncation": True, "max_length": tokens}
    encoded = (tokenizer([text], return_token_type_ids=True, **options) for text in texts)
    return [{name: np.array(each[name], np.int64) for name in input_names} for each in encoded]


def speech(count, seed):
    """Allison Smith's telephone prompts of 2 to 8 seconds, at 16 kHz and unit variance."""
    from scipy import signal
    from scipy.io import wavfile

    waves = (wavfile.read(path)[1] for path in sorted(PROMPTS.glob("*.wav")))
    fitting = [wave for wave in waves if 2 <= len(wave) / 8000 <= 8]
    chosen = np.random.default_rng(seed).permutation(len(fitting))[:count]
    wide = (signal.resample_poly(fitting[index].astype(float), 2, 1) for index in chosen)
    return [{"input_values": ((w - w.mean()) / w.std()).astype("f")[None]} for w in wide]


def fashion(part):
    """Zalando Research's Fashion-MNIST (Debian's `dataset-fashion-mnist`): `train` or `t10k`."""
    folder = Path("/usr/share/datasets/fashion-mnist")
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()),
            np.uint8,
            offset=header,
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28).astype(np.float32) / 255, labels.astype(np.int64)


def made_up(session, second):
    """A valid feed for any of the benchmarks' models, at the first or the second of two sizes."""
    rng = np.random.default_rng(0)
    length, past = (17, 5) if second else (11, 0)
    has_cache = any("past" in value.name for value in session.get_inputs())
    sizes = {
        "past_sequence_length": past,
        "total_sequence_length": past + length,
        "kv_cache_dim": 64,
    }
    sizes |= dict.fromkeys(("batch", "batch_size"), 2 if second and not has_cache else 1)
    feed = {}
    for value in session.get_inputs():
        shape = [dim if isinstance(dim, int) else sizes.get(dim, length) for dim in value.shape]
        if value.name == "input_ids":
            feed[value.name] = rng.integers(1, 100, shape)
        elif "int64" in value.type or value.name == "speed":
            feed[value.name] = np.ones(shape, np.int64 if "int64" in value.type else np.float32)
        else:
            feed[value.name] = rng.normal(0, 0.2, shape).astype("e" if "16" in value.type else "f")
    return feed
