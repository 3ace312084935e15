"""Enlarge the middle of a photo three times: the model makes the luma, and a resize the chroma.

python -m examples.super_resolution super_resolution.onnx photo.jpg large.png

The model is the ONNX model zoo's sub-pixel CNN, which takes 224x224 luma and gives 672x672.
"""

import dataclasses
import sys

from PIL import Image

import clbridge as cb
from examples import photos


def main(model: str, image: str, output: str) -> None:
    queue = cb.default_queue()
    _, frame, fmt = photos.upload(queue, image)
    side = min(fmt.width, fmt.height, 224)
    fmt = dataclasses.replace(
        fmt, roi=((fmt.width - side) // 2, (fmt.height - side) // 2, side, side)
    )

    colour = cb.PreprocessSpec(224, 224, interpolation="cubic")
    luma = dataclasses.replace(colour, channels="gray")
    (sharp,) = cb.Session(queue, model).run(cb.Preprocessor(queue, luma)(frame, fmt)).values()

    # The whole NV12 frame from the colour picture, and then its first plane again from the model.
    large = cb.FrameFormat("nv12", 672, 672, matrix="bt601", range="full")
    nv12 = cb.to_frame(cb.Preprocessor(queue, colour)(frame, fmt), large, colour)
    cb.to_frame(sharp, cb.FrameFormat("gray", 672, 672), out=nv12)

    # An encoder would take nv12.data from here. A PNG needs RGB.
    pixels = cb.PreprocessSpec(672, 672, scale=1, layout="nhwc", dtype="uint8")
    Image.fromarray(cb.Preprocessor(queue, pixels)(nv12, large).get()[0]).save(output)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
