"""Draws random programs. Each `rule` adds a line or a few, which eager runs on the spot."""

import math
import random
from itertools import zip_longest

import torch
from programs import Line, Program, evaluate, largest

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
    def __init__(self, seed):
        super().__init__(seed)
        self.data = torch.Generator().manual_seed(seed)
        self.calls = 3 if self.chance(0.25) else 1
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
        examples = [draw(shapes[0])] * self.calls if is_weight else map(draw, shapes)
        self.lines.append(Line(f"v{len(self.lines)}", tuple(examples), is_weight=is_weight))
        return self.lines[-1]

    def beside(self, x, shape_of, dtype=None, **how):
        """A new input or weight whose shape follows from that of `x`."""
        return self.source([shape_of(e.shape) for e in x.examples], dtype or x.dtype, **how)

    def first_input(self):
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
            if shape[axis] > 1 and self.calls > 1:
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


def generate(seed):
    draft = Draft(seed)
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


# Views


@rule(6, ranks=range(2, 7))
def permute(d, x):
    return d.add(f"{x}.permute({d.sample(range(x.rank), x.rank)})")


@rule(6, ranks=range(1, 7))
def reshape(d, x):
    first = d.axis(x)
    if d.chance(0.7):
        x = d.add(f"{x}.flatten({first}, {d.randrange(first, x.rank)})")
        if d.chance(0.4):
            return x
    whole = math.gcd(*(example.shape[first] for example in x.examples))
    factor = d.choice([n for n in range(1, 65) if whole % n == 0])
    return d.add(f"{x}.unflatten({first}, {d.choice([(factor, -1), (-1, factor)])})")


@rule(5, ranks=range(1, 7))
def cut(d, x):
    start, end = d.choice(("", 1, 2, -2, -5)), d.choice(("", "", -1, -2, 3, 9))
    part = d.choice((f"{start}:{end}", f"{start}:{end}", f"{start}::{d.randint(2, 3)}", 0, -1))
    result = d.add(f"{x}[{':, ' * d.axis(x)}{part}]")
    require(result.examples[0].numel() > 0 or d.chance(0.2))
    return result


@rule(2)
def expand(d, x):
    sizes = [-1] * x.rank
    axis = d.randint(0, x.rank)
    sizes.insert(axis, d.randint(1, 9))
    return d.add(f"{x}.unsqueeze({axis}).expand({sizes})")


@rule(4, ranks=range(1, 7))
def rearrange(d, x):
    axis = d.axis(x)
    methods = (
        f"flip({d.axes(x)})",
        f"roll({d.randint(-3, 3)}, {axis})",
        f"unfold({axis}, {d.randint(1, 4)}, {d.randint(1, 3)})",
        f"repeat({[d.choice((1, 1, 2, 3)) for _ in x.shape]})",
        f"repeat_interleave({d.randint(2, 3)}, {axis})",
        f"diagonal({d.randint(-1, 1)}, {axis}, {d.axis(x)})",
        f"{d.choice(('tril', 'triu'))}({d.randint(-1, 1)})",
        "contiguous()",
    )
    return d.add(f"{x}.{d.choice(methods)}")


# Elementwise operations


@rule(8, floats=True)
def activation(d, x):
    if d.chance(0.3):
        return d.add(d.choice((f"{x}.relu()", f"-{x}", f"{x}.abs()", f"{x}.clamp(-0.5, 1)")))
    functions = ("F.gelu", "F.silu", "F.hardswish", "torch.tanh", "torch.sigmoid", "torch.exp")
    others = (f"{x}.sin()", f"({x}.abs() + 1).log()", f"({x} * {x} + 1).rsqrt()", f"{x} / 3")
    return d.add(d.choice([f"{name}({x})" for name in functions] + [*others]), rounds=True)


@rule(10)
def arithmetic(d, x):
    y = d.partner(x, d.choice(FLOATS + OTHERS) if d.chance(0.1) else None)
    if d.chance(0.15):
        return d.add(
            f"torch.{d.choice(('maximum', 'minimum'))}({x}, {y})", rounds=x.dtype != y.dtype
        )
    a, b = d.sample([x, d.choice((0, 1, 2, 0.5, -1.5)) if d.chance(0.2) else y], 2)
    forms = (f"{a} + {b}", f"{a} - {b}", f"{a} * {b}", f"{x} / ({y}.abs() + 1)")
    return d.add(d.choice(forms), rounds=True)


@rule(3)
def select(d, x):
    y = d.partner(x)
    if d.chance(0.5):
        mask = d.add(f"{x} {d.choice(('<', '>=', '==', '!='))} {y}", jumps=True)
    else:
        mask = d.partner(x, torch.bool)
    return d.add(d.choice((f"torch.where({mask}, {x}, {y})", f"{x}.masked_fill({mask}, 1)")))


@rule(3)
def integer_arithmetic(d, x):
    require(not x.dtype.is_floating_point)
    y = d.partner(x)
    forms = (f"{x} & {y}", f"{x} ^ {y}", f"~{x}", f"{x} // ({y} | 1)", f"{x} % ({y} | 1)")
    return d.add(d.choice(forms))


@rule(3)
def cast(d, x):
    dtype = d.choice(FLOATS + OTHERS)
    if dtype.is_floating_point:
        return d.add(f"{x}.to({dtype})", rounds=x.name in d.inexact)
    # C++ does not say what becomes of a float that the integer cannot hold.
    return d.add(f"{x}.clamp(0, 100).to({dtype})")


@rule(1, ranks=range(1, 7))
def positions(d, x):
    axis = d.axis(x)
    ramp = f"torch.arange({x}.shape[{axis}]).view({[-1] + [1] * (x.rank - axis - 1)})"
    return d.add(f"{x} + {ramp} % 5", rounds=True)


# Reductions


@rule(7, ranks=range(1, 7))
def reduce(d, x):
    name = d.choice(("sum", "sum", "mean", "mean", "amax", "amin", "var", "logsumexp", "any"))
    call = f"{x}.{name}({d.axes(x)}, keepdim={d.chance(0.6)})"
    return d.add(call, rounds=name not in ("amax", "amin"))


@rule(3, ranks=range(1, 7), floats=True)
def centre(d, x):
    row = d.add(f"{x}.{d.choice(('mean', 'amax'))}({d.axes(x)}, keepdim=True)", rounds=True)
    return d.add(f"{x} - {row}", rounds=True)


@rule(3, ranks=range(1, 7), floats=True)
def softmax(d, x):
    return d.add(f"{x}.{d.choice(('softmax', 'log_softmax'))}({d.axis(x)})", rounds=True)


@rule(3, ranks=range(1, 7), floats=True)
def row_norm(d, x):
    axes = d.randint(1, min(x.rank, 2))
    scale = d.beside(x, lambda s: s[-axes:]) if d.chance(0.7) else None
    name = d.choice(("layer_norm", "rms_norm"))
    return d.add(f"F.{name}({x}, {x}.shape[-{axes}:], {scale}, eps=0.01)", rounds=True)


@rule(3, ranks=range(2, 6), floats=True)
def channel_norm(d, x):
    require(x.examples[0].numel() > 0)
    scale, shift, mean, spread = (d.beside(x, lambda s: s[1:2], weight_chance=0.9) for _ in "1234")
    if d.chance(0.5):
        groups = d.choice([n for n in range(1, 9) if x.shape[1] % n == 0])
        return d.add(f"F.group_norm({x}, {groups}, {scale}, {shift}, 0.01)", rounds=True)
    return d.add(f"F.batch_norm({x}, {mean}, {spread}.abs() + 0.5, {scale}, {shift})", rounds=True)


# Joining and indexing


@rule(5, ranks=range(1, 7))
def concatenate(d, x):
    axis = d.axis(x)

    def rest(shape):
        return shape[:axis], shape[axis + 1 :]

    def part():
        if d.chance(0.6):
            alike = [y for y in d.readable if y.dtype == x.dtype and y.rank == x.rank]
            return d.choice([y for y in alike if rest(y.shape) == rest(x.shape)])
        size = d.choice((0, 1, 2, 3, 8, 11))
        return d.beside(x, lambda s: [*s[:axis], size, *s[axis + 1 :]])

    parts = [x, *(part() for _ in range(d.randint(1, 2)))]
    d.shuffle(parts)
    name = d.choice(("cat", "cat", "cat", "stack"))
    return d.add(f"torch.{name}([{', '.join(map(str, parts))}], {axis})")


@rule(4, ranks=range(1, 7))
def update(d, x):
    part = (slice(None),) * d.axis(x) + (d.choice((0, -1, slice(1, None), slice(0, -1, 2))),)
    operand = d.partner(d.add(f"{x}[{part}]"))
    method = d.choice(("copy_", "add_", "mul_"))
    return d.add(f"updated({x}, {part}, '{method}', {operand})", rounds=method != "copy_")


@rule(4, ranks=range(1, 7))
def pad(d, x):
    amounts = [d.choice((0, 0, 1, 1, 2, 3, -1)) for _ in range(2 * d.randint(1, min(x.rank, 3)))]
    if d.chance(0.6):
        return d.add(f"F.pad({x}, {amounts}, value={d.randint(0, 1)})")
    mode = d.choice(("reflect", "replicate", "circular"))
    return d.add(f"F.pad({x}, {list(map(abs, amounts))}, mode='{mode}')")


@rule(5, ranks=range(1, 7))
def gather(d, x):
    axis, count = d.axis(x), d.size()
    below = min(example.shape[axis] for example in x.examples)
    require(below > 0)

    def indices(shape_of):
        return d.beside(x, shape_of, torch.int64, below=below)

    match d.randrange(4):
        case 0:
            return d.add(f"{x}.index_select({axis}, {indices(lambda _: [count])})")
        case 1:
            index = indices(lambda s: [*s[:axis], count, *s[axis + 1 :]])
            return d.add(f"{x}.gather({axis}, {index})")
        case 2:
            return d.add(f"{x}[{':, ' * axis}{indices(lambda _: [2, count])} - {d.randint(0, 1)}]")
    index = indices(lambda s: s[:-1])
    return d.add(
        f"{x} + F.embedding({index}, {d.beside(x, lambda s: [below, s[-1]])})", rounds=True
    )


def distinct_indices(d, count, below):
    """`count` different numbers under `below`, in an order that comes from data."""
    require(0 < count <= below)
    order = d.source([[below]] * d.calls, torch.float32)
    return d.add(f"{order}.argsort()[:{count}]")


@rule(7, ranks=range(1, 7))
def scatter(d, x):
    axis, count = d.axis(x), d.size()
    below = min(example.shape[axis] for example in x.examples)
    require(below > 0)

    def along(shape):
        return [*shape[:axis], count, *shape[axis + 1 :]]

    source = d.beside(x, along)
    slices = d.beside(x, lambda _: [count], torch.int64, below=below)
    match d.randrange(7):
        case 0:
            return d.add(f"{x}.index_copy({axis}, {distinct_indices(d, count, below)}, {source})")
        case 1:
            return d.add(f"{x}.index_add({axis}, {slices}, {source})", rounds=True)
        case 2:
            return d.add(f"{x}.index_fill({axis}, {slices} - {d.randint(0, 1)}, 1)")
        case 3:
            others = [d.beside(x, lambda _: [count], torch.int64, below=1)] * (axis > 0)
            indices = ", ".join(map(str, [*others * axis, slices]))
            values = d.add(f"{source}[{'0, ' * axis}:]")
            return d.add(f"{x}.index_put(({indices},), {values}, True)", rounds=True)
        case 4:
            mask = d.beside(x, lambda s: s[axis:], torch.bool)
            return d.add(f"{x}.masked_scatter({mask}, {d.beside(x, lambda s: s)})")
    index = d.beside(x, along, torch.int64, below=below)
    if d.chance(0.4):
        return d.add(f"{x}.scatter({axis}, {index}, {d.choice((source, source, 1))})")
    how = d.choice(("sum", "mean", "amax", "amin"))
    call = f"{x}.scatter_reduce({axis}, {index}, {source}, '{how}', include_self={d.chance(0.5)})"
    return d.add(call, rounds=how in ("sum", "mean"))


@rule(4, ranks=range(1, 7))
def sort(d, x):
    axis, item, descending = d.axis(x), d.randrange(2), d.chance(0.5)
    if d.chance(0.5):
        how = f"dim={axis}, descending={descending}, stable={d.chance(0.5)}"
        return d.add(f"{x}.sort({how})[{item}]")
    count = d.choice((1, 2, 5, d.size()))
    ordered = item == 0 or d.chance(0.7)
    return d.add(f"{x}.topk({count}, {axis}, {descending}, {ordered})[{item}]")


@rule(5, ranks=range(1, 6))
def write_to_a_cache(d, x):
    axis, spare, layer = d.axis(x), d.randint(1, 9), d.choice(((), (), (0,), (1,)))
    room = max(example.shape[axis] for example in x.examples) + spare
    cache = d.beside(
        x, lambda s: [*[2] * len(layer), *s[:axis], room, *s[axis + 1 :]], weight_chance=0
    )
    earlier = d.add(f"{cache}.flip({axis})") if d.chance(0.3) else None
    if not x.varies(axis) and d.chance(0.5):
        places = distinct_indices(d, x.shape[axis], room)
        how = f"{layer}, '{d.choice(('index_copy_', 'index_add_'))}', {axis}, {places}, {x}"
    else:
        start = d.randint(0, spare)
        window = f"{'slice(None), ' * axis}slice({start}, {start} + {x}.shape[{axis}])"
        how = f"({''.join(f'{i}, ' for i in layer)}{window},), '{d.choice(('copy_', 'add_'))}', {x}"
    written = d.add(f"overwritten({cache}, {how})", rounds="add_" in how)
    return d.add(f"torch.maximum({written}, {earlier})") if earlier else written


# Control flow


@rule(5)
def control(d, x):
    """Moves the last line of another rule into a branch or a loop."""
    inner = d.extend(x)
    require(inner is d.lines[-1] and not inner.overwrites and "lambda" not in inner.expression)
    # PyTorch refuses operands that alias each other.
    operands = [line for line in d.lines if line.name in inner.operands]
    memories = {line.examples[0].untyped_storage().data_ptr() for line in operands}
    require(len(memories) == len(operands) and inner.examples[0].numel() > 0)
    d.inexact.discard(d.lines.pop().name)
    body, count = (
        inner.expression,
        d.source([[]] * d.calls, torch.int64, below=4, weight_chance=0.1),
    )
    keeps_type = all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        for a, b in zip(x.examples, inner.examples, strict=True)
    )
    if keeps_type and x.name in inner.operands and not inner.rounds:
        return d.add(f"repeated({count}, lambda {x}: {body}, {x})")
    other = f"torch.ones_like({body})" if d.chance(0.5) else f"({body}).flip({[0][: inner.rank]})"
    sides = d.sample([f"lambda: fresh({side})" for side in (body, other)], 2)
    return d.add(f"cond({count} > 1, {', '.join(sides)})", rounds=inner.rounds)


# Products and windows


def scale_for(depth):
    return max(depth, 1) ** -0.5


@rule(7, ranks=range(1, 6), floats=True)
def linear(d, x):
    for _ in range(d.choice((1, 1, 1, 2, 3))):
        size = d.size()
        how = {"scale": scale_for(x.shape[-1]), "weight_chance": 0.85}
        weight = d.beside(x, lambda s, size=size: [size, s[-1]], **how)
        bias = d.beside(x, lambda _, size=size: [size], **how) if d.chance(0.6) else None
        result = d.add(f"F.linear({x}, {weight}, {bias})", rounds=True)
    return result


@rule(5, ranks=range(2, 6))
def matmul(d, x):
    size, kept = d.size(), [d.chance(0.7) for _ in x.shape[:-2]]

    def batch(shape):
        return [n if keep else 1 for n, keep in zip(shape, kept, strict=False)]

    match d.randrange(3):
        case 0:
            right = d.beside(x, lambda s: [*batch(s), s[-1], size], scale=scale_for(x.shape[-1]))
            return d.add(f"{x} @ {right}", rounds=True)
        case 1:
            left = d.beside(x, lambda s: [*batch(s), size, s[-2]], scale=scale_for(x.shape[-2]))
            return d.add(f"{left} @ {x}", rounds=True)
    require(max(e.numel() * e.shape[-2] for e in x.examples) < 100 * MOST_ELEMENTS)
    return d.add(f"{x} @ {d.partner(x)}.mT", rounds=True)


@rule(16, ranks=range(3, 6), floats=True)
def convolution(d, x):
    spatial, channels = x.rank - 2, x.shape[1]
    require(0 < channels < 300 and not x.varies(1) and x.examples[0].numel() > 0)
    groups = d.choice([1, 1, channels, d.choice([n for n in range(1, 9) if channels % n == 0])])
    outputs = groups * (d.size() if groups == 1 else d.choice((1, 1, 1, 2, 5)))

    def each(*choices):
        if d.chance(0.6):
            return [d.choice(choices)] * spatial
        return [d.choice(choices) for _ in range(spatial)]

    taps = each(1, 2, 3, 3, 3, 5)
    shape = [outputs, channels // groups, *taps]
    weight = d.beside(x, lambda _: shape, scale=scale_for(math.prod(shape[1:])), weight_chance=0.85)
    bias = d.beside(x, lambda _: [outputs], weight_chance=0.85) if d.chance(0.6) else None
    settings = f"{each(1, 1, 1, 2, 3)}, {each(0, 1, 1, 2)}, {each(1, 1, 1, 2)}, {groups}"
    result = d.add(f"F.conv{spatial}d({x}, {weight}, {bias}, {settings})", rounds=True)
    return channel_norm(d, result) if d.chance(0.2) else result


@rule(6, ranks=range(3, 6), floats=True)
def pool(d, x):
    spatial = x.rank - 2
    size = [d.randint(1, 4) for _ in range(spatial)]
    window = f"{size}, {d.randint(1, 3)}, {[d.randint(0, n // 2) for n in size]}"
    ceil = f"ceil_mode={d.chance(0.3)}"
    match d.randrange(4):
        case 0:
            return d.add(f"F.max_pool{spatial}d({x}, {window}, {d.choice((1, 1, 2))}, {ceil})")
        case 1:
            count = f"count_include_pad={d.chance(0.5)}"
            return d.add(f"F.avg_pool{spatial}d({x}, {window}, {ceil}, {count})", rounds=True)
        case 2:
            return d.add(f"F.adaptive_avg_pool{spatial}d({x}, {size})", rounds=True)
    mode = d.choice(("nearest", ("linear", "bilinear", "trilinear")[spatial - 1]))
    return d.add(f"F.interpolate({x}, scale_factor=2.0, mode='{mode}')", rounds=mode != "nearest")


@rule(7, ranks=(3, 4), floats=True)
def attention(d, x):
    require(x.shape[-2] < 700 and x.examples[0].numel() > 0)
    keys = values = x
    if d.chance(0.6):
        length = d.choice((*SIZES, 97, 200))
        keys = d.beside(x, lambda s: [*s[:-2], length, s[-1]], weight_chance=0.1)
        values = d.beside(keys, lambda s: s, weight_chance=0.1)
    masking = d.choice((None, "is_causal=True", torch.bool, x.dtype))
    if isinstance(masking, torch.dtype):
        rows = d.chance(0.7)
        shapes = [
            [q.shape[-2] if rows else 1, k.shape[-2]]
            for q, k in zip(x.examples, keys.examples, strict=True)
        ]
        masking = d.source(shapes, masking)
    return d.add(f"F.scaled_dot_product_attention({x}, {keys}, {values}, {masking})", rounds=True)
