"""``--task image``: the output is a picture, such as an enlargement or a depth map."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

import clbridge as cb
from clbridge.cli import images
from clbridge.cli.run.reading import InputFrame
from clbridge.cli.run.tasks.base import Report, Result


class Image(Report):
    flags: ClassVar = {
        name: name for name in ("output_range", "tile", "border", "overlap", "blend")
    }

    def task_options(self) -> dict[str, Any]:
        given = super().task_options()
        if self._options.tile and isinstance(self._options.border, tuple):
            del given["border"]  # It is for a stack, whose tiler reads the flag itself.
        return given

    def __call__(self, result: cb.Tensor, frame: InputFrame) -> Result:
        picture = result.get()[0]
        if (photo := frame.photo) is not None and photo.shape == (*picture.shape[:2], 4):
            hidden = (picture[..., 3] == 0) & (photo[..., 3] == 0)
            picture[hidden] = photo[hidden]  # What is invisible stays as it was.
        if not self._options.tile:
            self._mention_losses(frame, picture)
        size = list(picture.shape[1::-1])
        if (
            picture.dtype.kind == "f"
            and photo is not None
            and images.is_grey(picture)
            and images.is_grey(photo)
        ):
            picture = picture[..., 0]
        return Result({"size": size}, "{}x{}".format(*size), lambda: picture)

    def _mention_losses(self, frame: InputFrame, result: NDArray[Any]) -> None:
        if frame.size is None or frame.number:
            return
        losses = []
        if np.less(frame.geometry.content[2:], frame.size).any():
            losses.append("was shrunk to the model's size")
        luma = frame.spec().channels == "gray" and not np.ptp(result[..., :3], axis=2).any()
        if luma and np.ptp(frame.picture(), axis=2).max() > 8:
            losses.append("lost its colour")
        if losses:
            self._note(
                f"the picture {' and '.join(losses)}. If the model enlarges or cleans pictures, "
                "pass --tile to avoid that."
            )
