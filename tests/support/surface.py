"""The public surface as text. ``python -m tests.support.surface`` prints it."""

import dataclasses
import inspect

import clbridge as cb
from clbridge.cli import parser
from clbridge.hardware.listing import Device, OpenCLDevice
from clbridge.measuring import Cost, Measurement
from clbridge.model.engine import Node, Transfer
from clbridge.model.signature import TensorInfo
from clbridge.model.state import State

#: What public calls return. Their members are public, though their names are not.
RECORDS = (TensorInfo, Transfer, Node, State, Device, OpenCLDevice, Measurement, Cost)


def call(name, function):
    signature = inspect.signature(function)
    bare = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def own_members(kind):
    """The public members that clbridge gives a class, by name."""
    return {
        name: getattr(kind, name)
        for ours in kind.__mro__
        if ours.__module__.startswith("clbridge")
        for name in vars(ours)
        if name[0] != "_" or name in ("__call__", "__dlpack__", "__dlpack_device__")
        if kind is not cb.Tensor or name in ("copy", "map") or not hasattr(kind.__base__, name)
    }


def members(kind):
    fields = [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    own = own_members(kind)
    methods = [name for name, member in own.items() if inspect.isroutine(member)]
    if plain := [name for name in dict.fromkeys([*fields, *own]) if name not in methods]:
        yield f"{kind.__name__}: {', '.join(plain)}"
    yield from (call(f"{kind.__name__}.{name}", own[name]) for name in methods)


def library():
    for name in cb.__all__:
        thing = getattr(cb, name)
        if thing is not cb.BridgeError and thing is not cb.Tensor:
            yield call(name, thing)
        if inspect.isclass(thing):
            yield from members(thing)
    for kind in RECORDS:
        yield from members(kind)


def command_line():
    for name, command in parser()._subparsers._group_actions[0].choices.items():
        words = [word for a in command._actions for word in a.option_strings or [a.metavar]]
        yield f"clbridge {name} {' '.join(words)}"


if __name__ == "__main__":
    print(*library(), *command_line(), sep="\n")
