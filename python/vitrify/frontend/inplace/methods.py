"""Which of a module's methods, besides `forward`, are compiled as one piece.

A method such as `encode` only computes, and gains from fusion. One such as `generate` drives the
model in a loop, which tracing would unroll: it stays Python, and the modules that it calls compile.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterator

from torch import nn

_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_MODULES_OWN_METHODS = frozenset(dir(nn.Module))


def computing_methods(module: nn.Module) -> list[str]:
    """The public methods that use the module's weights, and neither loop nor set an attribute.

    The methods that they name, of this module or of one inside it, count as part of them.
    """
    own: type = type(module)
    public = [
        name
        for name, code in _methods(own).items()
        if not name.startswith("_") and code.co_argcount > 1 and name not in vars(module)
    ]
    if not public:
        return []
    weights = {name.partition(".")[0] for name, _ in module.named_parameters()}
    weights |= {name.partition(".")[0] for name, _ in module.named_buffers()}
    classes: set[type] = {type(inner) for inner in module.modules()}

    def computes(method: str) -> bool:
        pending, names = [_methods(own)[method]], set[str]()
        while pending:
            code = pending.pop()
            if not _is_straight(code):
                return False
            for name in set(code.co_names) - names:
                names.add(name)
                pending += (_methods(kind)[name] for kind in classes if name in _methods(kind))
        return not names.isdisjoint(weights)

    return list(filter(computes, public))


@functools.lru_cache(maxsize=1024)
def _methods(kind: type) -> dict[str, types.CodeType]:
    """The code, under any decorators, of the methods that a class adds to `nn.Module`'s."""
    members = {name: value for base in kind.__mro__[::-1] for name, value in vars(base).items()}
    functions = {
        name: inspect.unwrap(value)
        for name, value in members.items()
        if inspect.isfunction(value) and name not in _MODULES_OWN_METHODS
    }
    return {name: value.__code__ for name, value in functions.items() if inspect.isfunction(value)}


@functools.lru_cache(maxsize=4096)
def _is_straight(code: types.CodeType) -> bool:
    if code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE):
        return False
    return not any(
        step.opname == "STORE_ATTR" or (step.opcode in _JUMPS and step.argval <= step.offset)
        for step in _instructions(code)
    )


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
