"""The attention and normalisation blocks that ONNX Runtime's transformer optimiser writes.

Attention is spelt out here, and passes/attention.py then makes one layer of it.
"""

from __future__ import annotations

import itertools

from clbridge.compiler.builder import Builder, Declined
from clbridge.compiler.expressions import FLOAT32, INT32
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.ops.elementwise import swish
from clbridge.compiler.ops.indexing import take
from clbridge.compiler.ops.products import matmul
from clbridge.compiler.ops.quantisation import dequantize, scaled_product
from clbridge.compiler.ops.reductions import normalise, reduce, scaled, standardised
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View, counter, full

_EPSILON = 1e-12


def _by_head(node: OnnxNode, x: View) -> View:
    """[batch, tokens, hidden] as [batch, heads, tokens, depth]."""
    heads = node.get("num_heads")
    return x.split(2, heads, x.shape[2] // heads).move(2, 1)


def _thirds(x: View, widths: list[int]) -> list[View]:
    if len(widths) != 3 or sum(widths) != x.shape[-1]:
        raise ValueError(f"{x.shape[-1]} columns do not split into Q, K and V of {widths}")
    ends = itertools.pairwise(itertools.accumulate(widths, initial=0))
    return [x.slice(-1, *end) for end in ends]


def _visible(g: Builder, mask: View, batch: int, keys: int) -> View:
    """Which keys count, with the axes of the scores."""
    if mask.rank in (2, 3):
        return g.map("less", 0, mask).repeat(1, *[1] * (4 - mask.rank))
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Declined(f"there is no kernel for a mask of the shape {list(mask.shape)}")
    # It has where each row of keys ends, and then perhaps where each starts.
    bounds = mask.split(0, mask.size // batch, batch).repeat(2, 1, 1, 1)
    places = g.cast(counter((keys,), 0), mask.dtype)
    seen = g.map("less", places, bounds.pick(0, 0))
    if mask.size == batch:
        return seen
    return g.map("and", seen, g.map("at_most", bounds.pick(0, 1), places))


def _attend(
    g: Builder, node: OnnxNode, q: View, k: View, v: View, mask: View | None, bias: View | None
) -> View:
    """The operands are by head, and the result is [batch, tokens, hidden]."""
    if node.get("do_rotary"):
        raise Declined("it applies a rotary embedding")
    (batch, heads, queries, depth), keys = q.shape, k.shape[2]
    scores = g.map("mul", matmul(g, q, k.move(-1, -2)), node.get("scale") or depth**-0.5)
    if mask:
        hidden = full((), node.get("mask_filter_value", -10000.0), FLOAT32)
        penalty = g.map("where", _visible(g, mask, batch, keys), 0, g.cast(hidden, q.dtype))
        bias = g.plus(penalty, bias)
    scores = g.plus(scores, bias)
    if node.get("unidirectional") and queries > 1:
        if queries < keys:
            raise Declined("it is causal with more keys than queries, which has no agreed meaning")
        earlier = g.map("at_most", counter((queries, keys), 1), counter((queries, keys), 0))
        scores = g.map("where", earlier, scores, float("-inf"))
    y = matmul(g, g.cast(normalise(g, "softmax", scores, [3]), q.dtype), v)
    return g.reshape(y.move(1, 2), (batch, queries, heads * v.shape[3]))


def _no_cache(*inputs: View | None) -> None:
    if any(inputs):
        raise Declined("it has a cache of past keys and values")


def _self_attention(
    g: Builder, node: OnnxNode, projected: View, mask: View | None, bias: View | None
) -> list[View | None]:
    widths = list(node.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3)
    q, k, v = (_by_head(node, x) for x in _thirds(projected, widths))
    present = g.concat([k.repeat(0, 1), v.repeat(0, 1)], 0) if any(node.outputs[1:]) else None
    return [_attend(g, node, q, k, v, mask, bias), present]


@rule("com.microsoft.Attention")
def attention(g: Builder, node: OnnxNode, x: View, w: View, *inputs: View) -> list[View | None]:
    """It must have no cache of past keys, and no rotary embedding."""
    bias, mask, past, score_bias = (*inputs, *[None] * 4)[:4]
    _no_cache(past)
    return _self_attention(g, node, g.plus(matmul(g, x, w), bias), mask, score_bias)


@rule("com.microsoft.QAttention")
def quantised_attention(
    g: Builder, node: OnnxNode, x: View, w: View, bias: View, *inputs: View
) -> list[View | None]:
    """It must have no cache of past keys, and no rotary embedding."""
    mask, x_zero, w_zero, past = (*inputs[2:], *[None] * 4)[:4]
    _no_cache(past)
    projected = scaled_product(g, node, x, w, inputs[0], inputs[1], x_zero, w_zero, bias)
    return _self_attention(g, node, projected, mask, None)


@rule("com.microsoft.MultiHeadAttention")
def multi_head_attention(g: Builder, node: OnnxNode, q: View, *inputs: View) -> list[View]:
    """It must have no cache of past keys. If it is causal, it must have one query, or at least as
    many queries as keys."""
    k, v, bias, mask, score_bias = (*inputs, *[None] * 5)[:5]
    _no_cache(*inputs[5:])
    if any(node.outputs[3:]):
        raise Declined("it returns its scores")
    if k and v:
        parts = [_by_head(node, x) if x.rank == 3 else x for x in (q, k, v)]
    else:  # They are packed as [batch, tokens, heads, 2 or 3, depth].
        packed = (k or q).move(2, 1)
        parts = [_by_head(node, q)] if k else []
        parts += [packed.pick(3, n) for n in range(packed.shape[3])]
    if bias:
        biases = _thirds(bias.repeat(0, 1, 1), [x.shape[1] * x.shape[3] for x in parts])
        # Keys and values that come by head are from an earlier run, and have their biases.
        for n in range(1 if k and k.rank == 4 else 3):
            parts[n] = g.plus(parts[n], _by_head(node, biases[n]))
    queries, keys, values = parts
    return [_attend(g, node, queries, keys, values, mask, score_bias), keys, values]


@rule("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_normalisation(
    g: Builder, node: OnnxNode, x: View, skip: View, scale: View, *inputs: View
) -> list[View | None]:
    """It must not return its mean or its deviation."""
    simplified = "Simplified" in node.op_type
    shift, bias = ((None, *inputs, None) if simplified else (*inputs, None, None))[:2]
    total, mode = g.plus(x, bias, skip), "root_mean_square" if simplified else "standardise"
    axes, epsilon = [total.rank - 1], node.get("epsilon", _EPSILON)
    y = scaled(g, normalise(g, mode, total, axes, epsilon), scale, shift, x.dtype)
    if any(node.outputs[1:3]):
        raise Declined("it returns its statistics for training")
    return [y, None, None, total]


@rule("com.microsoft.EmbedLayerNormalization")
def embed_layer_normalisation(
    g: Builder,
    node: OnnxNode,
    ids: View,
    segment_ids: View | None,
    words: View,
    positions: View,
    segments: View | None,
    scale: View,
    shift: View,
    mask: View | None = None,
    position_ids: View | None = None,
) -> list[View]:
    def rows(table: View, index: View) -> View:
        last = table.shape[0] - 1  # Unlike Gather, it counts no index from the end.
        return take(g, table, g.within(index, 0, last, f"was given an id outside 0 to {last}"), 0)

    batch, tokens = ids.shape
    if not position_ids and tokens > positions.shape[0]:
        raise ValueError(f"it has positions for only {positions.shape[0]} tokens")
    total = g.plus(
        rows(words, ids),
        rows(positions, position_ids) if position_ids else positions.slice(0, 0, tokens),
        segments and segment_ids and rows(segments, segment_ids),
    )
    y = normalise(g, "standardise", total, [2], node.get("epsilon", _EPSILON))
    lengths = full((batch,), 0, INT32)
    if mask:
        lengths = reduce(g, "sum", g.cast(g.map("equal", mask, 1), INT32), [1]).pick(1, 0)
    return [scaled(g, y, scale, shift, words.dtype), lengths, total]


@rule("com.microsoft.QEmbedLayerNormalization")
def quantised_embedding(
    g: Builder, node: OnnxNode, ids: View, segment_ids: View | None, *inputs: View
) -> list[View]:
    words, positions, segments, scale, shift = (
        levels and dequantize(g, node, levels, step, zero)
        for levels, step, zero in zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    )
    tables = words, positions, segments
    return embed_layer_normalisation(g, node, ids, segment_ids, *tables, scale, shift, inputs[5])


@rule("com.microsoft.GroupNorm", "com.microsoft.SkipGroupNorm")
def group_norm(
    g: Builder,
    node: OnnxNode,
    x: View,
    scale: View,
    shift: View,
    skip: View | None = None,
    bias: View | None = None,
) -> list[View]:
    axis = -1 if node.get("channels_last", 1) else 1
    if skip:
        skip = skip.repeat(1, *[1] * (x.rank - 2)) if skip.rank == 2 else skip.move(axis, -1)
    total = g.plus(x.move(axis, -1), bias, skip).move(-1, 1)
    y = standardised(g, total, node.get("groups"), scale, shift, node.get("epsilon", 1e-5))
    y = swish(g, y) if node.get("activation") else y
    return [y.move(1, axis), total.move(1, axis)]
