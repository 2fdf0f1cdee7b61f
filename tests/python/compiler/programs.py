"""Straight-line tensor programs: how they run, how they are judged, and how they shrink."""

import copy
import dataclasses
import functools
import math
import operator
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel


def overwritten(tensor, part, method, *operands):
    """`tensor` after an operation in place on a view of it."""
    getattr(tensor[part], method)(*operands)
    return tensor


def updated(tensor, *how):
    return overwritten(tensor.clone(), *how)


def fresh(tensor):
    """PyTorch's control flow asks for results that alias nothing, and agree in their strides."""
    return tensor.clone(memory_format=torch.contiguous_format)


def repeated(count, step, tensor):
    def body(done, value):
        return done + 1, fresh(step(value))

    start = torch.zeros((), dtype=torch.int64, device=tensor.device), fresh(tensor)
    return torch.while_loop(lambda done, _: done < count, body, start)[1]


def in_float64(name, tensor, argument):
    """Eager adds these up one by one in the tensor's own dtype, so a long sum loses digits."""
    return getattr(nn.functional, name)(tensor.double(), argument).to(tensor.dtype)


LONG_SUMS = {
    name: functools.partial(in_float64, name)
    for name in ("softmax", "log_softmax", *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)))
}
NAMES = {"torch": torch, "F": nn.functional, "updated": updated, "fresh": fresh}
COMPILED = {**NAMES, "overwritten": overwritten, "cond": torch.cond, "repeated": repeated}
EAGER = {
    **NAMES,
    "F": SimpleNamespace(**vars(nn.functional) | LONG_SUMS),
    "overwritten": updated,
    "cond": lambda condition, then, otherwise: then() if condition else otherwise(),
    "repeated": lambda count, step, x: functools.reduce(lambda y, _: step(y), range(count), x),
}
"""The reference keeps every value, and PyTorch's own control flow would compile for each line."""

ROUNDING = {torch.float64: 1e-13, torch.float32: 4e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
"""How far one operation may stray from eager's, relative to the largest number that it handles."""

MARGIN = 8
"""How much worse than in a few random trials those errors may add up."""


@dataclass(frozen=True)
class Line:
    name: str
    examples: tuple[Tensor, ...]
    """Eager's value in each call. A program with symbolic sizes is called at several."""
    expression: str | None = None
    """None for an input or a weight."""
    is_weight: bool = False
    rounds: bool = False
    """Whether two right implementations may differ in the last bits."""

    def __str__(self):
        return self.name

    @property
    def operands(self):
        return re.findall(r"\bv\d+\b", self.expression or "")

    @property
    def overwrites(self):
        """The input that holds this line's value once the program has run, if any."""
        return self.operands[0] if (self.expression or "").startswith("overwritten") else None

    @property
    def shape(self):
        return self.examples[0].shape

    @property
    def dtype(self):
        return self.examples[0].dtype

    @property
    def rank(self):
        return len(self.shape)

    def varies(self, axis):
        return len({example.shape[axis] for example in self.examples}) > 1


@dataclass(frozen=True)
class Program:
    lines: tuple[Line, ...]
    outputs: tuple[str, ...]
    options: dict

    def __str__(self):
        def describe(line):
            layouts = dict.fromkeys(f"{list(x.shape)} strides {x.stride()}" for x in line.examples)
            return f"# {line}: {line.dtype} {', then '.join(layouts)}\n"

        sources = "".join(describe(line) for line in self.lines if line.expression is None)
        return f"# options: {self.options}\n{sources}{self.source()}"

    @property
    def inputs(self):
        return [line for line in self.lines if line.expression is None and not line.is_weight]

    def source(self):
        body = [
            f"{line} = {line.expression or f'self.{line}'}"
            for line in self.lines
            if line.expression or line.is_weight
        ]
        head = f"def forward({', '.join(['self', *map(str, self.inputs)])}):"
        return "\n    ".join([head, *body, f"return [{', '.join(self.outputs)}]"])

    def module(self, device="cpu"):
        scope = dict(COMPILED)
        exec(self.source(), scope)
        module = type("Random", (nn.Module,), {"forward": scope["forward"]})()
        for line in self.lines:
            if line.is_weight:
                setattr(
                    module,
                    line.name,
                    nn.Parameter(moved(line.examples[0], device), requires_grad=False),
                )
        return module

    def pruned(self):
        needed = set(self.outputs)
        for line in reversed(self.lines):
            if line.name in needed:
                needed.update(line.operands)
        return dataclasses.replace(self, lines=tuple(x for x in self.lines if x.name in needed))


def evaluate(expression, values):
    return eval(expression, {**EAGER, **values})


def largest(tensor):
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0


def tolerances(program, call):
    """For each value, how far it moves when each operation before it rounds another way.

    It is zero where nothing rounds, so data movement and integers must match to the bit.
    """
    noise = torch.Generator().manual_seed(0)

    def run(is_noisy):
        values = {}
        for line in program.lines:
            value = evaluate(line.expression, values) if line.expression else line.examples[call]
            if line.rounds and is_noisy:
                scale = max(map(largest, [value, *(values[name] for name in line.operands)]))
                signs = torch.randint(2, value.shape, generator=noise) * 2 - 1
                # Errors of one size would cancel exactly, along a path that passes them on.
                sizes = 1 - torch.rand(value.shape, generator=noise, dtype=torch.float64) / 2
                error = signs * sizes * ROUNDING[value.dtype] * max(scale, 1)
                value = torch.empty_like(value).copy_(value + error)
            values[line.name] = value
        return values

    exact, *trials = map(run, (False, True, True, True))
    return {
        name: MARGIN * max(largest(trial[name].double() - value.double()) for trial in trials)
        for name, value in exact.items()
    }


def moved(tensor, device):
    """A copy on a device, with the same strides and the same place in its storage."""
    if tensor.device == torch.device(device):
        return copy.deepcopy(tensor)
    memory = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).to(device)
    blank = torch.empty(0, dtype=tensor.dtype, device=device)
    return blank.set_(
        memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def check(program, device="cpu"):
    """Raises unless the whole program compiles, and gives and writes eager's values."""
    torch.compiler.reset()
    options = {"require_full_compilation": True, "gpu": "vitrify", "gpu_kernels": "vitrify"}
    options |= program.options
    module = program.module(device)
    compiled = torch.compile(module, backend="vitrify", fullgraph=True, options=options)

    def run(inputs):
        for line, tensor in zip(program.inputs, inputs, strict=True):
            for axis in filter(line.varies, range(line.rank)):
                torch._dynamo.maybe_mark_dynamic(tensor, axis)
        with torch.no_grad():
            return [tensor.cpu() for tensor in compiled(*inputs)]

    for call in range(len(program.lines[0].examples)):
        for number, line in enumerate(program.lines):
            if line.is_weight and call and line.examples[call] is not line.examples[call - 1]:
                WRITES[(number + call) % len(WRITES)](
                    getattr(module, line.name), line.examples[call]
                )
        inputs = inputs_of(program, call, device)
        judge(program, call, run(inputs), [tensor.cpu() for tensor in inputs])
    check_outlier(program, call, run, device)


def write_through_numpy(weight, values):
    if not weight.is_cpu or weight.dtype == torch.bfloat16:
        return weight.detach().copy_(values)
    weight.numpy()[...] = values.numpy()


WRITES = (
    lambda weight, values: weight.data.copy_(values),
    lambda weight, values: setattr(weight, "data", moved(values, weight.device)),
    torch.inference_mode()(torch.Tensor.copy_),
    write_through_numpy,
)
OUTLIERS = (1e6, -3.4e38, math.inf)


def check_outlier(program, call, run, device):
    """One wild element of an input must leave alone the results that do not depend on it."""
    floats = [x for x in program.inputs if x.dtype.is_floating_point and x.examples[call].numel()]
    if not floats:
        return
    draw = random.Random(program.source())
    victim, outlier = draw.choice(floats), draw.choice(OUTLIERS)
    place = tuple(map(draw.randrange, victim.examples[call].shape))

    def spoilt(tensor, value):
        tensor[place] = torch.tensor(value).to(tensor.dtype)
        return tensor

    def in_eager(value):
        values = {}
        for line in program.lines:
            values[line.name] = (
                evaluate(line.expression, values) if line.expression else line.examples[call]
            )
            if line is victim:
                values[line.name] = spoilt(moved(line.examples[call], "cpu"), value)
        return values

    try:
        trials = [in_eager(outlier), in_eager(math.nan)]
        # What overflows to NaN in eager may be passed over, as by topk, though it depends on it.
        trials.append(in_eager(math.copysign(1e4, outlier)))
        # Only some of eager's convolutions multiply a filter by the padding.
        with torch.backends.mkldnn.flags(enabled=False):
            trials.append(in_eager(math.nan))
        # With few keys, its fused attention answers a NaN query with zeros.
        pairs = []
        if "attention" in program.source():
            with sdpa_kernel(SDPBackend.MATH):
                pairs.append((in_eager(victim.examples[call][place].item()), in_eager(math.nan)))
    except (RuntimeError, IndexError):  # It has become an index, or a divisor.
        return
    inputs = inputs_of(program, call, device)
    spoilt(inputs[program.inputs.index(victim)], outlier)
    lines, allowed = {line.name: line for line in program.lines}, None
    for name, actual in zip(program.outputs, run(inputs), strict=True):
        expected = lines[name].examples[call]
        apart = functools.reduce(operator.and_, (trial[name] == expected for trial in trials))
        for plain, spoiled in pairs:
            apart = apart & (plain[name] == spoiled[name])
        if not torch.equal(actual[apart], expected[apart]):
            allowed = allowed or tolerances(program, call)
            torch.testing.assert_close(
                actual[apart],
                expected[apart],
                rtol=0,
                atol=allowed[name],
                msg=lambda text, name=name: (
                    f"{name} with {outlier} in {victim}{list(place)}: {text}"
                ),
            )


def inputs_of(program, call, device="cpu"):
    return [moved(line.examples[call], device) for line in program.inputs]


def judge(program, call, results, inputs):
    """Raises unless a call gave, and left in its inputs, eager's values."""
    lines = {line.name: line for line in program.lines}
    writes = {line.overwrites: line.name for line in program.lines}
    left = [writes.get(line.name, line.name) for line in program.inputs]
    allowed = None
    for name, actual in zip([*program.outputs, *left], [*results, *inputs], strict=True):
        expected = lines[name].examples[call]
        if actual.dtype == expected.dtype and torch.equal(actual, expected):
            continue
        allowed = allowed or tolerances(program, call)
        torch.testing.assert_close(
            actual,
            expected,
            rtol=0,
            atol=allowed[name],
            equal_nan=True,
            msg=lambda text, name=name: f"{name} in call {call}: {text}",
        )


def failure_of(program, device="cpu"):
    try:
        check(program, device)
    except Exception as failure:
        return failure
    return None


def simpler(program):
    """Programs that are one step simpler."""
    replace = dataclasses.replace
    lines = program.lines
    if len(program.outputs) > 1:
        for name in program.outputs:
            yield replace(program, outputs=(name,))
        for i in range(len(program.outputs)):
            yield replace(program, outputs=program.outputs[:i] + program.outputs[i + 1 :])
    if len(lines[0].examples) > 1:
        yield replace(program, lines=tuple(replace(x, examples=x.examples[:1]) for x in lines))
    for i, line in reversed(list(enumerate(lines))):
        if line.name in program.outputs:
            for operand in set(line.operands) - {*program.outputs, line.overwrites}:
                outputs = tuple(operand if name == line.name else name for name in program.outputs)
                yield replace(program, outputs=outputs)
        elif line.expression or line.is_weight:
            source = Line(line.name, tuple(example.clone() for example in line.examples))
            yield replace(program, lines=(*lines[:i], source, *lines[i + 1 :]))
    if program.options:
        yield replace(program, options={})


def shrink(program, fails):
    """A program that still `fails`, while none that is one step simpler does."""
    while smaller := next(filter(fails, map(Program.pruned, simpler(program))), None):
        program = smaller
    return program
