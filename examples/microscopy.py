"""Filter a stack in pyclesperanto, segment it in tiles with a 3-D model, and label its objects.

python -m examples.microscopy unet.onnx stack.tif labels.tif

The stack is [D, H, W], typically uint16. The model takes [N, 1, D, H, W], scaled by its
percentiles, and gives logits whose first class is the background. Between the upload and the last
line, the data stays in OpenCL memory, which the two libraries share through DLPack.
"""

import sys

import pyclesperanto as cle
import tifffile

import clbridge as cb


def main(model: str, stack: str, output: str) -> None:
    smooth = cle.gaussian_blur(cle.push(tifffile.imread(stack)), sigma_x=1, sigma_y=1, sigma_z=1)

    session = cb.Session(cb.queue_for(smooth), model, provider="opencl")
    tiler = cb.Tiler(session, tile=(32, 64, 64), overlap=(4, 8, 8))
    logits = tiler(cb.normalize(smooth)[None, None])
    classes = cb.class_map(logits)[0]

    labels = cle.connected_component_labeling(cle.from_dlpack(classes), connectivity="box")
    print(f"{int(cle.maximum_of_all_pixels(labels))} objects")
    tifffile.imwrite(output, cle.pull(labels))


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
