"""The GPU variant loads and stores widely where it can. Any other address must be right too."""

import numpy as np
import pytest

import clbridge as cb
from tests.postprocess.test_to_frame import assert_same_samples, expected_planes, noise
from tests.support import alignment, frames, reference
from tests.support.memory import buffer_of, contents

pytestmark = [pytest.mark.kernels, pytest.mark.any_system]

#: A format for each way in which components share their bytes. The tensors take turns.
TENSORS = {
    "nv12": ("float16", "nchw", "rgb"),
    "nv21": ("float32", "nhwc", "bgr"),
    "i420": ("float32", "nchw", "bgr"),
    "yuy2": ("float16", "nhwc", "rgb"),
    "uyvy": ("float32", "nchw", "rgb"),
    "p010": ("float32", "nhwc", "rgb"),
    "yuv422p10le": ("float16", "nchw", "rgb"),
    "gray": ("float32", "nchw", "rgb"),
    "gbrp": ("float16", "nchw", "bgr"),
    "rgb": ("float32", "nchw", "rgb"),
    "bgra": ("float16", "nhwc", "rgb"),
    "rgb48le": ("float32", "nhwc", "rgb"),
    "rgba64le": ("float16", "nchw", "rgb"),
    "rgbaf16": ("float32", "nchw", "rgb"),
    "rgbf32": ("float16", "nhwc", "bgr"),
    "rgbaf32": ("float32", "nchw", "rgb"),
}


def write(queue, picture, fmt, interpolation="linear", offset=0, gap=0):
    """The bytes of a poisoned frame, once the RGB picture is written to it."""
    _, layout, channels = TENSORS[fmt.name]
    spec = cb.PreprocessSpec(8, 8, layout=layout, channels=channels, interpolation=interpolation)
    values = picture[None, ..., :: 1 if channels == "rgb" else -1]
    if layout == "nhwc":
        x = alignment.view_of(queue, values, offset, gap, row_axis=1)
    else:
        x = alignment.view_of(queue, np.moveaxis(values, 3, 1), offset, gap, row_axis=2)
    buffer = buffer_of(queue, np.full(fmt.nbytes, alignment.POISON, np.uint8))
    cb.to_frame(x, fmt, spec, out=buffer, kernels="gpu")
    return contents(queue, buffer)


def picture_for(name, width, height):
    return noise(height, width, 3).astype(TENSORS[name][0])


def check(queue, name, tensor, frame, interpolation="linear", **keywords):
    """Every placement of the frame, and then the aligned frame from tensors that are not."""
    picture, tight = picture_for(name, *tensor), frames.format_of(name, *frame, **keywords)
    planes = expected_planes(tight, picture.astype("f"), (interpolation, False))
    placements = alignment.placements(name)
    uses = [(placement, 0, 0) for placement in placements]
    uses += [(placements[0], *view) for view in ((1, 0), (2, 0), (0, 1), (0, 2))]
    for placement, offset, gap in uses:
        fmt, expected = alignment.laid_out(name, *frame, planes, placement, **keywords)
        ours = write(queue, picture, fmt, interpolation, offset, gap)
        assert_same_samples(name, ours, expected)
        blank = [np.zeros_like(plane) for plane in planes]
        padding = alignment.laid_out(name, *frame, blank, placement)[1] != 0
        assert (ours[padding] == alignment.POISON).all()


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_that_is_not_scaled(queue, name):
    """Rows of whole runs, of runs and a rest, and of runs but for one pixel."""
    check(queue, name, (32, 2), (32, 2), bottom_up=True)
    for size in ((38, 3), (31, 2)):
        check(queue, name, size, size)


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize("name", TENSORS)
def test_a_tensor_that_is_scaled(queue, name):
    check(queue, name, (11, 2), (19, 3))


@pytest.mark.sweep(sample=1)
@pytest.mark.parametrize("name", ["nv12", "yuy2", "bgra", "rgbaf32"])
@pytest.mark.parametrize(("interpolation", "orientation"), [("cubic", 1), ("nearest", 6)])
def test_other_filters_and_orientations(queue, name, interpolation, orientation):
    check(queue, name, (9, 5), (19, 3), interpolation, orientation=orientation)


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("name", ["nv12", "i420", "uyvy", "rgb", "bgra"])
@pytest.mark.parametrize("scaled", [False, True])
def test_a_region_that_starts_and_ends_within_runs(queue, name, scaled):
    size, aligned = (56, 6), alignment.placements(name)[0]
    for roi in ((3, 1, 50, 4), (16, 0, 33, 5), (8, 2, 40, 2), (17, 0, 2, 6)):
        left, top, width, height = roi
        picture = picture_for(name, *((7, 3) if scaled else (width, height)))
        region = reference.resize(picture.astype("f8").clip(0, 1), width, height, "linear", False)
        # A block that the region only partly covers gets the chroma of that part.
        margins = (top, size[1] - top - height), (left, size[0] - left - width)
        whole = np.pad(region, (*margins, (0, 0)), "edge")
        planes = expected_planes(frames.format_of(name, *size), whole)
        masks = written_bytes(name, np.pad(np.ones((height, width), np.uint8), margins))
        planes = [np.where(m, p, alignment.POISON) for m, p in zip(masks, planes, strict=True)]
        fmt, expected = alignment.laid_out(name, *size, planes, aligned, roi=roi)
        # With this offset, the tensor's runs are aligned where the frame's are.
        ours = write(queue, picture, fmt, offset=left * (3 if "nhwc" in TENSORS[name] else 1))
        assert_same_samples(name, ours, expected)


def written_bytes(name, pixels):
    """For each plane of a format of bytes, which bytes belong to any of these pixels."""
    if name not in frames.YUV:
        return [pixels.repeat(len(frames.RGB_ORDERS[name]), axis=1)]
    down, across = frames.block_of(name)
    chroma = pixels.reshape(len(pixels) // down, down, -1, across).max(axis=(1, 3))
    return frames.planes(name, [pixels, chroma, chroma])
