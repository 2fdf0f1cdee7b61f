"""A random program as it is being drawn. Eager runs each line on the spot."""

import math
import random
from itertools import zip_longest

import torch
from programs import Line, evaluate, largest

SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 16, 17, 24, 31, 33, 64, 70)
LONG_SIZES = (130, 257, 600, 1100, 2050, 4099, 70001)
"""Long enough for several tasks, blocks of keys, chunks of a depth and partial sums."""
MOST_ELEMENTS = 300_000
LARGEST_FLOAT = 1000
FLOATS = (torch.float32,) * 7 + (torch.float64, torch.float16, torch.bfloat16)
OTHERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

RULES = []


class Unsuitable(Exception):
    """The rule does not apply to this value."""


def require(condition):
    if not condition:
        raise Unsuitable


def rule(weight, ranks=range(7), floats=False):
    def register(function):
        RULES.append((function, weight, ranks, floats))
        return function

    return register


class Draft(random.Random):
    def __init__(self, seed, lengths=None):
        """With `lengths`, one axis of the first input takes each in turn."""
        super().__init__(seed)
        self.data = torch.Generator().manual_seed(seed)
        self.calls = 3 if self.chance(0.25) else 1
        self.calls = len(lengths) if lengths else self.calls
        self.changes_weights = not lengths and seed % 4 == 3
        self.keeps_sizes = self.changes_weights and self.calls == 1
        self.calls += self.keeps_sizes
        self.lengths = lengths
        self.lines = []
        self.inexact = set()

    @property
    def readable(self):
        """The lines whose values no write has changed."""
        stale = {line.overwrites for line in self.lines}
        return [line for line in self.lines if line.name not in stale]

    def chance(self, probability):
        return self.random() < probability

    def size(self):
        return self.choice(SIZES)

    def axis(self, x):
        return self.randrange(x.rank)

    def axes(self, x):
        return sorted(self.sample(range(x.rank), self.randint(1, x.rank)))

    def source(self, shapes, dtype, scale=1.0, below=None, weight_chance=0.5):
        """A new input or weight with a shape for each call. Indices lie in `[0, below)`."""
        shapes = [tuple(shape) for shape in shapes]
        require(max(map(math.prod, shapes)) <= MOST_ELEMENTS)
        rank = len(shapes[0])
        order = self.sample(range(rank), rank) if self.chance(0.25) else list(range(rank))
        steps = [self.choice((1, 1, 2)) if self.chance(0.1) else 1 for _ in order]
        margins = [int(self.chance(0.06)) for _ in order]

        def draw(shape):
            room = [shape[axis] * steps[axis] + margins[axis] for axis in order]
            if below is not None:
                values = torch.randint(below, room, generator=self.data)
            elif dtype.is_floating_point:
                values = torch.randn(room, generator=self.data, dtype=torch.float64) * scale
            else:
                low, high = (0, 2) if dtype == torch.bool else (-9, 10)
                values = torch.randint(low, high, room, generator=self.data)
            values = values.to(dtype).permute([order.index(axis) for axis in range(rank)])
            return values[tuple(map(slice, margins, [None] * rank, steps))]

        is_weight = len(set(shapes)) == 1 and self.chance(weight_chance)
        is_fixed = is_weight and not self.changes_weights
        examples = [draw(shapes[0])] * self.calls if is_fixed else map(draw, shapes)
        self.lines.append(Line(f"v{len(self.lines)}", tuple(examples), is_weight=is_weight))
        return self.lines[-1]

    def beside(self, x, shape_of, dtype=None, **how):
        """A new input or weight whose shape follows from that of `x`."""
        return self.source([shape_of(e.shape) for e in x.examples], dtype or x.dtype, **how)

    def first_input(self):
        if self.lengths:
            shape = [self.choice(SIZES[:10]) for _ in range(self.randint(1, 4))]
            axis = self.randrange(len(shape))
            shapes = [[*shape[:axis], length, *shape[axis + 1 :]] for length in self.lengths]
            return self.source(shapes, self.choice(FLOATS if self.chance(0.88) else OTHERS))
        shape = [self.size() for _ in range(self.choice((1, 2, 2, 3, 3, 3, 4, 4, 4, 4, 5)))]
        long_axis = self.randrange(len(shape)) if self.chance(0.2) else None
        if long_axis is not None:
            shape[long_axis] = self.choice(LONG_SIZES)
        while math.prod(shape) > (20_000 if long_axis is None else MOST_ELEMENTS // 2):
            axis = self.choice([axis for axis in range(len(shape)) if axis != long_axis])
            shape[axis] = (shape[axis] + 1) // 2
        if self.chance(0.02):
            shape[self.randrange(len(shape))] = 0
        shapes = [list(shape) for _ in range(self.calls)]
        for axis in self.sample(range(len(shape)), min(self.randint(1, 2), len(shape))):
            if shape[axis] > 1 and self.calls > 1 and not self.keeps_sizes:
                shapes[1][axis] = shape[axis] * 2 + self.randint(0, 9)
                shapes[2][axis] = self.randint(2, shape[axis] + 1)
        dtype = self.choice(FLOATS if self.chance(0.88) else OTHERS)
        return self.source(shapes, dtype, weight_chance=0.05)

    def partner(self, x, dtype=None):
        """A value, old or new, that broadcasts against `x`."""

        def fits(line):
            pairs = list(zip_longest(reversed(line.shape), reversed(x.shape), fillvalue=1))
            return (
                line.dtype == (dtype or x.dtype)
                and all(a == b or 1 in (a, b) for a, b in pairs)
                and math.prod(map(max, pairs)) <= MOST_ELEMENTS
            )

        if (old := list(filter(fits, self.readable))) and self.chance(0.55):
            return self.choice(old)
        kept = [self.chance(0.6) for _ in x.shape]
        first = self.randint(0, x.rank) if self.chance(0.4) else 0
        return self.beside(
            x, lambda s: [n if keep else 1 for n, keep in zip(s, kept, strict=True)][first:], dtype
        )

    def add(self, expression, rounds=False, jumps=False):
        """If the expression `jumps`, it is not continuous, and so its operands must be exact."""
        try:
            examples = tuple(
                evaluate(expression, {line.name: line.examples[call] for line in self.lines})
                for call in range(self.calls)
            )
        except (RuntimeError, IndexError, ValueError) as refusal:
            raise Unsuitable from refusal
        is_float = examples[0].is_floating_point()
        for example in examples:
            require(example.numel() <= MOST_ELEMENTS and example.dim() == examples[0].dim() <= 6)
            require(not is_float or (example.isfinite().all() and largest(example) < LARGEST_FLOAT))
        line = Line(f"v{len(self.lines)}", examples, expression, rounds=rounds and is_float)
        follows_rounding = not self.inexact.isdisjoint(line.operands)
        require(not (follows_rounding and (jumps or not is_float)))
        if line.rounds or follows_rounding:
            self.inexact.add(line.name)
        self.lines.append(line)
        return line

    def extend(self, x):
        rules = [
            (function, weight)
            for function, weight, ranks, floats in RULES
            if x.rank in ranks and (x.dtype.is_floating_point or not floats)
        ]
        (function,) = self.choices(*zip(*rules, strict=True))
        return function(self, x)
