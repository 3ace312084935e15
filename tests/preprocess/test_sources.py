"""The ways in which a frame can arrive: planes, views, images and batches."""

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.opencl import programs
from clbridge.opencl.queues import info_of
from clbridge.plans.cache import MAX_PLANS
from tests.support import cases, frames, reference
from tests.support.memory import F, buffer_of, tensor_of

pytestmark = pytest.mark.sweep(sample=1)

SPEC = cb.PreprocessSpec(18, 11, fit="letterbox")
ORDER, TYPE = cl.channel_order, cl.channel_type


def levels(tensor):
    return reference.as_levels(tensor.get()[0], SPEC)


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["nv12", "i420", "rgbp"])
def test_planes_in_separate_buffers(queue, kernels, name):
    parts, preprocess = (
        frames.random_components(name, 37, 21),
        cb.Preprocessor(queue, SPEC, kernels=kernels),
    )
    fmt = frames.format_of(name, 37, 21)
    whole = preprocess(buffer_of(queue, frames.tight(name, parts)), fmt).get()
    planes = frames.planes(name, parts)
    assert_array_equal(preprocess([buffer_of(queue, p) for p in planes], fmt).get(), whole)
    windows = [tensor_of(queue, np.pad(p, 3, constant_values=255))[3:-3, 3:-3] for p in planes]
    assert_array_equal(preprocess(windows, fmt).get(), whole)


def test_a_missing_plane(queue):
    preprocess, fmt = cb.Preprocessor(queue, SPEC), frames.format_of("nv12", 4, 4)
    with pytest.raises(TypeError, match="part of source is None"):
        preprocess((buffer_of(queue, np.zeros(24, "u1")), None), fmt)
    with pytest.raises(ValueError, match="source is empty"):
        preprocess((), fmt)


def test_one_pitch_stands_for_all_planes(queue):
    parts, preprocess = frames.random_components("i420", 38, 20), cb.Preprocessor(queue, SPEC)
    block = frames.pitched(frames.planes("i420", parts), (64, 32, 32), (0, 1280, 1600))
    assert_array_equal(
        preprocess(
            buffer_of(queue, block),
            frames.format_of("YUV420P", 38, 20, pitch=64, matrix="bt601", range="limited"),
        ).get(),
        preprocess(
            buffer_of(queue, frames.tight("i420", parts)), frames.format_of("i420", 38, 20)
        ).get(),
    )


def test_a_view_of_a_larger_picture(queue):
    picture, preprocess = (
        np.dstack(frames.random_components("rgb", 40, 30)),
        cb.Preprocessor(queue, SPEC),
    )
    fmt = cb.FrameFormat("rgb", 25, 20)
    for view in (np.s_[5:25, 10:35], np.s_[24:4:-1, :25]):
        expected = reference.levels(picture[view].astype("f8"), SPEC, fmt)
        assert_allclose(
            levels(preprocess(tensor_of(queue, picture)[view], fmt)), expected, atol=0.002
        )


def image_of(queue, rows, order, kind):
    layout = cl.ImageFormat(order, kind)
    if not queue.device.image_support or layout not in cl.get_supported_image_formats(
        queue.context, F.READ_ONLY, cl.mem_object_type.IMAGE2D
    ):
        pytest.skip(f"the device has no {layout}")
    shape = rows.shape[1] // layout.itemsize, len(rows)
    return cl.create_image(
        queue.context, F.READ_ONLY | F.COPY_HOST_PTR, layout, shape, hostbuf=rows.copy()
    )


@pytest.mark.sweep(sample=8)
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "orders", "kind"),
    [
        ("rgba", [ORDER.RGBA], TYPE.UNORM_INT8),
        ("bgra", [ORDER.BGRA], TYPE.UNORM_INT8),
        ("bgra", [ORDER.RGBA], TYPE.UNSIGNED_INT8),
        ("gray16", [ORDER.R], TYPE.UNORM_INT16),
        ("rgbaf32", [ORDER.RGBA], TYPE.FLOAT),
        ("rgbaf16", [ORDER.RGBA], TYPE.HALF_FLOAT),
        ("rgba64le", [ORDER.RGBA], TYPE.UNORM_INT16),
        ("grayf32", [ORDER.R], TYPE.FLOAT),
        ("yuv422p10le", [ORDER.R] * 3, TYPE.UNORM_INT16),
        ("yuy2", [ORDER.RGBA], TYPE.UNORM_INT8),
        ("nv12", [ORDER.R, ORDER.RG], TYPE.UNORM_INT8),
        ("nv12", [ORDER.R], TYPE.UNORM_INT8),
        ("p010", [ORDER.R, ORDER.R], TYPE.UNSIGNED_INT16),
    ],
)
def test_images(either_queue, kernels, name, orders, kind):
    queue, parts = either_queue, frames.random_components(name, 38, 20)
    preprocess = cb.Preprocessor(queue, SPEC, kernels=kernels)
    for bottom_up in (False, True):
        planes = [plane[::-1] if bottom_up else plane for plane in frames.planes(name, parts)]
        planes = planes if len(orders) == len(planes) else [np.vstack(planes)]
        images = [
            image_of(queue, rows, order, kind) for rows, order in zip(planes, orders, strict=True)
        ]
        fmt = frames.format_of(name, 38, 20, bottom_up=bottom_up)
        expected = reference.levels(frames.decoded(name, parts, fmt.matrix, fmt.range), SPEC, fmt)
        assert_allclose(
            levels(preprocess(images if images[1:] else images[0], fmt)), expected, atol=0.002
        )


@pytest.mark.parametrize(("interpolation", "antialias"), cases.FILTERS)
def test_each_filter_reads_each_plane_from_its_own_image(queue, interpolation, antialias):
    """The filters' loops unroll differently, and only the GPU shape reads images."""
    parts, fmt = frames.random_components("i420", 38, 20), frames.format_of("i420", 38, 20)
    images = [
        image_of(queue, rows, ORDER.R, TYPE.UNORM_INT8) for rows in frames.planes("i420", parts)
    ]
    spec = cb.PreprocessSpec(18, 11, interpolation=interpolation, antialias=antialias)
    expected = reference.levels(frames.decoded("i420", parts, fmt.matrix, fmt.range), spec, fmt)
    result = cb.Preprocessor(queue, spec, kernels="gpu")(images, fmt)
    assert_allclose(levels(result), expected, atol=0.002)


def test_an_image_of_halves_may_be_named_as_floats(queue, kernels):
    parts, fmt = frames.random_components("rgbaf16", 38, 20), cb.FrameFormat("rgbaf32", 38, 20)
    image = image_of(queue, frames.planes("rgbaf16", parts)[0], ORDER.RGBA, TYPE.HALF_FLOAT)
    expected = reference.levels(frames.decoded("rgbaf16", parts), SPEC, fmt)
    result = cb.Preprocessor(queue, SPEC, kernels=kernels)(image, fmt)
    assert_allclose(levels(result), expected, atol=0.002)


def test_images_that_do_not_hold_the_format(queue):
    image = image_of(queue, np.zeros((4, 32), np.uint8), ORDER.BGRA, TYPE.UNORM_INT8)
    for fmt, message in [
        (cb.FrameFormat("rgba", 8, 4), "layout in memory"),
        (cb.FrameFormat("bgr", 8, 4), "layout in memory"),
        (cb.FrameFormat("bgra", 9, 4), "8x4 image.*9x4"),
        (cb.FrameFormat("bgra", 8, 4, pitch=32), "no pitch"),
    ]:
        with pytest.raises(ValueError, match=message):
            cb.Preprocessor(queue, SPEC)(image, fmt)


@pytest.mark.kernels
def test_a_batch_of_different_frames(either_queue, kernels):
    preprocess = cb.Preprocessor(either_queue, SPEC, kernels=kernels)
    formats = [frames.format_of(*f) for f in (("rgb", 30, 9), ("nv12", 7, 33), ("rgb", 5, 5))]
    sources = [
        buffer_of(
            either_queue, frames.tight(f.name, frames.random_components(f.name, f.width, f.height))
        )
        for f in formats
    ]
    singles = [preprocess(source, fmt).get() for source, fmt in zip(sources, formats, strict=True)]
    assert_array_equal(preprocess(sources, formats).get(), np.concatenate(singles))
    assert preprocess([], []).shape == (0, 3, 11, 18)


def test_a_batch_shares_one_format(queue):
    preprocess, fmt = cb.Preprocessor(queue, SPEC), frames.format_of("nv12", 8, 6)
    planes = [frames.planes("nv12", frames.random_components("nv12", 8, 6, n)) for n in range(3)]
    sources = [[buffer_of(queue, plane) for plane in frame] for frame in planes]
    singles = np.concatenate([preprocess(source, fmt).get() for source in sources])
    assert_array_equal(preprocess(sources, [fmt]).get(), singles)
    assert_array_equal(preprocess(sources[:1], [fmt]).get(), singles[:1])
    assert preprocess([], [fmt]).shape == (0, 3, 11, 18)


def test_a_bad_batch_launches_nothing(queue, guard):
    preprocess, fmt = cb.Preprocessor(queue, SPEC), frames.format_of("nv12", 8, 8)
    good, short = buffer_of(queue, np.zeros(96, "u1")), buffer_of(queue, np.zeros(95, "u1"))
    with pytest.raises(ValueError, match=r"source\[1\].*96.*95"):
        preprocess([good, short], [fmt, fmt])
    with pytest.raises(ValueError, match="one frame per format"):
        preprocess([good], [fmt, fmt])
    for count in (2, 3):
        with pytest.raises(ValueError, match="list of formats"):
            preprocess([good] * count, fmt)
    assert guard.calls["kernel"] == 0


def test_many_sizes_share_few_programs_and_the_caches_are_bounded(queue):
    preprocess, source = (
        cb.Preprocessor(queue, cb.PreprocessSpec(64, 64)),
        buffer_of(queue, np.zeros(3 * 900**2, "u1")),
    )
    before = programs.build.cache_info().misses
    for width, height in np.random.default_rng(0).integers(20, 900, (MAX_PLANS + 20, 2)):
        preprocess(source, cb.FrameFormat("rgb", width, height))
    assert programs.build.cache_info().misses - before <= 8
    assert programs.build.cache_info().maxsize == programs.MAX_PROGRAMS
    assert len(info_of(queue).plans) == MAX_PLANS


def test_rows_beyond_4_gib(queue, kernels):
    pitch, rows = 2**31 + 64, np.uint8([[1, 2, 3, 4], [5, 6, 7, 8], [9, 10, 11, 12]])
    if queue.device.max_mem_alloc_size < 2 * pitch + 4:
        pytest.skip("the device's buffers are too small")
    buffer = cl.Buffer(queue.context, F.READ_WRITE, 2 * pitch + 4)  # Only three pages are touched.
    for index, row in enumerate(rows):
        cl.enqueue_copy(queue, buffer, row, dst_offset=index * pitch)
    spec = cb.PreprocessSpec(4, 3, channels="gray", dtype="uint8", scale=1)
    result = cb.Preprocessor(queue, spec, kernels=kernels)(
        buffer, cb.FrameFormat("gray", 4, 3, pitch=pitch)
    )
    assert_array_equal(result.get()[0, 0], rows)


def test_a_tensor_that_the_device_cannot_hold(queue):
    if queue.device.max_mem_alloc_size >= 3 * 12 * 2**30:
        pytest.skip("the device can hold it")
    source, fmt = buffer_of(queue, np.zeros(3, "u1")), cb.FrameFormat("rgb", 1, 1)
    with pytest.raises(cb.BridgeError, match="smaller size"):
        cb.Preprocessor(queue, cb.PreprocessSpec(32768, 32768))([source] * 3, [fmt] * 3)


@pytest.mark.parametrize(
    ("shapes", "fmt", "message"),
    [
        ([(48, 64)], frames.format_of("gray", 48, 64), "width before the height"),
        ([(72, 64)], frames.format_of("nv12", 48, 64), "width before the height"),
        ([(72, 128)], frames.format_of("nv12", 64, 48), "pitch"),
        ([(48, 128), (24, 128)], frames.format_of("nv12", 64, 48), "pitch"),
        ([(48, 64, 3)], frames.format_of("rgbp", 64, 48), "rgbp"),
        ([(3, 48, 64)], frames.format_of("rgb", 64, 48), "rgbp"),
        ([(9216,)] * 2, frames.format_of("nv12", 64, 48, pitch=128), "list of formats"),
        ([(9216,)], frames.format_of("nv12", 64, 48, pitch=128, offsets=(0, 3072)), "overlaps"),
    ],
)
def test_memory_that_contradicts_its_format(queue, shapes, fmt, message):
    with pytest.raises(ValueError, match=message):
        cb.Preprocessor(queue, SPEC)([tensor_of(queue, np.zeros(s, "u1")) for s in shapes], fmt)


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(
    ("shape", "name", "size"),
    [
        ((1, 4, 6, 3), "rgb", (6, 4)),
        ((24, 3), "rgb", (6, 4)),
        ((1, 6, 3), "rgb", (6, 1)),
        ((4, 1, 3), "rgb", (1, 4)),
        ((3, 4, 6), "rgbp", (6, 4)),
        ((3, 4, 1), "rgbp", (1, 4)),
        ((6, 6), "nv12", (6, 4)),
        ((4, 6, 2), "yuy2", (6, 4)),
        ((1, 6, 2), "yuy2", (6, 1)),
    ],
)
def test_shapes_that_agree_with_their_format(queue, shape, name, size):
    preprocess, fmt = cb.Preprocessor(queue, SPEC), frames.format_of(name, *size)
    tensor = tensor_of(queue, np.arange(np.prod(shape), dtype="u1").reshape(shape))
    assert_array_equal(preprocess(tensor, fmt).get(), preprocess(tensor.base_data, fmt).get())
