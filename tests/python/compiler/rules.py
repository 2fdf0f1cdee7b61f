"""The rules by which a random program grows. Each adds a line or a few to a draft."""

import math

import torch
from draft import (
    FLOATS,
    MOST_ELEMENTS,
    OTHERS,
    SIZES,
    require,
    rule,
)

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
    shape = [-1] + [1] * (x.rank - axis - 1)
    ramp = f"torch.arange({x}.shape[{axis}], device={x}.device).view({shape})"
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
    return d.add(f"F.{d.choice(('softmax', 'log_softmax'))}({x}, {d.axis(x)})", rounds=True)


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
        # Eager promises no order among equal elements, unless the sort is stable.
        how = f"dim={axis}, descending={descending}, stable={d.chance(0.5) or item == 1}"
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
