import pickle

import pytest

import clbridge as cb
from clbridge.frames.pixel_formats import ALIASES
from tests.support import machine

YUV = {"matrix": "bt709", "range": "limited"}


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("NV12", "nv12"),
        ("yuv420p", "i420"),
        ("yuyv422", "yuy2"),
        ("UYVY422", "uyvy"),
        ("p010le", "p010"),
        ("p016le", "p016"),
        ("yuv422p10", "yuv422p10le"),
    ],
)
def test_names(given, name):
    assert cb.FrameFormat(given, 4, 4, **YUV) == cb.FrameFormat(name, 4, 4, **YUV)
    assert cb.FrameFormat("BGR24", 4, 4).name == "bgr"


def test_sizes():
    sizes = {
        name: cb.FrameFormat(name, 3, 3, **YUV).nbytes for name in ("nv12", "i420", "yuy2", "p010")
    }
    assert sizes == {"nv12": 17, "i420": 17, "yuy2": 24, "p010": 34}


def test_a_pitch_of_chroma_is_whole_samples():
    fmt = cb.FrameFormat("yuv420p10le", 4, 4, pitch=10, **YUV)
    assert fmt.nbytes == 4 * 10 + 2 * 6 + 6 + 4


def test_it_is_frozen_printable_and_picklable():
    fmt = cb.FrameFormat("nv12", 8, 4, pitch=[16, 8], roi=[0, 0, 2, 2], **YUV)
    assert {pickle.loads(pickle.dumps(fmt)), eval(repr(fmt), vars(cb))} == {fmt}
    with pytest.raises(AttributeError):
        fmt.width = 9


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        (("rgb565", 4, 4), {}, ValueError, "'nv12'.*got 'rgb565'"),
        (("rgb", 0, 4), {}, ValueError, "width must be at least 1"),
        (("rgb", 4, -1), {}, ValueError, "height must be at least 1"),
        (("rgb", 32769, 4), {}, ValueError, "at most 32768"),
        (("rgb", 4.0, 4), {}, TypeError, "integer"),
        (("rgb", 4, 4), {"pitch": 11}, ValueError, "pitch.*11.*12 bytes"),
        (("rgb", 4, 4), {"pitch": -12}, ValueError, "bottom_up"),
        (("nv12", 4, 4), {"pitch": (4, 3), **YUV}, ValueError, "plane 1"),
        (("nv12", 4, 4), {"offsets": (0,), **YUV}, ValueError, "2 planes"),
        (("nv12", 4, 4), {}, ValueError, "needs matrix"),
        (("nv12", 4, 4), {"matrix": "bt709"}, ValueError, "and range"),
        (("nv12", 4, 4), {"matrix": "709", "range": "full"}, ValueError, "'bt709'"),
        (("yuvj444p", 4, 4), YUV, ValueError, "full range"),
        (("yuv444p10le", 4, 4), {"white": 1023, **YUV}, ValueError, "RGB or grey"),
        (("rgb", 4, 4), YUV, ValueError, "for YUV"),
        (("gray16", 4, 4), {"pitch": 9}, ValueError, "multiples of 2"),
        (("gray16", 4, 4), {"white": 0}, ValueError, "positive"),
        (("rgb", 4, 4), {"roi": (2, 2, 3, 1)}, ValueError, "outside"),
        (("rgb", 4, 4), {"roi": (0, 0, 0, 1)}, ValueError, "positive size"),
        (("rgb", 4, 4), {"orientation": 90}, ValueError, "EXIF"),
    ],
)
def test_refusals(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        cb.FrameFormat(*arguments, **keywords)


def test_the_manual_lists_every_name():
    page = (machine.ROOT / "docs/frames.md").read_text("utf-8")
    assert [n for n in ALIASES if f"`{n}`" not in page and f"`{n}le`" not in page] == []
