"""Activations never share memory while both are live, and take little more than they must."""

import itertools

import numpy as np
import pytest

from clbridge.compiler.passes import arena
from clbridge.compiler.passes.arena import Lifetime
from tests.compiler.test_models import MODELS, sound, tokens
from tests.support import machine
from tests.support.planning import arena_and_live_bytes
from tests.support.resnet import resnet50

pytestmark = pytest.mark.any_system

LIMIT = 1.3


def lifetimes(seed, count, spans, sizes):
    choose = np.random.default_rng(seed).choice
    return [Lifetime(n, n + int(choose(spans)), int(choose(sizes))) for n in range(count)]


def height(places):
    return max(place.offset + place.size for place in places)


def peak(lives):
    live = np.zeros(max(life.last for life in lives) + 1, int)
    for first, last, size in lives:
        live[first : last + 1] += size
    return live.max()


@pytest.mark.parametrize("block_size", [100, 250, 10**6])
def test_every_attempt_keeps_live_activations_apart(block_size):
    for seed in range(20):
        lives = lifetimes(seed, 30, [0, 1, 1, 2, 3, 12], range(1, 101))
        for places in arena._attempts(lives, peak(lives), block_size):
            assert [place.size for place in places] == [life.size for life in lives]
            assert height(places) <= block_size
            assert len(arena._blocks(places)) == 1 + max(place.block for place in places)
            for (a, p), (b, q) in itertools.combinations(zip(lives, places, strict=True), 2):
                if b.first <= a.last and p.block == q.block:
                    assert p.offset + p.size <= q.offset or q.offset + q.size <= p.offset


@pytest.mark.parametrize("sizes", [range(1, 100), range(90, 100), [1, 2, 4, 8, 16]], ids=str)
@pytest.mark.parametrize("spans", [[1], [1, 1, 1, 3, 4], [1, 1, 2, 3, 30]], ids=str)
def test_random_graphs_come_close_to_the_peak(spans, sizes):
    for seed in range(10):
        lives = lifetimes(seed, 100, spans, sizes)
        assert height(arena.place(lives, 10**6)) <= (1.05 if spans == [1] else LIMIT) * peak(lives)


def test_hundreds_that_are_live_at_once_are_not_compared_in_pairs():
    assert arena._overlaps(tuple(x[:2] for x in lifetimes(0, 1000, [1, 2, 30], [1]))) is not None
    crowd = lifetimes(0, 1000, [1000], [1, 2, 3])
    assert len(list(arena._attempts(crowd, peak(crowd), 10**6))) == 1


@pytest.mark.sweep(sample=4)
@pytest.mark.parametrize("name", MODELS)
def test_model(queue, data, kernels, name):
    path = data / "models" / f"{name}.onnx"
    used, live = arena_and_live_bytes(queue, path, MODELS[name](data), kernels)
    assert live <= used <= LIMIT * live


@pytest.mark.sweep
@pytest.mark.network
@pytest.mark.parametrize(
    "name", ["resnet18", "minilm", pytest.param("resnet50", marks=pytest.mark.long)]
)
def test_model_from_the_hub(queue, request, kernels, name):
    if name == "minilm":
        source, feed = machine.minilm(), tokens(1, 128).values()
    else:
        source = resnet50() if name == "resnet50" else request.getfixturevalue(name)[0]
        feed = [sound(1, 3, 224, 224)]
    used, live = arena_and_live_bytes(queue, source, feed, kernels)
    assert live <= used <= LIMIT * live
