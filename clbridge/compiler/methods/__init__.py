"""How layers are computed. Products and windows have several methods, and other layers have one."""

from __future__ import annotations

from collections.abc import Iterator

from clbridge.compiler.builder import Builder
from clbridge.compiler.layers import Attention, Layer, Product, Window
from clbridge.compiler.methods import attention, cpu, gpu, simple
from clbridge.compiler.methods.calls import Call, Method
from clbridge.compiler.target import Target


def methods_for(target: Target, layer: Product | Window) -> list[Method]:
    """List the methods for a layer. The first is the default, chosen from the layer's shape."""
    return list(dict.fromkeys(_offered(target, layer)))


def default_method(target: Target, layer: Product | Window) -> Method:
    return next(_offered(target, layer))


def _offered(target: Target, layer: Product | Window) -> Iterator[Method]:
    rules = cpu if target.cpu else gpu
    if isinstance(layer, Product):
        offered = rules.product_methods(target, layer)
    else:
        offered = rules.window_methods(target, layer)
    return (method for method in offered if method.valid_on(target))


def call_for(g: Builder, layer: Layer) -> Call:
    if isinstance(layer, Product | Window):
        method: Method = layer.method
        return method.call(g, layer)
    if isinstance(layer, Attention):
        return attention.call(g.target, layer)
    return simple.CALLS[type(layer)](g.target, layer)
