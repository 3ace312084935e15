"""What each task makes of a model's outputs."""

from __future__ import annotations

from typing import Any

from clbridge.errors import choice
from clbridge.pipeline.tasks.base import Model as Model
from clbridge.pipeline.tasks.base import Observer, Raw, Task
from clbridge.pipeline.tasks.classify import Classify
from clbridge.pipeline.tasks.detect import Detect
from clbridge.pipeline.tasks.image import Image
from clbridge.pipeline.tasks.segment import Segment

TASKS: dict[str, type[Task]] = {task.name: task for task in (Classify, Detect, Segment, Image, Raw)}


def create(model: Model, name: str, options: dict[str, Any], observer: Observer) -> Task:
    kind = TASKS[choice("task", name, TASKS)]
    known = *kind.options, "tensor", "kernels"
    for option in options.keys() - known:
        raise TypeError(
            f"task={kind.name!r} has no option {option!r}. Its options are {', '.join(known)}."
        )
    return kind(model, observer, **options)
