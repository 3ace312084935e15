"""Real models with cpu_fallback=False, against ONNX Runtime."""

import gc
import random

import numpy as np
import onnx
import pyopencl as cl
import pytest
from PIL import Image

import clbridge as cb
from clbridge.opencl import programs
from tests.support import machine
from tests.support.graphs import assert_agree
from tests.support.memory import F, buffer_of, tensor_of
from tests.support.models import plain_run

pytestmark = pytest.mark.skipif(machine.SIMULATED, reason="whole models take hours in a simulator")


def photo(data, size, scale=1.0, channels=3, dtype="f", name="astronaut"):
    picture = np.array(Image.open(data / "photos" / f"{name}.png").convert("RGB").resize(size))
    return (picture.transpose(2, 0, 1)[None, :channels] * scale).astype(dtype, order="C")


def sound(*shape):
    return np.random.default_rng(0).uniform(-0.5, 0.5, shape).astype("f")


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(1000, 30000, (batch, length))
    mask = np.arange(length) < length - np.arange(batch)[:, None]
    return {"input_ids": ids, "attention_mask": mask.astype("i8"), "token_type_ids": 0 * ids}


MODELS = {
    "deeplab_v3_mnv2": lambda data: [photo(data, (513, 513), 2 / 255) - 1],
    "fastestdet": lambda data: [photo(data, (352, 352), 1 / 255)],
    "silero_vad": lambda data: [sound(1, 576), sound(2, 1, 128), np.array(16000)],
    "squeezenet_fp16": lambda data: [photo(data, (224, 224), dtype="f2", name="chelsea")],
    "super_resolution": lambda data: [photo(data, (224, 224), 1 / 255, channels=1)],
    "ultraface_rfb_320": lambda data: [photo(data, (320, 240), 1 / 128) - 1],
    "waifu2x_upconv7": lambda data: [photo(data, (61, 47), 1 / 255)],
    "whisper_tiny_encoder": lambda data: [sound(1, 80, 3000)],
    "yolox_nano": lambda data: [photo(data, (416, 416))],
    "yunet_n_320_320": lambda data: [photo(data, (320, 320))],
    "yunet_n_dynamic": lambda data: [photo(data, (352, 320))],
}
#: A CPU takes long over the GPU's shape of kernel, so the default run gives that only these.
SMALL = ("silero_vad", "yunet_n_dynamic", "waifu2x_upconv7")


def native(queue, source, **options):
    return cb.Session(queue, source, provider=("opencl", options), cpu_fallback=False)


def check(queue, source, inputs, tolerance=1e-4, **options):
    session = native(queue, source, **options)
    if not isinstance(inputs, dict):
        inputs = dict(zip((info.name for info in session.inputs), inputs, strict=True))
    found = session.run({name: tensor_of(queue, x) for name, x in inputs.items()})
    assert_agree(found, plain_run(source, inputs), tolerance)
    return session


@pytest.mark.any_system
def test_those_are_all_the_models(data):
    assert {path.stem for path in data.glob("models/*.onnx")} == set(MODELS)


def marks_of(name, kernels):
    applies = {
        f"{kernels}_shape": True,
        "long": kernels == "gpu" and name not in SMALL,
        "costly": kernels == "gpu" or name.startswith(("deeplab", "yunet")),
        "any_system": not name.startswith("ultraface"),
    }
    return [getattr(pytest.mark, mark) for mark in applies if applies[mark]]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "kernels"),
    [pytest.param(n, k, marks=marks_of(n, k)) for k in ("cpu", "gpu") for n in MODELS],
)
def test_model(queue, data, poisoned_arena, name, kernels):
    path, tolerance = data / "models" / f"{name}.onnx", 1e-2 if "fp16" in name else 1e-4
    check(queue, path, MODELS[name](data), tolerance, kernels=kernels)


@pytest.mark.sweep
@pytest.mark.any_system
def test_outputs_that_are_all_near_zero(queue, data):
    """ONNX Runtime's Sigmoid is off by up to 1e-7, which shows there. So it gets the formula."""
    path, feed = data / "models" / "yunet_n_dynamic.onnx", {"input": photo(data, (288, 224))}
    model, nodes = onnx.load(path), []
    for node in model.graph.node:
        (x, *_), (y, *_) = node.input or [""], node.output
        steps = [
            ("Neg", [x]),
            ("Exp", [f"{y}_a"]),
            ("Add", [f"{y}_b", "one"]),
            ("Reciprocal", [f"{y}_c"]),
        ]
        spelt = (
            onnx.helper.make_node(op, given, [y + n])
            for (op, given), n in zip(steps, ["_a", "_b", "_c", ""], strict=True)
        )
        nodes += spelt if node.op_type == "Sigmoid" else [node]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(1), "one"))
    graph = onnx.helper.make_graph(
        nodes, "spelt out", model.graph.input, model.graph.output, model.graph.initializer
    )
    model.graph.CopyFrom(graph)
    expected = plain_run(model, feed)
    assert expected["obj_32"].max() < 1e-3
    assert_agree(native(queue, path).run(feed), expected, 1e-4)


@pytest.mark.sweep
@pytest.mark.costly
def test_half_precision_on_request(queue, data):
    path, inputs = data / "models" / "ultraface_rfb_320.onnx", MODELS["ultraface_rfb_320"](data)
    half = check(queue, path, inputs, 1e-2, precision="float16")
    with pytest.raises(AssertionError):
        assert_agree(half.run(inputs[0]), plain_run(path, {"input": inputs[0]}), 1e-5)


@pytest.fixture
def cat(data):
    return (photo(data, (224, 224), 1 / 255, name="chelsea") - 0.45) / 0.225


@pytest.mark.network
@pytest.mark.costly
def test_resnet18(queue, resnet18, cat):
    check(queue, onnx.load_from_string(resnet18[0]), [cat])


@pytest.mark.sweep
@pytest.mark.network
@pytest.mark.costly
def test_resnet18_in_int8(queue, resnet18, cat, tmp_path):
    from onnxruntime import quantization

    model = onnx.load_from_string(resnet18[0])

    class Calibration(quantization.CalibrationDataReader):
        feeds = iter([{model.graph.input[0].name: cat}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(model, path := tmp_path / "int8.onnx", Calibration())
    assert "DequantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    check(queue, path, [cat], 5e-2)


@pytest.mark.sweep
@pytest.mark.network
@pytest.mark.any_system
def test_minilm(queue):
    check(queue, machine.minilm(), tokens(2, 21))


def free_sizes(name):
    """A model, and 200 of its inputs in a shuffled order."""
    if name == "minilm":
        path = machine.minilm()
        feeds = [tokens(batch, length) for batch in (1, 2) for length in range(2, 102)]
    else:
        path, yunet = machine.data_folder() / "models" / f"{name}.onnx", "yunet" in name
        sides = [range(32, 32 * n + 1, 32) if yunet else range(15, 15 + n) for n in (10, 20)]
        feeds = [{"input": 255 * sound(1, 3, h, w) + 128} for h in sides[0] for w in sides[1]]
    random.Random(0).shuffle(feeds)
    return path, feeds


def device_bytes(context):
    """The size of all the context's buffers that something still refers to."""
    gc.collect()
    found = (x for holder in gc.get_objects() for x in gc.get_referents(holder))
    buffers = {x.int_ptr: x for x in found if type(x) is cl.Buffer}
    return sum(x.size for x in buffers.values() if x.context == context)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "name",
    [
        "yunet_n_dynamic",
        pytest.param("waifu2x_upconv7", marks=pytest.mark.long),
        pytest.param("minilm", marks=pytest.mark.long),
    ],
)
@pytest.mark.costly
def test_new_sizes_build_nothing_and_share_memory(queue, name):
    path, feeds = free_sizes(name)
    before, session = device_bytes(queue.context), native(queue, path)
    session.run(max(feeds, key=lambda feed: sum(x.size for x in feed.values())))
    largest, session = device_bytes(queue.context) - before, None

    programs.build.cache_clear()
    before, session = device_bytes(queue.context), native(queue, path)
    for number, feed in enumerate(feeds):
        if number == 20:
            built = programs.build.cache_info().misses
        session.run(feed)
    assert programs.build.cache_info().misses == built
    assert 0 < device_bytes(queue.context) - before <= 1.1 * largest
    if name != "yunet_n_dynamic":  # It finds nothing in noise, and so its outputs are all tiny.
        assert_agree(session.run(feeds[0]), plain_run(path, feeds[0]), 1e-4)


@pytest.mark.any_system
def test_nv12_becomes_detections_and_nothing_else_crosses(queue, data, guard):
    picture = Image.open(data / "photos" / "astronaut.png").convert("RGB").resize((1080, 1080))
    planes = np.full((1080, 1920, 3), 128, "u1")
    planes[:, :1080] = np.array(picture.convert("YCbCr"))
    nv12 = np.concatenate([planes[..., 0].ravel(), planes[::2, ::2, 1:].ravel()])
    frame = buffer_of(queue, nv12, F.READ_ONLY | F.HOST_NO_ACCESS)
    fmt = cb.FrameFormat("nv12", 1920, 1080, matrix="bt601", range="full")
    spec = cb.PreprocessSpec(416, 416, fit="letterbox", channels="bgr", scale=1)
    preprocess, session = (
        cb.Preprocessor(queue, spec),
        native(queue, data / "models/yolox_nano.onnx"),
    )

    def detections(session):
        outputs = session.run(preprocess(frame, fmt), is_blocking=False)
        return cb.detect(outputs, "yolox", geometry=spec.geometry(fmt), score=0.7)

    guard.calls.clear()
    found = detections(session)
    queue.finish()
    assert {t.route for t in session.transfers} == {"device"}
    assert set(guard.calls) <= {"kernel", "fill"}
    theirs = detections(cb.Session(queue, data / "models/yolox_nano.onnx", provider="cpu"))
    assert found.count.get().tolist() == theirs.count.get().tolist() == [1]
    assert found.classes.get()[0, 0] == 0  # A person.
    np.testing.assert_allclose(found.boxes.get()[0, 0], theirs.boxes.get()[0, 0], atol=0.1)
