"""The registry of rules. A rule is the function that compiles one operator into layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from clbridge.compiler.views import View

#: A rule takes a ``Builder``, the node and its inputs, with None for an omitted input. It returns
#: the node's outputs, or raises ``Declined``.
Rule: TypeAlias = Callable[..., View | Sequence[View | None]]

RULES: dict[str, Rule] = {}

_R = TypeVar("_R", bound=Rule)


def rule(*op_types: str) -> Callable[[_R], _R]:
    def register(function: _R) -> _R:
        RULES.update(dict.fromkeys(op_types, function))
        return function

    return register
