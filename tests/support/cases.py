"""Seeded frames and specs for property tests."""

import numpy as np
from hypothesis import strategies as st

import clbridge as cb
from tests.support import frames, machine

FILTERS = [
    (name, antialias)
    for name in ("nearest", "linear", "cubic", "area")
    for antialias in (False, True)
]
LONGEST = 90 if machine.SIMULATED else 400


@st.composite
def pitched_frames(draw, name, *, whole=False):
    """(format, bytes with poisoned padding, the RGB picture). ``whole`` leaves out the roi."""
    width = draw(st.integers(1, 20) | st.integers(1, LONGEST))
    height = draw(st.integers(1, 30))
    parts = frames.random_components(name, width, height, seed=width)
    keywords = {"bottom_up": draw(st.booleans()), "orientation": draw(st.integers(1, 8))}
    planes = [
        plane[::-1] if keywords["bottom_up"] else plane for plane in frames.planes(name, parts)
    ]
    gaps = st.integers(0, 5).map(lambda n: n * parts[0].itemsize)
    pitches, offsets = [plane.shape[1] + draw(gaps) for plane in planes], [0] * len(planes)
    position = draw(gaps)
    for index in draw(st.permutations(range(len(planes)))):
        offsets[index] = position
        position += pitches[index] * len(planes[index]) + draw(gaps)
    if name in frames.YUV:
        keywords["matrix"] = draw(st.sampled_from(sorted(frames.LUMA)))
        keywords["range"] = draw(st.sampled_from(["limited", "full"]))
    if not whole and draw(st.booleans()):
        x, y = draw(st.integers(0, width - 1)), draw(st.integers(0, height - 1))
        keywords["roi"] = x, y, draw(st.integers(1, width - x)), draw(st.integers(1, height - y))
    fmt = cb.FrameFormat(name, width, height, pitch=pitches, offsets=offsets, **keywords)
    return (
        fmt,
        frames.pitched(planes, pitches, offsets),
        frames.decoded(name, parts, fmt.matrix, fmt.range),
    )


@st.composite
def specs(draw, filters=FILTERS, **fixed):
    interpolation, antialias = draw(st.sampled_from(filters))
    fit = draw(st.sampled_from(["stretch", "letterbox", "crop"]))
    width = draw(st.integers(1, 50))
    count = 1 if fixed.get("channels") == "gray" else 3
    floating = "int" not in fixed.get("dtype", "")
    values = (
        {"mean": (0.4, 0.5, 0.6)[:count], "std": (0.2, 0.25, 0.3)[:count]}
        if floating
        else {"scale": 1}
    )
    return cb.PreprocessSpec(
        width,
        draw(st.just(min(width, 24)) | st.integers(1, 24)),
        fit=fit,
        interpolation=interpolation,
        antialias=antialias,
        align=draw(st.sampled_from(["center", "center-floor", "top-left"])),
        crop_fraction=1 if fit == "letterbox" else draw(st.sampled_from([1, 0.875, 0.6])),
        pad=(10, 114, 250)[:count],
        **values | fixed,
    )


def tolerance(spec):
    """In levels: float32's own error, plus half a step of the spec's dtype."""
    step = {"float32": 0, "float16": 2**-9 * 255 * np.max(spec.std)}.get(spec.dtype, 1)
    return 0.002 + step / 2
