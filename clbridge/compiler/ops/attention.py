"""Attention.

This is the operator. passes/attention.py finds the attention that exporters spell out.
"""

from __future__ import annotations

import math

from onnx import TensorProto

from clbridge.compiler.builder import Builder, UseDefinition
from clbridge.compiler.expressions import BOOL, FLOAT16, FLOAT32, Expression, Instruction, leaf_for
from clbridge.compiler.graph import OnnxNode
from clbridge.compiler.layers import Attention
from clbridge.compiler.rules import rule
from clbridge.compiler.views import View
from clbridge.plans.layout import DType


@rule("Attention")
def attention(
    g: Builder,
    node: OnnxNode,
    q: View,
    k: View,
    v: View,
    mask: View | None = None,
    past_k: View | None = None,
    past_v: View | None = None,
    lengths: View | None = None,
) -> list[View | None]:
    """A query whose whole mask is the lowest finite value gets the mean of the values, as ONNX
    specifies. ONNX Runtime gives it zeros. Both give zeros for a mask of false or minus infinity.
    """
    windows = (node.get(f"{side}_window_size", -1) for side in ("left", "right"))
    plain = max(windows) < 0 and node.get("softmax_precision") != TensorProto.DOUBLE
    floats = q.dtype == k.dtype == v.dtype and q.dtype in (FLOAT16, FLOAT32)
    if lengths or any(node.outputs[3:]) or not (plain and floats and q.size and k.size and v.size):
        raise UseDefinition
    if packed := q.rank == 3:
        counts = node.get("q_num_heads"), *[node.get("kv_num_heads")] * 2
        q, k, v = (
            x.split(2, n, x.shape[2] // n).move(2, 1)
            for x, n in zip((q, k, v), counts, strict=True)
        )
    if past_k and past_v:
        k, v = g.concat([past_k, k], 2), g.concat([past_v, v], 2)
    (batch, heads, queries, depth), (_, groups, keys, width) = q.shape, v.shape
    if k.shape != (batch, groups, keys, depth) or (mask and mask.shape[-1:] != (keys,)):
        raise UseDefinition

    def by_group(x: View) -> View:
        """Neighbouring heads have their keys and values in common."""
        return x.split(1, groups, heads // groups)

    out = g.new((batch, heads, queries, width), q.dtype, (0, 2, 1, 3) if packed else None)
    mask = mask and by_group(mask.broadcast((batch, heads, queries, keys)))
    scores = _scores(q.dtype, node.get("scale", depth**-0.5), node.get("softcap", 0), mask)
    layer = Attention(
        by_group(out),
        by_group(q),
        k.transpose(0, 1, 3, 2).repeat(2, heads // groups),
        v.broadcast((batch, groups, keys, width)).repeat(2, heads // groups),
        scores,
        zeros="masked",
        diagonal=(past_k.shape[2] if past_k else 0) if node.get("is_causal") else None,
    )
    if not layer.has_kernel(g.target):
        raise UseDefinition
    g.add(layer)
    return [
        g.reshape(out.move(1, 2), (batch, queries, heads * width)) if packed else out,
        k,
        v,
        None,
    ]


def _scores(dtype: DType, scale: float, cap: float, mask: View | None) -> Expression:
    steps = [Instruction("value", dtype)]

    def number(value: float) -> Instruction:
        return Instruction("number", dtype, (), value)

    def apply(op: str, *others: Instruction) -> None:
        """To the result so far, which is the first argument."""
        steps.extend(others)
        steps.append(Instruction(op, dtype, tuple(range(len(steps) - len(others) - 1, len(steps)))))

    apply("mul", number(scale / cap if cap > 0 else scale))
    if cap > 0:
        apply("tanh")
        apply("mul", number(cap))
    if mask and mask.dtype == BOOL:
        score = len(steps) - 1
        steps += leaf_for(mask), number(-math.inf)
        steps.append(Instruction("where", dtype, (score + 1, score, score + 2)))
    elif mask and mask.dtype == dtype:
        apply("add", leaf_for(mask))
    elif mask:
        raise UseDefinition
    return tuple(steps)
