"""A waveform becomes the features that a preprocessor's config names."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import InputError
from qwright.runtime.readers.options import DataOptions, find_beside, find_named, home_of, read_json
from qwright.runtime.readers.recordings import MAX_RATE, MIN_RATE, read_waveform

MAX_SPECTRUM_VALUES = 2**25  # Whisper's windows hold 1,200,000
_USUAL_RATE = 16_000
_CONFIG, _NESTING_CONFIG = "preprocessor_config.json", "processor_config.json"
_HIGHEST_PITCH = 8_000  # Hz, of Whisper's last mel filter at any rate


@dataclass(frozen=True)
class LogMel:
    """Whisper's spectrogram."""

    bins: int
    window: int
    hop: int
    samples: int  # that each recording is padded or cut to

    def of(self, waveform: Array, rate: int) -> Array:
        """Return [bins, frames]."""
        padded = np.pad(waveform, self.window // 2, mode="reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        logs = np.log10(np.maximum(_mel_filters(self.bins, self.window, rate) @ power.T, 1e-10))
        return np.asarray((np.maximum(logs, logs.max() - 8) + 4) / 4, np.float32)


@dataclass(frozen=True)
class Extractor:
    rate: int = _USUAL_RATE
    normalizes: bool = False  # to a mean of 0 and a variance of 1
    normalizes_padding: bool = False  # as transformers does where it makes no mask
    padding_value: float = 0.0
    log_mel: LogMel | None = None

    def read(self, path: Path) -> Array:
        """Return a whole recording, with no batch axis: float32 [samples] or [bins, frames]."""
        most = self.log_mel.samples if self.log_mel else None
        waveform = read_waveform(Path(path), self.rate, most)
        return self.features(waveform, most or len(waveform))

    def features(self, waveform: Array, length: int) -> Array:
        """Return the features of a waveform that is padded at its end to `length` samples."""
        padded = np.pad(waveform, (0, length - len(waveform)), constant_values=self.padding_value)
        if self.normalizes:
            part = padded if self.normalizes_padding else padded[: len(waveform)]
            part -= part.mean(dtype=np.float64)
            part /= np.sqrt(part.var(dtype=np.float64) + 1e-7)
        return self.log_mel.of(padded, self.rate) if self.log_mel else padded


def load_extractor(options: DataOptions, note: Callable[[str], None]) -> Extractor:
    """Return what the named config asks for, or else the one beside the model."""
    if (path := _find(options)) is None:
        note(
            f"There is no {_CONFIG}, so the recordings were read as raw waveforms at"
            f" {_USUAL_RATE:,} Hz. For another rate or other features, give --preprocessor."
        )
        return Extractor()
    if options.preprocessor is None:
        note(f"The recordings were prepared as {path} says.")
    config = read_json(path, "a preprocessor's config")
    if isinstance(nested := config.get("feature_extractor"), dict):
        config = nested
    return _extractor(config, path)


def _find(options: DataOptions) -> Path | None:
    if options.preprocessor is None:
        return find_beside(_CONFIG, options.beside) or find_beside(_NESTING_CONFIG, options.beside)
    try:
        return find_named(_CONFIG, options.preprocessor)
    except InputError:
        if found := find_beside(_NESTING_CONFIG, home_of(options.preprocessor)):
            return found
        raise


def _extractor(config: dict[str, Any], path: Path) -> Extractor:
    def number(key: str, default: int, low: int, high: int, whole: bool = True) -> Any:
        given = config.get(key, default)
        if type(given) not in (int, float) or not low <= given <= high or (whole and given % 1):
            raise InputError(
                f"The {key} in {path} is {given!r:.40}."
                f" Make it a {'whole ' * whole}number from {low:,} to {high:,}."
            )
        return int(given) if whole else float(given)

    def flag(key: str, default: bool) -> bool:
        if (given := config.get(key, default)) not in (True, False, None):
            raise InputError(f"The {key} in {path} is {given!r:.40}. Make it true or false.")
        return bool(given)

    # Older configs name no extractor, and a user may write one with only a rate.
    is_plain = "sampling_rate" in config and config.get("feature_size", 1) == 1
    name = config.get("feature_extractor_type") or config.get("image_processor_type")
    if name not in ("Wav2Vec2FeatureExtractor", "WhisperFeatureExtractor") and (
        name or not is_plain
    ):
        found = f"the {name!s:.60}" if name else "the unnamed extractor"
        raise InputError(
            f"qwright does not know {found} of {path}. For sound it knows Wav2Vec2FeatureExtractor"
            " and WhisperFeatureExtractor. Give the features as an .npz."
        )
    if config.get("padding_side", "right") != "right":
        raise InputError(f"{path} pads sound on the left. Give the features as an .npz.")
    rate = number("sampling_rate", _USUAL_RATE, MIN_RATE, MAX_RATE)
    padding = number("padding_value", 0, -100, 100, whole=False)
    if name != "WhisperFeatureExtractor":
        normalizes = flag("do_normalize", name is not None)
        return Extractor(rate, normalizes, not flag("return_attention_mask", False), padding)
    mel = LogMel(
        number("feature_size", 80, 1, 512),
        number("n_fft", 400, 16, 8192),
        number("hop_length", 160, 1, 8192),
        number("chunk_length", 30, 1, 600) * rate,
    )
    frames = (mel.samples - mel.window % 2) // mel.hop
    if not frames or max(mel.samples, frames * max(mel.window, mel.bins)) > MAX_SPECTRUM_VALUES:
        raise InputError(
            f"The spectrogram in {path} is empty, or past the limit of {MAX_SPECTRUM_VALUES:,}"
            " values. Check its chunk_length, n_fft and hop_length."
        )
    return Extractor(rate, padding_value=padding, log_mel=mel)


@functools.lru_cache(maxsize=4)
def _mel_filters(bins: int, window: int, rate: int) -> Array:
    """Return triangles of equal area on Slaney's scale: linear up to 1 kHz, which is 15 mels."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(_HIGHEST_PITCH / 1000) / step, bins + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))[:, None]
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    pitches = np.linspace(0, rate // 2, window // 2 + 1)
    triangles = np.minimum((pitches - low) / (peak - low), (high - pitches) / (high - peak))
    return np.asarray(triangles.clip(0) * 2 / (high - low))
