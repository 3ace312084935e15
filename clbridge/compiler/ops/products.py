"""Matrix products, and Fourier transforms, which are computed as matrix products."""

from __future__ import annotations

import math
import string
from typing import Any

import numpy as np

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import (
    Product,
)
from clbridge.compiler.ops.reductions import reduce
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, broadcast_shape, constant, full
from clbridge.plans.layout import DType

# A product of a few long rows would leave most of a tile empty, and its padding would take many
# times the memory of its operands. It is a reduction instead.
_FEW_ROWS, _LONG_ROW = 16, 4096


def multiply(g: Builder, layer: Product) -> None:
    if layer.x.dtype != layer.matrix.dtype:
        raise ValueError(f"its inputs differ in type: {layer.x.dtype} and {layer.matrix.dtype}")
    if 0 in layer.x.shape[1:4]:  # Only padding is left, and the kernel would read a first pixel.
        g.assign(layer.out, full((), 0, layer.out.dtype))
    else:
        g.add(layer)


def matmul(g: Builder, a: View, b: View) -> View:
    """As ``numpy.matmul``."""
    if a.rank == 1:
        return matmul(g, a.repeat(0, 1), b).pick(-1 if b.rank == 1 else -2, 0)
    if b.rank == 1:
        return matmul(g, a, b.repeat(1, 1)).pick(-1, 0)
    (m, k), n = a.shape[-2:], b.shape[-1]
    if k != b.shape[-2]:
        raise ValueError(f"the first matrix has {k} columns, but the second has {b.shape[-2]} rows")
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    if k > _LONG_ROW and max(m, n) <= _FEW_ROWS and a.dtype == b.dtype:
        rows, columns = a.repeat(a.rank - 1, 1), b.move(-2, -1).repeat(b.rank - 2, 1)
        rows, columns = (x.broadcast((*batch, m, n, k)) for x in (rows, columns))
        return g.cast(reduce(g, "sum", rows, [-1], columns), a.dtype).pick(-1, 0)
    result = g.new((*batch, m, n), a.dtype)
    a, out = a.broadcast((*batch, m, k)), result
    b.broadcast((*batch, k, n))  # This only checks it, while an error can still name the node.
    shared = math.prod(b.shape[:-2]) == 1  # Then the whole batch is rows of one product.
    if len(batch) > 3:
        a, out = (g.reshape(x, (math.prod(batch), *x.shape[-2:])) for x in (a, out))
        b = b if shared else g.reshape(b.broadcast((*batch, k, n)), (math.prod(batch), k, n))
    b = g.reshape(b, (k, n)) if shared else b

    def in_kernel_order(x: View) -> View:
        axes = list(range(x.rank - 2))
        if shared:
            return x.transpose(-1, -2, *axes[::-1]).repeat(x.rank, *[1] * (5 - x.rank))
        return x.transpose(-1, -2, *axes).repeat(2, 1, 1, 1)

    multiply(g, Product(in_kernel_order(out), in_kernel_order(a), b, b.rank - 2))
    return result


@rule("MatMul")
def matmul_node(g: Builder, node: OnnxNode, a: View, b: View) -> View:
    return matmul(g, a, b)


@rule("Gemm")
def gemm(g: Builder, node: OnnxNode, a: View, b: View, c: View | None = None) -> View:
    alpha, beta = node.get("alpha", 1), node.get("beta", 1)
    if a.dtype.kind != "f" and (alpha % 1 or beta % 1):
        raise Declined("it scales integers by a fraction")
    a = a.move(-1, -2) if node.get("transA") and a.rank > 1 else a
    b = b.transpose(1, 0) if node.get("transB") else b
    y = matmul(g, a, b)
    y = y if alpha == 1 else g.map("mul", y, alpha)
    if c is None or not beta:
        return y
    return g.map("add", y, (c if beta == 1 else g.map("mul", c, beta)).broadcast(y.shape))


@rule("Einsum")
def einsum(g: Builder, node: OnnxNode, *inputs: View) -> View:
    left, arrow, right = node.get("equation").replace(" ", "").partition("->")
    given = list(zip(left.split(","), inputs, strict=True))
    # The axes that an ellipsis stands for get digits as their names.
    spare = string.digits[: max(x.rank - len(term.replace("...", "")) for term, x in given)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted, terms = right.replace("...", spare), []
    for term, x in given:
        term = term.replace("...", spare[len(spare) - (x.rank - len(term) + 3) :])
        axes = list(zip(term, x.shape, x.strides, strict=True))
        names = "".join(dict.fromkeys(term))
        # A repeated name is a diagonal.
        shape = [min(length for c, length, _ in axes if c == name) for name in names]
        strides = [sum(stride for c, _, stride in axes if c == name) for name in names]
        terms.append((names, x.strided(shape, strides)))
    while len(terms) > 1:
        later = wanted + "".join(names for names, _ in terms[2:])
        terms[:2] = [_contract(g, *terms[0], *terms[1], later)]
    names, y = _sum_out(g, *terms[0], wanted)
    return g.cast(y.transpose(*map(names.index, wanted)), inputs[0].dtype)


def _sum_out(g: Builder, names: str, x: View, kept: str) -> tuple[str, View]:
    axes = [axis for axis, name in enumerate(names) if name not in kept]
    total = g.cast(reduce(g, "sum", x, axes), x.dtype)
    shape = [length for axis, length in enumerate(x.shape) if axis not in axes]
    return "".join(name for name in names if name in kept), g.reshape(total, shape)


def _contract(g: Builder, left: str, a: View, right: str, b: View, kept: str) -> tuple[str, View]:
    (left, a), (right, b) = _sum_out(g, left, a, right + kept), _sum_out(g, right, b, left + kept)
    lengths = dict(zip(left, a.shape, strict=True))
    lengths |= {c: n for c, n in zip(right, b.shape, strict=True) if n != 1 or c not in lengths}
    batch, inner = (
        [c for c in left if c in right and (c in kept) == keep] for keep in (True, False)
    )
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(names: str, x: View, *groups: list[str]) -> View:
        order = [c for group in groups for c in group]
        x = x.transpose(*map(names.index, order)).broadcast(tuple(lengths[c] for c in order))
        return g.reshape(x, [math.prod(lengths[c] for c in group) for group in groups])

    y = matmul(g, matrices(left, a, batch, rows, inner), matrices(right, b, batch, inner, columns))
    return "".join(names := batch + rows + columns), g.reshape(y, [lengths[c] for c in names])


def _fourier_matrix(rows: int, n: int, parts: int, bins: int, dtype: DType) -> Any:
    """Make the DFT matrix from ``rows`` samples of ``parts`` numbers to ``bins`` frequencies."""
    turns = np.outer(np.arange(rows), np.arange(bins)) % n / n
    waves = np.exp(-2j * np.pi * turns)
    waves = np.stack([waves, 1j * waves][:parts], 1)
    return np.stack([waves.real, waves.imag], -1).reshape(rows * parts, 2 * bins).astype(dtype)


def _fourier(g: Builder, x: View, n: int, onesided: bool, *, steady: bool = False) -> View:
    """Transform along the second-last axis. The last axis holds the real and imaginary parts.

    The imaginary part may be missing from ``x``. The session caches the matrix only if ``steady``
    says that ``n`` cannot change with the input.
    """
    x, bins = g.widen(x.slice(-2, 0, n)), n // 2 + 1 if onesided else n
    *outer, rows, parts = x.shape
    if rows * bins > 2**24:
        raise Declined("its transform is too long for the kernel, which takes 4,096 samples")
    sizes = rows, n, parts, bins, x.dtype
    matrix = g.derive(_fourier_matrix, *sizes) if steady else constant(_fourier_matrix(*sizes))
    return g.reshape(matmul(g, g.reshape(x, (*outer, rows * parts)), matrix), (*outer, bins, 2))


@rule("STFT")
def stft(
    g: Builder,
    node: OnnxNode,
    x: View,
    step: View,
    window: View | None = None,
    length: View | None = None,
) -> View:
    """A frame can have up to 4,096 samples."""
    x = x.repeat(2, 1) if x.rank == 2 else x
    (hop,) = g.integers(step)
    n = g.integers(length)[0] if length else window.shape[0] if window else x.shape[1]
    if not (hop > 0 and 0 < n <= x.shape[1]):
        raise ValueError(f"frames of {n} samples, {hop} apart, do not fit in the signal")
    frames = x.splice(1, 1, ((x.shape[1] - n) // hop + 1, n), (hop * x.strides[1], x.strides[1]))
    frames = g.map("mul", frames, window.repeat(1, 1)) if window else frames
    onesided, steady = bool(node.get("onesided", 1)), (length or window or x).steady
    return g.cast(_fourier(g, frames, n, onesided, steady=steady), x.dtype)


@rule("DFT")
def dft(
    g: Builder, node: OnnxNode, x: View, length: View | None = None, axis: View | None = None
) -> View:
    """Only the forward transform is supported, for up to 4,096 samples."""
    onesided = bool(node.get("onesided"))
    if node.get("inverse"):
        raise Declined("there is no kernel for the inverse transform")
    along = x.axis(g.integers(axis)[0] if axis else node.get("axis", 1 if node.opset < 20 else -2))
    n = g.integers(length)[0] if length else x.shape[along]
    return g.cast(_fourier(g, x.move(along, -2), n, onesided).move(-2, along), x.dtype)
