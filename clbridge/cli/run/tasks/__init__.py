"""What each ``--task`` prints and draws for a pipeline's result."""

from __future__ import annotations

from clbridge.cli.run.tasks.base import Report
from clbridge.cli.run.tasks.classify import Classify
from clbridge.cli.run.tasks.detect import Detect
from clbridge.cli.run.tasks.image import Image
from clbridge.cli.run.tasks.raw import Raw
from clbridge.cli.run.tasks.segment import Segment

REPORTS: dict[str, type[Report]] = {
    "classify": Classify,
    "detect": Detect,
    "segment": Segment,
    "image": Image,
    "raw": Raw,
}
