"""Whether a module is better compiled block by block.

Tracing takes most of a first call, and traces every copy of a block. If the module itself stays
Python, its blocks are compiled as they are called, and those that are alike share one trace. That
costs a call from Python for each block, and any fusion between blocks.
"""

from collections import defaultdict

from torch import nn

MIN_REPEATS = 8
"""Each block that is not traced saves about 0.2 s, so fewer would save under a second."""

MIN_BLOCK_WEIGHTS = 16_000_000
"""Merely reading this many takes ten times as long as the call from Python, which is 0.2 ms."""

MIN_SHARE = 0.75
"""Of the module's weights, so that what runs between the blocks hardly matters."""

_SETTINGS = (bool, int, float, str, type(None))


def has_repeats(module: nn.Module) -> bool:
    return bool(_repeats(module))


def repeats_save_time(module: nn.Module) -> bool:
    in_blocks = sum(
        _weights(nn.ModuleList(blocks))
        for blocks in _repeats(module)
        if len(blocks) >= MIN_REPEATS and _weights(blocks[0]) >= MIN_BLOCK_WEIGHTS
    )
    return in_blocks > 0 and in_blocks >= MIN_SHARE * _weights(module)


def _repeats(module: nn.Module) -> list[list[nn.Module]]:
    """The outermost groups of blocks that lie in one list, and are alike."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return [group for child in module.children() for group in _repeats(child)]
    groups = defaultdict(list)
    for child in module.children():
        groups[_likeness(child)].append(child)
    found = []
    for group in groups.values():
        is_repeat = len(group) > 1 and list(group[0].children()) and _weights(group[0])
        found += [group] if is_repeat else [inner for one in group for inner in _repeats(one)]
    return found


def _likeness(block: nn.Module) -> tuple[object, ...]:
    """Tracing specialises on settings, so blocks that know their index in a cache are not alike."""
    return tuple(
        (
            type(inner),
            tuple(item for item in vars(inner).items() if isinstance(item[1], _SETTINGS)),
            tuple((weight.shape, weight.dtype) for weight in _shaped(inner, recurse=False)),
        )
        for inner in block.modules()
    )


def _weights(module: nn.Module) -> int:
    return sum(weight.numel() for weight in _shaped(module, recurse=True))


def _shaped(module: nn.Module, recurse: bool) -> list[nn.Parameter]:
    return [weight for weight in module.parameters(recurse) if not nn.parameter.is_lazy(weight)]
