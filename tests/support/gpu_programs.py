"""The programs that clbridge would build on a graphics card, collected without building them."""

import contextlib
import dataclasses
import functools
import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np
import pyopencl as cl

import clbridge as cb
from clbridge.cli import resnet
from clbridge.compiler.expressions import Instruction
from clbridge.compiler.layers import Product, Stencil, Window
from clbridge.compiler.methods import gpu, methods_for
from clbridge.compiler.methods.matrix_units import UnitTile
from clbridge.compiler.methods.window import WindowMethod
from clbridge.compiler.target import Target
from clbridge.compiler.views import Buffer, dense
from clbridge.frames.pixel_formats import PIXEL_FORMATS
from clbridge.opencl import binding, queues
from clbridge.opencl.operations import OnQueue
from clbridge.opencl.replay import BoundPlan
from clbridge.postprocess import levels
from tests.compiler.test_models import MODELS, tokens
from tests.compiler.test_operators import Case
from tests.support import costs, machine
from tests.support.cases import FILTERS
from tests.support.graphs import Graph
from tests.support.memory import buffer_of, tensor_of
from tests.support.models import unary
from tests.support.planning import AMPERE, CARD, CARDS, compiled
from tests.support.resnet import resnet50


class Source(NamedTuple):
    """All that a compiler is given."""

    file: str
    options: tuple[str, ...]
    text: str

    @property
    def macros(self):
        pairs = (option[2:].split("=") for option in self.options if option.startswith("-D"))
        return {name: int(value) for name, value in pairs}


def source_of(program):
    return Source(program.file, program.options, program.source)


def sources_in(plan):
    return list(map(source_of, plan.programs()))


def card_queue(context):
    """A queue that the rules take for a card's, as far as its device can build their programs."""
    queue = cl.CommandQueue(context)
    info = queues.info_of(queue)
    exact = info.profile.exact_division
    info.cpu, info.profile = False, CARD._replace(exact_division=exact)
    return queue


@contextlib.contextmanager
def card(context):
    """Gives a card's queue, which builds and runs no kernel, and the sources that it meets."""
    queue, sources = card_queue(context), {}
    queues.info_of(queue).profile = CARD

    def bind(binder, scratch):
        sources.update(dict.fromkeys(sources_in(binder._plan)))
        return BoundPlan(binder._plan, [], scratch, [])

    with mock.patch.object(binding._Binder, "bind", bind):
        yield queue, sources
    queue.finish()


def _view(*shape, dtype="f"):
    dtype = np.dtype(dtype)
    buffer = Buffer(int(np.prod(shape)), dtype, dtype, slack=True)
    return dense(buffer, shape, range(len(shape))[::-1])._replace(steady=True)


def product(pixels, rows, columns, dtype="f"):
    out, x = (_view(n, pixels, 1, 1, 1, dtype=dtype) for n in (columns, rows))
    matrix, expression = _view(rows, columns, dtype=dtype), (Instruction("value", out.dtype),)
    return Product(out, x, matrix, 0, half=dtype == "f2", expression=expression)


def _distinct(lists):
    return list(dict.fromkeys(itertools.chain(*lists)))


def offered(dtypes="fd", cards=(CARD, AMPERE)):
    """Every portable method that the rules offer for products, and every one for windows."""
    lengths = (1, 5, 49, 5000, 50_000), (32, 1024, 2048), (16, 32, 64, 512)
    products = [
        methods_for(Target(card), product(*size))
        for card, *size in itertools.product(cards, *lengths, dtypes)
    ]
    windows = []
    for side, taps, stride in itertools.product((8, 300), (2, 3, 15, 30), (1, 2)):
        x, stencil = _view(64, side, side, 1, 1), Stencil((side, side, 1), (taps, taps, 1))
        layer = Window(x, x, "weighted", stencil._replace(stride=(stride, stride, 1)))
        windows.append(methods_for(Target(CARD), layer))
    assert all(3 <= len(methods) <= 7 for methods in products + windows)
    return _distinct(products), _distinct(windows)


def unit_tiles(profile=AMPERE):
    """Every tile that the rules offer for the profile's matrix unit."""
    target = Target(profile, matrix_unit=profile.matrix_unit)
    sizes = itertools.product((49, 2000, 50_000), (64,), (16, 32, 64, 512))
    methods = _distinct(methods_for(target, product(*size, "f2")) for size in sizes)
    return [method for method in methods if isinstance(method, UnitTile)]


def using(method):
    """Makes ``method`` the default for every layer of its kind."""
    rule = "window_methods" if isinstance(method, WindowMethod) else "product_methods"
    return mock.patch.object(gpu, rule, lambda target, layer: [method])


def layer_model(side, channels, window, groups=1, dtype="f"):
    """A convolution with a bias and a Relu, whose input has its channels last, and that input."""
    g = Graph()
    x = g.node("Transpose", g.input(np.ones((1, side, side, channels), dtype)), perm=[0, 3, 1, 2])
    w = g.weight(np.ones((channels, channels // groups, window, window), dtype))
    bias = g.weight(np.ones(channels, dtype))
    y = g.node("Conv", x, w, bias, pads=[window // 2] * 4, group=groups)
    y = g.node("Transpose", g.node("Relu", y), perm=[0, 2, 3, 1])
    return g.model({y: np.dtype(dtype)}), g.feeds


@functools.cache
def models():
    """Each model's source and inputs, by its name."""
    data, picture = machine.data_folder(), [np.zeros((1, 3, 224, 224), "f")]
    found = {name: (data / "models" / f"{name}.onnx", feed(data)) for name, feed in MODELS.items()}
    try:
        found["resnet18"] = resnet.load()[0], picture
    except cb.BridgeError as error:
        machine.need("network", False, str(error))
    return found | {"resnet50": (resnet50(), picture), "minilm": (machine.minilm(), tokens(1, 128))}


def _frame(queue, name):
    colour = {"matrix": "bt709", "range": "limited"} if PIXEL_FORMATS[name].model == "yuv" else {}
    fmt = cb.FrameFormat(name, 640, 480, **colour)
    return buffer_of(queue, np.zeros(fmt.nbytes, "u1")), fmt


def _specs():
    """Every filter in turn. The other options take turns at other paces."""
    dtypes = itertools.cycle(("float32", "float16", "uint8"))
    layouts = itertools.cycle(("nchw", "nchw", "nhwc", "nchw", "nhwc"))
    for interpolation, antialias in itertools.cycle(FILTERS):
        yield cb.PreprocessSpec(
            224, 224, interpolation=interpolation, antialias=antialias, scale=1,
            dtype=next(dtypes), layout=next(layouts),
        )  # fmt: skip


def _preprocess(queue):
    specs, boxes = _specs(), tensor_of(queue, np.zeros((2, 4), "f"))
    for name in PIXEL_FORMATS:
        cb.Preprocessor(queue, next(specs))(*_frame(queue, name))
    for _, name in zip(FILTERS, itertools.cycle(("nv12", "bgr", "p010", "rgbaf32", "i420"))):
        cb.Preprocessor(queue, next(specs)).crops(*_frame(queue, name), boxes)
    source, sited = _frame(queue, "nv12")
    sited = dataclasses.replace(sited, chroma_location="left")
    cb.to_frame(cb.Preprocessor(queue, cb.PreprocessSpec(224, 224))(source, sited), sited)
    rgba = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)
    image = cl.create_image(queue.context, cl.mem_flags.READ_ONLY, rgba, (640, 480))
    preprocess = cb.Preprocessor(queue, cb.PreprocessSpec(224, 224))
    preprocess(image, fmt := cb.FrameFormat("rgba", 640, 480))
    preprocess.crops(image, fmt, boxes)
    matrices = cb.alignment(tensor_of(queue, np.zeros((2, 2, 2), "f")), [(0, 0), (1, 1)])
    preprocess.warps(image, fmt, matrices)
    for name, interpolation in ("nv12", "linear"), ("p010", "cubic"), ("bgr", "nearest"):
        spec = cb.PreprocessSpec(112, 112, interpolation=interpolation)
        cb.Preprocessor(queue, spec).warps(*_frame(queue, name), matrices)


def _postprocess(queue):
    def zeros(*shape, dtype="f"):
        return tensor_of(queue, np.zeros(shape, dtype))

    for dtype in "f", "f2":
        cb.topk(zeros(1, 1000, dtype=dtype), 5, softmax=True)
    geometry = cb.PreprocessSpec(64, 64).geometry(cb.FrameFormat("rgb", 640, 480))
    cb.detect(zeros(1, 84, 85), "yolox", geometry=geometry)
    for where in None, geometry:
        cb.class_map(zeros(1, 3, 64, 64), geometry=where)
    names = "nv12 i420 bgra rgb rgbp gray p010 yuv422p10le yuy2 rgb48le rgbaf16 rgbaf32"
    for name, spec in zip(names.split(), _specs(), strict=False):
        spec = dataclasses.replace(spec, dtype="float32", layout="nchw")
        cb.to_frame(zeros(1, 3, 224, 224), _frame(queue, name)[1], spec)
    levels.stretched(OnQueue(queue), levels.floats(OnQueue(queue), zeros(1, 3, 8, 8, dtype="i8")))
    levels.read_alpha(queue, *_frame(queue, "rgbaf16"), None)
    for width in 1, 2, 4, 8, 16:
        zeros(3, 2, width, dtype="u1").transpose((1, 0, 2)).copy()


def _tiles(queue):
    for dtype, blend in itertools.product(("float", "float16", "uint8"), ("crop", "feather")):
        session = cb.Session(queue, unary("Identity", f"{dtype}[N, 3, 64, 64]"), provider="opencl")
        tiler = cb.Tiler(session, cb.PreprocessSpec.from_model(session), blend=blend)
        tiler(*_frame(queue, "nv12"))


def _volumes(queue):
    """Intel's GPUs have no doubles, so float64 is left out."""
    volumes = [tensor_of(queue, np.zeros((1, 2, 9, 20, 20), t)) for t in ("u2", "f2", "f", "i8")]
    for x, blend in zip(volumes, itertools.cycle(("crop", "feather"))):
        cb.normalize(x)
        volumes[0][...] = x[:, ::-1]
        x[...] = volumes[2][:, ::-1]
        for axes, part in ("D, H, W", x), ("W", x[:, :, 0, 0]):
            copy = unary("Identity", f"float[N, 2, {axes}]")
            cb.Tiler(cb.Session(queue, copy, provider="opencl"), tile=8, blend=blend)(part)


def _alternatives(profile):
    """The plans of every method that tuning can pick, with wide and narrow loads and in half."""
    for method in offered("f", [profile])[0]:
        with using(method):
            yield compiled(*layer_model(8, 128, 3))
            yield compiled(*layer_model(8, 3, 3))
    for method in offered(["f2"], [profile])[0]:
        with using(method):
            yield compiled(*layer_model(8, 128, 3, dtype="f2"))
    for method in offered()[1]:
        with using(method):
            yield compiled(*layer_model(8, 128, 3, groups=128))
            if method.pixels < 4:
                yield compiled(*layer_model(8, 128, 3, groups=128, dtype="f2"))
    # Intel's GPUs have no doubles, so integers stand for the values of 8 bytes.
    for method in offered("d")[0]:
        g = Graph()
        y = g.node("MatMul", g.input(np.ones((9, 128), "i8")), g.weight(np.ones((128, 32), "i8")))
        with using(method):
            yield compiled(g.model({y: np.dtype("i8")}), g.feeds)


def _models(profile, **settings):
    return (compiled(*model, profile, **settings) for model in models().values())


def _others(profile):
    """The plans of the operators that have kernels of their own, and that no model above has."""
    for case in costs.col2im(16, 8), costs.scatter(10**5, 10**6), costs.lstm(9):
        yield compiled(*case, profile)
    for operator, seed in itertools.product(("roi_align", "deform_conv"), (0, 1)):
        case = Case(seed)
        (y,) = getattr(case, operator)()
        yield compiled(case.model({y: np.dtype("f")}), case.feeds, profile)


def _on_unit(profile):
    """The plans of the models, and of every tile with each way of loading its inputs."""
    settings = {"profile": profile, "matrix_unit": profile.matrix_unit}
    yield from _models(half=True, **settings)
    for tile in unit_tiles(profile):
        with using(tile):
            for channels in (128, 20):
                yield compiled(*layer_model(8, channels, 3, dtype="f2"), **settings)


_PLANS = {
    "models": _models,
    "models in half": functools.partial(_models, half=True),
    "models with free sizes": lambda profile: itertools.chain(
        _models(profile, fixed=False), _models(profile, fixed=False, half=True)
    ),
    "operators": _others,
    "tuning": _alternatives,
    "unit": _on_unit,
}
_CALLS = {
    "preprocess": _preprocess,
    "postprocess": _postprocess,
    "tiles": _tiles,
    "volumes": _volumes,
}
#: What the programs are collected for. Every card gets these.
MODEL_USES = ("models", "models in half", "models with free sizes")
DEFAULTS = (*MODEL_USES, *_CALLS)
USES = (*DEFAULTS, "operators", "tuning")


def collected(use, target):
    """Apart from a matrix unit, a card's programs depend only on its vendor."""
    card = CARDS[target] if use == "unit" else CARD._replace(vendor=CARDS[target].vendor)
    return _planned(use, card) if use in _PLANS else _called(use)


@functools.cache
def _planned(use, profile):
    return _distinct(sources_in(plan) for plan, _ in _PLANS[use](profile))


@functools.cache
def _called(use):
    machine.need("device", machine.DEVICES, "no OpenCL device")
    with card(cl.Context(machine.DEVICES[:1])) as (queue, sources):
        _CALLS[use](queue)
    return list(sources)


def sources_of(target, file="", uses=USES):
    """The target's programs for those uses, from the files whose paths start with ``file``."""
    every = dict.fromkeys(source for use in uses for source in collected(use, target))
    return [source for source in every if source.file.startswith(file)]


def unit_sources(target, file=""):
    """Those that use the target's matrix unit."""
    return [source for source in sources_of(target, file, ["unit"]) if "EMULATED" in source.macros]


#: The files of the portable kernels that compute a product in tiles.
TILED = "ops/convolve_gpu.cl", "ops/patch_gpu.cl"


def tile_kind(source):
    macros = source.macros
    if source.file == "ops/patch_gpu.cl":
        return "First layer"
    if macros["DEPTHWISE"]:
        return "Depthwise and pointwise pair"
    if macros["RUN"] == 1 or (macros["RUN"] == 8 and macros["RAGGED"]):
        return "Tile with narrow or masked loads"
    return "8x8 tile" if macros["ITEM_COLUMNS"] == 8 else "Smaller tile"
