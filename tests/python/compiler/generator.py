"""Draws random programs."""

import rules  # noqa: F401 - it fills the table of rules
from draft import Draft, Unsuitable
from programs import Program


def generate(seed, lengths=None):
    draft = Draft(seed, lengths)
    results = []
    wanted = draft.randint(2, 10)
    while len(results) < wanted:
        count = len(draft.lines)
        try:
            if not results:
                results.append(draft.first_input())
            else:
                results.append(
                    draft.extend(results[-1] if draft.chance(0.75) else draft.choice(results))
                )
        except Unsuitable:
            draft.inexact -= {line.name for line in draft.lines[count:]}
            del draft.lines[count:]
    read = {name for line in draft.lines for name in line.operands}
    outputs = [
        x.name for x in results[1:] if x.name not in read or x.overwrites or draft.chance(0.15)
    ]
    options = {}
    if draft.chance(0.1):
        options["freeze"] = False
    if draft.chance(0.1):
        options["disabled_passes"] = [draft.choice(("fuse", "simplify"))]
    return Program(tuple(draft.lines), tuple(outputs), options).pruned()
