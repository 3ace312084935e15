"""``Tiler``, against one run of ONNX Runtime on the whole frame, or NumPy on each tile."""

import concurrent.futures
import itertools
import math

import numpy as np
import pyopencl as cl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.opencl import memory
from tests.preprocess.test_sources import image_of
from tests.support import frames, machine, reference
from tests.support.graphs import Graph
from tests.support.memory import buffer_of, contents, late_fill, tensor_of
from tests.support.models import model, plain_run, unary

pytestmark = pytest.mark.sweep(sample=1)

COPY = unary("Identity", "float[N, 3, H, W]")
# Each tile's result is its own mean, so no two agree where they overlap.
MEAN = model("""(float[N, 3, H, W] x) => (float[N, 3, H, W] y) {
    mean = GlobalAveragePool(x)  shape = Shape(x)  y = Expand(mean, shape) }""")


def picture(width, height, seed=0):
    return np.dstack(frames.random_components("rgb", width, height, seed))


def as_input(rgb):
    return (rgb.transpose(2, 0, 1)[None] / 255).astype("f")


def tiled(tiler, queue, rgb, **keywords):
    fmt = cb.FrameFormat("rgb", rgb.shape[1], rgb.shape[0])
    return tiler(buffer_of(queue, rgb), fmt, **keywords)


def whole(network, x, border=0):
    padded = np.pad(x, [(0, 0), (0, 0), (border, border), (border, border)], "reflect")
    (y,) = plain_run(network, {"x0": padded}).values()
    return y


def convolutional(*, pads=1, stride=1, scale=1):
    """Two 3x3 convolutions, so it sees two pixels far, or three with a stride of two."""
    g, noise = Graph(), np.random.default_rng(0)
    x = g.input(np.zeros((1, 3, 8, 8), "f"))
    first, second = (noise.standard_normal(s, "f") for s in ((4, 3, 3, 3), (2 * scale**2, 4, 3, 3)))
    x = g.node("Relu", g.node("Conv", x, g.weight(first), pads=[pads] * 4, strides=[stride] * 2))
    x = g.node("Conv", x, g.weight(second), pads=[pads] * 4)
    network = g.model({g.node("DepthToSpace", x, blocksize=scale): np.dtype("f")})
    dims = network.graph.input[0].type.tensor_type.shape.dim
    dims[0].dim_param, dims[2].dim_param, dims[3].dim_param = "NHW"
    return network


def on(queue, network, kernels):
    return cb.Session(queue, network, provider=("opencl", {"kernels": kernels}))


def assert_equal_runs(found, expected):
    assert found.shape == expected.shape
    assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
@pytest.mark.parametrize(
    ("network", "batch", "options", "sizes"),
    [
        ({}, None, {"overlap": 2}, [(20, 14), (21, 15), (36, 24), (101, 75)]),
        ({"scale": 3}, 1, {"overlap": 5}, [(20, 14), (47, 19)]),
        ({"scale": 2}, 4, {"overlap": 2, "scale": 2}, [(53, 14), (37, 31)]),
        ({"pads": 0, "scale": 2}, None, {"overlap": 2, "border": 2}, [(1, 1), (9, 40), (51, 33)]),
        ({"pads": 0}, None, {"overlap": 5, "border": 2, "blend": "feather"}, [(3, 2), (51, 33)]),
        ({"stride": 2}, None, {"overlap": 4}, [(20, 14), (50, 38)]),
        ({"stride": 2, "scale": 3}, None, {"overlap": 4, "scale": 1.5}, [(50, 38)]),
    ],
)
def test_it_equals_one_run_on_the_whole_frame(queue, provider, network, batch, options, sizes):
    network = convolutional(**network)
    session = cb.Session(queue, network, provider=provider, dims=batch and {"N": batch})
    tiler = cb.Tiler(session, cb.PreprocessSpec(20, 14), **options)
    for size in sizes:
        rgb = picture(*size)
        expected = whole(network, as_input(rgb), options.get("border", 0))
        assert_equal_runs(tiled(tiler, queue, rgb).get(), expected)


@pytest.mark.parametrize("route", ["staged", "svm"])
def test_a_forced_route(queue, route):
    if route == "svm":
        machine.need_svm(queue)
    session, rgb = cb.Session(queue, COPY, provider="cpu", route=route), picture(41, 33)
    found = tiled(cb.Tiler(session, cb.PreprocessSpec(8, 8), overlap=0), queue, rgb)
    assert_allclose(found.get(), as_input(rgb), atol=1e-6)
    assert {transfer.route for transfer in session.transfers} == {route}


def test_too_little_overlap_shows(queue):
    """So the test above depends on it."""
    network, rgb = convolutional(), picture(50, 30)
    tiler = cb.Tiler(cb.Session(queue, network), cb.PreprocessSpec(20, 14), overlap=1)
    assert np.abs(tiled(tiler, queue, rgb).get() - whole(network, as_input(rgb))).max() > 0.1


@pytest.mark.parametrize(("size", "more"), [((5, 3), (15, 11)), ((41, 9), (1, 5))])
def test_a_frame_that_is_too_small_or_odd_is_mirrored_at_its_end(queue, size, more):
    network, rgb = convolutional(stride=2), picture(*size)
    tiler = cb.Tiler(cb.Session(queue, network), cb.PreprocessSpec(20, 14), overlap=4)
    x = np.pad(as_input(rgb), [(0, 0), (0, 0), (0, more[1]), (0, more[0])], "reflect")
    expected = whole(network, x)[..., : -(-size[1] // 2), : -(-size[0] // 2)]
    assert_equal_runs(tiled(tiler, queue, rgb).get(), expected)


@pytest.mark.sweep(sample=3)
@pytest.mark.kernels
@pytest.mark.parametrize(
    ("name", "fields"),
    [("nv12", {"orientation": 7, "roi": (3, 1, 37, 6)}), ("bgr", {"orientation": 2})]
    + [(name, {"orientation": n % 8 + 1}) for n, name in enumerate(frames.NAMES[::3])]
    * (not machine.BRIEF),
)
def test_formats_and_orientations(queue, kernels, name, fields):
    """The model trims the mirrored border off again, and shifts the picture so that it shows."""
    shift = model("""(float[N, 3, H, W] x) => (float[N, 3, A, B] y)
        <int64[2] start = {0, 0}, int64[2] stop = {-4, -4}, int64[2] axes = {2, 3}> {
        y = Slice(x, start, stop, axes) }""")
    fmt, components = frames.format_of(name, 45, 9, **fields), frames.random_components(name, 45, 9)
    spec = cb.PreprocessSpec(21, 18, scale=1)
    tiler = cb.Tiler(on(queue, shift, kernels), spec, overlap=3, border=2)
    found = tiler(buffer_of(queue, frames.tight(name, components)), fmt).get()[0]
    plain = cb.PreprocessSpec(*found.shape[:0:-1], scale=1)
    rgb = reference.levels(frames.decoded(name, components, fmt.matrix, fmt.range), plain, fmt)
    expected = np.pad(rgb, [(2, 2), (2, 2), (0, 0)], "reflect")[:-4, :-4]
    assert_allclose(found.transpose(1, 2, 0), expected, atol=1e-3)


def test_an_image_as_the_source(queue, kernels):
    rgba = np.dstack([picture(30, 20), np.zeros((20, 30), "u1")])
    image = image_of(queue, rgba.reshape(20, -1), cl.channel_order.RGBA, cl.channel_type.UNORM_INT8)
    tiler = cb.Tiler(on(queue, COPY, kernels), cb.PreprocessSpec(16, 16), overlap=2)
    found = tiler(image, cb.FrameFormat("rgba", 30, 20)).get()
    assert_allclose(found, as_input(rgba[..., :3]), atol=1e-6)


def feathered(x, tile, overlap):
    """MEAN's tiles as a weighted sum, by the manual's description."""

    def shares(length, overlap):
        starts = [*range(0, length - tile, tile - 2 * overlap), length - tile]
        seams = np.array([(a + b + tile) // 2 for a, b in itertools.pairwise(starts)])
        past = np.arange(length) + 0.5 - seams[:, None]
        t = np.clip((past + overlap) / (2 * overlap), 0, 1) if overlap else past > 0
        fades = np.vstack([np.ones(length), 3 * t**2 - 2 * t**3, np.zeros(length)])
        return zip(starts, -np.diff(fades, axis=0), strict=True)

    total, overlaps = 0, np.broadcast_to(overlap, x.ndim - 2)
    for along in itertools.product(*map(shares, x.shape[2:], overlaps)):
        starts, weights = zip(*along, strict=True)
        part = x[..., *(slice(start, start + tile) for start in starts)]
        total += part.mean(tuple(range(2, x.ndim)), keepdims=True) * math.prod(np.ix_(*weights))
    return total


@pytest.mark.kernels
@pytest.mark.parametrize("overlap", [2, 5])  # With 5, more than two tiles share a pixel.
def test_feather_is_a_weighted_mean(queue, kernels, overlap):
    y, x = np.mgrid[:17, :21]
    rgb = np.dstack([x * 12, y * 14, x * y % 256]).astype("u1")
    tiler = cb.Tiler(
        on(queue, MEAN, kernels), cb.PreprocessSpec(12, 12), overlap=overlap, blend="feather"
    )
    out = tensor_of(queue, np.full((1, 3, 17, 21), np.nan, "f"))
    assert tiled(tiler, queue, rgb, out=out) is out
    assert_allclose(out.get(), feathered(as_input(rgb), 12, overlap), atol=1e-6)


def test_feather_hides_the_seams_of_a_model_that_sees_everything(queue):
    rgb = np.broadcast_to(np.arange(250, dtype="u1")[:, None], (64, 250, 3))
    session, spec = cb.Session(queue, MEAN), cb.PreprocessSpec(64, 64)
    steps = {
        blend: np.diff(tiled(cb.Tiler(session, spec, blend=blend), queue, rgb).get()).max() * 255
        for blend in ("crop", "feather")
    }
    assert steps["crop"] > 30
    assert steps["feather"] < 2


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("kind", "dtype", "code", "tolerance"), [("float16", "f2", 10, 0.3), ("uint8", "u1", 2, 1.6)]
)
def test_feather_with_narrow_types_and_the_channels_last(
    queue, kernels, kind, dtype, code, tolerance
):
    network = model(f"""({kind}[N, 12, 12, 3] x) => ({kind}[N, 12, 12, 3] y)
        <int64[2] axes = {{1, 2}}> {{ wide = Cast<to = 1>(x)  mean = ReduceMean(wide, axes)
        whole = Round(mean)  shape = Shape(x)  all = Expand(whole, shape)
        y = Cast<to = {code}>(all) }}""")
    session, rgb = on(queue, network, kernels), picture(19, 15)
    spec = cb.PreprocessSpec.from_model(session, scale=1)
    found = tiled(cb.Tiler(session, spec, overlap=3, blend="feather"), queue, rgb).get()
    assert found.dtype == dtype
    expected = 255 * feathered(as_input(rgb), 12, 3).transpose(0, 2, 3, 1)
    assert_allclose(found, expected, atol=tolerance + 0.5)


@pytest.mark.kernels
def test_the_result_has_the_specs_layout(queue, kernels):
    rgb, spec = picture(19, 11), cb.PreprocessSpec(12, 10)
    last = model("""(float[N, 3, H, W] x) => (float[N, H, W, 3] y) {
        y = Transpose<perm = [0, 2, 3, 1]>(x) }""")
    found = tiled(cb.Tiler(on(queue, last, kernels), spec, overlap=1), queue, rgb)
    assert_allclose(found.get(), as_input(rgb), atol=1e-6)
    classes = model("""(float[N, 3, H, W] x) => (int64[N, H, W] y) {
        y = ArgMax<axis = 1, keepdims = 0>(x) }""")
    found = tiled(cb.Tiler(on(queue, classes, kernels), spec, overlap=1), queue, rgb)
    assert_array_equal(found.get(), rgb.argmax(2)[None, None])


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
@pytest.mark.large
def test_waifu2x(queue, data, provider):
    path, rgb = data / "models" / "waifu2x_upconv7.onnx", frames.photo(data, "chelsea")[:97, :131]
    session = cb.Session(queue, path, provider=provider)
    tiler = cb.Tiler(session, cb.PreprocessSpec(64, 64), overlap=7, border=7)
    padded = np.pad(as_input(rgb), [(0, 0), (0, 0), (7, 7), (7, 7)], "reflect")
    (expected,) = plain_run(path, {"input": padded}).values()
    assert_equal_runs(tiled(tiler, queue, rgb).get(), expected)


@pytest.mark.parametrize(("dims", "runs"), [(None, [16, 4]), ({"N": 8}, [8, 8, 8])])
def test_tiles_go_in_batches(queue, monkeypatch, dims, runs):
    session, batches = cb.Session(queue, COPY, dims=dims), []
    tiler, real = cb.Tiler(session, cb.PreprocessSpec(8, 8), overlap=0), session.run
    monkeypatch.setattr(session, "run", lambda x, **k: batches.append(len(x)) or real(x, **k))
    assert_allclose(tiled(tiler, queue, rgb := picture(40, 32)).get(), as_input(rgb), atol=1e-6)
    assert batches == runs


@pytest.mark.large
def test_working_memory_does_not_grow_with_the_frame(queue, monkeypatch):
    pool = model("""(float[N, 1, H, W] x) => (float[N, 1, A, B] y) {
        y = MaxPool<kernel_shape = [8, 8], strides = [8, 8]>(x) }""")
    spec = cb.PreprocessSpec(256, 256, channels="gray")
    session, sizes = cb.Session(queue, pool, provider="opencl"), []

    def working(width, height):
        tiler = cb.Tiler(session, spec)
        source = buffer_of(queue, np.full((height, width), 51, "u1"))
        with monkeypatch.context() as patch:
            allocate = memory.allocate
            patch.setattr(memory, "allocate", lambda info, n: sizes.append(n) or allocate(info, n))
            y = tiler(source, cb.FrameFormat("gray", width, height))
        assert_allclose(y.get(), np.full((1, 1, height // 8, width // 8), 0.2), 1e-6)
        total = sum(sizes) - y.nbytes
        sizes.clear()
        return total

    assert 0 < working(7680, 4320) <= working(1920, 1080) < 2**21


def test_it_waits_for_its_source_and_not_for_the_device(either_queue):
    queue, other = either_queue, cl.CommandQueue(either_queue.context)
    tiler = cb.Tiler(cb.Session(queue, COPY, provider="opencl"), cb.PreprocessSpec(8, 8), overlap=1)
    source, fmt = buffer_of(queue, np.zeros((40, 50, 3), "u1")), cb.FrameFormat("rgb", 50, 40)
    out = buffer_of(queue, np.zeros((3, 40, 50), "f"), cl.mem_flags.HOST_NO_ACCESS)
    with late_fill(other, source, np.uint8(51), opens_itself=False) as event:
        y = tiler(source, fmt, out=out, wait_for=[event])
    y.finish()
    assert_allclose(contents(queue, out, "f"), 0.2, 1e-6)


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
def test_threads_share_one(queue, provider):
    tiler = cb.Tiler(cb.Session(queue, COPY, provider=provider), cb.PreprocessSpec(8, 8), overlap=1)

    def check(seed):
        rgb = picture(30 + seed, 40, seed)
        assert_allclose(tiled(tiler, queue, rgb).get(), as_input(rgb), atol=1e-6)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(12)))


@pytest.mark.parametrize(
    ("network", "fields", "options", "message"),
    [
        (COPY, {}, {}, "leaves nothing of a 20x14 tile. Pass at most 6"),
        (COPY, {}, {"overlap": 1, "border": 2}, "overlap includes the border"),
        (COPY, {}, {"overlap": -1}, "overlap must be at least 0"),
        (COPY, {}, {"overlap": 0, "blend": "feather"}, "Pass a larger overlap"),
        (COPY, {}, {"overlap": 1, "blend": "mean"}, "'crop', 'feather'"),
        (COPY, {}, {"overlap": 1, "scale": 0}, "positive ratio"),
        (COPY, {}, {"overlap": 1, "scale": 2}, "That fits scale=1 and border=0"),
        (COPY, {"fit": "letterbox"}, {}, "never resized"),
        (COPY, {"channels": "gray"}, {}, r"makes tiles of float32\[1, 1, 14, 20\]"),
        (COPY, {"dtype": "float16"}, {}, "from_model"),
        (convolutional(pads=0, scale=2), {}, {"overlap": 2}, "That fits scale=2 and border=2"),
        (convolutional(stride=4), {"height": 20}, {"overlap": 1}, "must be a multiple of 4"),
        (model("(float[N, 3, H, W] x) => (float[N, K] y) { y = Flatten(x) }"), {}, {"overlap": 1},
         "a picture for each tile"),
        (model("(float[N, 3, H, W] x) => (y, z) { y = Neg(x)  z = Abs(x) }"), {}, {},
         "one input and one output"),
        (model("(float[N, 3, H, W] x) => (int32[N, 3, H, W] y) { y = Cast<to = 6>(x) }"), {},
         {"overlap": 1, "blend": "feather"}, "Pass blend='crop'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_bad_settings(queue, network, fields, options, message):
    spec = cb.PreprocessSpec(**{"width": 20, "height": 14} | fields)
    with pytest.raises((ValueError, TypeError), match=message):
        cb.Tiler(cb.Session(queue, network), spec, **options)


def test_bad_calls_leave_it_usable(queue):
    session, spec = cb.Session(queue, COPY), cb.PreprocessSpec(8, 8)
    tiler, rgb = cb.Tiler(session, spec, overlap=1, blend="feather"), picture(9, 9)
    floats = buffer_of(queue, np.ones((9, 9, 3), "f"))
    with pytest.raises(ValueError, match="out overlaps source"):
        tiler(floats, cb.FrameFormat("rgbf32", 9, 9), out=floats)
    with pytest.raises(ValueError, match=r"out must be float32\[1, 3, 9, 9\]"):
        tiled(tiler, queue, rgb, out=tensor_of(queue, np.zeros((1, 3, 9, 8), "f")))
    with pytest.raises(ValueError, match="WRITE_ONLY"):
        tiled(tiler, queue, rgb, out=buffer_of(queue, np.zeros(243, "f"), cl.mem_flags.WRITE_ONLY))
    with pytest.raises(TypeError, match="fmt must be a FrameFormat"):
        tiler(floats, "rgb")
    with pytest.raises(TypeError, match="session must be a Session"):
        cb.Tiler(queue, spec)
    assert_allclose(tiled(tiler, queue, rgb).get(), as_input(rgb), atol=1e-6)
