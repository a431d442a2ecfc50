"""A sound file becomes a mono waveform at the rate wanted."""

import math
from pathlib import Path

import numpy as np

from qwright.kernels.formats import Array
from qwright.report import InputError, brief, missing_extra

MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_SAMPLES = 2**27  # of one waveform, at the rate wanted: over two hours at 16 kHz
_BLOCK = 2**18  # values that are decoded at once
_UNKNOWN_LENGTH = 2**63 - 1  # of a FLAC that was written to a pipe
_MARGIN = 0.5  # seconds past a cut, which the resampler's filter still sees


class UnreadableSound(InputError):
    """The fault of one file, which a reader of many may leave out."""


def read_waveform(path: Path, rate: int, most: int | None = None) -> Array:
    """Return a recording with its channels averaged, or its first `most` samples."""
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise missing_extra("audio", "Reading sound") from error

    class Sequential(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """soundfile seeks after each read, which fails on a FLAC of unknown length."""
            return False

    too_long = InputError(
        f"{path} is past the limit of {MAX_SAMPLES / rate / 60:,.0f} minutes."
        " Cut it into shorter recordings."
    )
    try:
        with path.open("rb") as stream, Sequential(stream.fileno(), closefd=False) as file:
            own = file.samplerate
            if not MIN_RATE <= own <= MAX_RATE:
                raise ValueError(f"its rate of {own:,} Hz is not in {MIN_RATE:,}..{MAX_RATE:,}")
            if most is None and MAX_SAMPLES * own / rate < file.frames < _UNKNOWN_LENGTH:
                raise too_long
            frames = math.ceil(((most or MAX_SAMPLES) / rate + _MARGIN) * own)
            resampler = soxr.ResampleStream(own, rate, 1) if own != rate else None
            pieces, step = [], max(1, _BLOCK // file.channels)
            while True:
                block = file.read(min(step, frames), dtype="float32", always_2d=True)
                if not np.isfinite(block).all():
                    raise ValueError("it holds NaN or infinity")
                frames -= len(block)
                mono = block.mean(axis=1, dtype=np.float64).astype(np.float32)
                pieces.append(resampler.resample_chunk(mono, not len(mono)) if resampler else mono)
                if not len(mono):
                    break
        if not len(waveform := np.concatenate(pieces)[:most]):
            raise ValueError("it is empty")
        if most is None and len(waveform) > MAX_SAMPLES:
            raise too_long
    except InputError:
        raise
    except (OSError, ValueError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", brief(error)).rstrip(".")
        raise UnreadableSound(
            f"Cannot read the recording {path}: {cause}. Give WAV, FLAC, MP3 or Ogg."
        ) from error
    return waveform
