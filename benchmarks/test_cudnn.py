"""provider="opencl" against cuDNN on the same card, by itself and with the trips that it needs.

An OpenCL buffer reaches cuDNN through the host, and the results come back the same way.
"""

import functools

import numpy as np
import onnx
import pyopencl as cl
import pytest

import clbridge as cb
from benchmarks import networks
from clbridge.cli.report import duration
from clbridge.opencl import memory
from clbridge.opencl.queues import info_of
from tests.support import machine
from tests.support.graphs import Graph
from tests.support.memory import tensor_of
from tests.support.models import plain_run

DETECTORS = ("ultraface_rfb_320", "yunet_n_320_320", "fastestdet", "yolox_nano")
MODELS = (*DETECTORS, "resnet18", "resnet50", "super_resolution", "waifu2x_upconv7")
#: The input's shape, the weights' shape, and the attributes of a convolution.
LAYERS = {
    "first layer": ((1, 3, 640, 640), (32, 3, 3, 3), {"strides": [2, 2], "pads": [1] * 4}),
    "3x3, small": ((1, 256, 14, 14), (256, 256, 3, 3), {"pads": [1] * 4}),
    "3x3, large": ((1, 64, 360, 640), (64, 64, 3, 3), {"pads": [1] * 4}),
    "1x1": ((8, 256, 56, 56), (128, 256, 1, 1), {}),
    "depthwise": ((1, 96, 112, 112), (96, 1, 3, 3), {"pads": [1] * 4, "group": 96}),
    "product": ((1576, 768), (768, 3072), None),
}
#: In half precision, the peer keeps nothing in float32, and so it is allowed more.
TOLERANCES = {"float32": (1e-4, 1e-3), "float16": (2e-2, 0.15)}


@pytest.fixture
def device(request, queue):
    """PyTorch's name for the queue's card."""
    torch = machine.module("torch")
    if request.config.getoption("--rehearse"):
        return "cpu"
    cuda = [
        d.providers.get("cuda", {})
        for d in cb.devices()
        if queue.device in (x.device for x in d.opencl)
    ]
    same = torch.cuda.is_available() and info_of(queue).profile.vendor == "nvidia"
    machine.need("cuda", same, "the queue is not on a card that PyTorch reaches through CUDA")
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    return f"cuda:{cuda[0].get('device_id', 0)}"


def layer(name, folder):
    shape, weights, attributes = LAYERS[name]
    g, noise = Graph(17), np.random.default_rng(0)
    x, w = g.input(noise.random(shape, "f")), noise.normal(0, 0.05, weights)
    y = g.node("MatMul" if attributes is None else "Conv", x, g.weight(w, "f"), **attributes or {})
    onnx.save(g.model({g.node("Relu", y): np.dtype("f")}), path := folder / "layer.onnx")
    return networks.Network(name, path, g.feeds, plain_run(path, g.feeds), None)


class Peer:
    """The model on PyTorch. On a card it is one CUDA graph, so Python costs it nothing."""

    def __init__(self, queue, device, run, source):
        import torch

        self._queue, self._source = queue, source
        self.input = torch.tensor(source.get(), device=device)
        self.outputs = run(self.input)
        self._launch, self._wait = functools.partial(self._eagerly, run), lambda: None
        if device != "cpu":
            torch.cuda.set_device(device)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.outputs = run(self.input)
            self._launch, self._wait = graph.replay, torch.cuda.synchronize
        self.results = [tensor_of(queue, y.cpu().numpy()) for y in self.outputs]
        # Each API gets host memory that it has pinned itself.
        pinned = memory.pinned(info_of(queue), source.nbytes).view("f").reshape(source.shape)
        self._incoming = torch.from_numpy(pinned)
        self._outgoing = [torch.empty(y.shape, pin_memory=device != "cpu") for y in self.outputs]

    def _eagerly(self, run):
        self.outputs = run(self.input)

    def alone(self):
        self._launch()
        self._wait()

    def with_trips(self):
        cl.enqueue_copy(self._queue, self._incoming.numpy(), self._source.data)
        self.input.copy_(self._incoming, non_blocking=True)
        self._launch()
        for host, y in zip(self._outgoing, self.outputs, strict=True):
            host.copy_(y, non_blocking=True)
        self._wait()
        for host, result in zip(self._outgoing, self.results, strict=True):
            cl.enqueue_copy(self._queue, result.data, host.numpy(), is_blocking=False)
        self._queue.finish()


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", [*MODELS, *LAYERS])
def test_against_cudnn(queue, device, compare, row, tmp_path, name, precision):
    import torch

    from benchmarks import torch_peer

    network = layer(name, tmp_path) if name in LAYERS else networks.load(name, tmp_path)
    ((key, array),), (our_limit, their_limit) = network.feed.items(), TOLERANCES[precision]
    source, unit = tensor_of(queue, array), info_of(queue).profile.matrix_unit
    options = {"precision": precision, "kernels": "gpu", "matrix_unit": bool(unit)}
    session = cb.Session(queue, network.path, provider=("opencl", options), dims=network.dims)
    out = session.run(source)
    assert network.difference({name: y.get() for name, y in out.items()}) <= our_limit

    model = torch_peer.simplified(network.path, {key: array.shape}, tmp_path)
    rivals = {"opencl": lambda: session.run(source, out=out)}
    for last in (False, True):  # cuDNN gets the better of its two layouts.
        run = torch_peer.function_of(model, device, getattr(torch, precision), last)
        peer = Peer(queue, device, run, source)
        peer.with_trips()
        results = dict(zip(network.expected, (y.get() for y in peer.results), strict=True))
        assert network.difference(results) <= their_limit
        rivals |= {f"alone {last}": peer.alone, f"trips {last}": peer.with_trips}

    times = compare(rivals, "opencl")
    ours = times["opencl"]
    alone, trips = (
        min(times[f"{way} {last}"] for last in (False, True)) for way in ("alone", "trips")
    )
    cells = {"opencl": duration(ours), "cuDNN": duration(alone), "with trips": duration(trips)}
    cells |= {
        "of cuDNN's speed": f"{alone / ours:.0%}",
        "speed-up with trips": f"{trips / ours:.2f}",
    }
    title = "A rehearsal against PyTorch on the CPU" if device == "cpu" else "Against cuDNN"
    row(f"{title}, in {precision}", {"work": name, **cells})
