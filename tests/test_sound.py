"""examples/sound.py, on speech from espeak-ng."""

import re
import shutil
import subprocess
import wave

import numpy as np
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from examples import sound
from tests.support import machine
from tests.support.memory import F, buffer_of
from tests.support.models import plain_run
from tests.support.native import held, native, no_onnx_runtime

RATE = 16_000
#: Where each sentence starts, in seconds. The second runs on into a second clip.
SENTENCES = {1: "The quick brown fox jumps over the lazy dog", 29: "Nothing leaves the device"}


def write_wav(path, data, channels=1, width=2, rate=RATE):
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(data)


def spoken(text, path):
    """The sentence at 16 kHz, without the silence around it."""
    subprocess.run(["espeak-ng", "-w", path, text], check=True, capture_output=True)
    with wave.open(str(path)) as file:
        levels = np.frombuffer(file.readframes(file.getnframes()), "i2")
        length = levels.size * RATE // file.getframerate()
    resampled = np.fft.irfft(np.fft.rfft(levels), length) * length / levels.size
    first, last = np.flatnonzero(abs(resampled) > 300)[[0, -1]]
    return resampled[first:last]


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """The levels, over faint noise, and when there is speech in them."""
    machine.need("espeak-ng", shutil.which("espeak-ng"), "espeak-ng is not installed")
    levels, times = np.random.default_rng(0).normal(0, 10, 32 * RATE + 123), []
    for start, text in SENTENCES.items():
        voice = spoken(text, tmp_path_factory.mktemp("voice") / "voice.wav")
        levels[start * RATE :][: voice.size] += voice * 0.8
        times.append((start, start + voice.size / RATE))
    return levels.round().astype("i2"), times


@pytest.fixture
def models(data):
    return [str(data / "models" / f"{n}.onnx") for n in ("silero_vad", "whisper_tiny_encoder")]


def chunks_of(levels):
    """As Silero's own wrapper makes them."""
    samples = np.pad(levels / np.float32(32768), (0, -levels.size % 512)).reshape(-1, 1, 512)
    context = np.zeros((1, 64), "f")
    for chunk in samples:
        yield np.concatenate([context, chunk], 1)
        context = chunk[:, -64:]


def plain_vad(path, levels):
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    state, speech = np.zeros((2, 1, 128), "f"), []
    for chunk in chunks_of(levels):
        p, state = session.run(None, {"input": chunk, "state": state, "sr": np.array(RATE)})
        speech.append(p.item())
    return speech


def whispers_features(levels):
    extractor = machine.module("transformers").WhisperFeatureExtractor()
    clips = [levels[k : k + 30 * RATE] / 32768 for k in range(0, levels.size, 30 * RATE)]
    return extractor(clips, sampling_rate=RATE, return_tensors="np")["input_features"]


def example(*arguments, cwd):
    return machine.python(machine.ROOT / "examples" / "sound.py", *arguments, cwd=cwd)


@pytest.mark.sweep
@pytest.mark.costly
def test_the_example(choice_of_device, models, recording, tmp_path, monkeypatch):
    levels, times = recording
    features = whispers_features(levels)
    write_wav(tmp_path / "speech.wav", levels)
    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    done = example(*models, "speech.wav", "results.npz", cwd=tmp_path)
    assert done.returncode == 0, done.stderr

    printed = re.findall(r"speech from (\S+) s to (\S+) s", done.stdout)
    assert_allclose(np.array(printed, float), times, atol=0.25)
    with np.load(tmp_path / "results.npz") as results:
        assert_allclose(results["speech"], plain_vad(models[0], levels), atol=1e-4)
        assert_allclose(results["features"], features, atol=2e-4, strict=True)
        for clip, encoded in zip(results["features"], results["encoded"], strict=True):
            ((expected,),) = plain_run(models[1], {"input_features": clip[None]}).values()
            # On speech, each of the two is up to 6e-5 of the largest value from a float64 run.
            assert_allclose(encoded, expected, atol=2e-4 * abs(expected).max())


@pytest.mark.sweep
@pytest.mark.parametrize("signal", ["silence", "square wave", "noise"])
def test_the_spectrogram_of_extremes(queue, kernels, signal):
    """The last two fill the clip, so the mirrored edges count."""
    levels = {
        "silence": np.zeros(30 * RATE),
        "square wave": np.where(np.arange(30 * RATE) % 37 < 18, 32767, -32768),
        "noise": np.random.default_rng(0).integers(-32768, 32768, 30 * RATE),
    }[signal]
    expected = whispers_features(levels)
    session = native(queue, sound.log_mel_model(), provider=("opencl", {"kernels": kernels}))
    found = session.run(np.float32(levels / 32768).reshape(1, -1, 1))["features"].get()
    assert_allclose(found, expected, atol=2e-4, strict=True)


def test_nothing_crosses_to_the_host(queue, models, guard, monkeypatch):
    levels = np.random.default_rng(0).integers(-999, 999, 3000, "i2")
    listener, pcm = sound.Listener(queue, *models), buffer_of(queue, levels, F.HOST_NO_ACCESS)
    guard.calls.clear()
    with held(queue):
        speech, _ = listener.speech(pcm), listener.encode(pcm)
        with no_onnx_runtime(monkeypatch):  # It may have folded constants, the first time.
            again = listener.speech(pcm)
    assert guard.calls["map"] == guard.calls["copy"] == 0
    for session in (listener.to_float, listener.vad, listener.log_mel, listener.encoder):
        assert (session.provider, session.cpu_nodes) == ("opencl", ())
        assert all(transfer.zero_copy for transfer in session.transfers)
    assert_allclose(speech.get().ravel(), plain_vad(models[0], levels), atol=1e-4)
    assert_array_equal(again.get(), speech.get())


def test_silero_resumes_in_mid_sentence_on_another_provider(queue, models, recording):
    levels = recording[0][: 2 * RATE]
    sessions = [cb.Session(queue, models[0], provider=name) for name in ("opencl", "cpu")]
    saved, speech, chunks = {"state": np.zeros((2, 1, 128), "f")}, [], list(chunks_of(levels))
    for turn, start in enumerate(range(0, len(chunks), 12)):
        session = sessions[turn % 2]
        state = session.state({"state": "stateN"}, saved)
        for chunk in chunks[start : start + 12]:
            inputs = {"input": chunk, "sr": RATE}
            speech.append(session.run(inputs, state=state, is_blocking=False)["output"])
        saved = state.get()
    assert_allclose([p.get().item() for p in speech], plain_vad(models[0], levels), atol=1e-4)


FLOAT_WAV = b"RIFF$\0\0\0WAVEfmt \x10\0\0\0\3\0\1\0\x80>\0\0\0\xfa\0\0\4\0 \0data\0\0\0\0"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"rate": 44100}, "at 44100 Hz, .* ffmpeg -i .* -ar 16000"),
        ({"channels": 2}, r"2 channel\(s\) .* -ac 1"),
        ({"width": 3}, "of 24 bits .* pcm_s16le"),
        ({"data": b""}, "has no samples"),
        (FLOAT_WAV, "not a WAV file of plain PCM.* pcm_s16le"),
        (b"ID3\4 and then an MP3", "not a WAV file .* ffmpeg"),
        (b"", "it ends early.* ffmpeg"),
        (None, "did not open: No such file"),
    ],
    ids=["rate", "stereo", "24 bits", "no samples", "float", "mp3", "empty", "missing"],
)
def test_a_wav_that_it_cannot_take(tmp_path, content, message):
    path = tmp_path / "bad.wav"
    if isinstance(content, dict):
        write_wav(path, **{"data": bytes(1200)} | content)
    elif content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        sound.main("unread.onnx", "unread.onnx", str(path), str(tmp_path / "results.npz"))


def test_a_wav_that_is_cut_short(tmp_path):
    path, levels = tmp_path / "cut.wav", np.arange(100, dtype="i2")
    write_wav(path, levels)
    path.write_bytes(path.read_bytes()[:-21])
    assert_array_equal(sound.read_wav(str(path)), levels[:89])
