"""``Session.empty``."""

import numpy as np
import pyopencl as cl
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.models import model

GRAPH = model(
    "(float[2, N] x, int32[3] i) => (float[2, N] y, int32[3] j) { y = Neg(x) j = Abs(i) }"
)


@pytest.mark.parametrize(
    ("provider", "route"), [("cpu", "auto"), ("cpu", "staged"), ("cpu", "svm"), ("opencl", "auto")]
)
def test_it_suits_each_provider_and_route(queue, provider, route):
    if route == "svm":
        machine.need_svm(queue)
    session = cb.Session(queue, GRAPH, provider=provider, route=route)
    inputs = {"x": session.empty("x", (2, 4)), "i": session.empty("i")}
    out = {"y": session.empty("y", shape=[2, 4]), "j": session.empty("j")}
    inputs["x"].set(np.ones((2, 4), "f"))
    inputs["i"].set(np.int32([-1, 2, -3]))
    session.run(inputs, out=out)
    del session
    assert (out["y"].get().tolist(), out["j"].get().tolist()) == ([[-1] * 4] * 2, [1, 2, 3])
    assert isinstance(out["y"].base_data, cl.SVMPointer if route == "svm" else cl.Buffer)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["z"], ValueError, "no input or output 'z'.*'x'.*'y'"),
        (["x"], ValueError, "not a fixed shape. Pass its shape"),
        (["x", (3, 4)], ValueError, r"cannot be \(3, 4\)"),
        (["x", (2, -1)], ValueError, "length"),
        (["x", 8], TypeError, "tuple"),
        (["x", (2, 2**45)], (ValueError, cb.BridgeError), "bytes"),
    ],
)
def test_mistakes(queue, arguments, kind, message):
    with pytest.raises(kind, match=message):
        cb.Session(queue, GRAPH, provider="cpu").empty(*arguments)
