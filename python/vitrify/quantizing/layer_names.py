"""What the user calls a layer: the path of its module."""

import re
from collections import defaultdict

from torch import nn
from torch.fx import Node

from vitrify.internals import frames
from vitrify.mounting import parts

_STEP = re.compile(r"\['?([^\]']+)'?\]|(\w+)")


def traced(call: Node) -> str:
    """The path from the first variable of the function that was traced, which may be a block's."""
    stack = call.meta.get("nn_module_stack") or {}
    if not stack:
        return ""
    path, _ = list(stack.values())[-1]
    steps = [index or attribute for index, attribute in _STEP.findall(path)]
    return ".".join(step for step in steps[2:] if step != "_modules")


def running() -> dict[int, list[str]]:
    """The modules that multiply by each tensor of the model that is being called, by its `id`.

    One graph may serve many blocks, so only a call can tell which of them it runs.
    """
    part = parts.current()
    if isinstance(part, parts.Method):
        model, prefix = part.module, part.path
    elif (called := frames.running_module()) is not None:
        model, prefix = called, ""
    else:
        return {}
    names = defaultdict(list)
    for path, module in model.named_modules(prefix=prefix, remove_duplicate=False):
        if not isinstance(module, nn.Embedding):
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                names[id(tensor)].append(path)
    return names
