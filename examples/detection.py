"""Find faces and their landmarks with YuNet (github.com/ShiqiYu/libfacedetection.train).

python -m examples.detection yunet_n_320_320.onnx photo.jpg faces.png
"""

import sys

import clbridge as cb
from examples import photos


def main(model: str, image: str, output: str) -> None:
    queue = cb.default_queue()
    photo, frame, fmt = photos.upload(queue, image)

    session = cb.Session(queue, model)
    spec = cb.PreprocessSpec(320, 320, fit="letterbox", channels="bgr", scale=1, pad=0)
    outputs = session.run(cb.Preprocessor(queue, spec)(frame, fmt))
    found = cb.detect(outputs, "yunet", score=0.6, geometry=spec.geometry(fmt))

    (faces,) = found.get()  # Only for drawing: a kernel of yours can take found.boxes as it is.
    for i, box in enumerate(faces["xyxy"]):
        photos.draw(photo, box, f"face {faces['confidence'][i]:.2f}", faces["data"]["keypoints"][i])
    photo.save(output)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) == 4 else sys.exit(__doc__)
