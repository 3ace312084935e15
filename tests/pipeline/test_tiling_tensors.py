"""``Tiler`` on tensors, against one run of ONNX Runtime on the whole, or NumPy on each tile."""

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import clbridge as cb
from clbridge.opencl import memory
from tests.pipeline.test_tiling import assert_equal_runs, feathered, on
from tests.support.graphs import Graph
from tests.support.memory import Foreign, buffer_of, late_fill, tensor_of
from tests.support.models import model, plain_run, unary

pytestmark = [pytest.mark.frames, pytest.mark.sweep(sample=2)]

COPY = unary("Identity", "float[N, C, D, H, W]")


def noise(*shape, dtype="f"):
    return np.random.default_rng(0).uniform(0, 100, shape).astype(dtype)


def convolutional(rank, channels=2, *, pads=None, strides=None, zoom=None):
    """Two convolutions of three taps along each axis. It has five output channels."""
    g, ones = Graph(), [1] * rank
    x = g.input(np.zeros((1, channels, *[8] * rank), "f"))
    first, second = (noise(*s, *[3] * rank) / 50 - 1 for s in ((4, channels), (5, 4)))
    pads = (pads or ones) * 2
    x = g.node("Relu", g.node("Conv", x, g.weight(first), pads=pads, strides=strides or ones))
    x = g.node("Conv", x, g.weight(second), pads=pads)
    if zoom:
        x = g.node("Resize", x, "", g.weight(np.float32([1, 1, *zoom])))
    network = g.model({x: np.dtype("f")})
    for axis, dim in enumerate(network.graph.input[0].type.tensor_type.shape.dim):
        if axis != 1:
            dim.dim_param = f"axis{axis}"
    return network


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
@pytest.mark.parametrize(
    ("network", "batch", "options", "shapes"),
    [
        ({}, None, {"tile": (8, 10, 12)}, [(1, 2, 8, 10, 12), (2, 2, 13, 21, 17)]),
        ({"channels": 7}, 3, {"tile": (9, 12), "overlap": (2, 3)}, [(2, 7, 20, 31)]),
        ({}, None, {"tile": (16,), "blend": "crop"}, [(3, 2, 1001)]),
        ({"zoom": (3, 1, 2)}, 1, {"tile": (8, 8, 8)}, [(1, 2, 11, 9, 14)]),
        ({"strides": [1, 2, 2]}, None, {"tile": (6, 12, 12), "overlap": (2, 4, 4)},
         [(1, 2, 9, 18, 22)]),
        ({"pads": [1, 0, 0]}, None, {"tile": (6, 9, 9), "overlap": 2, "border": (0, 2, 2)},
         [(1, 2, 7, 3, 20)]),
        ({"pads": [0, 0, 0]}, None,
         {"tile": (8, 10, 10), "overlap": (2, 4, 3), "border": 2, "blend": "feather"},
         [(1, 2, 1, 1, 1), (2, 2, 9, 13, 15)]),
    ],
)  # fmt: skip
def test_it_equals_one_run_on_the_whole(queue, provider, network, batch, options, shapes):
    rank = len(options["tile"])
    network = convolutional(rank, **network)
    session = cb.Session(queue, network, provider=provider, dims=batch and {"axis0": batch})
    tiler, border = cb.Tiler(session, **options), np.broadcast_to(options.get("border", 0), rank)
    for shape in shapes:
        x = noise(*shape)
        padded = np.pad(x, [(0, 0), (0, 0), *zip(border, border, strict=True)], "reflect")
        (expected,) = plain_run(network, {"x0": padded}).values()
        assert_equal_runs(tiler(tensor_of(queue, x)).get(), expected)


def test_a_volume_that_is_smaller_than_a_tile_is_mirrored_at_its_end(queue):
    network, x = convolutional(3), noise(1, 2, 3, 20, 1)
    found = cb.Tiler(cb.Session(queue, network), tile=8)(tensor_of(queue, x))
    padded = np.pad(x, [(0, 0), (0, 0), (0, 5), (0, 0), (0, 7)], "reflect")
    (expected,) = plain_run(network, {"x0": padded}).values()
    assert_equal_runs(found.get(), expected[:, :, :3, :, :1])


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", ["u2", "i1", "f2", "i8", "?"])
def test_any_type_strides_and_channels(queue, kernels, dtype):
    tiler = cb.Tiler(on(queue, COPY, kernels), tile=(3, 4, 5), overlap=1)
    x = noise(2, 4, 6, 7, 3, dtype=dtype)
    for view in (
        lambda x: x[:1, :2],
        lambda x: x.transpose((0, 4, 1, 2, 3))[::-1, :, :2, ::-2, 1:],
        lambda x: x.transpose((0, 1, 4, 3, 2))[:1, :1, :, :2],
        lambda x: x.reshape(1, 1, 3, 4, 84)[..., :11],
    ):
        assert_array_equal(tiler(view(tensor_of(queue, x))).get(), view(x).astype("f"), strict=True)


@pytest.mark.kernels
@pytest.mark.parametrize("overlap", [(1, 2, 2), (2, 0, 1), (2,)])
def test_feather_is_a_weighted_mean(queue, kernels, overlap):
    axes = ", ".join("DHW"[: len(overlap)])
    mean = model(f"""(float[N, 2, {axes}] x) => (float[N, 2, {axes}] y) {{
        mean = GlobalAveragePool(x)  shape = Shape(x)  y = Expand(mean, shape) }}""")
    x = noise(2, 2, *(8, 9, 7)[: len(overlap)])
    tiler = cb.Tiler(on(queue, mean, kernels), tile=6, overlap=overlap, blend="feather")
    out = tensor_of(queue, np.full(x.shape, np.nan, "f"))
    assert tiler(tensor_of(queue, x), out=out) is out
    assert_allclose(out.get(), feathered(x, 6, overlap), 1e-5)


def test_outputs_with_the_channels_last_or_with_none(queue):
    x = noise(2, 3, 5, 9, 7)
    last = model("""(float[N, 3, 4, 6, 6] x) => (float[N, 4, 6, 6, 3] y) {
        y = Transpose<perm = [0, 2, 3, 4, 1]>(x) }""")
    assert_array_equal(cb.Tiler(cb.Session(queue, last))(tensor_of(queue, x)).get(), x)
    classes = model("""(float[N, 3, D, H, W] x) => (int64[N, D, H, W] y) {
        y = ArgMax<axis = 1, keepdims = 0>(x) }""")
    found = cb.Tiler(cb.Session(queue, classes), tile=4)(tensor_of(queue, x))
    assert_array_equal(found.get(), x.argmax(1, keepdims=True))


def test_other_libraries_arrays(queue):
    tiler, x = cb.Tiler(cb.Session(queue, COPY), tile=4), noise(1, 2, 5, 6, 7)
    for source in cla.to_device(queue, x), Foreign(tensor_of(queue, x)), x:
        assert_array_equal(tiler(source).get(), x)
    out = tensor_of(queue, np.zeros_like(x))
    tiler(x, out=Foreign(out)).finish()
    assert_array_equal(out.get(), x)


def test_it_waits_for_its_source_and_not_for_the_device(either_queue):
    queue, other = either_queue, cl.CommandQueue(either_queue.context)
    copy = unary("Identity", "float[N, 1, D, H, W]")
    tiler = cb.Tiler(cb.Session(queue, copy, provider="opencl"), tile=4)
    x = tensor_of(queue, np.zeros((1, 1, 9, 9, 9), "u1"))
    with late_fill(other, x.base_data, np.uint8(51), opens_itself=False) as event:
        y = tiler(x, wait_for=[event])
    assert_array_equal(y.get(), 51)


def test_its_extra_memory_is_one_batch(queue, monkeypatch):
    copy = unary("Identity", "float[2, 1, 8, 8, 8]")
    tiler, sizes = cb.Tiler(cb.Session(queue, copy, provider="opencl")), []
    x, allocate = tensor_of(queue, noise(1, 1, 20, 30, 40, dtype="u2"))[..., ::2], memory.allocate
    monkeypatch.setattr(memory, "allocate", lambda info, n: sizes.append(n) or allocate(info, n))
    y = tiler(x)
    assert 0 < sum(sizes) - y.nbytes < 2 * 2 * 8**3 * 4 + 256


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (COPY, {}, "Pass tile="),
        (COPY, {"tile": (8, 8)}, "does not fit the model"),
        (COPY, {"tile": 0}, "tile must be at least 1"),
        (COPY, {"tile": 8, "spec": cb.PreprocessSpec(8, 8)}, "not both"),
        (COPY, {"spec": (8, 8, 8)}, "tile= by name"),
        (COPY, {"tile": 8, "overlap": (1, 1)}, "one for each axis of the 8x8x8 tile"),
        (COPY, {"tile": (4, 8, 8), "overlap": 2}, r"at most \(1, 3, 3\)"),
        (unary("Identity", "float[N, C]"), {"tile": 8}, "one to three axes"),
        (unary("Identity", "float[N, 1, 4, 8]"), {"tile": (8, 4)}, "does not fit the model"),
        (convolutional(3, pads=[1, 0, 0]), {"tile": 12}, r"scale=1 and border=\(0, 2, 2\)"),
        (convolutional(1, pads=[0]), {"tile": 20}, "scale=1 and border=2"),
        (unary("Identity", "float[N, 8, 8, 2]"), {"tile": (8, 8)}, "takes its channels last"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings(queue, network, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cb.Tiler(cb.Session(queue, network), **options)


@pytest.mark.parametrize("provider", ["cpu", "opencl"])
def test_a_tile_that_is_no_multiple_of_the_stride(queue, provider):
    network = model("""(float[N, 1, W] x) => (float[N, 1, W] y) <float[3] twice = {1, 1, 2}> {
        low = MaxPool <kernel_shape = [2], strides = [2]> (x)
        up = Resize(low, , twice)  y = Add(x, up) }""")
    with pytest.raises((ValueError, cb.BridgeError), match="multiples of its stride"):
        cb.Tiler(cb.Session(queue, network, provider=provider), tile=9)


def test_bad_calls_leave_it_usable(queue):
    tiler = cb.Tiler(cb.Session(queue, unary("Identity", "float[N, 2, H, W]")), tile=4)
    x = tensor_of(queue, values := noise(1, 2, 5, 6))
    for arguments, keywords, message in [
        ([x[0]], {}, r"\[N, C, H, W\], got \[2, 5, 6\]"),
        ([buffer_of(queue, values)], {}, "clbridge.wrap"),
        ([x[:, :1]], {}, "has 1 channels"),
        ([x[:, :, :0]], {}, "nothing to tile"),
        ([x, cb.FrameFormat("rgb", 2, 2)], {}, "leave fmt out"),
        ([x], {"out": x}, "out overlaps source"),
        ([tensor_of(queue, values.astype("c8"))], {}, "not with complex64"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            tiler(*arguments, **keywords)
    assert_array_equal(tiler(x).get(), values)
