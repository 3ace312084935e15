"""The matrix units. Without their cards they are emulated, which cannot confirm a lane layout."""

import dataclasses
import types
import warnings

import numpy as np
import onnx
import pytest
from PIL import Image

import clbridge as cb
from clbridge.cli import checks
from clbridge.compiler import units
from clbridge.compiler.methods import matrix_units
from clbridge.compiler.target import Target
from clbridge.opencl import profiles, programs, tracing
from clbridge.opencl.queues import info_of
from clbridge.plans.programs import Program
from tests.compiler.test_precision import NETWORKS, check_in_half
from tests.support import gpu_programs, machine, planning
from tests.support.graphs import Graph, assert_agree
from tests.support.memory import buffer_of
from tests.support.planning import AMPERE, CARD, TURING, UNIT_CARDS

pytestmark = [
    pytest.mark.sweep(sample=1),
    pytest.mark.filterwarnings("error::clbridge.errors.MatrixUnitWarning"),
]

UNIT = {"matrix_unit": "nvidia"}
TILES = {
    (card.matrix_unit, tile): None
    for card in UNIT_CARDS.values()
    for tile in gpu_programs.unit_tiles(card)
}
each_unit = pytest.mark.parametrize("unit", units.UNITS)


class Layers(Graph):
    """Float16 layers on small integers. Their sums are exact, and so are their outputs."""

    def __init__(self, unit="nvidia"):
        super().__init__()
        self.noise, self.options = np.random.default_rng(0), {"matrix_unit": unit}

    def values(self, *shape):
        return self.noise.integers(-2, 3, shape).astype("f2")

    def picture(self, batch, channels, *size):
        """An activation with its channels last, which the compiler may pad."""
        x = self.node("Neg", self.input(self.values(batch, *size, channels)))
        return self.node("Transpose", x, perm=[0, len(size) + 1, *range(1, len(size) + 1)])

    def conv(self, x, channels, filters, window, op_type="Conv", groups=1, **attributes):
        counts = (
            (filters, channels // groups) if op_type == "Conv" else (channels, filters // groups)
        )
        w, bias = self.weight(self.values(*counts, *window)), self.weight(self.values(filters))
        return self.node(op_type, x, w, bias, group=groups, **attributes)

    def session(self, queue, outputs, **options):
        model = self.model(dict.fromkeys(outputs, np.dtype("f2")))
        provider = "opencl", self.options | options
        return cb.Session(queue, model, provider=provider, cpu_fallback=False)

    def launched(self, session, outputs):
        """The kernels of a run, whose results must be exactly ONNX Runtime's."""
        with tracing.recording() as trace:
            found = session.run(self.feeds)
        assert_agree(found, self.expected(outputs), 0)
        return [command.name for command in trace.commands if command.layer]

    def on_unit(self, queue, outputs):
        return self.launched(self.session(queue, outputs), outputs).count("matrix")


def needs_room(queue, unit, tile):
    if not tile.valid_on(Target(info_of(queue).profile, matrix_unit=unit)):
        pytest.skip("the device has too little local memory for this tile")


def each_tile():
    """A slow driver runs the smallest tile, with each way of copying."""
    cases = [
        pytest.param(unit, tile, marks=[pytest.mark.long] * (machine.BRIEF and tile.pixels > 32))
        for unit, tile in TILES
    ]
    return pytest.mark.parametrize(("unit", "tile"), cases, ids=str)


@pytest.mark.kernels
@pytest.mark.sweep(sample=2)
@each_tile()
def test_a_tile(queue, poisoned_arena, unit, tile):
    """The pixels, the columns and the channels each end in a part of a tile or a chunk."""
    needs_room(queue, unit, tile)
    g = Layers(unit)
    x = g.picture(1, 22, tile.pixels // 8 + 1, 8)
    y = g.node("Relu", g.conv(x, 22, tile.columns + 3, (3, 2), pads=[1, 0, 1, 1]))
    with gpu_programs.using(tile):
        assert g.on_unit(queue, [y]) == 1


@pytest.mark.kernels
def test_the_form_for_turing(queue, poisoned_arena, monkeypatch):
    monkeypatch.setattr(matrix_units, "_NEWEST", 75)
    g = Layers()
    session = g.session(queue, [y := g.conv(g.picture(1, 16, 5, 7), 16, 24, (2, 2))])
    (check,) = session._engine.planner._foresee({}).bound.plan.checks
    assert {"-DCAPABILITY=75", "-DASYNC=0", "-DEMULATED=1"} <= set(check.program.options)
    assert "matrix" in g.launched(session, [y])


def _strided(g):
    x = g.picture(2, 16, 7, 9)
    return g.conv(x, 16, 9, (3, 3), strides=[2, 1], dilations=[1, 3], pads=[2, 1, 0, 3])


def _activations(g):
    a, b = (g.node("Neg", g.input(g.values(*shape))) for shape in ((2, 1, 11, 21), (3, 21, 19)))
    return g.node("MatMul", a, b)


KINDS = {
    "strides and dilations": _strided,
    "planar input": lambda g: g.conv(g.input(g.values(1, 19, 4, 5)), 19, 8, (2, 3), pads=[1] * 4),
    "groups": lambda g: g.conv(g.picture(1, 48, 4, 4), 48, 18, (1, 2), groups=2),
    "one axis": lambda g: g.conv(g.picture(3, 17, 21), 17, 11, (5,), strides=[2], pads=[4, 1]),
    "three axes": lambda g: g.conv(g.picture(1, 16, 3, 3, 4), 16, 8, (2, 2, 2), pads=[1, 0, 1] * 2),
    "transposed": lambda g: g.conv(
        g.picture(1, 16, 4, 3), 16, 3, (4, 4), "ConvTranspose", strides=[2, 2], pads=[1] * 4
    ),
    "two activations": _activations,
    "gemm": lambda g: g.node(
        "Gemm", g.input(g.values(33, 10)), g.weight(g.values(9, 33)), transA=1, transB=1
    ),
}


@pytest.mark.kernels
@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("kind", list(KINDS)[1::3] if machine.BRIEF else KINDS)
@each_unit
def test_layers_of_every_kind(queue, poisoned_arena, unit, kind):
    g = Layers(unit)
    assert g.on_unit(queue, [KINDS[kind](g)]) == 1


@pytest.mark.skipif(machine.BRIEF, reason="each case is another program")
@each_unit
def test_bias_activation_and_residual_stay_fused(queue, unit):
    g = Layers(unit)
    x = g.node("Transpose", g.input(g.values(1, 6, 6, 16)), perm=[0, 3, 1, 2])
    y = g.node("Relu", g.node("Add", g.conv(x, 16, 16, (3, 3), pads=[1] * 4), x))
    assert g.launched(g.session(queue, [y]), [y]) == ["matrix"]


@pytest.mark.skipif(machine.BRIEF, reason="each case is another program")
def test_a_long_sum_on_a_float32_input(queue, poisoned_arena):
    g, a, b = Graph(), np.full((20, 20_003), 0.75, "f"), np.full((20_003, 24), 0.625, "f")
    y = g.node("MatMul", g.input(a), g.weight(b))
    provider = "opencl", UNIT | {"precision": "float16"}
    session = cb.Session(queue, g.model({y: a.dtype}), provider=provider)
    assert "1 layer(s) run on" in session.provider_reason
    np.testing.assert_allclose(session.run(a)[y].get(), 20_003 * 0.75 * 0.625, 1e-6)
    with pytest.raises(cb.BridgeError, match=r"MatMul node .* overflows in half"):
        session.run(a * 1e5)


def methods_of(shapes, dtype="f2", profile=AMPERE, **settings):
    g, (a, b) = Graph(), (np.ones(shape, dtype) for shape in shapes)
    model = g.model({g.node("MatMul", g.input(a), g.weight(b)): a.dtype})
    layers = planning.compiled(model, [a], profile, matrix_unit="nvidia", **settings).layers
    return [type(layer.method).__name__ for layer in layers if hasattr(layer, "method")]


def test_small_layers_and_float32_take_the_ordinary_kernels():
    assert methods_of([(64, 32), (32, 32)]) == methods_of([(64, 32), (32, 32)], "f", half=True)
    assert methods_of([(64, 32), (32, 32)]) == ["UnitTile"]
    assert methods_of([(64, 32), (32, 32)], "f") == ["Tiled"]
    assert methods_of([(64, 32), (32, 4)]) == methods_of([(64, 6), (6, 32)]) == ["Tiled"]
    assert methods_of([(2, 32), (32, 32)]) == ["MatrixVector"]
    assert methods_of([(64, 32), (32, 32)], profile=AMPERE._replace(group_limit=64)) == ["Tiled"]


def test_only_a_card_with_the_unit_gets_its_instructions():
    def options(profile):
        source, feed = gpu_programs.layer_model(8, 32, 3, dtype="f2")
        (check,) = planning.compiled(source, feed, profile, matrix_unit="nvidia").plan.checks
        return set(check.program.options)

    assert {"-DEMULATED=0", "-DASYNC=1"} <= options(AMPERE)
    assert {"-DEMULATED=0", "-DASYNC=0", "-DCAPABILITY=75"} <= options(TURING)
    assert "-DEMULATED=1" in options(CARD)
    chosen = [[units.unit_for(p, o) for o in ("auto", "true", "false")] for p in (AMPERE, CARD)]
    assert chosen == [[None, "nvidia", None], [None] * 3]


def fake_card(name, extensions, vendor_id, **facts):
    return types.SimpleNamespace(
        name=name,
        extensions=extensions,
        type=4,
        vendor_id=vendor_id,
        max_work_group_size=1024,
        max_work_item_sizes=[1024, 1024, 64],
        local_mem_size=49152,
        max_compute_units=30,
        native_vector_width_float=1,
        single_fp_config=255,
        max_mem_alloc_size=2**31,
        global_mem_size=2**33,
        **facts,
    )


@pytest.mark.sweep(sample=5)
@pytest.mark.parametrize(
    ("name", "capability", "unit"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), None),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), None),
        ("NVIDIA GeForce RTX 2060", (7, 5), "nvidia"),
        ("Tesla T4", (7, 5), "nvidia"),
        ("NVIDIA GeForce RTX 5090", (12, 0), "nvidia"),
    ],
)
def test_which_cards_have_it(name, capability, unit):
    major, minor = capability
    facts = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    card = fake_card(name, "cl_nv_device_attribute_query", 0x10DE, warp_size_nv=32, **facts)
    profile = profiles.profile_of(card)
    assert (profile.vendor, profile.wave, profile.matrix_unit) == ("nvidia", 32, unit)


@pytest.mark.sweep(sample=6)
@pytest.mark.parametrize(
    ("name", "wave", "unit"),
    [
        ("gfx1030", 32, None),
        ("gfx1100", 32, "rdna3"),
        ("gfx1151:xnack-", 32, "rdna3"),
        ("gfx1100", 64, None),
        ("gfx1201", 32, "rdna4"),
        ("gfx1250", 32, None),
    ],
)
def test_which_of_amds_cards_have_one(name, wave, unit):
    card = fake_card(name, "cl_amd_device_attribute_query", 0x1002, wavefront_width_amd=wave)
    assert profiles.profile_of(card).matrix_unit == unit


@pytest.mark.sweep(sample=3)
@pytest.mark.parametrize(("sizes", "unit"), [([8, 16, 32], "arc"), ([16, 32], "xe2"), ([], None)])
def test_which_of_intels_cards_have_one(monkeypatch, sizes, unit):
    monkeypatch.setattr(profiles.drivers, "query", lambda *_: np.uintp(sizes).tobytes())
    extension = "cl_intel_subgroup_matrix_multiply_accumulate"
    assert profiles.profile_of(fake_card("Arc", extension, 0x8086)).matrix_unit == unit
    assert profiles.profile_of(fake_card("Iris", "", 0x8086)).matrix_unit is None


def test_the_option(queue):
    g = Layers()
    y = g.node("Neg", g.input(g.values(3)))
    assert "No layer runs on the" in g.session(queue, [y]).provider_reason
    assert "matrix unit" not in g.session(queue, [y], matrix_unit=False).provider_reason
    with pytest.raises(ValueError, match=r"matrix_unit must be one of 'auto', .*'nvidia'"):
        g.session(queue, [y], matrix_unit="tensor")
    with pytest.raises(ValueError, match="needs the GPU variant"):
        g.session(queue, [y], kernels="cpu")
    if not info_of(queue).profile.matrix_unit:
        with pytest.warns(RuntimeWarning, match="has no matrix unit"):
            assert "has no matrix unit" in g.session(queue, [y], matrix_unit=True).provider_reason


#: Each is some text of the kernel, what takes its place, and what the session then says.
FAULTS = {
    "a wrong lane layout": (
        "lane / 4 + e / 2 % 2 * 8",
        "lane / 4 + e / 4 * 8",
        "sums of its check",
    ),
    "a failed build": ("#define UNIT_DEPTH 16", "#error planted", r"did not build \(.*planted"),
    "rdna3": ("return 2 * e + lane / 16", "return e + lane / 16 * 8", "sums of its check"),
    "rdna4": ("return lane / 16 * 8 + e", "return lane / 16 + 2 * e", "sums of its check"),
    "arc": ("k + 2 * LANE;", "k + LANE;", "sums of its check"),
    "xe2": ("(k + LANE, column / 8", "(k + LANE % 8, column / 8", "sums of its check"),
    "a weak wait": ("stages, STAGES - 2)", "stages, STAGES - 1)", "sums of its check"),
    "unmasked channels": ("LESSER(now.channels, 8)", "8", "sums of its check"),
}


@dataclasses.dataclass(frozen=True)
class Faulty(Program):
    fault: str = ""

    @property
    def source(self):
        old, new, _ = FAULTS[self.fault]
        assert old in super().source
        return super().source.replace(old, new)


@pytest.fixture
def plant(monkeypatch):
    def plant(fault, real=programs.build):
        def build(context, device, program):
            if "-DEMULATED=1" in program.options:
                program = Faulty(*dataclasses.astuple(program), fault)
            return real(context, device, program)

        monkeypatch.setattr(programs, "build", build)
        return FAULTS[fault][2]

    return plant


@pytest.mark.sweep(sample=2)
@pytest.mark.parametrize("fault", list(FAULTS)[:2] if machine.BRIEF else FAULTS)
def test_the_check_rejects_a_fault(queue, plant, fault):
    reason, g = plant(fault), Layers(fault if fault in units.UNITS else "nvidia")
    y = g.conv(g.picture(1, 22, 5, 7), 22, 24, (2, 2))
    with pytest.warns(RuntimeWarning, match=reason) as caught:
        session = g.session(queue, [y])
    assert str(caught[-1].message) in session.provider_reason
    assert "runs on the portable kernels" in session.provider_reason
    launched = g.launched(session, [y])
    assert "convolve" in launched and "matrix" not in launched


def test_the_check_rejects_a_fault_in_attention(queue, plant):
    reason, g = plant("a wrong lane layout"), Layers()
    q, k, v = (g.input(g.values(*shape) / 4) for shape in ((9, 16), (16, 12), (12, 16)))
    y = g.node("MatMul", g.node("Softmax", g.node("MatMul", q, k)), v)
    with pytest.warns(RuntimeWarning, match=reason):
        session = g.session(queue, [y])
    assert_agree(session.run(g.feeds), g.expected([y]), 2e-3)


@pytest.mark.parametrize("fault", list(FAULTS)[:2])
def test_the_doctor_says_why(command, choice_of_device, plant, monkeypatch, tmp_path, fault):
    monkeypatch.setenv("PYOPENCL_CTX", choice_of_device)
    warnings.simplefilter("ignore", RuntimeWarning)
    plant(fault)
    request = {
        "check": "families",
        "options": UNIT,
        "families": ["half"],
        "opencl": choice_of_device,
    }
    verdict = checks.verdict(request)["parts"]["half"]
    assert verdict["status"] == "WARNING" and "unit is not used, because" in verdict["detail"]
    onnx.save(gpu_programs.layer_model(5, 16, 3, dtype="f2")[0], path := tmp_path / "model.onnx")
    status, out, _ = command("doctor", path, "--provider-option", "matrix_unit=nvidia")
    assert status == 0 and "unit is not used, because" in " ".join(out.split())


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="each method is another program")
def test_tuning_compares_the_unit_with_the_portable_tile(queue, tmp_path, monkeypatch):
    monkeypatch.setenv("CLBRIDGE_CACHE", str(tmp_path))
    g = Layers()
    session = g.session(queue, [y := g.conv(g.picture(1, 22, 9, 9), 22, 24, (3, 3))], tune="inf")
    g.launched(session, [y])
    (stored,) = (tmp_path / "tuning").iterdir()
    assert all(text in stored.read_text() for text in ("gpu, nvidia", "ahead=0", "Tiled("))


@pytest.mark.long
@pytest.mark.parametrize("name", [*NETWORKS, "resnet50"])
@each_unit
def test_every_model(request, queue, data, poisoned_arena, unit, name):
    session = check_in_half(request, queue, data, name, matrix_unit=unit)
    assert "layer(s) run on the" in session.provider_reason


def iou(a, b):
    common = np.prod(np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0))
    return common / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - common)


@pytest.mark.sweep
@pytest.mark.skipif(machine.BRIEF, reason="whole models take this driver too long to build")
@pytest.mark.parametrize(
    "unit",
    ["rdna3", *(pytest.param(u, marks=pytest.mark.long) for u in units.UNITS if u != "rdna3")],
)
def test_a_frame_becomes_detections_and_an_enlarged_region(queue, data, unit):
    planes = np.full((1080, 1920, 3), 128, "u1")
    for name, left, side in ("astronaut", 0, 1080), ("chelsea", 1100, 800):
        picture = Image.open(data / "photos" / f"{name}.png").convert("RGB").resize((side, side))
        planes[:side, left : left + side] = np.array(picture.convert("YCbCr"))
    frame = buffer_of(queue, np.r_[planes[..., 0].ravel(), planes[::2, ::2, 1:].ravel()])
    fmt = cb.FrameFormat("nv12", 1920, 1080, matrix="bt601", range="full")

    def detect(session):
        spec = cb.PreprocessSpec(416, 416, fit="letterbox", channels="bgr", scale=1)
        outputs = session.run(cb.Preprocessor(queue, spec)(frame, fmt))
        return cb.detect(outputs, "yolox", geometry=spec.geometry(fmt), score=0.5).get()[0]

    def enlarge(session):
        region = dataclasses.replace(fmt, roi=(400, 200, 128, 128))
        (y,) = session.run(
            cb.Preprocessor(queue, cb.PreprocessSpec(128, 128))(frame, region)
        ).values()
        return cb.to_frame(y, cb.FrameFormat("rgb", y.shape[3], y.shape[2])).get().astype(int)

    def both(task, name):
        """The result on the unit, and ONNX Runtime's in float32."""
        path, provider = (
            data / "models" / f"{name}.onnx",
            ("opencl", {"precision": "float16", "matrix_unit": unit}),
        )
        session = cb.Session(queue, path, provider=provider, cpu_fallback=False)
        with tracing.recording() as trace:
            found = task(session)
        layers = {
            (c.name, c.layer) for c in trace.commands if c.layer and "Conv" in c.layer.op_type
        }
        on_unit = sum(layer.operations for kernel, layer in layers if kernel == "matrix")
        assert on_unit > 0.7 * sum(layer.operations for _, layer in layers)
        return found, task(cb.Session(queue, path, provider="cpu"))

    ours, theirs = both(detect, "yolox_nano")
    assert len(theirs["xyxy"]) >= 2
    assert ours["class_id"].tolist() == theirs["class_id"].tolist()
    assert min(map(iou, ours["xyxy"], theirs["xyxy"])) >= 0.95
    ours, theirs = both(enlarge, "waifu2x_upconv7")
    assert theirs.shape[1] > 200 and theirs.std() > 10
    assert abs(ours - theirs).max() <= 2
