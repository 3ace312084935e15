"""A ``Pipeline`` on a 1080p NV12 buffer, over the same session's time for the model alone."""

import cv2
import pytest
from numpy.testing import assert_array_equal

import clbridge as cb
from clbridge.cli import report
from tests.support import frames
from tests.support.memory import buffer_of

FORMAT = cb.FrameFormat("nv12", 1920, 1080, matrix="bt601", range="limited")
STREAMED = 25
BGR = {"channels": "bgr", "scale": 1}
#: Each model's photo, the fields of its spec, and the arguments of ``detect``.
MODELS = {
    "ultraface_rfb_320": ("astronaut", {"scale": 1, "mean": 127, "std": 128}, "ssd", 0.7),
    "yunet_n_320_320": ("astronaut", BGR, "yunet", 0.6),
    "fastestdet": ("chelsea", {"channels": "bgr"}, "fastestdet", 0.65),
    "yolox_nano": ("chelsea", BGR, "yolox", 0.3),
}


@pytest.mark.parametrize("provider", ["opencl", "cpu"])
@pytest.mark.parametrize("name", MODELS)
def test_pipeline(queue, data, compare, row, name, provider):
    photo, fields, head, score = MODELS[name]
    rgb = cv2.resize(frames.photo(data, photo), (1920, 1080))
    buffer = buffer_of(queue, frames.tight("nv12", frames.encoded(rgb, "bt601")))
    session = cb.Session(queue, data / "models" / f"{name}.onnx", provider=provider)
    spec = cb.PreprocessSpec.from_model(session, **fields)
    pipeline = cb.Pipeline(session, spec, task="detect", head=head, score=score)
    preprocess, geometry = cb.Preprocessor(queue, spec), spec.geometry(FORMAT)
    x, found = preprocess(buffer, FORMAT), pipeline(buffer, FORMAT)
    out = session.run(x)
    own = cb.detect(out, head, score=score, geometry=geometry)

    def by_hand():
        session.run(preprocess(buffer, FORMAT, out=x), out=out, is_blocking=False)
        cb.detect(out, head, score=score, geometry=geometry, out=own).count.get()

    def streamed():
        for result in pipeline.stream([buffer] * STREAMED, FORMAT):
            result.count.get()
        return result

    rivals = {
        "alone": lambda: session.run(x, out=out),
        "three calls": by_hand,
        "pipeline": lambda: pipeline(buffer, FORMAT, out=found).count.get(),
        "without out=": lambda: pipeline(buffer, FORMAT).count.get(),
        "stream": streamed,
    }
    times = compare(rivals, "pipeline", longer=8, spinning=True)
    assert own.count.get()[0]
    for result in (found, pipeline(buffer, FORMAT), streamed()):
        assert_array_equal(result.boxes.get(), own.boxes.get())
    times["stream"] /= STREAMED
    alone = times.pop("alone")
    cells = {"model": name, "provider": provider, "alone": report.duration(alone)}
    ratios = {rival: f"{time / alone:.2f}x" for rival, time in times.items()}
    row("A frame to its count of boxes on the host, over the model alone", cells | ratios)
