"""Every use of PyTorch's private API. A new release of PyTorch should break only this package.

This file answers questions about operations, tensors and symbolic sizes.
"""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import sympy
import torch
from torch import Tensor

from vitrify import releases

with releases.importing(torch.__version__):
    import torch._decomp
    import torch._dynamo
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
    from torch.utils._python_dispatch import is_traceable_wrapper_subclass
    from torch.utils._sympy.printers import PythonPrinter

Operation: TypeAlias = torch._ops.OpOverload
Symbolic: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool

allocate: Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)
"""`torch.empty_strided` on the CPU, without the cost of the dispatcher."""

reinterpret: Callable[[Tensor, Sequence[int], Sequence[int], int], Tensor] = (
    torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
)
"""Likewise `as_strided`, with an offset from the tensor's own. Autograd sees no view in it."""

TORCH_FOLDER = f"{Path(torch.__file__).parent}/"

READ_NUMBER = torch.ops.aten._local_scalar_dense.default
"""What `Tensor.item` is traced as."""

COMPOSITE_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
"""Where the Python kernels lie that take an operation apart while it is traced."""


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: object) -> Iterator[None]:
    """Changes a part of PyTorch for as long as a block lasts."""
    original = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def around(
    owner: Any, name: str, wrapper: Callable[..., Any]
) -> contextlib.AbstractContextManager[None]:
    """Replaces a function or a method with `wrapper`, which is given the original first."""
    usual = getattr(owner, name)
    return replaced(owner, name, lambda *args, **kwargs: wrapper(usual, *args, **kwargs))


def is_profiling() -> bool:
    """Whether `torch.profiler` is recording."""
    return torch.autograd.profiler._is_profiler_enabled


def builtin_decomposition(operation: Operation) -> Callable[..., Any] | None:
    return torch._decomp.decomposition_table.get(operation)


# Operations


def is_operation(target: object) -> bool:
    """Whether this is one overload of an entry of `torch.ops`."""
    return isinstance(target, torch._ops.OpOverload)


def is_higher_order(target: object) -> bool:
    return isinstance(target, torch._ops.HigherOrderOperator)


def operation_name(target: Any) -> str:
    """For example "aten.add.Tensor", or "aten.add" for all the overloads."""
    target = getattr(target, "_opoverload", target)
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target)
    if is_higher_order(target):
        return f"higher_order.{target.name()}"
    return str(getattr(target, "__name__", target))


def operation_names() -> set[str]:
    """Every registered operation, with and without its overload."""
    names = set()
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        name = name.replace("::", ".")
        names |= {name, f"{name}.{overload or 'default'}"}
    return names


def operation_exists(name: str) -> bool:
    try:
        found = functools.reduce(getattr, name.split("."), torch.ops)
    except (AttributeError, RuntimeError):
        return False
    return isinstance(found, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)


def is_pytorchs(target: Any) -> bool:
    """Whether what a node calls does the same wherever this release of PyTorch is installed."""
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return operation_name(target).startswith(("aten.", "prims."))
    if isinstance(target, types.FunctionType):
        return target.__code__.co_filename.startswith(TORCH_FOLDER)
    if not isinstance(target, type) and not inspect.isroutine(target):
        return False
    home = getattr(target, "__module__", None) or getattr(target, "__objclass__", type).__module__
    return home.partition(".")[0] in ("torch", "builtins", "_operator", "math")


def mutates(target: Any) -> bool:
    return is_operation(target) and bool(target._schema.is_mutable)


@functools.cache
def _parameters(operation: Operation) -> list[tuple[str, Any, bool]]:
    """Each parameter's name and default, and whether it is a dtype."""
    return [
        (parameter.name, parameter.default_value, "ScalarType" in str(parameter.real_type))
        for parameter in operation._schema.arguments
    ]


@functools.cache
def _dtypes_by_code() -> dict[int, torch.dtype]:
    """A schema gives the default of a dtype as a number."""
    names = {
        x: str(x).removeprefix("torch.") for x in vars(torch).values() if type(x) is torch.dtype
    }
    found: dict[Any, torch.dtype] = {}
    for dtype, name in names.items():
        with contextlib.suppress(RuntimeError, IndexError):
            schema = torch._C.parse_schema(f"f(ScalarType x={name}) -> ()")
            found[schema.arguments[0].default_value] = dtype
    return found


def all_arguments(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """A call's arguments in the order of the schema, with the defaults filled in."""
    arguments = list(args)
    for name, default, is_dtype in _parameters(operation)[len(args) :]:
        if is_dtype and default is not None:
            default = _dtypes_by_code().get(default, default)
        arguments.append(kwargs.get(name, default))
    return arguments


def named_arguments(
    operation: Operation, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    names = (name for name, _, _ in _parameters(operation))
    return dict(zip(names, all_arguments(operation, args, kwargs), strict=True))


def is_random(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Attention has the tag for its dropout, whether or not it has any."""
    if torch.Tag.nondeterministic_seeded not in getattr(target, "tags", ()):
        return False
    return bool(named_arguments(target, args, kwargs).get("dropout_p", True))


# Tensors


def is_plain(tensor: Tensor) -> bool:
    """Whether the elements are simply what the strides find in memory."""
    return tensor.layout == torch.strided and not (
        tensor.is_neg()
        or tensor.is_conj()
        or tensor.is_nested
        or tensor._is_zerotensor()
        or is_traceable_wrapper_subclass(tensor)
    )


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def nearest_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def swap_memory(a: torch.UntypedStorage, b: torch.UntypedStorage) -> None:
    """Exchanges the allocations of two storages of one size, each with its way of being freed."""
    if not hasattr(a, "_swap_data_ptr_"):
        raise OSError(f"PyTorch {torch.__version__} cannot hand over a tensor's memory")
    a._swap_data_ptr_(b)


def named_parts(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors of which a subclass is made, or else the tensor itself."""
    if not is_traceable_wrapper_subclass(tensor):
        return {name: tensor}
    parts = {key: getattr(tensor, key) for key in tensor.__tensor_flatten__()[0]}
    return {
        path: inner
        for key, part in parts.items()
        if isinstance(part, Tensor)
        for path, inner in named_parts(f"{name}.{key}", part).items()
    }


def with_parts(name: str, tensor: Tensor, parts: Mapping[str, Tensor]) -> Tensor:
    """Undoes `named_parts`, with other parts."""
    if not is_traceable_wrapper_subclass(tensor):
        return parts[name]
    keys, context = tensor.__tensor_flatten__()
    inner = {key: with_parts(f"{name}.{key}", getattr(tensor, key), parts) for key in keys}
    rebuilt: Tensor = type(tensor).__tensor_unflatten__(
        inner, context, tensor.shape, tensor.stride()
    )
    return rebuilt


def inner_tensors(tensor: Tensor) -> list[Tensor]:
    return list(named_parts("", tensor).values())


# Symbolic sizes. Nothing here adds a guard.


def expression(number: Symbolic | int) -> sympy.Expr:
    return number.node.expr if isinstance(number, Symbolic) else sympy.sympify(number)


def bounds(expr: sympy.Expr, among: torch.SymInt) -> tuple[int | None, int | None]:
    """The least and the greatest value of an expression in the symbols of `among`, if finite."""
    sizes: Any = among.node.shape_env
    found = sizes.bound_sympy(expr)
    low, high = (int(end) if end.is_Integer else None for end in (found.lower, found.upper))
    return low, high


def hint(expr: sympy.Expr, among: torch.SymInt) -> int | None:
    """The value in the call that was traced, unless that depends on data."""
    sizes: Any = among.node.shape_env
    known = sizes.backed_var_to_val if hasattr(sizes, "backed_var_to_val") else sizes.var_to_val
    value = expr.xreplace(known)
    return int(value) if value.is_number else None


def is_from_data(number: Symbolic) -> bool:
    return bool(free_unbacked_symbols(expression(number)))


def python_source(expr: sympy.Expr) -> str:
    """Python that computes an expression, given its symbols and the modules `math` and `torch`."""
    return str(PythonPrinter().doprint(expr))


# Whichever of them a new release breaks, the error then names that release.
if not releases.is_known(torch.__version__):
    with releases.importing(torch.__version__):
        for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
            importlib.import_module(_module.name)
