import json
import sys

import numpy as np
import onnx_ir as ir
import pytest
import soundfile
import transformers

import qwright
from qwright.runtime.data import DataOptions, read_data
from qwright.runtime.readers import recordings
from qwright.runtime.readers.sound import is_rate, load_extractor
from tests.support import parse

WAVE = "float[n, s] input_values"
WHISPER = {"feature_extractor_type": "WhisperFeatureExtractor"}


def model_of(inputs):
    first = inputs.split("]")[1].split(",")[0]
    return ir.from_proto(parse(f"g ({inputs}) => (float[n, s] y) {{ y = custom.Op({first}) }}"))


def noise(count):
    random = np.random.default_rng(count)
    return (0.1 * random.normal(size=count) + 0.3 * np.sin(np.arange(count) / 9) + 0.05).astype("f")


@pytest.fixture
def read(tmp_path):
    (tmp_path / "d").mkdir()

    def read(inputs, *waveforms, config=None):
        for index, waveform in enumerate(waveforms):
            soundfile.write(tmp_path / "d" / f"{index}.wav", waveform, 16000, "FLOAT")
        if config is not None:
            (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
        return read_data(tmp_path / "d", model_of(inputs), DataOptions(beside=tmp_path))

    return read


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels", "error"),
    [
        ("é.WAV", "PCM_16", 16000, 1, 1e-4),
        ("a.wav", "PCM_U8", 8000, 1, 0.02),
        ("a.wav", "PCM_24", 96000, 6, 1e-3),
        ("a.flac", "PCM_16", 44100, 2, 1e-3),
        ("a.mp3", "MPEG_LAYER_III", 44100, 2, 0.03),
        ("a.ogg", "VORBIS", 22050, 1, 0.03),
        ("a.opus", "OPUS", 48000, 2, 0.03),
    ],
)
def test_any_format_rate_and_channels(tmp_path, name, subtype, rate, channels, error):
    def tone(rate):
        return 0.4 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    container = "OGG" if subtype == "OPUS" else None
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate, subtype, format=container)
    data = read_data(tmp_path / name, model_of(WAVE))
    [waveform] = data.feeds[0]["input_values"]
    np.testing.assert_allclose(waveform[800:-800], tone(16000)[800:-800], atol=error)
    assert "raw waveforms at 16,000 Hz" in data.notes[0]


@pytest.mark.parametrize(("bins", "count"), [(80, 20_001), (128, 500_000)])
def test_log_mel_is_that_of_transformers(read, tmp_path, bins, count):
    theirs = transformers.WhisperFeatureExtractor(feature_size=bins)
    theirs.save_pretrained(tmp_path)
    wanted = theirs(noise(count), sampling_rate=16000, return_attention_mask=True)
    data = read(f"float[n, {bins}, 3000] x, int64[n, 3000] attention_mask", noise(count))
    np.testing.assert_allclose(data.feeds[0]["x"], wanted["input_features"], atol=1e-4)
    np.testing.assert_array_equal(data.feeds[0]["attention_mask"], wanted["attention_mask"])
    assert ("longer than 30 s" in data.notes[-1]) == (count > 480_000)
    whole = load_extractor(DataOptions(beside=tmp_path), print).read(tmp_path / "d" / "0.wav")
    np.testing.assert_array_equal(whole, data.feeds[0]["x"][0])


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("masked", [True, False])
@pytest.mark.parametrize("length", [None, 4000])
def test_waveforms_are_those_of_transformers(read, tmp_path, normalize, masked, length):
    theirs = transformers.Wav2Vec2FeatureExtractor(
        do_normalize=normalize, return_attention_mask=masked
    )
    theirs.save_pretrained(tmp_path)
    waveforms, shape = [noise(3000), noise(5000)], f"[2, {length or 's'}]"
    fitting = {"padding": "max_length", "max_length": length, "truncation": True}
    wanted = theirs(waveforms, sampling_rate=16000, **fitting if length else {"padding": True})
    inputs = f"float{shape} input_values" + f", int64{shape} attention_mask" * masked
    data = read(inputs, *waveforms, noise(2000))
    [feed] = data.feeds
    assert feed.keys() == wanted.keys()
    for name, array in feed.items():
        np.testing.assert_allclose(array, wanted[name], atol=1e-5)
    assert "do not fill a batch of 2" in data.notes[-1]


@pytest.mark.parametrize(
    ("sizes", "shape"), [("s", (2000,)), ("n, 1, s", (1, 1, 2000)), ("1, 2500", (1, 2500))]
)
def test_rate_and_lengths_are_fed(read, sizes, shape):
    inputs = f"float[{sizes}] audio, int64 sr, int32[n] length"
    [feed] = read(inputs, noise(4000), config={"sampling_rate": 8000}).feeds
    assert (feed["audio"].shape, feed["sr"], feed["length"].tolist()) == (shape, 8000, [2000])


def test_only_a_rate_is_a_rate():
    model = model_of("int64[1] sample_rate, int64 sr, float rate, int64 generate, int64[3] fs")
    assert [is_rate(value) for value in model.graph.inputs] == [True, True, False, False, False]


def test_bad_files_are_left_out(read, tmp_path):
    (tmp_path / "d" / "text.mp3").write_text("no sound")
    with pytest.raises(qwright.InputError, match=r"Cannot read the recording .*text\.mp3"):
        read(WAVE)
    (tmp_path / "d" / "none.wav").touch()
    soundfile.write(tmp_path / "d" / "slow.wav", noise(100), 1)
    data = read(WAVE, noise(0), noise(10), np.full(9, np.nan))
    assert [feed["input_values"].shape for feed in data.feeds] == [(1, 1600)]
    assert "Left out 5 empty or unreadable recordings" in data.notes[-1]


def test_a_file_that_was_cut_short_gives_what_it_has(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", noise(9000), 16000, "FLOAT")
    path.write_bytes(path.read_bytes()[:-4000])
    whole = load_extractor(DataOptions(), print).read(path)
    np.testing.assert_array_equal(whole, noise(9000)[:8000])


def test_a_whole_recording_has_a_limit(tmp_path, monkeypatch):
    soundfile.write(path := tmp_path / "a.wav", noise(40 * 8000), 8000)
    extractor = load_extractor(DataOptions(), print)
    whole = extractor.read(path)
    assert (whole.shape, whole.dtype) == ((40 * 16000,), np.float32)
    [start] = read_data(path, model_of(WAVE)).feeds[0]["input_values"]
    np.testing.assert_allclose(start, whole[:480_000], atol=1e-6)
    monkeypatch.setattr(recordings, "MAX_SAMPLES", 500_000)
    with pytest.raises(qwright.InputError, match="past the limit"):
        extractor.read(path)


@pytest.mark.parametrize(
    ("inputs", "config", "message"),
    [
        (WAVE, {"feature_extractor_type": "ASTFeatureExtractor"}, "know the ASTFeatureExtractor"),
        (WAVE, {}, "unnamed extractor"),
        (WAVE, {"sampling_rate": 10**12}, "sampling_rate in .* from 1,000 to 768,000"),
        (WAVE, {"sampling_rate": "16k"}, "sampling_rate in .* is '16k'"),
        (WAVE, {"sampling_rate": 8000, "do_normalize": "no"}, "true or false"),
        (WAVE, WHISPER | {"hop_length": 1}, "past the limit"),
        ("float[n, 128, 3000] x", {"feature_extractor": WHISPER}, "no input takes 80 mel bins"),
        ("float[n, 80, 3000] x", None, "no input takes a mono waveform. Give .* --preprocessor"),
        ("float[2, s] audio", None, "1 recording, short of a batch of 2"),
        ("float[1, 9999999999] audio", None, "past the limit"),
    ],
)
def test_sound_that_cannot_be_used(read, inputs, config, message):
    with pytest.raises(qwright.InputError, match=message):
        read(inputs, noise(2000), config=config)


def test_the_extra_is_named(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "soxr", None)
    with pytest.raises(qwright.InputError, match="audio extra"):
        read(WAVE, noise(2000))


def test_a_flac_from_a_pipe_states_no_length(tmp_path, monkeypatch):
    soundfile.write(path := tmp_path / "a.flac", noise(9000), 16000)
    stored = path.read_bytes()
    path.write_bytes(stored[:22] + bytes(4) + stored[26:])
    np.testing.assert_allclose(recordings.read_waveform(path, 16000), noise(9000), atol=1e-4)
    monkeypatch.setattr(recordings, "MAX_SAMPLES", 5000)
    with pytest.raises(qwright.InputError, match="past the limit"):
        recordings.read_waveform(path, 16000)


def test_an_mp3_has_no_gap_between_blocks(tmp_path, monkeypatch):
    soundfile.write(path := tmp_path / "a.mp3", noise(40_000), 16000)
    monkeypatch.setattr(recordings, "_BLOCK", 5000)
    whole, _ = soundfile.read(path)
    np.testing.assert_allclose(recordings.read_waveform(path, 16000), whole, atol=1e-5)


def test_arrays_beside_their_recordings_are_the_data(read, tmp_path):
    np.save(tmp_path / "d" / "0.npy", np.ones((1, 7), "f"))
    assert read(WAVE, noise(2000)).feeds[0]["input_values"].shape == (1, 7)
