"""Spares the guard on a test of a size, where the rest of its `and` or `or` decides anyway.

In `length > 1 and mask is None`, with a mask, either answer leads to the same place with the same
value. So the rest of the expression is traced first, as far as it only looks at what it names.
"""

import contextlib
import dis
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.exc import UnspecializeRestartAnalysis
from torch._dynamo.symbolic_convert import InliningInstructionTranslator
from torch._dynamo.variables.tensor import SymNodeVariable

from vitrify._torch import replaced

_TESTS = {name for name in dis.opmap if "JUMP" in name and ("TRUE" in name or "FALSE" in name)}
_LOOKING = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_GLOBAL", "IS_OP", "POP_JUMP", "JUMP_IF"),
    *("COPY", "POP_TOP", "TO_BOOL", "NOT_TAKEN", "PUSH_NULL", "PRECALL"),
)
_CONSTANT_CALLS = (
    ("torch.compiler", "is_compiling"),
    ("transformers.utils.import_utils", "is_torchdynamo_compiling"),
)


@contextlib.contextmanager
def sparing_guards() -> Iterator[None]:
    """Around a trace, under Dynamo's lock."""
    failures: list[Exception] = []

    def test(usual: Callable[..., None], tx: Any, instruction: Any) -> None:
        asked = tx.stack[-1].unwrap()
        if not failures and type(asked) is SymNodeVariable and type(asked.sym_num) is torch.SymBool:
            try:
                if _passes_over(tx, instruction):
                    return
            except Exception as failure:  # The real call may never get there.
                failures.append(failure)
                raise UnspecializeRestartAnalysis(restart_reason="looking ahead failed") from None
        usual(tx, instruction)

    table: list[Any] = list(InliningInstructionTranslator.dispatch_table)
    for opcode in (dis.opmap[name] for name in _TESTS if dis.opmap[name] < len(table)):
        table[opcode] = functools.partial(test, table[opcode])
    with replaced(InliningInstructionTranslator, "dispatch_table", table):
        yield


def _passes_over(tx: Any, test: Any) -> bool:
    """Either leaves the trace where the test would have jumped to, or as it was."""
    start, target, stack = tx.instruction_pointer, tx.indexof[test.target], list(tx.stack)
    asked, answer = tx.pop(), "TRUE" in test.opname
    while start <= tx.instruction_pointer < target and _only_looks(tx):
        tx.step()

    def is_alike(found: Any, jumping: Any) -> bool:
        if jumping is asked and found is not asked:
            return found.is_python_constant() and found.as_python_constant() is answer
        return found is jumping

    jumping = stack if "OR_POP" in test.opname else stack[:-1]
    is_there = tx.instruction_pointer == target and len(tx.stack) == len(jumping)
    if is_there and all(map(is_alike, tx.stack, jumping)):
        return True
    tx.instruction_pointer, tx.current_instruction, tx.stack[:] = start, test, stack
    return False


def _only_looks(tx: Any) -> bool:
    instruction = tx.instructions[tx.instruction_pointer]
    name = instruction.opname
    if name in ("CALL", "CALL_FUNCTION") and not instruction.argval:
        callees = (vars(x.realize()).get("fn") for x in tx.stack[-1 - (name == "CALL") :])
        return any((x.__module__, x.__name__) in _CONSTANT_CALLS for x in callees if x)
    if name in _TESTS:
        return bool(tx.stack[-1].is_python_constant())
    return name.startswith(_LOOKING) and "CLEAR" not in name
