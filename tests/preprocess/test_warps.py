import dataclasses

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from tests.preprocess.test_sources import image_of
from tests.support import accuracy, cases, frames, machine, reference, warps
from tests.support.memory import F, buffer_of, tensor_of

pytestmark = [pytest.mark.sweep(sample=1), pytest.mark.any_system]

SIZE, PAD = (20, 12), (10, 114, 250)
SPEC = cb.PreprocessSpec(*SIZE, scale=1, pad=PAD)
PICTURE, FORMAT = np.dstack(frames.random_components("rgb", 60, 40)), cb.FrameFormat("rgb", 60, 40)
#: Inside the frame, across its corner, all round it, and in perspective.
MATRICES = np.float32(
    [
        warps.turned((30, 20), SIZE, 25, 0.8),
        warps.turned((58, 38), SIZE, -100, 2.3),
        warps.turned((30, 20), SIZE, 170, 0.2),
        warps.turned((5, 9), SIZE, 10, 0.7, (0.01, -0.015)),
    ]
)
# On noise, a position that is off by float32's 1e-4 of a pixel moves a value by this many levels.
CLOSE = 0.03


def run(queue, kernels, matrices, spec=SPEC, fmt=FORMAT, block=PICTURE, **keywords):
    """The results as levels."""
    matrices = matrices if isinstance(matrices, cb.Tensor) else tensor_of(queue, matrices)
    preprocess = cb.Preprocessor(queue, spec, kernels=kernels)
    batch = preprocess.warps(buffer_of(queue, block), fmt, matrices, **keywords).get()
    assert batch.dtype == spec.dtype
    return np.array([reference.as_levels(item, spec) for item in batch])


def check(ours, matrices, rgb=PICTURE, spec=SPEC, fmt=FORMAT):
    for item, matrix in zip(ours, matrices, strict=True):
        expected = warps.levels(rgb, spec, matrix, fmt.roi, clamp=not frames.is_float(fmt.name))
        decided = ~warps.undecided(spec, matrix)
        assert_allclose(item[decided], expected[decided], atol=CLOSE + cases.tolerance(spec))


def is_padding(levels):
    return (levels == PAD).all(axis=-1)


@pytest.mark.kernels
def test_all_at_once(queue, kernels, guard):
    ours = run(queue, kernels, MATRICES)
    assert guard.calls["kernel"] == {"cpu": 1, "gpu": 2}[kernels]  # A GPU first inverts them.
    check(ours, MATRICES)
    assert [is_padding(item).any() for item in ours] == [False, True, True, True]
    assert_array_equal(run(queue, kernels, MATRICES[:3, :2].copy()), ours[:3])
    assert run(queue, kernels, MATRICES[:0]).size == 0


@pytest.mark.kernels
def test_a_shift_by_whole_pixels_copies_them(queue, kernels):
    (ours,) = run(queue, kernels, np.int32([[[1, 0, -45], [0, 1, 3]]]))
    assert_array_equal(ours[3:, :15], PICTURE[:9, 45:])
    assert is_padding(ours[:3]).all()
    assert is_padding(ours[:, 15:]).all()


FLOATS = {"mean": 0.5, "std": 0.25}
VARIED = [
    ("nv12", {"interpolation": "linear", "channels": "bgr", **FLOATS}),
    ("bgra", {"interpolation": "cubic", "layout": "nhwc", "dtype": "uint8", "scale": 1}),
    ("yuy2", {"interpolation": "nearest", "dtype": "float16", **FLOATS}),
    ("gray16", {"interpolation": "linear", "dtype": "int8", "scale": 1, "zero_point": -128}),
    ("rgbf32", {"interpolation": "linear", "channels": "gray", "pad": 77}),
]
EVERY_FORMAT = [
    pytest.param(name, {"interpolation": interpolation}, marks=pytest.mark.long)
    for name in frames.ALL_NAMES
    for interpolation in ("nearest", "linear", "cubic")
]


each_format = pytest.mark.parametrize(
    ("name", "fields"),
    [*(pytest.param(*case, marks=pytest.mark.kernels) for case in VARIED), *EVERY_FORMAT],
    ids=lambda value: value if isinstance(value, str) else value["interpolation"],
)


@pytest.mark.sweep(sample=2)
@each_format
@pytest.mark.parametrize("bottom_up", [False, True], ids=["top-down", "bottom-up"])
def test_sliding_out_of_the_frame(queue, kernels, name, fields, bottom_up):
    """On a CPU, a strip that is well inside the frame takes another path than one at an edge."""
    parts = frames.random_components(name, 41, 19)
    fmt = frames.format_of(name, 41, 19, bottom_up=bottom_up)
    rows = [plane[:: -1 if bottom_up else 1] for plane in frames.planes(name, parts)]
    block, rgb = np.concatenate(rows, None), frames.decoded(name, parts, fmt.matrix, fmt.range)
    spec = cb.PreprocessSpec(16, 3, **{"pad": PAD} | fields)
    corners = [(x, y) for x in range(14, 28) for y in (14, 15)]
    corners += [(x, 5) for x in range(-2, 3)] + [(5, y) for y in range(-2, 18)]
    matrices = np.float32([[[1, 0, -x - 0.3], [0, 1, -y - 0.6]] for x, y in corners])
    check(run(queue, kernels, matrices, spec, fmt, block), matrices, rgb, spec, fmt)


@pytest.mark.sweep(sample=2)
@each_format
@given(st.data())
def test_against_the_reference(queue, kernels, name, fields, data):
    """With any pitch, roi and orientation. The matrices are in the frame as it is stored."""
    fmt, block, rgb = data.draw(cases.pitched_frames(name))
    size = data.draw(st.integers(1, 35)), data.draw(st.integers(1, 6) | st.just(33))
    spec = cb.PreprocessSpec(*size, **{"pad": PAD} | fields)
    random = np.random.default_rng(data.draw(st.integers(0, 999)))
    left, top, width, height = fmt.roi or (0, 0, fmt.width, fmt.height)
    centres = (left, top) + random.random((2, 2)) * (width, height)
    # The horizon stays outside the frame.
    tilts = (0, 0), random.uniform(-0.3, 0.3, 2) / (fmt.width + 4, fmt.height + 4)
    matrices = np.float32(
        [
            warps.turned(centre, size, random.uniform(0, 360), 2 ** random.uniform(-2, 2), tilt)
            for centre, tilt in zip(centres, tilts, strict=True)
        ]
    )
    check(run(queue, kernels, matrices, spec, fmt, block), matrices, rgb, spec, fmt)


def test_samples_above_white_are_clamped_before_they_are_filtered(queue, kernels):
    fields = dict(VARIED)["gray16"]
    spec, fmt = cb.PreprocessSpec(*SIZE, **fields), cb.FrameFormat("gray16", 60, 40, white=40000)
    (grey,) = frames.random_components("gray16", 60, 40)
    rgb = np.dstack([np.minimum(grey / 40000, 1) * 255] * 3)
    check(run(queue, kernels, MATRICES, spec, fmt, grey), MATRICES, rgb, spec, fmt)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize(
    ("name", "interpolation"),
    [
        ("rgb", "linear"),
        ("nv12", "linear"),
        *([] if machine.BRIEF else [("rgb", "nearest"), ("rgb", "cubic")]),
    ],
)
@pytest.mark.large
def test_real_photos(queue, kernels, data, name, interpolation):
    for photo in accuracy.PHOTOS:
        from_reference, from_opencv = warps.errors(queue, kernels, data, photo, name, interpolation)
        assert from_reference <= CLOSE
        assert from_opencv <= 1.5


def test_a_sample_between_two_pixels_takes_the_later_as_in_warp_affine(queue, kernels):
    spec = dataclasses.replace(SPEC, interpolation="nearest")
    matrices = np.float32([[[2, 0, 1], [0, 2, -9]], [[0, -2, 71], [2, 0, -100]]])
    theirs = [warps.opencv(PICTURE, spec, matrix) for matrix in matrices]
    assert_array_equal(run(queue, kernels, matrices, spec), theirs)


@pytest.mark.kernels
def test_matrices_that_show_nothing_give_padding(queue, kernels):
    matrices = np.repeat(MATRICES[:1], 11, axis=0)
    matrices[0] = 0
    matrices[1, 0, 1], matrices[2, 2, 2], matrices[3, 1, 2] = np.nan, np.nan, np.inf
    matrices[4, :2] = [0.1, 0.2, 0], [0.3, 0.6, 0]  # Singular, but for its rounding.
    matrices[5, 2] = matrices[5, 0] + matrices[5, 1]
    matrices[6, :2, 2] = 1e30
    matrices[7, :2, :2] *= 1e-30
    ours = run(queue, kernels, matrices, count=tensor_of(queue, np.int32([9])))
    assert [bool(is_padding(item).all()) for item in ours] == [True] * 8 + [False, True, True]
    check(ours[8:9], matrices[8:9])
    for count, shown in ((-1, 0), (0, 0), (99, 3)):
        ours = run(queue, kernels, matrices[8:], count=buffer_of(queue, np.int32([count])))
        assert sum(not is_padding(item).all() for item in ours) == shown


# A camera looks along a road, with the horizon at row 10. From above, the tensor's last rows are
# behind the camera, and OpenCV shows the sky there.
FROM_ABOVE = np.array([[1, 0, 9.5], [0, -1, 8.5], [0, 0, 1]]) @ [
    [1, 0, -30],
    [0, 0, 12],
    [0, 1, -10],
]
# The frame lies on the ground. The horizon is at the tensor's row 7.5, so its centre is in the sky.
ON_THE_GROUND = np.array([[1, 0, 9.5], [0, 1, 7.5], [0, 0, 1]]) @ [
    [8, 0, -240],
    [0, 0, 40],
    [0, -1, 45],
]


@pytest.mark.kernels
def test_what_is_behind_the_horizon_is_padding(queue, kernels):
    matrices = np.float32([FROM_ABOVE, ON_THE_GROUND])
    from_above, on_the_ground = ours = run(queue, kernels, matrices)
    check(ours, matrices)
    assert is_padding(from_above[9:]).all()
    assert not is_padding(from_above[:8, 9]).any()
    assert not is_padding(warps.opencv(PICTURE, SPEC, matrices[0])[10:, 9]).any()
    assert is_padding(on_the_ground[:8]).all()
    assert not is_padding(on_the_ground[9:, 9]).any()


def test_a_roi_on_one_side_of_the_horizon_is_the_front(queue, kernels):
    """Even where the tensor's centre is behind the camera."""
    matrices = np.float32([[[1, 0, 0], [0, 1, -4], [0, 0, 1]] @ FROM_ABOVE])
    road = dataclasses.replace(FORMAT, roi=(0, 11, 60, 29))
    ours = run(queue, kernels, -matrices, fmt=road)
    check(ours, matrices, fmt=road)
    assert not is_padding(ours[0, :4, 9]).any()


@pytest.mark.parametrize("factor", [-1, 3.7, -1e-25, 1e30])
def test_any_multiple_of_a_matrix_is_the_same_warp(queue, kernels, factor):
    matrices = np.float64([*MATRICES, FROM_ABOVE, ON_THE_GROUND])
    check(run(queue, kernels, np.float32(matrices * factor)), matrices)


def test_a_mirror_is_not_behind_the_horizon(queue, kernels):
    matrices = np.float32([[-1, 0, 19], [0, 1, 0], [0, 0, 1]]) @ MATRICES
    ours = run(queue, kernels, matrices)
    assert_allclose(ours[:, :, ::-1], run(queue, kernels, MATRICES), atol=CLOSE)


@pytest.mark.parametrize("size", [(32768, 24), (24, 32768)], ids=["wide", "tall"])
def test_the_far_end_of_the_largest_frame_loses_nothing(queue, kernels, size):
    picture, fmt = np.dstack(frames.random_components("rgb", *size)), cb.FrameFormat("rgb", *size)
    centre = np.subtract(size, 12.3)
    tilts = (0, 0), (0.002, 0.003), (-0.01, 0.02)
    matrices = np.float32([warps.turned(centre, SIZE, 33, 1.7, tilt) for tilt in tilts])
    ours = run(queue, kernels, matrices, fmt=fmt, block=picture)
    assert not is_padding(ours).any()
    check(ours, matrices, picture)


@pytest.mark.kernels
def test_matrices_are_read_where_they_lie(queue, kernels):
    halves = np.float16(MATRICES)
    stored = tensor_of(queue, halves.transpose(2, 1, 0)[None].copy())
    check(run(queue, kernels, stored.transpose((0, 3, 2, 1))), halves)
    check(run(queue, kernels, tensor_of(queue, MATRICES)[2::-1, :2]), MATRICES[2::-1])


def test_a_nan_outside_the_roi_or_beside_the_padding_stays_out(queue, kernels):
    picture = np.full((40, 60, 3), np.nan, "f")
    picture[5:35, 10:50] = 0.5
    spec = cb.PreprocessSpec(*SIZE, channels="gray", pad=77)
    fmt = cb.FrameFormat("rgbf32", 60, 40, roi=(10, 5, 40, 30))
    check(run(queue, kernels, MATRICES, spec, fmt, picture), MATRICES, picture * 255, spec, fmt)


def test_planes_in_images(queue, kernels):
    parts, fmt = frames.random_components("nv12", 60, 40), frames.format_of("nv12", 60, 40)
    images = [
        image_of(queue, rows, cl.channel_order.R, cl.channel_type.UNORM_INT8)
        for rows in frames.planes("nv12", parts)
    ]
    preprocess = cb.Preprocessor(queue, SPEC, kernels=kernels)
    batch = preprocess.warps(images, fmt, tensor_of(queue, MATRICES)).get()
    rgb = frames.decoded("nv12", parts, fmt.matrix, fmt.range)
    check(batch.transpose(0, 2, 3, 1), MATRICES, rgb)


@pytest.mark.long
def test_rows_that_span_more_than_2_gb(queue, kernels):
    fmt = dataclasses.replace(FORMAT, pitch=2**31 // 38)
    if queue.device.max_mem_alloc_size < fmt.nbytes:
        pytest.skip("the device has no buffers that large")
    source = cl.Buffer(queue.context, F.READ_WRITE, fmt.nbytes)
    for y, row in enumerate(PICTURE):
        cl.enqueue_copy(queue, source, row, dst_offset=y * fmt.pitch)
    preprocess = cb.Preprocessor(queue, SPEC, kernels=kernels)
    batch = preprocess.warps(source, fmt, tensor_of(queue, MATRICES)).get()
    check(batch.transpose(0, 2, 3, 1), MATRICES)


def test_it_waits_and_writes_into_out(either_queue, kernels):
    queue = either_queue
    preprocess, source = (
        cb.Preprocessor(queue, SPEC, kernels=kernels),
        buffer_of(queue, PICTURE * 0),
    )
    out, matrices = tensor_of(queue, np.zeros((6, 3, 12, 20), "f")), tensor_of(queue, MATRICES)
    picture, gate = buffer_of(queue, PICTURE), cl.UserEvent(queue.context)
    copied = cl.enqueue_copy(queue, source, picture, wait_for=[gate])
    try:
        result = preprocess.warps(source, FORMAT, matrices, out=out[1:5], wait_for=[copied])
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)
    check(result.get().transpose(0, 2, 3, 1), MATRICES)
    assert [bool(item.any()) for item in out.get()] == [False, True, True, True, True, False]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"fit": "letterbox"}, "leave fit='letterbox' out"),
        ({"fit": "letterbox", "pad_multiple": 4}, "leave pad_multiple out"),
        ({"width": None, "height": None, "shortest_edge": 64}, "leave shortest_edge out"),
        ({"crop_fraction": 0.875}, "leave crop_fraction out"),
        ({"antialias": True}, "not support antialias=True, .* Use"),
        ({"interpolation": "area"}, "not support interpolation='area', .* Use"),
    ],
)
def test_a_spec_that_cannot_be_honoured(queue, fields, message):
    with pytest.raises(ValueError, match=message):
        run(queue, "auto", MATRICES, cb.PreprocessSpec(**{"width": 20, "height": 12} | fields))


def test_wrong_matrices(queue):
    with pytest.raises(TypeError, match=r"got float64.*astype"):
        run(queue, "auto", np.float64(MATRICES))
    with pytest.raises(ValueError, match=r"matrix\[None\]"):
        run(queue, "auto", MATRICES[0])
    with pytest.raises(ValueError, match=r"\[N, 2, 3\] or \[N, 3, 3\], got \[4, 3, 2\]"):
        run(queue, "auto", MATRICES[..., :2].copy())
    with pytest.raises(ValueError, match=r"2 frames.*matrices\[i\]"):
        run(queue, "auto", MATRICES.reshape(2, 2, 3, 3))
    with pytest.raises(ValueError, match="one int32"):
        run(queue, "auto", MATRICES, count=tensor_of(queue, np.int32([1, 2])))
    with pytest.raises(TypeError, match="matrices"):
        cb.Preprocessor(queue, SPEC).warps(buffer_of(queue, PICTURE), FORMAT, MATRICES)
