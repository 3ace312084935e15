"""What the examples share: a photo as a frame in a buffer, and drawing on it."""

import warnings
from pathlib import Path

import numpy as np
import pyopencl as cl
from PIL import Image, ImageDraw, ImageFont, ImageOps

import clbridge as cb

warnings.simplefilter("ignore", cl.CompilerWarning)  # Intel's compiler logs its progress.


def upload(queue: cl.CommandQueue, path: str) -> tuple[Image.Image, cl.Buffer, cb.FrameFormat]:
    """Stands in for a camera or a decoder, whose frames are in buffers already."""
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    frame = cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.array(photo))
    return photo, frame, cb.FrameFormat("rgb", *photo.size)


def read_labels(path: str) -> list[str]:
    """One name a line, or "index,name"."""
    lines = Path(path).read_text("utf-8-sig").strip().splitlines()
    return [line.lstrip("0123456789").lstrip(",").split(",")[0] for line in lines]


def draw(photo: Image.Image, box: np.ndarray, text: str, points: np.ndarray | tuple = ()) -> None:
    print(f"{text} at {box.round().astype(int).tolist()}")
    pen, font, corner = ImageDraw.Draw(photo), ImageFont.load_default(16), (box[0] + 4, box[1] + 2)
    pen.rectangle(box.tolist(), outline="lime", width=2)
    pen.rectangle(pen.textbbox(corner, text, font), fill="black")
    pen.text(corner, text, "lime", font)
    for x, y in points:
        pen.ellipse((x - 2, y - 2, x + 2, y + 2), fill="lime")
