"""How far the kernels are from OpenCV and Pillow on real photos."""

import cv2
import numpy as np
from PIL import Image

import clbridge as cb
from tests.support import frames, reference
from tests.support.memory import buffer_of

PHOTOS = ("astronaut", "chelsea", "coffee", "rocket")
SIZES = ((224, 224), (97, 150), (700, 650))
OPENCV = {
    "nearest": cv2.INTER_NEAREST,
    "linear": cv2.INTER_LINEAR,
    "cubic": cv2.INTER_CUBIC,
    "area": cv2.INTER_AREA,
}
PILLOW = {"nearest": "NEAREST", "linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX"}


def library_resize(picture, size, interpolation, antialias):
    if antialias:
        method = Image.Resampling[PILLOW[interpolation]]
        return np.array(Image.fromarray(picture).resize(size, method))
    return cv2.resize(picture, size, interpolation=OPENCV[interpolation])


def errors(queue, kernels, data, name, interpolation, antialias):
    """In levels: the most from the reference, and the worst 99.9th percentile from the library."""
    from_reference = from_library = 0
    for rgb in (frames.photo(data, photo) for photo in PHOTOS):
        fmt = frames.format_of(name, rgb.shape[1], rgb.shape[0])
        parts = frames.encoded(rgb) if name == "nv12" else list(np.moveaxis(rgb, 2, 0))
        block = frames.tight(name, parts)
        if name == "nv12":
            rgb = cv2.cvtColor(block.reshape(-1, fmt.width), cv2.COLOR_YUV2RGB_NV12)
        for size in SIZES:
            spec = cb.PreprocessSpec(*size, interpolation=interpolation, antialias=antialias)
            tensor = cb.Preprocessor(queue, spec, kernels=kernels)(buffer_of(queue, block), fmt)
            ours = reference.as_levels(tensor.get()[0], spec)
            theirs = library_resize(rgb, size, interpolation, antialias)
            exact = reference.levels(frames.decoded(name, parts, fmt.matrix, fmt.range), spec, fmt)
            from_reference = max(from_reference, np.abs(ours - exact).max())
            from_library = max(from_library, np.percentile(np.abs(ours - theirs), 99.9))
    return from_reference, from_library
