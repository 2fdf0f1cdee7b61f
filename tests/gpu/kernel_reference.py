"""Evaluates a kernel's printed IR at chosen points, in float64. It knows nothing of schedules."""

import re
from dataclasses import dataclass

import torch

_LOOP = re.compile(r"  (parallel|reduced|row|column|depth|key) (i\d+) < (\d+)")
_ACCESS = r"(\w+) b(\d+)\[(.*)\]"
_FUNCTIONS = {
    "select": torch.where,
    "mul_add": lambda a, b, c: a * b + c,
    "max": torch.maximum,
    "min": torch.minimum,
    "equal": torch.eq,
    "not": torch.bitwise_not,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "div": lambda a, b: a / b if a.is_floating_point() else a.div(b, rounding_mode="trunc"),
}
_INDEX_FUNCTIONS = {
    "max": lambda a, b: torch.maximum(torch.as_tensor(a), torch.as_tensor(b)),
    "min": lambda a, b: torch.minimum(torch.as_tensor(a), torch.as_tensor(b)),
}


@dataclass(frozen=True)
class Access:
    dtype: torch.dtype
    slot: int
    offset: str

    @staticmethod
    def read(dtype, slot, offset):
        return Access(getattr(torch, dtype), int(slot), offset)


def index(expression, variables):
    return torch.as_tensor(eval(expression, dict(_INDEX_FUNCTIONS), variables))


class Kernel:
    """Variables are tensors. Points lie along axis 0, and each summed loop has its own."""

    def __init__(self, text):
        self.title = text.partition("\n")[0]
        self.loops = {name: (role, int(extent)) for role, name, extent in _LOOP.findall(text)}
        self.operands = [Access.read(*each) for each in re.findall(f"  operand {_ACCESS}", text)]
        self.guards = re.findall(r"  zero unless 0 <= (.*) < (\d+)", text)
        self.body = re.findall(r"  %\d+: (\w+) = (.*)", text)
        self.loads = [Access.read(*each) for each in re.findall(f"= load {_ACCESS}", text)]
        stores = re.findall(rf"  store {_ACCESS} = %(\d+)", text)
        self.stores = [(Access.read(*access), int(value)) for *access, value in stores]

    def named(self, *roles):
        return [name for name, (role, _) in self.loops.items() if role in roles]

    def spread(self, names, variables):
        """Adds the variables of whole loops, each along a new axis."""
        grids = {
            name: torch.arange(self.loops[name][1]).view(-1, *[1] * axis)
            for axis, name in enumerate(reversed(names))
        }
        return {k: v.view(-1, *[1] * len(names)) for k, v in variables.items()} | grids

    def value(self, position, variables, memory, given=None):
        """`given` has the values that are known already, and gets the others."""
        given = {} if given is None else given
        if position not in given:
            dtype, text = self.body[position]
            result = self._compute(text, variables, memory, given)
            stored = getattr(torch, dtype)
            is_exact = stored in (torch.float32, torch.float64)
            result = result if is_exact else result.to(stored)
            given[position] = result.double() if stored.is_floating_point else result
        return given[position]

    def _compute(self, text, variables, memory, given):
        word, *rest = text.split(" ")
        operands = [int(each[1:]) for each in rest if each.startswith("%")]
        if word == "load":
            return self._read(Access.read(*re.search(_ACCESS, text).groups()), variables, memory)
        if word == "index":
            return index(text.removeprefix("index "), variables)
        if word == "result":
            spread = torch.broadcast_tensors(*variables.values())
            flat = {name: each.flatten() for name, each in zip(variables, spread, strict=True)}
            return self._result(flat, memory).view(spread[0].shape)
        if word == "reduce":
            return self._reduce(rest[0], operands[0], variables, memory, given)
        if not operands:
            return torch.tensor(float({"true": 1, "false": 0}.get(word, word)), dtype=torch.float64)
        values = [self.value(each, variables, memory, given) for each in operands]
        return (
            values[0] if word == "cast" else (_FUNCTIONS.get(word) or getattr(torch, word))(*values)
        )

    def _read(self, access, variables, memory, guards=()):
        offset, is_valid = index(access.offset, variables), torch.tensor(True)
        for expression, bound in guards:
            position = index(expression, variables)
            is_valid = is_valid & (position >= 0) & (position < int(bound))
        elements = memory(access, torch.where(is_valid, offset, offset.max().clamp(max=0)))
        return (
            torch.where(is_valid, elements.double(), 0)
            if elements.is_floating_point()
            else elements
        )

    def _reduce(self, function, operand, variables, memory, given):
        reduced = self.named("reduced")
        if "is_spread" not in given:
            points = {name: v for name, v in variables.items() if name not in reduced}
            inner = {"is_spread": True}
            return self._reduce(
                function, operand, self.spread(reduced, points), memory, inner
            ).flatten()
        terms = self.value(operand, variables, memory, given)
        terms = terms.expand(torch.broadcast_shapes(*(v.shape for v in variables.values())))
        if function == "mul":
            return terms.prod(1, keepdim=True)
        fold = {"add": torch.sum, "max": torch.amax, "min": torch.amin}[function]
        return fold(terms, tuple(range(1, terms.dim())), keepdim=True)

    def _result(self, variables, memory):
        if not self.named("key"):
            inner = self.spread(self.named("depth"), variables)
            left = self._read(self.operands[0], inner, memory, self.guards)
            return (left * self._read(self.operands[1], inner, memory)).sum(1)
        inner = self.spread(self.named("key") + self.named("depth"), variables)
        queries, keys = (self._read(each, inner, memory) for each in self.operands[:2])
        given = {[text for _, text in self.body].index("score"): (queries * keys).sum(2, True)}
        scores = self.value(int(re.search(r"scores %(\d+)", self.title)[1]), inner, memory, given)
        return (scores.softmax(1) * self._read(self.operands[2], inner, memory)).sum((1, 2))
