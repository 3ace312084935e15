"""ONNX's own cases for its operators, with every input in a device buffer.

CLBRIDGE_TEST_SWEEPS takes them all, with the two variants of the kernels in turns, or only a spread
of them with CLBRIDGE_TEST_BRIEF. ``-m long`` takes them all in both variants.
"""

import functools
import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import clbridge as cb
from tests.support import machine
from tests.support.memory import tensor_of

BRIEF_STEP = 36
RANDOM = ("Random", "Bernoulli", "Multinomial")
#: The operators with a floating-point input that decides a shape or a branch.
FLOATS_DECIDE = {"Resize", "Upsample", "Range", "OneHot", "Dropout"}
#: Each case that is not native, with the reason.
REASONS = {
    f"test_{name}": reason
    for reason, names in tomllib.loads(
        Path(__file__).with_name("not_native.toml").read_text("utf-8")
    ).items()
    for name in names
}


def feeds(case):
    pairs = zip(case.model.graph.input, case.data_sets[0][0], strict=False)
    return {value.name: np.asarray(x) for value, x in pairs}


def is_plain(array):
    kinds = (np.ndarray, np.generic)
    return isinstance(array, kinds) and array.dtype.isbuiltin == 1 and array.dtype.kind in "fiub"


@functools.cache
def all_cases():
    """Those with plain numeric tensors that ONNX Runtime runs, each with that one's answer."""
    with warnings.catch_warnings(action="ignore"):
        from onnx.backend.test.case import node

        cases = sorted(node.collect_testcases(None), key=lambda case: case.name)
    options, found = ort.SessionOptions(), []
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    for case in cases:
        inputs, outputs = case.data_sets[0]
        random = any(n.op_type.startswith(RANDOM) for n in case.model.graph.node)
        random |= "training_dropout" in case.name and "zero_ratio" not in case.name
        if not random and all(map(is_plain, [*inputs, *outputs])):
            try:
                session = ort.InferenceSession(case.model.SerializeToString(), options)
                found.append((case, session.run(None, feeds(case))))
            except Exception:
                continue
    return found


def agrees(ours, theirs, case):
    """To the tolerance that the case itself states."""
    for a, b in zip(ours, map(np.asarray, theirs), strict=True):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        close = np.isclose(a, b, case.rtol, case.atol, True) if a.dtype.kind == "f" else a == b
        if not close.all():
            return False
    return True


def run(queue, kernels, case, runtimes):
    """Returns whether the case was native, with no data folded into its plan."""
    given = feeds(case)
    with warnings.catch_warnings(action="ignore"):
        session = cb.Session(queue, case.model, provider=("opencl", {"kernels": kernels}))
        outputs = session.run({name: tensor_of(queue, x) for name, x in given.items()})
    ours = [tensor.get() for tensor in outputs.values()]
    assert agrees(ours, case.data_sets[0][1], case) or agrees(ours, runtimes, case)
    read = {t.name for t in session.transfers if t.route == "staged"} & given.keys()
    operators = {node.op_type for node in case.model.graph.node}
    data_read = (
        any(given[name].dtype.kind == "f" for name in read) and not operators & FLOATS_DECIDE
    )
    return not (session.cpu_nodes or data_read or (read and operators & {"CumSum", "CumProd"}))


def sweep(queue, cases, shapes):
    """Returns the names of the cases that were not native."""
    others, failed = [], []
    for number, (case, runtimes) in enumerate(cases):
        try:
            if not run(queue, shapes[number % len(shapes)], case, runtimes):
                others.append(case.name)
        except (AssertionError, cb.BridgeError) as error:
            failed.append(f"{case.name}: {str(error)[:300]}")
    print(f"\n{len(cases)} cases, {len(cases) - len(others)} native")
    assert not failed, "\n".join(failed)
    return others


def assert_only_the_listed(queue, others, cases):
    if not queue.device.double_fp_config:
        wide = {c.name for c, _ in cases if any(x.dtype == "f8" for x in feeds(c).values())}
        others = [name for name in others if name in REASONS or name not in wide]
    assert not (new := [name for name in others if name not in REASONS]), f"not native: {new}"
    stale = {case.name for case, _ in cases} & REASONS.keys() - set(others)
    assert not stale, f"native now, so take them off the list: {stale}"


@pytest.mark.sweep
def test_a_spread_of_them(queue):
    cases = all_cases()[:: BRIEF_STEP if machine.BRIEF else 1]
    assert_only_the_listed(queue, sweep(queue, cases, machine.KERNEL_SHAPES), cases)


@pytest.mark.long
def test_all_of_them(queue, kernels):
    assert_only_the_listed(queue, sweep(queue, all_cases(), [kernels]), all_cases())
