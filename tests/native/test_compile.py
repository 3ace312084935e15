"""The command itself: what it writes, and what it refuses."""

import ctypes
import subprocess

import onnx
import pytest

from clbridge.cli import images
from tests.support import c_host, machine, small_models
from tests.support.c_host import STRICT, run, tool
from tests.support.memory import noise
from tests.support.models import model

pytestmark = pytest.mark.native
FREE = "(float[N, 4] x, int64[1] to) => (float[K] y) { y = Reshape(x, to) }"


@pytest.mark.sweep
def test_the_same_bytes_with_no_driver(tmp_path):
    onnx.save(model(small_models.DETECTOR), tmp_path / "m.onnx")
    program = (
        "import sys, pyopencl, clbridge.cli\npyopencl.Context = sys.modules['onnxruntime'] = None\n"
        "sys.exit(clbridge.cli.main(sys.argv[1:]))"
    )
    flags = [
        "--task",
        "detect",
        "--head",
        "boxes",
        "--format",
        "nv12",
        "--provider-option",
        "precision=float16",
    ]
    for seed in "12":
        words = "compile", tmp_path / "m.onnx", "-o", tmp_path / seed / "net", *flags
        done = machine.python("-c", program, *words, PYTHONHASHSEED=seed)
        assert done.returncode == 0, done.stderr
    first, second = ({p.name: p.read_bytes() for p in (tmp_path / n).iterdir()} for n in "12")
    assert first == second
    assert set(first) == {"net.h", "net.c", "net.weights", "clbridge.h", "clbridge.c"}


def test_names_and_labels_stay_text(compiled, tmp_path):
    names = ['a"); int x; /* \\', "*/ ??/ %s%n {0}", "Zoë 猫1"]
    network = model("(float[3] x) => (float[3] y) { [n] y = Neg(x) }")
    (node,), graph = network.graph.node, network.graph
    graph.input[0].name = node.input[0] = names[0]
    graph.output[0].name = node.output[0] = node.name = names[1] + "\n#error"
    (tmp_path / "labels.txt").write_text("\n".join(names), "utf-8")
    lib = c_host.library(compiled(network, "--labels", tmp_path / "labels.txt"))
    lib.clb_label.restype, net = ctypes.c_char_p, c_host.Model.in_dll(lib, "net")
    assert [lib.clb_label(ctypes.byref(net), n) for n in range(4)] == [
        *map(str.encode, names),
        None,
    ]
    assert [slot.name.decode() for slot in net.slots[:2]] == [names[0], node.name]


@pytest.mark.sweep
def test_it_is_cpp_too_and_versions_do_not_mix(compiled):
    target = compiled(small_models.enlarger(), "--task image --tile --border 1 --format nv12")
    sources = target.with_suffix(".c"), target.with_name("clbridge.c")
    run(
        tool("c++"),
        "-x",
        "c++",
        "-std=c++11",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-fsyntax-only",
        *sources,
    )
    run("cc", "-std=c99", *STRICT, "-O2", "-shared", "-fPIC", sources[1], "-o", target)
    assert target.stat().st_size < 60_000
    header = target.with_name("clbridge.h")
    header.write_text(
        header.read_text().replace("#define CLB_VERSION 0x", "#define CLB_VERSION 0x1")
    )
    for source in sources:
        done = subprocess.run(["cc", "-fsyntax-only", source], capture_output=True, text=True)
        assert done.returncode and "Run clbridge compile again" in done.stderr


@pytest.mark.parametrize(
    ("network", "flags", "cause"),
    [
        (FREE, "", "Pass --dim N=N, or --shape x="),
        (FREE, "--dim N=2", "--constant to=VALUE"),
        (FREE, "--dim N=2 --constant to=1.5", "cannot hold that constant"),
        (FREE, f"--dim N=2 --constant to={10**30}", "cannot hold that constant"),
        (FREE, "--dim N=2 --constant to=8 --shape y=7", "'y' is float32[8]"),
        (small_models.DETECTOR, "--stages --task detect --format rgb --shape boxes=1x9x4", "Leave"),
        (FREE, "--shape x=2x5", "its shape cannot be [2, 5]"),
        (FREE, "--dim N=2 --constant to=8 --state x=y", "A compiled state cannot change"),
        (FREE, "--stages", "it needs --format"),
        (FREE, "--task classify", "--format nv12"),
        (FREE, "--provider-option tune=1", "only --provider-option"),
        ("(float[2, 2] x) => (float y) { [d] y = Det(x) }", "", "Det node 'd' needs it because"),
        (
            "(bool[9] x) => (int64[1, K] y) { [find] y = NonZero(x) }",
            "",
            "NonZero node 'find' has a size that depends on the data",
        ),
        (small_models.CLASSIFIER, "--task classify --format rgb", "--softmax or --no-softmax"),
        (small_models.DETECTOR, "--task detect --format rgb", "which head this is"),
        (small_models.enlarger(), "--task image --format rgb --tile", "Pass --border"),
        (small_models.enlarger(), "--task image --format rgb", "--tile or --frame-size"),
        (small_models.copier("1, 3, 8, 8"), "--task image --format rgb", "Pass --frame-size"),
        (small_models.copier("1, 1, 8, 8"), "--task segment --format rgb", "Pass --threshold"),
    ],
)
def test_refusals(compiled, network, flags, cause):
    compiled(network, flags, refused=cause)


@pytest.mark.parametrize("name", ["a-b", "net.c", "clbridge", "int", "string"])
def test_a_name_must_suit_c(compiled, name):
    compiled(FREE, name=name, refused="cannot name the model in C")


def test_a_sample_settles_the_guesses(compiled, tmp_path):
    images.save(path := tmp_path / "a.png", noise(0, (20, 30, 3)), None)
    for network, flags, stated in [
        (small_models.CLASSIFIER, "--task classify", "--softmax"),
        (small_models.enlarger(), "--task image --tile --size 48", "--border 1"),
    ]:
        guessed, told = (
            compiled(network, flags, "--format nv12", *x) for x in (("--sample", path), [stated])
        )
        assert guessed.with_suffix(".c").read_bytes() == told.with_suffix(".c").read_bytes()


def test_only_its_own_files_are_replaced(command, tmp_path):
    onnx.save(model(small_models.CLASSIFIER), tmp_path / "m.onnx")
    words = "compile", tmp_path / "m.onnx", "-o", tmp_path / "net"
    (mine := tmp_path / "net.c").write_text("int main;")
    status, _, err = command(*words)
    assert (status, mine.read_text()) == (1, "int main;") and "--force" in err
    assert command(*words, "--force")[0] == command(*words)[0] == 0
