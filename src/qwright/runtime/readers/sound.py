"""Recordings become the waveform or the features that a model wants, and what goes with them."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from qwright.kernels.formats import Array
from qwright.report import InputError, counted, listed
from qwright.runtime.readers.extractors import Extractor, load_extractor
from qwright.runtime.readers.fitting import Fitter, Sample, sizes_of
from qwright.runtime.readers.options import DataOptions
from qwright.runtime.readers.recordings import MAX_SAMPLES, UnreadableSound, read_waveform
from qwright.runtime.signature import InputRole, Sense, Signature

__all__ = ["Extractor", "is_rate", "load_extractor", "read_sound"]

MAX_SECONDS = 30  # of a recording, where the model's length is open
MIN_SECONDS = 0.1  # a shorter one would not fill the first convolutions


def is_rate(value: ir.Value) -> bool:
    """Whether an input is one integer that names the sampling rate, as Silero's `sr` does."""
    return (
        isinstance(value.type, ir.TensorType)
        and value.type.dtype.is_integer()
        and all(size in (1, None) for size in sizes_of(value))
        and bool(re.search(r"(?i)(^|[^a-z])(sr|fs|(sampl(e|ing).?)?rate)$", str(value.name)))
    )


def read_sound(
    files: list[Path], fitter: Fitter, signature: Signature, options: DataOptions
) -> Iterator[Sample]:
    extractor = load_extractor(options, fitter.note)
    sound, mel = _sound_input(files[0], fitter, signature, extractor), extractor.log_mel
    sizes = sizes_of(sound) if sound.shape is not None else [None] * (3 if mel else 2)
    batch = (sizes[0] if len(sizes) > (2 if mel else 1) else None) or 1
    length = mel.samples if mel else sizes[-1]
    most = length or MAX_SECONDS * extractor.rate
    if batch * most > MAX_SAMPLES:
        raise InputError(
            f"The model takes {batch * most:,} samples of sound at once, past the limit of"
            f" {MAX_SAMPLES:,}. Export the model with smaller or open sizes."
        )
    if signature.inputs_in(InputRole.MASK) or signature.inputs_in(InputRole.LENGTHS):
        extractor = replace(extractor, normalizes_padding=False)

    recordings, total = _waveforms(files, extractor.rate, most, fitter), 0
    while group := list(itertools.islice(recordings, batch)):
        origin, total = str(group[0][0]), total + len(group)
        if len(group) < batch:
            if total < batch:
                found = counted(total, "recording")
                raise fitter.misfit(f"The data has {found}, short of a batch of {batch}")
            fitter.note(f"The last samples do not fill a batch of {batch}, and were left out.")
            return
        counts = np.array([len(waveform) for _, waveform in group])
        width = length or max(counts.max(), round(MIN_SECONDS * extractor.rate))
        features = np.stack([extractor.features(waveform, width) for _, waveform in group])
        real = np.arange(features.shape[-1]) * (mel.hop if mel else 1) < counts[:, None]
        if len(sizes) == 3 and not mel:
            features = features[:, None]
        sample = {str(sound.name): features[0] if features.ndim > len(sizes) else features}
        for value in fitter.required:
            if value is not sound and (a := _fill(value, signature, real, extractor)) is not None:
                sample[str(value.name)] = a
        yield origin, sample


def _sound_input(
    file: Path, fitter: Fitter, signature: Signature, extractor: Extractor
) -> ir.Value:
    def fits(value: ir.Value) -> bool:
        sizes, role = sizes_of(value), signature.inputs[str(value.name)].role
        if value.dtype is None or not value.dtype.is_floating_point():
            return False
        if role in (InputRole.MASK, InputRole.CACHE, InputRole.FLAG):
            return False
        if value.shape is None:
            return True
        if extractor.log_mel:
            return len(sizes) in (2, 3) and sizes[-2] in (None, extractor.log_mel.bins)
        is_mono = len(sizes) in (1, 2) or (len(sizes) == 3 and sizes[1] == 1)
        return is_mono and sizes[-1] != 1

    named = signature.inputs_in(InputRole.SOUND)
    if candidates := [value for value in fitter.required if fits(value)]:
        return min(candidates, key=lambda value: value.name not in named)
    what = f"{extractor.log_mel.bins} mel bins" if extractor.log_mel else "a mono waveform"
    raise fitter.misfit(
        f"{file} is sound, and no input takes {what}. Give the model's own --preprocessor"
    )


def _waveforms(
    files: list[Path], rate: int, most: int, fitter: Fitter
) -> Iterator[tuple[Path, Array]]:
    unreadable: dict[str, InputError] = {}
    for file in files:
        try:
            waveform = read_waveform(file, rate, most + 1)
        except UnreadableSound as error:
            unreadable[str(file)] = error
            continue
        if len(waveform) > most:
            fitter.note(f"Recordings longer than {most / rate:g} s were cut to that.")
        yield file, waveform[:most]
    if len(unreadable) == len(files):
        raise unreadable[str(files[0])]
    if unreadable:
        found = counted(len(unreadable), "empty or unreadable recording")
        fitter.note(f"Left out {found}: {listed(unreadable)}.")


def _fill(value: ir.Value, signature: Signature, real: Array, extractor: Extractor) -> Array | None:
    """Return what goes with a batch whose `real` positions are no padding."""
    wanted = signature.inputs[str(value.name)]
    if value.dtype is None:
        return None
    if is_rate(value):
        return np.full([1] * len(wanted.sizes), extractor.rate)
    if wanted.role is InputRole.LENGTHS:
        return np.asarray(real.sum(axis=1).reshape(-1 if wanted.sizes else ()))
    if wanted.role is InputRole.MASK or wanted.sense:
        if len(wanted.sizes) == 1:
            real = real[0]
        elif len(wanted.sizes) > 2:
            real = real.reshape(len(real), *[1] * (len(wanted.sizes) - 2), -1)
        return (wanted.sense or Sense.ONE_KEEPS).mask_for(real).astype(value.dtype.numpy())
    return None
