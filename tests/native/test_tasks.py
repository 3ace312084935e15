"""Generated code gives what Python gives, for frames that it was not compiled for."""

import dataclasses

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.frames.format import planes_of
from tests.support import costs, frames, machine, small_models
from tests.support.c_host import Host, Refused, frame_of, tool
from tests.support.memory import buffer_of, contents, noise
from tests.support.models import model, plain_run

pytestmark = [
    pytest.mark.native,
    pytest.mark.filterwarnings("ignore::clbridge.errors.GuessWarning", "ignore:The queue is on"),
]
ROUNDS = 3 if machine.SIMULATED else 6 if machine.BRIEF else 16


def session_of(queue, network):
    return cb.Session(
        queue, model(network) if isinstance(network, str) else network, provider="cpu"
    )


def random_layout(random, name, width, height, **fields):
    """A format with its own pitch, offsets, direction and colours."""
    tight = frames.format_of(name, width, height, **fields)
    if tight.matrix:
        matrix, levels = (
            random.choice(["bt601", "bt709", "bt2020"]),
            random.choice(["limited", "full"]),
        )
        tight = dataclasses.replace(tight, matrix=str(matrix), range=str(levels))
    size, pitches, offsets, end = np.dtype(frames.dtype_of(name)).itemsize, [], [], 0
    for plane in planes_of(tight):
        pitches.append(plane.row_bytes + size * int(random.integers(0, 9)))
        offsets.append(end + size * int(random.integers(0, 5)))
        end = offsets[-1] + pitches[-1] * plane.rows
    return dataclasses.replace(
        tight, pitch=pitches, offsets=offsets, bottom_up=random.random() < 0.3
    )


def random_frames(queue, name, *, upright=None, longest=70, **fields):
    random = np.random.default_rng(len(name))
    for seed in range(ROUNDS):
        orientation = int(random.integers(1, 9))
        size = random.integers(1, longest, 2).tolist()
        size = upright[:: -1 if orientation > 4 else 1] if upright else size
        left, top, right, bottom = (random.integers(0, 4, 4) * (seed % 2)).tolist()
        whole, roi = (left + size[0] + right, top + size[1] + bottom), (left, top, *size)
        fmt = random_layout(random, name, *whole, roi=roi, orientation=orientation, **fields)
        if frames.is_float(name):
            dtype = np.dtype(frames.dtype_of(name))
            content = random.random(fmt.nbytes // dtype.itemsize).astype(dtype)
        else:
            content = noise(seed, fmt.nbytes)
        yield buffer_of(queue, content), fmt


def compile_pipeline(pipeline, tmp_path, fmt, **keywords):
    tool("cc")
    pipeline.compile(tmp_path / "net", fmt, **keywords)
    return tmp_path / "net"


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    ("name", "fields", "frame"),
    [
        ("nv12", {"fit": "letterbox"}, {}),
        ("i420", {"fit": "crop", "interpolation": "cubic", "antialias": True}, {}),
        ("yuy2", {"interpolation": "area", "layout": "nhwc"}, {"chroma_location": "left"}),
        ("p010", {"fit": "letterbox", "align": "top-left", "channels": "bgr", "mean": 0.4}, {}),
        ("bgr", {"fit": "crop", "crop_fraction": 0.8, "interpolation": "nearest"}, {}),
        ("gray16", {"channels": "gray", "antialias": True}, {"white": 60000}),
        ("rgbaf32", {"fit": "letterbox", "pad_multiple": 4}, {}),
    ],
)
def test_preprocessing(queue, tmp_path, name, fields, frame):
    spec, free = cb.PreprocessSpec(20, 12, **fields), "pad_multiple" in fields
    shape = {"nchw": "1, C, H, W", "nhwc": "1, H, W, C"}[spec.layout]
    pipeline = cb.Pipeline(session_of(queue, small_models.copier(shape)), spec)
    fmt = frames.format_of(name, 50, 11, **frame)
    host = Host(queue, compile_pipeline(pipeline, tmp_path, fmt))
    for buffer, fmt in random_frames(queue, name, upright=(50, 11) if free else None, **frame):
        assert_allclose(host(buffer, fmt)["y"], pipeline(buffer, fmt)["y"].get(), atol=0.1 / 255)
    if free:
        with pytest.raises(Refused, match=r"is 8x8\. With pad_multiple.* 50x11.*--frame-size"):
            host(buffer, frames.format_of(name, 8, 8))


def assert_same_boxes(got, expected, *, scores=1e-4):
    count = int(expected.count.get()[0])
    assert got["count"].tolist() == [count]
    assert_array_equal(got["classes"][0, :count], expected.classes.get()[0, :count])
    assert_allclose(got["scores"][0, :count], expected.scores.get()[0, :count], atol=scores)
    assert_allclose(got["boxes"][0, :count], expected.boxes.get()[0, :count], atol=0.1)
    return count


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("fit", "normalized"), [("crop", False), pytest.param("stretch", True, marks=pytest.mark.sweep)]
)
def test_boxes_come_back_to_the_frame(queue, tmp_path, fit, normalized):
    text = small_models.DETECTOR
    if normalized:
        text = text.replace("Identity(cells)", "Div(cells, side)").replace(
            "<int64", "<float side = {16}, int64"
        )
    session, spec = session_of(queue, text), cb.PreprocessSpec(16, 16, fit=fit)
    options = {"task": "detect", "head": "boxes", "limit": 9, "normalized": normalized}
    first = cb.Pipeline(session, spec, **options)
    host = Host(queue, compile_pipeline(first, tmp_path, frames.format_of("nv12", 8, 8)))
    second, counts = cb.Pipeline(session, spec, score=0.55, iou=0.1, **options), []
    for buffer, fmt in random_frames(queue, "nv12", upright=(45, 31)):
        for pipeline, score, iou in ((first, 0.25, 0.45), (second, 0.55, 0.1)):
            host.set("score", score)
            host.set("iou", iou)
            counts.append(assert_same_boxes(host(buffer, fmt), pipeline(buffer, fmt)))
    assert counts[::2] != counts[1::2]


def test_a_softmax_is_settled_by_a_frame(queue, tmp_path):
    session, spec = session_of(queue, small_models.CLASSIFIER), cb.PreprocessSpec(8, 8)
    pipeline, fmt = cb.Pipeline(session, spec, task="classify", k=3), cb.FrameFormat("rgb", 30, 20)
    with pytest.raises(ValueError, match="softmax=True or softmax=False, or first run"):
        pipeline.compile(tmp_path / "net", fmt)
    scores, indices = pipeline(buffer := buffer_of(queue, noise(0, fmt.nbytes)), fmt)
    got = Host(queue, compile_pipeline(pipeline, tmp_path, fmt))(buffer, fmt)
    assert_allclose(got["scores"], scores.get(), rtol=1e-4)
    assert_array_equal(got["indices"], indices.get())


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("kind", ["logits", "matte", "classes"])
def test_classes_have_the_size_of_the_model(queue, compiled, kind):
    shape, flags = ("1, 1, 6, 10", "--threshold 0.5") if kind == "matte" else ("1, 3, 6, 10", "")
    text = small_models.copier(shape)
    if kind == "classes":
        text = f"(float[{shape}] x) => (int64[1, 1, 6, 10] y) {{ y = ArgMax<axis = 1>(x) }}"
    host = Host(queue, compiled(text, "--task segment --format rgb", flags))
    picture, fmt = noise(1, (6, 10, 3)), cb.FrameFormat("rgb", 10, 6)
    expected = picture.argmax(2)
    if kind == "matte":
        host.set("threshold", 0.3)
        expected = picture @ [0.299, 0.587, 0.114] > 0.3 * 255
    assert_array_equal(host(buffer_of(queue, picture), fmt)["classes"], expected[None])


@pytest.mark.parametrize(
    ("name", "channels", "batch", "options", "frame"),
    [
        pytest.param("nv12", 3, 1, {"tile": True}, {}, marks=pytest.mark.kernels),
        *(
            pytest.param(*case, marks=pytest.mark.sweep)
            for case in [
                ("bgra", 3, 3, {"blend": "feather", "overlap": 3}, {}),
                ("i420", 1, 1, {"tile": True}, {"chroma_location": "left"}),
                ("uyvy", 3, 1, {"tile": True, "output_range": "auto"}, {}),
                ("rgba64le", 3, 1, {}, {}),
                ("p010", 3, 1, {}, {"chroma_location": "topleft"}),
            ]
        ),
    ],
)
def test_images(queue, tmp_path, name, channels, batch, options, frame):
    spec = cb.PreprocessSpec(16, 12, channels="rgb" if channels == 3 else "gray")
    session = session_of(queue, small_models.enlarger(channels, batch))
    pipeline = cb.Pipeline(session, spec, task="image", border=1, **options)
    host = Host(
        queue, compile_pipeline(pipeline, tmp_path, frames.format_of(name, 21, 13, **frame))
    )
    random, upright = np.random.default_rng(0), None if options else (21, 13)
    dtype = np.dtype(frames.dtype_of(name))
    for buffer, fmt in random_frames(queue, name, upright=upright, longest=36, **frame):
        expected, packed = pipeline(buffer, fmt).get().ravel(), pipeline.result_format
        assert host.result_size(fmt) == (packed.width, packed.height)
        wanted = random_layout(random, name, packed.width, packed.height, **frame)
        wanted = dataclasses.replace(wanted, matrix=fmt.matrix, range=fmt.range)
        out = buffer_of(queue, before := noise(9, wanted.nbytes))
        host.bind_frame("image", frame_of(wanted, out))
        host(buffer, fmt)
        after, rows = contents(queue, out), []
        for plane in planes_of(wanted):
            at = plane.offset + np.add.outer(
                np.arange(plane.rows) * plane.pitch, range(plane.row_bytes)
            )
            rows.append(after[at[:: -1 if wanted.bottom_up else 1]].ravel())
            before[at] = after[at]
        assert_array_equal(after, before)  # The padding is as it was.
        level = 64 if name == "p010" else 1
        assert_allclose(np.concatenate(rows).view(dtype).astype(int), expected, atol=level)


def test_frames_in_images(queue, compiled):
    def image(rows):
        layout = cl.ImageFormat(cl.channel_order.R, cl.channel_type.UNORM_INT8)
        flags = cl.mem_flags.COPY_HOST_PTR
        return cl.create_image(queue.context, flags, layout, rows.shape[::-1], hostbuf=rows)

    machine.need("device", queue.device.image_support, "the device has no images")
    flags = "--task image --tile --size 16 --border 0 --format yuv420p --matrix bt709 --range full"
    host = Host(queue, compiled(small_models.copier(), flags))
    planes = [96 + noise(n, shape) // 4 for n, shape in enumerate([(10, 22), (5, 11), (5, 11)])]
    planes[1:] = (120 + plane % 16 for plane in planes[1:])
    fmt = cb.FrameFormat("i420", 22, 10, matrix="bt709", range="full")
    results = [image(np.zeros_like(plane)) for plane in planes]
    host.bind_frame("image", frame_of(fmt, results))
    host([image(plane) for plane in planes], fmt)
    for result, plane in zip(results, planes, strict=True):
        cl.enqueue_copy(
            queue, got := np.empty_like(plane), result, origin=(0, 0), region=plane.shape[::-1]
        )
        assert_array_equal(got, plane)
    with pytest.raises(Refused, match=r"plane 0 of 'frame' is too small: it is 11x5, but 22x10"):
        host([image(planes[1]) for _ in planes], fmt)


def test_stages_around_a_model_that_needs_the_host(queue, compiled):
    text = small_models.DETECTOR.replace("boxes = Identity(cells)", "n = Det(x) " + _ADD_NOTHING)
    flags = "--task detect --head boxes --no-normalized --format rgb --fit letterbox --pad 0"
    compiled(text, flags, refused="Det node")
    target = compiled(text, flags, "--stages")
    pre = Host(queue, target, "net_pre")
    post = Host(queue, target, "net_post", lib=pre.lib)
    spec = cb.PreprocessSpec(16, 16, fit="letterbox", pad=0)
    pipeline = cb.Pipeline(session_of(queue, text), spec, "detect", head="boxes", normalized=False)
    for buffer, fmt in random_frames(queue, "rgb", upright=(50, 41)):
        outputs = plain_run(model(text), {"x": pre(buffer, fmt)["model/x"]})
        got = post(None, fmt, {f"model/{name}": y for name, y in outputs.items()})
        assert assert_same_boxes(got, pipeline(buffer, fmt))


_ADD_NOTHING = "m = ReduceMax<keepdims = 0>(n)  zero = Sub(m, m)  boxes = Add(cells, zero)"


@pytest.mark.sweep
@pytest.mark.costly
@pytest.mark.large
@pytest.mark.parametrize(
    ("file", "head", "fields"),
    [
        ("yolox_nano", "yolox", {"fit": "letterbox", "align": "top-left"}),
        ("yunet_n_320_320", "yunet", {"fit": "letterbox"}),
    ],
)
def test_real_detectors(queue, data, tmp_path, file, head, fields):
    session = session_of(queue, data / "models" / f"{file}.onnx")
    spec = cb.PreprocessSpec.from_model(session, channels="bgr", scale=1, **fields)
    pipeline = cb.Pipeline(session, spec, task="detect", head=head, score=0.5)
    host = Host(queue, compile_pipeline(pipeline, tmp_path, frames.format_of("nv12", 64, 64)))
    weights = (tmp_path / "net.weights").stat().st_size
    assert weights <= 1.1 * (data / "models" / f"{file}.onnx").stat().st_size
    for picture in (photo := frames.photo(data, "astronaut"), photo[:400, 50:350]):
        buffer = buffer_of(queue, frames.tight("nv12", frames.encoded(picture, name="nv12")))
        fmt = cb.FrameFormat("nv12", *picture.shape[1::-1], matrix="bt601", range="limited")
        got, expected = host(buffer, fmt), pipeline(buffer, fmt)
        count = assert_same_boxes(got, expected, scores=1e-3)
        assert count
        if head == "yunet":
            assert_allclose(
                got["keypoints"][0, :count], expected.keypoints.get()[0, :count], atol=0.1
            )


@pytest.mark.sweep
@pytest.mark.costly
@pytest.mark.large
def test_silero_keeps_its_state(queue, data, compiled):
    path = data / "models" / "silero_vad.onnx"
    shapes = "--shape input=1x576 --shape state=2x1x128 --state state=stateN"
    compiled(path, shapes, refused="--constant sr=VALUE")
    host = Host(queue, compiled(path, shapes, "--constant sr=16000"))
    sounds = np.sin(np.arange(4 * 576, dtype="f") ** 1.3 / 40).reshape(4, 1, 576)
    for _ in range(2):
        state = np.zeros((2, 1, 128), "f")
        for sound in sounds:
            expected = plain_run(path, {"input": sound, "state": state, "sr": np.array(16000)})
            assert_allclose(host(inputs={"input": sound})["output"], expected["output"], atol=1e-4)
            state = expected["stateN"]
        host.call("reset")


@pytest.mark.costly
def test_a_long_sequence_repeats_one_step(queue, compiled):
    source, feed = costs.lstm(40)
    target = compiled(source, "--dim N=40")
    assert target.with_suffix(".c").read_text().count("CLB_REPEAT") >= 1
    ((name, expected),) = plain_run(source, feed).items()
    assert_allclose(Host(queue, target)(inputs=feed)[name], expected, atol=1e-5)
