"""An ONNX model of fixed shapes as calls to PyTorch, which runs them on cuDNN and cuBLAS."""

import functools

import numpy as np
import onnx
import onnxruntime as ort
import torch
from onnx import helper, numpy_helper
from torch.nn import functional


def simplified(path, dims, folder):
    """ONNX Runtime folds the shape arithmetic and the batch normalisations."""
    model, options = onnx.load(path), ort.SessionOptions()
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [x for x in model.graph.input if x.name not in weights]
    for x in inputs:
        for axis, length in zip(x.type.tensor_type.shape.dim, dims[x.name], strict=True):
            axis.dim_value = length
    del model.graph.input[:]
    model.graph.input.extend(inputs)
    model.ir_version = max(model.ir_version, 4)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(folder / "peer.onnx"), 3
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return onnx.load(options.optimized_model_filepath)


def _window(function, x, *given, pads=(0,) * 4, strides=1, **keywords):
    top, left, bottom, right = pads
    if (top, left) != (bottom, right):
        x, top, left = functional.pad(x, (left, right, top, bottom)), 0, 0
    return function(x, *given, stride=strides, padding=(top, left), **keywords)


def _conv(x, *weights, dilations=1, group=1, kernel_shape=None, **spacing):
    return _window(functional.conv2d, x, *weights, dilation=dilations, groups=group, **spacing)


def _conv_transpose(x, *weights, dilations=1, group=1, kernel_shape=None, **spacing):
    return _window(functional.conv_transpose2d, x, *weights, groups=group, **spacing)


def _max_pool(x, kernel_shape, ceil_mode=0, storage_order=0, dilations=1, **spacing):
    return _window(functional.max_pool2d, x, kernel_shape, ceil_mode=bool(ceil_mode), **spacing)


def _average_pool(x, kernel_shape, ceil_mode=0, count_include_pad=0, **spacing):
    flags = {"ceil_mode": bool(ceil_mode), "count_include_pad": bool(count_include_pad)}
    return _window(functional.avg_pool2d, x, kernel_shape, **flags, **spacing)


def _slice(x, starts, ends, axes=None, steps=None):
    index = [slice(None)] * x.ndim
    for n, axis in enumerate(axes or range(len(starts))):
        index[axis] = slice(starts[n], min(ends[n], x.shape[axis]), steps and steps[n])
    return x[tuple(index)]


def _nearest(x, *given, mode, **_):
    assert mode == b"nearest"
    last = np.array(given[-1][2:])
    size = last if last.dtype.kind == "i" else (last * x.shape[2:]).astype(int)
    return functional.interpolate(x, size.tolist())


def _gemm(a, b, c, alpha=1, beta=1, transA=0, transB=0):
    return torch.addmm(c, a.T if transA else a, b.T if transB else b, alpha=alpha, beta=beta)


def _pad(x, pads, value=0, mode=b"constant"):
    return functional.pad(x, (pads[3], pads[7], pads[2], pads[6]))


def _space_to_depth(x, blocksize):
    by_channel = functional.pixel_unshuffle(x, blocksize).unflatten(1, (x.shape[1], -1))
    return by_channel.transpose(1, 2).flatten(1, 2)


@functools.cache
def _on_device(values, device):
    """The first run uploads them, since a CUDA graph cannot."""
    return torch.tensor(values, device=device)


def _gather(x, index, axis=0):
    if isinstance(index, int):
        return x.select(axis, index)
    return x.index_select(axis, _on_device(tuple(index), x.device))


_OPERATORS = {
    "Add": torch.add,
    "AveragePool": _average_pool,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": lambda x, blocksize, mode: functional.pixel_shuffle(x, blocksize),
    "Div": torch.div,
    "Exp": torch.exp,
    "Flatten": lambda x, axis=1: x.flatten(axis),
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "MatMul": torch.matmul,
    "MaxPool": _max_pool,
    "Mul": torch.mul,
    "Pad": _pad,
    "Relu": torch.relu,
    "Reshape": lambda x, shape, **_: x.reshape([n or x.shape[i] for i, n in enumerate(shape)]),
    "Resize": _nearest,
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "SpaceToDepth": _space_to_depth,
    "Sub": torch.sub,
    "Transpose": lambda x, perm: x.permute(perm),
}
#: Their other inputs are lists on the host.
_ONE_TENSOR = ("Gather", "Pad", "Reshape", "Resize", "Slice")


def function_of(model, device, dtype, channels_last):
    """A function from the model's one float32 input to its float32 outputs, on the device."""
    host = {weight.name: numpy_helper.to_array(weight) for weight in model.graph.initializer}
    order = torch.channels_last if channels_last else torch.contiguous_format

    def placed(x):
        return x.to(device, dtype, memory_format=order if x.ndim == 4 else torch.contiguous_format)

    weights = {name: placed(torch.tensor(x)) for name, x in host.items() if x.dtype.kind == "f"}
    steps = []
    for node in model.graph.node:
        attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        assert attributes.pop("auto_pad", b"NOTSET") == b"NOTSET"
        count = 1 if node.op_type in _ONE_TENSOR else len(node.input)
        lists = [host[name].tolist() if name else None for name in node.input[count:]]
        operator = functools.partial(_OPERATORS[node.op_type], **attributes)
        steps.append((operator, node.input[:count], lists, node.output[0]))

    @torch.no_grad()
    def run(x):
        values = weights | {model.graph.input[0].name: placed(x)}
        for operator, names, lists, result in steps:
            values[result] = operator(*(values[name] for name in names), *lists)
        return [values[y.name].float().contiguous() for y in model.graph.output]

    return run
