"""Reads the sizes that the user declared, with `Input` and `dynamic_shapes`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import sympy
from torch import Tensor

from vitrify._torch import symbolic
from vitrify.errors import OptionError
from vitrify.frontend.export.interface import Interface, children_of, is_argument
from vitrify.frontend.export.ranges import Domain, Range
from vitrify.runtime.inputs import Input
from vitrify.runtime.structure import signature_of


def read_domain(interface: Interface, function: Callable[..., Any], dynamic_shapes: Any) -> Domain:
    """Each `Dim` is one symbol, and so is each other axis that varies."""
    ranges: dict[sympy.Symbol, Range] = {}
    shapes = []
    specs = _leaf_specs(interface, function, dynamic_shapes)
    for (name, leaf), spec in zip(interface.leaves.items(), specs, strict=True):
        given = given_ranges(name, leaf)
        dims = _axis_specs(name, spec, len(given))
        shapes.append(tuple(_size(*pair, ranges) for pair in zip(given, dims, strict=True)))
    return Domain(ranges, shapes)


def given_ranges(name: str, leaf: Tensor | Input) -> list[Range]:
    """One for each axis."""
    shapes = (
        [leaf.shape] * 3
        if isinstance(leaf, Tensor)
        else [leaf.min_shape, leaf.opt_shape, leaf.max_shape]
    )
    return [
        Range(f"{name}.shape[{axis}]", low, opt, high, states_low=True, states_high=True)
        for axis, (low, opt, high) in enumerate(zip(*shapes, strict=True))
    ]


def _size(given: Range, dim: Any, ranges: dict[sympy.Symbol, Range]) -> sympy.Expr:
    """The size of an axis, whose symbol is added to `ranges`."""
    varies = given.low != given.high
    if not symbolic.is_dim(dim):
        if dim is not None and (varies or (type(dim) is int and dim != given.opt)):
            raise OptionError(f"dynamic_shapes fixes {given.name}, which the arguments contradict")
        if dim is not None and type(dim) is not int and not symbolic.is_static_dim(dim):
            raise OptionError(f"dynamic_shapes gives {given.name} {dim!r}, which is not a Dim")
        if not varies:
            return sympy.Integer(given.opt)
        name, factor, offset, sizes = given.name, 1, 0, given
    else:
        found = symbolic.read_dim(dim)
        if found.may_be_fixed and given.opt <= 1 and not varies:
            return sympy.Integer(given.opt)
        name, factor, offset = found.name or given.name, found.factor, found.offset
        opt, remainder = divmod(given.opt - offset, factor)
        if remainder or not found.low <= opt <= (found.high or opt):
            raise OptionError(f"{given.name} is {given.opt}, which {dim!r} does not allow")
        # A default of 0 cannot be told from a wish for it, so the model has the last word.
        low = found.low or (given.of_root(factor, offset).low if varies else 1)
        low = min(low if found.low or varies else max(low, -((offset - 1) // factor)), opt)
        sizes = Range(name, low, opt, found.high, bool(found.low), found.high is not None)
        sizes = replace(sizes, may_be_fixed=found.may_be_fixed, is_named=found.name is not None)
        sizes = replace(sizes, may_be_zero=found.may_be_zero and low == 1 and offset >= 0)
        if varies:
            sizes = sizes.within(given.of_root(factor, offset))
    symbol = sympy.Symbol(name, integer=True)
    if ranges.setdefault(symbol, sizes).opt != sizes.opt:
        raise OptionError(
            f"{given.name} makes {name} {sizes.opt}, but an earlier axis makes it "
            f"{ranges[symbol].opt}"
        )
    ranges[symbol] = ranges[symbol].within(sizes)
    return factor * symbol + offset


def _axis_specs(name: str, spec: Any, rank: int) -> list[Any]:
    if spec is None:
        return [None] * rank
    if isinstance(spec, tuple | list) and len(spec) == rank:
        return list(spec)
    if isinstance(spec, dict) and all(type(axis) is int and -rank <= axis < rank for axis in spec):
        return [spec.get(axis, spec.get(axis - rank)) for axis in range(rank)]
    raise OptionError(
        f"dynamic_shapes must give {name!r}, which has {rank} axes, a dict such as "
        f"{{0: Dim('batch')}} or a tuple with an entry for each axis, not {spec!r}"
    )


def _leaf_specs(interface: Interface, function: Callable[..., Any], specs: Any) -> list[Any]:
    """The entry of `dynamic_shapes` for each leaf."""
    if hasattr(specs, "dynamic_shapes"):  # A ShapesCollection or AdditionalInputs.
        specs = specs.dynamic_shapes(function, interface.args, dict(interface.kwargs))
    signature = signature_of(function)
    arguments = dict(signature.bind(*interface.args, **interface.kwargs).arguments)
    for name, parameter in signature.parameters.items():
        is_nested = isinstance(specs, dict) and name in specs
        if parameter.kind is parameter.VAR_KEYWORD and not is_nested:
            arguments |= arguments.pop(name, {})
    return list(_match(arguments, specs, "dynamic_shapes"))


def _match(value: Any, spec: Any, path: str) -> Iterator[Any]:
    if is_argument(value):
        yield spec
        return
    children = children_of(value)
    if spec is None or (not children and symbolic.is_static_dim(spec)):
        spec = {}
    elif isinstance(spec, tuple | list):
        # PyTorch leaves a dataclass's fields that are None out of its list.
        present = [key for key, item in children.items() if item is not None]
        keys = present if len(spec) == len(present) else list(children)
        spec = dict(zip(keys, spec, strict=True)) if len(spec) == len(keys) else spec
    if not isinstance(spec, dict) or not spec.keys() <= children.keys():
        if not children:
            raise OptionError(
                f"{path} describes {value!r}, which is a constant; pass a tensor for it to vary"
            )
        raise OptionError(f"{path} must have an entry for each of {list(children)}, not {spec!r}")
    for key, item in children.items():
        yield from _match(item, spec.get(key), f"{path}[{key!r}]")
