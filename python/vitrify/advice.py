"""What to try about a fallback, a graph break or a recompile. The first pattern to match wins."""

import re
from collections.abc import Sequence

_MASK = "Keep sizes independent of the data: mask with torch.where instead of selecting."

_FALLBACKS = (
    (r"torch_executed_ops", "Take it out of torch_executed_ops."),
    (r"min_block_size", "Lower min_block_size."),
    (r"gradients|being trained", "Call the model under torch.no_grad(), and leave gradients off."),
    (r"generates code for CPUs", "Move the model and its inputs to the CPU."),
    (
        r"failed (with|to lower)",
        "This is a fault in Vitrify: please report it, with the output of `vitrify doctor`. "
        "Meanwhile, list the operation in torch_executed_ops so that the rest compiles.",
    ),
    (r"kernel is faster", "Nothing is needed. With require_full_compilation it would compile."),
    (r"dropout|bernoulli", "Call model.eval(), which turns dropout off."),
    (
        r"aten\.(rand|normal|uniform|multinomial|exponential|poisson)",
        "Draw the random numbers outside the model and pass them in, so that the work around "
        "them stays in one piece.",
    ),
    (r"complex", "Compute on the real and imaginary parts, as torch.view_as_real gives them."),
    (r"nonzero|masked_select|unique|depends on data", _MASK),
    (r"", "Express it in other operations, or teach Vitrify to: vitrify.register_decomposition."),
)

_MOVE_IT_OUT = "Move this line out of the model, or write it with PyTorch's operations."

_GRAPH_BREAKS = (
    (
        r"Data-dependent (branching|jump)",
        "Use torch.where or torch.cond instead of a Python `if` on a tensor.",
    ),
    (
        r"Tensor\.(item|tolist)|\.item\(\)",
        "Keep the value in a tensor, or read it outside the model.",
    ),
    (
        r"`[\w.]*\b(print|warn|logging)\b|logging\.Logger",
        "Remove the call, or skip it while torch.compiler.is_compiling().",
    ),
    (r"graph_break|compiler\.disable", "The code asks for this break; remove the request."),
    (r"Dynamic shape operator", _MASK),
    (r"marked as skipped", _MOVE_IT_OUT),
)

_RECOMPILES = (
    (
        r"size mismatch|stride mismatch|\.size\(\)",
        "A size changed. Pass dynamic=True to compile for any size at once. Sizes of 0 and 1 "
        "always get graphs of their own.",
    ),
    (r"dtype mismatch", "Give the tensor the same dtype in each call."),
    (r"GLOBAL_STATE|requires_grad|dispatch key", "Keep the modes of gradients and autocast fixed."),
    (
        r"___check_(type|obj)_id|is (not )?None|len\(|dict_keys",
        "The code met another kind of object. That is usual once, as when a cache fills; if it "
        "goes on, pass arguments of one structure.",
    ),
    (r"", "If this value changes from call to call, keep it in a tensor."),
)


def _first(table: Sequence[tuple[str, str]], text: str) -> str:
    return next((advice for pattern, advice in table if re.search(pattern, text)), "")


def for_fallback(operation: str, reason: str) -> str:
    return _first(_FALLBACKS, f"{operation}: {reason}")


def for_graph_break(reason: str, hints: Sequence[str]) -> str:
    """Dynamo's own hint serves for the breaks that are not listed."""
    return _first(_GRAPH_BREAKS, reason) or next(iter(hints), _MOVE_IT_OUT)


def for_recompile(failed_guard: str) -> str:
    return _first(_RECOMPILES, failed_guard)
