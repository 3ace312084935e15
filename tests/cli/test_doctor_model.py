import re

import numpy as np
import onnx
import pytest

import clbridge as cb
from clbridge.cli import agreement
from clbridge.compiler.ops import RULES
from tests.support.graphs import Graph
from tests.support.models import model

CHAIN = """(float[N, 3, H, W] x) => (float[N, 3, H, W] y, float[N, 3, H, W] z) {
    a = Neg(x)  b = Exp(a)  c = Sqrt(b)  y = Add(c, x)  z = Abs(a) }"""
TOKENS = """(int64[batch, S] ids, int64[batch, S] attention_mask, float[2, 3] table, int64 rate)
    => (float[batch, S, 3] y, int64[batch, S] z) {
    y = Gather(table, ids)  z = Mul(attention_mask, rate) }"""


@pytest.fixture
def doctor(command, tmp_path):
    def doctor(graph, *flags):
        onnx.save(model(graph) if isinstance(graph, str) else graph, tmp_path / "model.onnx")
        return command("doctor", tmp_path / "model.onnx", *flags)

    return doctor


@pytest.fixture
def wrong_sqrt(monkeypatch):
    monkeypatch.setitem(RULES, "Sqrt", lambda g, node, x: g.map("mul", g.map("sqrt", x), 1.002))


@pytest.fixture
def fed(monkeypatch):
    """The inputs of the last session's first run."""
    seen, sessions = {}, []

    def run(self, inputs, real=cb.Session.run):
        if self not in sessions:
            sessions.append(self)
            seen.update({name: tensor.get() for name, tensor in inputs.items()})
        return real(self, inputs)

    monkeypatch.setattr(cb.Session, "run", run)
    return seen


def test_a_real_model_with_free_dimensions(command, data):
    status, out, err = command("doctor", data / "models" / "yunet_n_dynamic.onnx")
    assert status == 0, out + err
    assert len(re.findall(r"^   ok +'", out, re.M)) == 12
    assert "Provider   opencl" in out and "Nodes left to the CPU: none" in out


def test_a_planted_fault_is_traced_to_its_layer(doctor, wrong_sqrt):
    status, out, _ = doctor(CHAIN)
    assert status == 1
    assert re.findall(r"^   (\w+) +'(\w)'", out, re.M) == [("FAILED", "y"), ("ok", "z")]
    assert "first layer that differs is the Sqrt node that makes 'c', number 3 of 5" in out
    assert "may not be the cause" not in out and "gradually" not in out


def test_a_difference_that_builds_up_is_told_from_a_fault(doctor, monkeypatch):
    monkeypatch.setitem(RULES, "Neg", lambda g, node, x: g.map("mul", x, -1.00004))
    graph = "(float[9] x) => (float[9] y) { a = Neg(x)  b = Neg(a)  c = Neg(b)  y = Neg(c) }"
    status, out, _ = doctor(graph)
    assert (status, "that makes 'c'" in out, "grew gradually" in out) == (1, True, True)


def test_another_provider_and_the_tolerance_for_float16(doctor, wrong_sqrt):
    status, out, _ = doctor(CHAIN, "--provider", "cpu")
    assert (status, "Provider   cpu" in out) == (0, True)
    status, out, _ = doctor(CHAIN, "--provider-option", "precision=float16")
    assert (status, "Tolerance  0.01 " in out) == (0, True)


def test_other_magnitudes_reveal_an_overflow_and_a_fault(doctor, monkeypatch):
    g = Graph()
    y = g.node("MatMul", g.input(np.ones((9, 32), "f")), g.weight(np.full((32, 32), 30, "f")))
    y = g.node("MatMul", g.node("Relu", y), g.weight(np.full((32, 8), 1e-3, "f")))
    source = g.model({y: np.dtype("f")})
    half = "--provider-option=precision=float16", "--provider-option=kernels=gpu"

    def statuses(*flags):
        status, out, _ = doctor(source, *flags)
        assert status == 0
        return re.findall(r"^   (\w+) +Inputs up to", out, re.M), " ".join(out.split())

    assert statuses()[0] == ["ok"] * 3
    found, text = statuses(*half)
    assert found == ["ok", "WARNING", "WARNING"]
    assert "up to 255: The MatMul node that makes 'v0_0'" in text and "--input NAME=FILE" in text
    assert statuses(*half, "--input", "x0=1")[0] == []
    monkeypatch.setitem(RULES, "Relu", lambda g, node, x: g.map("min", x, 1e6))
    found, text = statuses()
    assert found == ["ok", "ok", "WARNING"] and "65,000: 'v2_0' differs" in text


def test_a_fault_that_goes_away_when_layers_are_outputs(doctor, monkeypatch):
    def run(self, inputs, real=cb.Session.run):
        outputs = real(self, inputs)
        if "c" not in outputs:
            outputs["y"].set(outputs["y"].get() + 1)
        return outputs

    monkeypatch.setattr(cb.Session, "run", run)
    status, out, _ = doctor(CHAIN)
    assert (status, "No single layer differs" in out, "first layer" in out) == (1, True, False)


def test_nodes_on_the_cpu_and_names_that_would_command_the_terminal(doctor, wrong_sqrt):
    proto = model("""(float[5, 3, 3] x) => (float[5] y) {
        s = SequenceConstruct(x)  t = ConcatFromSequence<axis = 0>(s)  r = Sqrt(t)  y = Det(r) }""")
    for node in proto.graph.node:
        node.name = f"\x1b[2J{node.op_type}\n"
    status, out, err = doctor(proto)
    assert status == 1
    assert r"1 Det  '\x1b[2JDet\n'" in out and r"the Sqrt node '\x1b[2JSqrt\n'" in out
    assert "\x1b" not in out + err
    proto.graph.node[-1].op_type = "\x1b[2J"
    status, out, err = doctor(proto, "--provider", "cpu")
    assert (status, "[2J" in err, "\x1b" in out + err) == (1, True, False)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ((), (1, 3, 64, 64)),
        (("--size", "8x4"), (1, 3, 4, 8)),
        (("--size", "8x4", "--dim", "N=2"), (2, 3, 4, 8)),
        (("--shape", "x=2x3x5x7"), (2, 3, 5, 7)),
    ],
)
def test_sizes(doctor, fed, flags, shape):
    assert doctor(CHAIN, *flags)[0] == 0
    assert fed["x"].shape == shape


def test_a_length_that_the_model_refuses_becomes_one(doctor, fed):
    graph = "(float[N] x) => (float[1] y) <int64[1] s = {1}> { y = Reshape(x, s) }"
    assert (doctor(graph)[0], fed["x"].shape) == (0, (1,))
    status, _, err = doctor(graph, "--shape", "x=5")
    assert (status, "failed on the inputs 'x' float32[5]" in err) == (1, True)


def test_integers_and_given_values(doctor, fed, tmp_path):
    assert doctor(TOKENS)[0] == 0
    assert set(fed["ids"].flat) == {0, 1} and fed["attention_mask"].all() and fed["rate"] == 1
    table = fed["table"]
    assert doctor(TOKENS)[0] == 0 and (fed["table"] == table).all()

    np.save(path := tmp_path / "ids.npy", np.int64([[1, 0, 1]]))
    assert doctor(TOKENS, "--input", f"ids={path}", "--input", "rate=16000")[0] == 0
    assert fed["ids"].tolist() == [[1, 0, 1]] and fed["rate"] == 16000
    assert fed["attention_mask"].shape == (1, 3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--shape nope=1", "the model's inputs are 'ids'"),
        ("--shape ids=1x2x3", "must be int64[batch, S]"),
        ("--shape ids=big", "NAME=SHAPE"),
        ("--shape ids=99999x99999", "too large"),
        ("--dim T=3", "its named ones are 'S', 'batch'"),
        ("--size 8x8", "takes a picture"),
        ("--input rate=1.5", "fits int64"),
        ("--input ids=absent.npy", "absent.npy could not be read"),
        ("--timeout 5", "does not apply to a MODEL"),
        ("--provider-option colour=red", "no option 'colour'"),
    ],
)
def test_wrong_flags(doctor, flags, cause):
    status, _, err = doctor(TOKENS, *flags.split())
    assert status and cause in err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("absent.onnx", "does not exist"),
        ("--dim N=1", "--dim needs a MODEL"),
        ("--provider-option kernels=gpu", "needs --provider"),
    ],
)
def test_wrong_flags_without_a_model(command, words, cause):
    status, out, err = command("doctor", *words.split())
    assert (status, out, cause in err) == (1, "", True)


def test_a_random_model_is_refused(doctor):
    status, _, err = doctor("(float[9] x) => (float[9] y) { y = RandomUniformLike(x) }")
    assert (status, "changes from run to run" in err) == (1, True)


@pytest.mark.parametrize(
    ("body", "share"),
    [
        ("y = Neg(x)", 1e-4),
        ("h = Cast<to = 10>(x)  y = Cast<to = 1>(h)", 0.01),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", 0.05),
    ],
)
def test_the_tolerance_follows_the_model(body, share):
    tolerance = agreement.tolerance_for(model(f"(float[2] x) => (float[2] y) {{ {body} }}"), {})
    assert (tolerance.share, tolerance.floor) == (share, 0)


@pytest.mark.parametrize(
    ("got", "expected", "agrees"),
    [
        ([1000, 0.09], [1000, 0], True),
        ([1000, 0.11], [1000, 0], False),
        ([np.nan, np.inf, 1], [np.nan, np.inf, 1], True),
        ([np.inf, 2], [np.inf, 1], False),
        ([np.nan, 1], [1, 1], False),
        ([1e-9], [0], False),
        ([], [], True),
        ([1, 1], [1], False),
    ],
)
def test_comparing(got, expected, agrees):
    found = agreement.compare(np.float32(got), np.float32(expected), agreement.Tolerance("float32"))
    assert found.agrees == agrees
