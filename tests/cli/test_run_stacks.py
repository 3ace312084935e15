"""Stacks go through models of any rank, and equal ONNX Runtime's results on the whole array."""

import itertools
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from tests.support.models import model, plain_run, unary

RANDOM = np.random.default_rng(0)
#: Time, depth, channels, height and width.
FULL = RANDOM.integers(0, 65536, (3, 9, 2, 20, 24)).astype("u2")
VOLUME = FULL[0, :, 0]
SPACE = {1: "W", 2: "H, W", 3: "D, H, W"}


def network(rank, given, made, space=None, last=False, batch="N"):
    """A convolution that reaches one sample to each side."""
    space = space or SPACE[rank]
    shapes = [f"{batch}, {space}, {n}" if last else f"{batch}, {n}, {space}" for n in (given, made)]
    nodes = f"y = Conv <pads = {[1] * 2 * rank}> (x, w)"
    if last:
        nodes = f"""a = Transpose <perm = {[0, rank + 1, *range(1, rank + 1)]}> (x)
            b = Conv <pads = {[1] * 2 * rank}> (a, w)
            y = Transpose <perm = {[0, *range(2, rank + 2), 1]}> (b)"""
    made_model = model(f"(float[{shapes[0]}] x) => (float[{shapes[1]}] y) {{ {nodes} }}")
    weights = np.random.default_rng(1).normal(size=(made, given, *[3] * rank)).astype("f")
    weights -= weights.mean(axis=tuple(range(1, rank + 2)), keepdims=True)
    made_model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return made_model


def expected(x, made):
    """The result for ``[N, C, *space]``, whose integers are scaled as the command does."""
    x = x / np.iinfo(x.dtype).max if x.dtype.kind in "iu" else x
    return plain_run(network(x.ndim - 2, x.shape[1], made), {"x": x.astype("f")})["y"]


def assert_classes(found, logits):
    """Rounding may decide a tie either way."""
    chosen = np.take_along_axis(logits, found[:, None].astype(int), 1)[:, 0]
    assert_allclose(chosen, logits.max(axis=1), atol=1e-4)


def save(array, axes=None, name="a.tif", **options):
    options = {"photometric": "minisblack"} | options
    options["metadata"] = options.get("metadata", {}) | ({"axes": axes} if axes else {})
    tifffile.imwrite(name, array, **options)
    return name


@pytest.fixture
def attempt(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def attempt(used, source, task, *flags):
        onnx.save(used, "m.onnx")
        if isinstance(source, np.ndarray):
            np.save("a.npy", source)
            source = "a.npy"
        words = "m.onnx", source, f"--task={task}", "-o=out", "--force", "--json", *flags
        status, out, err = command("run", *words)
        return status, [json.loads(line) for line in out.splitlines()], err

    return attempt


@pytest.fixture
def run(attempt):
    """Gives the result, and its axes."""

    def run(*arguments):
        status, (record,), err = attempt(*arguments)
        assert status == 0, err
        if record["output"].endswith(".npy"):
            return np.load(record["output"]), record["axes"]
        with tifffile.TiffFile(record["output"]) as file:
            assert file.is_imagej
            return file.asarray(), file.series[0].axes

    return run


@pytest.mark.parametrize("order", ["".join(p) + "YX" for p in itertools.permutations("TZC")])
def test_hyperstacks_in_any_order(run, order):
    stored = FULL.transpose(["TZCYX".index(axis) for axis in order])
    logits = expected(FULL.swapaxes(1, 2), 3)
    found, axes = run(network(3, 2, 3), save(stored, order, ome=True), "raw")
    assert axes == "TZCYX"
    assert_allclose(found.swapaxes(1, 2), logits, atol=1e-4)
    found, axes = run(network(3, 2, 3), stored, "raw", "--axes", order)
    assert axes == order
    assert_allclose(found.transpose([order.index(a) for a in "TCZYX"]), logits, atol=1e-4)


def page_by_page(**options):
    with tifffile.TiffWriter("a.tif") as file:
        for page in VOLUME:
            file.write(page, **options)
    return "a.tif"


def with_pillow():
    first, *rest = map(Image.fromarray, VOLUME)
    first.save("a.tif", save_all=True, append_images=rest)
    return "a.tif"


@pytest.mark.parametrize(
    "saved",
    [
        lambda: save(VOLUME, "ZYX", imagej=True, byteorder=">"),
        lambda: save(VOLUME, "ZYX", imagej=True, truncate=True),
        lambda: save(VOLUME, bigtiff=True, compression="zlib"),
        lambda: save(VOLUME, "ZYX", volumetric=True, tile=(16, 16, 16)),
        lambda: save(VOLUME[None, :, None]),
        lambda: page_by_page(metadata=None),
        page_by_page,
        with_pillow,
        lambda: np.asfortranarray(VOLUME.astype(">u2")),
    ],
)
@pytest.mark.parametrize("rank", [2, 3])
def test_a_volume_as_people_save_it(run, saved, rank):
    found, axes = run(network(rank, 1, 3), saved(), "segment")
    assert (axes, found.dtype) == ("ZYX", np.uint8)
    x = VOLUME[None, None] if rank == 3 else VOLUME[:, None]
    assert_classes(found[None] if rank == 3 else found, expected(x, 3))


@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("depth", [3, 4])
def test_few_slices_that_tifffile_took_for_colours(run, rank, depth):
    save(VOLUME[:depth], photometric="rgb", planarconfig="separate")
    found, axes = run(unary("Identity", f"float[1, 1, {SPACE[rank]}]"), "a.tif", "image")
    assert axes == "ZYX"
    assert_array_equal(found, VOLUME[:depth].astype("f"), strict=True)


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("planar", ["contig", "separate", "npy"])
@pytest.mark.parametrize("last", [False, True])
def test_any_number_of_channels(run, count, planar, last):
    x = FULL[0, :count, 0].view("i2")
    stored = x if planar == "separate" else np.moveaxis(x, 0, 2)
    if planar != "npy":
        tifffile.imwrite("a.tif", stored, photometric=1, planarconfig=planar, metadata=None)
    found, axes = run(
        network(2, count, 4, last=last), stored if planar == "npy" else "a.tif", "raw"
    )
    assert axes == ("YXC" if planar == "npy" else "CYX")
    assert_allclose(np.moveaxis(found, axes.index("C"), 0), expected(x[None], 4)[0], atol=1e-4)


@pytest.mark.parametrize("count", [2, 5])
def test_channels_that_tifffile_took_for_a_width(run, count):
    x = FULL[0, :count, 0]
    found, axes = run(network(2, count, 4), save(np.moveaxis(x, 0, 2)), "raw")
    assert axes == "CYX"
    assert_allclose(found, expected(x[None], 4)[0], atol=1e-4)


def test_resized_slices_share_an_automatic_range(run):
    x = np.broadcast_to(np.uint16([10, 20, 50])[:, None, None], (3, 8, 8))
    used = unary("Identity", "float[1, 3, 4, 4]")
    found, _ = run(used, save(x, "ZYX"), "image", "--output-range=auto")
    assert_allclose(found[:, 0, 0], [0, 65535 / 4, 65535], atol=1)


def test_a_detector_still_gets_the_first_of_several_pages(attempt):
    used = model("""(float[1, 3, 8, 8] x) => (float[1, 32, 6] y) <int64[3] to = {1, 32, 6}> {
        whole = Floor(x)  y = Reshape(whole, to) }""")
    status, records, err = attempt(used, with_pillow(), "detect", "--head=yolov10", "--score=1")
    assert (status, len(records)) == (0, 1), err
    assert "only the first is read" in err


def test_pages_that_run_through_slices_and_channels(run):
    tifffile.imwrite("a.tif", FULL[0].reshape(-1, 20, 24), metadata=None)
    found, _ = run(network(3, 2, 2), "a.tif", "raw", "--axes=zcyx")
    assert_allclose(found.swapaxes(0, 1), expected(FULL[:1].swapaxes(1, 2), 2)[0], atol=1e-4)


def test_pages_whose_channels_nothing_counts(attempt):
    tifffile.imwrite("a.tif", FULL[0].reshape(-1, 20, 24), metadata=None)
    for flags in [], ["--pick-channels=0"]:
        status, _, error = attempt(network(3, 1, 1), "a.tif", "raw", "--axes=ZCYX", *flags)
        assert status == 1
        assert "does not say how many channels" in error


def test_picking_channels(run):
    found, axes = run(network(3, 1, 1), save(FULL, "TZCYX"), "raw", "--pick-channels=1")
    assert axes == "TZYX"
    assert_allclose(found, expected(FULL[:, None, :, 1], 1)[:, 0], atol=1e-4)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_tiles_equal_one_run(run, rank, fixed, last):
    x, sides = FULL.swapaxes(1, 2)[(slice(2), slice(None), *[0] * (3 - rank))], (8, 10, 12)[-rank:]
    used = network(
        rank, 2, 3, ", ".join(map(str, sides)) if fixed else None, last, 2 if fixed else "N"
    )
    size = [] if fixed else ["--size", "x".join(map(str, sides[::-1]))]
    flags = "--axes", "TC" + "ZYX"[-rank:], "--tile", *size
    assert_allclose(run(used, x, "raw", *flags)[0], expected(x, 3), atol=1e-4)
    assert_classes(run(used, x, "segment", *flags)[0], expected(x, 3))


@pytest.mark.parametrize(
    "flags", [(), ("--size=12x10x16", "--overlap=2x1x5"), ("--provider=opencl",)]
)
def test_a_volume_that_is_thinner_than_a_tile(run, flags):
    found, _ = run(network(3, 1, 1), VOLUME, "raw", "--tile", *flags)
    assert_allclose(found, expected(VOLUME[None, None], 1)[0, 0], atol=1e-4)


def test_tiles_of_one_output_among_several(run, attempt):
    used = model("""(float[1, 1, D, H, W] x) => (float[1, 1, D, H, W] a, float[1, 1, D, H, W] b) {
        a = Neg(x)  b = Abs(a) }""")
    assert "Choose it with --tensor" in attempt(used, VOLUME, "raw", "--tile")[2]
    assert_allclose(run(used, VOLUME, "raw", "--tile", "--tensor=b")[0], VOLUME / 65535, 1e-6)
    with np.load(attempt(used, FULL[:, :, 0], "raw", "--axes=TZYX")[1][0]["output"]) as found:
        assert_allclose(found["a"][:, 0], FULL[:, :, 0] / -65535, 1e-6)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("made", [1, 21])
def test_an_ordinary_picture_in_tiles(attempt, made, last):
    Image.fromarray(rgb := RANDOM.integers(0, 256, (21, 150, 3), "u1")).save("a.png")
    used, logits = network(2, 3, made, "16, 16", last), expected(rgb.transpose(2, 0, 1)[None], made)
    _, (record,), _ = attempt(used, "a.png", "raw", "--tile")
    found = np.load(record["output"])["y"]
    assert_allclose(np.moveaxis(found, 3, 1) if last else found, logits, atol=1e-4)
    status, records, err = attempt(used, "a.png", "segment", "--tile")
    assert status == 0, err
    (record,) = records
    logits = np.concatenate([0 * logits, logits], 1) if made == 1 else logits
    assert_classes(np.array(Image.open(record["mask"]))[None], logits)


@pytest.mark.parametrize("how", [(), ("5,95",), ("zscore",)])
@pytest.mark.parametrize("dtype", [">u2", "i2", "f4", "f8"])
def test_normalizing_each_channel_of_each_time_point(run, dtype, how):
    x = (FULL // np.reshape([2, 50], (2, 1, 1)) // np.reshape([1, 2, 3], (3, 1, 1, 1, 1))).astype(
        dtype
    )
    if x.dtype.kind == "f":
        x[0, 0, 0, :2] = np.nan
    over = {"axis": (1, 3, 4), "keepdims": True}
    if how == ("zscore",):
        low = np.nanmean(x.astype(float), **over)
        high = low + np.nanstd(x.astype(float), **over)
    else:
        low, high = np.nanpercentile(x, (5, 95) if how else (1, 99.8), **over)
    used = unary("Identity", "float[1, 2, H, W]")
    found, _ = run(used, x, "raw", "--axes=TZCYX", "--normalize", *how)
    assert_allclose(found, (x - low) / (high - low), atol=1e-5)


def test_normalizing_a_png(run):
    Image.fromarray(grey := VOLUME[0] // 16).save("a.png")
    found, _ = run(unary("Identity", "float[1, 1, H, W]"), "a.png", "raw", "--normalize=0,100")
    assert_allclose(found, (grey - grey.min()) / np.ptp(grey), atol=1e-6)


def test_scale_mean_and_deviation(run):
    used, flags = (
        unary("Identity", "float[1, 2, D, H, W]"),
        ("--white=4095", "--mean=1,2", "--std=4"),
    )
    source = save(FULL, "TZCYX", imagej=True)
    wanted = (FULL / 4095 - np.reshape([1, 2], (2, 1, 1))) / 4
    assert_allclose(run(used, source, "raw", *flags)[0], wanted, atol=1e-5)
    assert_allclose(run(used, source, "image", *flags)[0], FULL, atol=0.02)
    found, _ = run(used, source, "image", "--output-range=auto", "--white=1000")
    assert_allclose(found, (FULL - FULL.min()) / np.ptp(FULL) * 1000, atol=1e-3)


def test_nan_stays_in_values_and_spoils_no_classes(run):
    x = (VOLUME / 65535).astype("f")
    x[4, 5:8, 5:8] = np.nan
    source, used = save(x, "ZYX"), network(3, 1, 3)
    assert_array_equal(run(unary("Identity", "float[1, 1, D, H, W]"), source, "image")[0], x)
    logits = expected(np.nan_to_num(x)[None, None], 3)
    assert_allclose(run(used, source, "raw", "--nan=0")[0].swapaxes(0, 1), logits[0], atol=1e-4)
    logits[0, 0][np.isnan(x)] = 99
    assert_classes(run(used, source, "segment")[0][None], logits)


def test_all_slices_have_the_same_threshold(run):
    x = np.full((40, 8, 8), 0.25, "f")
    x[-1, :4], x[-1, 0, 0] = -5.5, np.inf
    found, _ = run(unary("Identity", "float[1, 1, H, W]"), save(x, "ZYX"), "segment")
    assert_array_equal(found, x > 0)


@pytest.mark.parametrize("task", ["segment", "raw"])
def test_a_model_that_chooses_the_classes_itself(run, task):
    used = model("""(float[1, 2, D, H, W] x) => (int64[1, D, H, W] y) {
        y = ArgMax <axis = 1, keepdims = 0> (x) }""")
    assert_array_equal(run(used, save(FULL, "TZCYX"), task)[0], FULL.argmax(axis=2))


def test_a_model_that_trims_a_border(attempt, run):
    used = model("""(float[1, 1, D, H, W] x) => (float[1, 1, A, B, C] y)
        <int64[3] start = {2, 2, 2}, int64[3] stop = {-2, -2, -2}, int64[3] axes = {2, 3, 4}> {
        y = Slice(x, start, stop, axes) }""")
    source = save(VOLUME, "ZYX")
    assert "--border N" in attempt(used, source, "segment")[2]
    assert_array_equal(run(used, source, "image")[0], VOLUME[2:-2, 2:-2, 2:-2])
    assert_array_equal(run(used, source, "image", "--tile", "--border=2")[0], VOLUME)


def test_a_border_for_each_axis(attempt, run):
    used = model("""(float[1, 1, D, H, W] x) => (float[1, 1, D, B, C] y)
        <int64[2] start = {2, 1}, int64[2] stop = {-2, -1}, int64[2] axes = {3, 4}> {
        y = Slice(x, start, stop, axes) }""")
    given = used, save(VOLUME, "ZYX"), "image", "--tile", "--size=16x16x8"
    assert "--border 1x2x0" in attempt(*given)[2]
    assert_array_equal(run(*given, "--border=1x2x0")[0], VOLUME)


@pytest.mark.parametrize(
    "declared", ["uint8[1, 1, H, W]", "float[1, H, W, 3]", "uint16[1, 1, D, H, W]"]
)
def test_grey_stays_grey(run, declared):
    x = VOLUME // 257 * 257
    assert_allclose(run(unary("Identity", declared), save(x, "ZYX"), "image")[0], x, atol=0.02)


def test_classes_beyond_a_byte(run):
    found, _ = run(network(3, 1, 300), save(VOLUME, "ZYX"), "segment")
    assert found.dtype == np.uint16
    assert_classes(found[None], expected(VOLUME[None, None], 300))


@pytest.mark.parametrize("rank", [2, 3])
def test_classifying_each_sample(attempt, rank):
    used = model(f"""(float[N, 2, {SPACE[rank]}] x) => (float[N, 2] y) {{
        pooled = GlobalAveragePool(x)  y = Flatten(pooled) }}""")
    status, records, err = attempt(used, save(FULL, "TZCYX", imagej=True), "classify")
    assert status == 0, err
    means = FULL.mean(axis=(3, 4) if rank == 2 else (1, 3, 4)) / 65535
    assert len(records) == means.size // 2
    for record in records:
        row = means[tuple(record["position"].values())]
        assert record["top"][0]["index"] == row.argmax()
    assert_allclose(np.load(records[0]["output"])["scores"][..., 0], means.max(axis=-1), 1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_slice_gives_what_it_gives_as_a_picture(attempt, run, channels):
    used, flags = network(2, channels, 4, "16, 16"), ("--fit=letterbox", "--mean=0.5")
    found, _ = run(used, save(VOLUME, "ZYX"), "segment", *flags)
    for index in (0, 8):
        Image.fromarray(VOLUME[index]).save("a.png")
        mask = attempt(used, "a.png", "segment", *flags)[1][0]["mask"]
        assert np.mean(found[index] == np.array(Image.open(mask))) > 0.995


def test_padding_to_a_multiple(run):
    used = model("""(float[1, 1, D, H, W] x) => (float[1, 1, D, H, W] y)
        <float[5] s = {1, 1, 8, 8, 8}> {
        a = MaxPool <kernel_shape = [8, 8, 8], strides = [8, 8, 8]> (x)
        b = Resize(a, , s)  y = Min(x, b) }""")
    for flags in (["--pad-multiple=8"], ["--tile", "--size=16"]):
        assert_array_equal(run(used, save(VOLUME, "ZYX"), "image", *flags)[0], VOLUME)


@pytest.mark.parametrize("kind", ["imagej", "ome"])
@pytest.mark.parametrize("scale", [1, 2])
def test_the_voxel_size_is_kept(run, kind, scale):
    stated = {"spacing": 2.5, "unit": "um", "finterval": 30}
    if kind == "ome":
        stated = {
            "PhysicalSizeX": 0.25,
            "PhysicalSizeY": 0.5,
            "PhysicalSizeZ": 2.5,
            "TimeIncrement": 30,
        }
    save(FULL, "TZCYX", resolution=(4, 2), metadata=stated, **{kind: True})
    used = model(f"""(float[1, 2, D, H, W] x) => (float[1, 2, A, B, C] y)
        <float[5] s = {{1, 1, {scale}, 1, {scale}}}> {{ y = Resize(x, , s) }}""")
    assert_array_equal(run(used, "a.tif", "image")[0], FULL.repeat(scale, 1).repeat(scale, 4))
    with tifffile.TiffFile("out/a.image.tif") as file:
        found = file.imagej_metadata
        assert file.pages.first.resolution == (4 * scale, 2)
    assert (found["spacing"], found["unit"], found["finterval"]) == (2.5 / scale, "um", 30)


@pytest.mark.parametrize("flags", [(), ("--tile", "--size=32")])
@pytest.mark.parametrize(
    ("shape", "channels"), [((64, 64), 1), ((64, 64), 3), ((64, 64, 3), 3), ((5, 64, 64), 1)]
)
def test_every_finite_float_comes_through(attempt, shape, channels, flags):
    x = RANDOM.integers(0, 2**32, shape, "u4").view("f")
    x[~np.isfinite(x)] = np.finfo("f").max
    save(x, photometric="rgb" if shape[-1] == 3 else "minisblack")
    _, (record,), _ = attempt(
        unary("Identity", f"float[1, {channels}, H, W]"), "a.tif", "image", *flags
    )
    assert_array_equal(tifffile.imread(record["output"]), x, strict=True)


def test_saving_the_input(attempt):
    _, (record,), _ = attempt(network(3, 1, 2), save(VOLUME, "ZYX"), "segment", "--save-input=in")
    assert_allclose(tifffile.imread(record["input"]), VOLUME / 65535, 1e-6)


@pytest.mark.parametrize(
    ("used", "source", "flags", "message"),
    [
        ((3, 1, 2), lambda: save(FULL, "TZCYX"), ["raw"], "with 2 channels, but the model takes 1"),
        ((3, 1, 2), lambda: save(VOLUME, "TYX"), ["raw"], "If one of its axes is Z"),
        ((3, 1, 2), lambda: FULL[:, :, 0], ["raw"], "as in --axes TZYX"),
        ((2, 1, 2), lambda: FULL[:, :, 0], ["raw"], "as in --axes TZYX"),
        ((2, 1, 2), lambda: VOLUME[..., :2], ["raw"], "as in --axes YXC"),
        ((3, 1, 2), lambda: VOLUME, ["raw", "--axes=ZCYX"], "names 4 axes"),
        ((3, 1, 2), lambda: VOLUME, ["raw", "--pick-channels=1"], "run from 0 to 0"),
        ((3, 1, 2), lambda: VOLUME * 1j, ["raw", "--axes=ZYX"], "integer or float"),
        ((3, 1, 2), lambda: VOLUME, ["raw", "--fit=crop"], "--fit is for a 2-D model"),
        ((3, 1, 2), lambda: VOLUME, ["raw", "--tile", "--size=8x8"], "Pass it as WxHxD"),
        ((3, 1, 2), lambda: VOLUME, ["raw", "--tile", "--size=8x6x4", "--overlap=3"], "8x6x4 tile"),
        ((2, 1, 2), lambda: VOLUME, ["raw", "--size=8x8x8"], "--size has a depth"),
        ((3, 1, 2, "8, 8, 8"), lambda: VOLUME, ["segment"], "Pass --tile"),
        ((2, 1, 2), lambda: save(VOLUME, "ZYX"), ["detect", "--head=yolov8"], "--task detect does"),
    ],
)
def test_what_cannot_run_is_refused_with_a_cure(attempt, used, source, flags, message):
    status, records, err = attempt(network(*used), source(), *flags)
    assert (status, records) == (1, [])
    assert message in err
    assert not list(Path().glob("out/*"))


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}, {"compression": "zlib"}])
def test_a_file_that_is_cut_off_stops_no_other(attempt, options):
    Path("in").mkdir()
    content = Path(save(VOLUME, "ZYX", "in/b.tif", **options)).read_bytes()
    Path("in/a.tif").write_bytes(content[: len(content) // 2])
    Image.fromarray(VOLUME[0]).save("in/c.png")
    status, records, err = attempt(network(3, 1, 2), "in", "segment")
    assert (status, [record["source"][3:] for record in records]) == (1, ["b.tif"])
    assert "a.tif: it is cut off" in err and "c.png: " in err
    assert [path.name for path in Path("out").iterdir()] == ["b.segment.tif"]


def test_an_ome_file_whose_slices_are_missing(attempt):
    stated = tifffile.tiffcomment(save(VOLUME, "ZYX", ome=True))
    tifffile.tiffcomment("a.tif", stated.replace('SizeZ="9"', 'SizeZ="12"'))
    status, _, err = attempt(network(3, 1, 2), "a.tif", "segment")
    assert status == 1 and "slices that are missing" in err


def test_alpha_is_not_normalized(attempt, run):
    rgba = np.dstack([np.moveaxis(VOLUME[:3], 0, 2), np.full((20, 24), 65535, "u2")])
    given = unary("Identity", "float[1, 3, H, W]"), save(rgba, photometric="rgb"), "raw"
    assert "--pick-channels" in attempt(*given, "--normalize")[2]
    assert run(*given, "--normalize", "--pick-channels=0,1,2")[1] == "CYX"


def test_results_are_neither_replaced_nor_read_as_inputs(attempt, command):
    onnx.save(network(3, 1, 2), "m.onnx")
    words = "run", "m.onnx", Path(save(VOLUME, "ZYX")).parent, "--task=raw", "-o=."
    assert command(*words)[0] == 0
    assert "a.raw.tif exists" in command(*words)[2]
    assert len(command(*words, "--force")[1].splitlines()) == 1


@pytest.mark.parametrize("words", ["export a.onnx", "doctor", "bench", "compile m.onnx -o a"])
def test_other_commands_refuse_a_depth(command, words):
    status, _, err = command(*words.split(), "--size=8x8x8")
    assert status == 2 and "has a depth" in err
