import itertools

import onnx
import pytest

import clbridge as cb
from clbridge.bridge import probes
from clbridge.cli.bench import handoff, timing


def test_it_reports_every_rival(command):
    status, out, _ = command("bench", "--sizes", "1KB,0.1mb", "--seconds", "0")
    assert status == 0
    for name in (
        "runtime alone",
        "read-run-write  ",
        "mapped by hand",
        "clbridge mapped",
        "clbridge staged",
    ):
        assert out.count(f"\n{name}") == 2
    assert "100 KB each way" in out


@pytest.mark.parametrize(
    "arguments", [("--sizes", "big"), ("--sizes", "9999GB"), ("--seconds", "nan")]
)
def test_wrong_flags(command, arguments):
    status, out, err = command("bench", *arguments)
    assert status and not out and arguments[0] in err


def test_a_rival_that_does_no_work_is_caught(queue):
    case = handoff.Handoff(queue, 1024)
    case.check()
    case.rivals["mapped"] = lambda: None
    with pytest.raises(cb.BridgeError, match="'mapped' gave a wrong result"):
        case.check()


def test_rivals_take_turns():
    log = []
    samples = timing.in_turns({name: lambda name=name: log.append(name) for name in "abc"}, 0)
    assert sum(a != b for a, b in itertools.pairwise(log)) >= 10
    assert all(len(samples[name]) == log.count(name) - 5 for name in "abc")


def test_probe_models_are_valid_onnx():
    model = onnx.load_from_string(probes.operator_model("Relu", (3, 100_000), (3, 100_000)))
    onnx.checker.check_model(model, full_check=True)
    assert [d.dim_value for d in model.graph.input[0].type.tensor_type.shape.dim] == [3, 100_000]
