"""Detect objects, crop them on the device, and classify each. No box visits the host on the way.

python -m examples.crop_and_classify fastestdet.onnx squeezenet.onnx labels.txt photo.jpg out.png

The classifier is SqueezeNet (github.com/microsoft/Windows-Machine-Learning).
"""

import sys

import numpy as np
from pyopencl.array import Array

import clbridge as cb
from examples import custom_head, photos


def main(detector: str, classifier: str, labels: str, image: str, output: str) -> None:
    queue, names = cb.default_queue(), photos.read_labels(labels)
    photo, frame, fmt = photos.upload(queue, image)
    found = custom_head.find(queue, detector, frame, fmt)

    session = cb.Session(queue, classifier)
    spec = cb.PreprocessSpec.from_model(session, channels="bgr", scale=1)
    crops = cb.Preprocessor(queue, spec).crops(frame, fmt, found.boxes, count=found.count)

    count = found.count.get()[0]
    (info,) = session.outputs
    probabilities = Array(queue, (count, *info.shape[1:]), np.dtype(info.dtype))
    for i in range(count):  # This model takes a batch of one.
        session.run(crops[i : i + 1], out=probabilities[i : i + 1])
    scores, classes = (tensor.get()[:, 0] for tensor in cb.topk(probabilities[:, :, 0, 0], 1))

    for box, score, label in zip(found.get()[0]["xyxy"], scores, classes, strict=True):
        photos.draw(photo, box, f"{names[label]} {score:.2f}")
    photo.save(output)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 6 else sys.exit(__doc__)
