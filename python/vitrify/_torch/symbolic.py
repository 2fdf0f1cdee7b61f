"""What export needs of symbolic tracing, beyond `torch.export.export`."""

import contextlib
import dis
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd import functional_utils
from torch._subclasses import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.export import Dim, ExportedProgram
from torch.export._trace import _ignore_backend_decomps
from torch.export.dynamic_shapes import _DerivedDim, _DimHint
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot, make_fx
from torch.utils import _pytree

from vitrify import _torch
from vitrify._torch import askers, counts, dynamo, fakes, interpolation, pooling
from vitrify._torch.askers import Asker

Answer: TypeAlias = Callable[[Any, Callable[[Any], Asker], Callable[[], Any]], Any]
"""Gives the value of a symbolic number. It takes the number, what says who asks (given the value,
or None if that depends on data), and what would give PyTorch's answer."""


# dynamic_shapes


class Dimension(NamedTuple):
    """The size `factor * s + offset`, where `s` has this name and lies in this range."""

    name: str | None
    low: int
    high: int | None
    factor: int = 1
    offset: int = 0
    may_be_fixed: bool = False
    may_be_zero: bool = False


def is_static_dim(dim: object) -> bool:
    return isinstance(dim, _DimHint) and dim.type == Dim.STATIC.type


def is_dim(dim: object) -> bool:
    """Whether an entry of `dynamic_shapes` lets a size vary."""
    return isinstance(dim, Dim | _DimHint) and not is_static_dim(dim)


def read_dim(dim: Any) -> Dimension:
    if isinstance(dim, _DimHint):
        is_auto = dim.type == Dim.AUTO.type
        return Dimension(
            None, dim.min or 0, dim.max, may_be_fixed=is_auto, may_be_zero=dim.min == 0
        )
    if isinstance(dim, _DerivedDim):
        return read_dim(dim.root)._replace(factor=dim.fn(1) - dim.fn(0), offset=dim.fn(0))
    high = dim.max if isinstance(dim.max, int) else None
    return Dimension(dim.__name__, dim.min, high, may_be_zero=dim.min == 0)


# ExportedProgram


def nest_arguments(program: ExportedProgram, leaves: Sequence[Any]) -> Any:
    """A pair of args and kwargs."""
    return _pytree.tree_unflatten(leaves, program.call_spec.in_spec)


def nest_result(program: ExportedProgram, leaves: Sequence[Any]) -> Any:
    return _pytree.tree_unflatten(leaves, program.call_spec.out_spec)


def leaves(value: object) -> list[Any]:
    return _pytree.tree_leaves(value)


def guards(program: ExportedProgram) -> Callable[..., None] | None:
    """A function of a call's leaves, which asserts whatever the program assumes of their sizes."""
    return getattr(program.module(), "_guards_fn", None)


# Questions about symbolic numbers


@contextlib.contextmanager
def answering(tensors: Sequence[Tensor], answer: Answer) -> Iterator[None]:
    """Has `answer` give the value wherever Python needs that of a number traced with `tensors`."""
    mode = torch._guards.detect_fake_mode(tensors)
    assert mode is not None
    sizes: Any = mode.shape_env
    _intercept(sizes, answer)
    try:
        yield
    finally:
        del sizes.evaluate_sym_node


def _intercept(sizes: Any, answer: Answer) -> None:
    usual = sizes.evaluate_sym_node

    def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
        frame, fallback = sys._getframe(1), kwargs.get("fallback_value")

        def who(value: Any) -> Asker:
            is_unequal = isinstance(node.expr, sympy.Ne if value else sympy.Eq)
            is_general = is_unequal or (fallback is not None and value == fallback)
            return askers.identify(frame, fallback is not None, is_general)

        kind = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}[node.pytype]
        return answer(kind(node), who, lambda: usual(node, *args, **kwargs))

    sizes.evaluate_sym_node = evaluate


@contextlib.contextmanager
def calling_a_model(is_users: Callable[[str], bool]) -> Iterator[None]:
    """Has the running trace note the innermost line in a user's file, and outlive an exception."""
    mode: Any = get_proxy_mode()

    def innermost(frames: traceback.StackSummary) -> traceback.StackSummary:
        return traceback.StackSummary.from_list([f for f in frames if is_users(f.filename)][-1:])

    mode.tracer._filter_traceback_frames = innermost
    depth = len(mode.tracer.module_stack)
    try:
        yield
    finally:
        while len(mode.tracer.module_stack) > depth:
            mode.tracer.module_stack.popitem()


def traced_variables(error: Exception) -> list[Tensor]:
    """The tensors of the running trace that variables held where an exception passed."""
    mode: Any = get_proxy_mode()
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    values = (value for frame in frames for value in frame.f_locals.values())
    return [x for x in values if type(x) is FakeTensor and has_proxy_slot(x, mode.tracer)]


def first_expression(size: torch.SymInt) -> sympy.Expr:
    """What a size was before tracing learnt anything about it."""
    return size.node._expr


def is_raised_by_user(error: Exception) -> bool:
    """Whether a `raise` or an `assert` outside PyTorch started an exception."""
    step = error.__traceback__
    while step is not None and step.tb_next is not None:
        step = step.tb_next
    if step is None or (code := step.tb_frame.f_code).co_filename.startswith(_torch.TORCH_FOLDER):
        return False
    return dis.opname[code.co_code[step.tb_lasti]] == "RAISE_VARARGS"


# Tracing


@contextlib.contextmanager
def tracing_for_vitrify() -> Iterator[None]:
    """Turns on the kernels that otherwise serve only the backend's traces."""
    counts.install()
    fakes.install()
    pooling.install()
    token = dynamo.is_exporting.set(True)
    try:
        yield
    finally:
        dynamo.is_exporting.reset(token)


class Tracer:
    """Traces any number of functions, in one set of symbols."""

    def __init__(self, answer: Answer) -> None:
        self._sizes = symbolic_shapes.ShapeEnv()
        _intercept(self._sizes, answer)
        self._mode = FakeTensorMode(shape_env=self._sizes, allow_non_fake_inputs=True)
        self._hints: dict[sympy.Expr, sympy.Expr] = {}

    def new_symbol(self, hint: int) -> sympy.Expr:
        source = ConstantSource(f"size{len(self._hints)}")
        symbol = self._sizes.create_symbol(hint, source, symbolic_shapes.DimDynamic.DYNAMIC)
        self._hints[symbol] = sympy.Integer(hint)
        return symbol

    def size(self, expr: sympy.Expr) -> Any:
        return self._sizes.create_symintnode(expr, hint=int(expr.xreplace(self._hints)))

    def equate(self, one: sympy.Expr, other: sympy.Expr) -> None:
        torch._check(self.size(one) == self.size(other))

    def tensor(self, shape: Sequence[Any], order: list[int], dtype: torch.dtype) -> Tensor:
        """`order` lists its axes from the outermost in memory."""
        with self._mode:
            return torch.empty_permuted(shape, order, dtype=dtype, device="cpu")

    def trace(
        self,
        function: Callable[..., tuple[Sequence[Tensor], Mapping[int, Tensor]]],
        examples: Sequence[Tensor],
        replacements: Mapping[Any, Callable[..., Any]],
    ) -> tuple[fx.GraphModule, list[int]]:
        """A pure graph in the dialect of `aot.capture`, made in one pass.

        `function` gives its results, and any new values for its arguments by position. It may also
        write to them. The graph gives the results, and then a value for each position in the list.
        """
        updated: dict[int, Tensor] = {}

        def pure(*tensors: Tensor) -> list[Any]:
            arguments = list(map(functional_utils.to_fun, tensors))
            results, assigned = function(*arguments)
            written = filter(
                lambda pair: functional_utils.has_data_mutation(pair[1]), enumerate(arguments)
            )
            updated.update(written)
            updated.update(assigned)
            return list(map(functional_utils.from_fun, [*results, *updated.values()]))

        functionalize = torch._C.DispatchKeySet(torch._C.DispatchKey.Functionalize)
        with (
            # What `kept_whole` sets aside, another thread's backend would miss.
            dynamo.COMPILE_LOCK,
            torch.no_grad(),
            tracing_for_vitrify(),
            self._mode,
            self._sizes.ignore_fresh_unbacked_symbols(),
            enable_python_dispatcher(),
            interpolation.kept_whole(),
            _ignore_backend_decomps(),
            fx.traceback.preserve_node_meta(),
            torch._C._ExcludeDispatchKeyGuard(functionalize),
            FunctionalTensorMode(_allow_token_discovery=True),
        ):
            traced = make_fx(pure, decomposition_table=dict(replacements))(*examples)
        return traced, list(updated)
