"""Probes of instructions that work lane by lane. The references use exact Python numbers."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from probe import Case, Probe

# Bits of the exponent and of the fraction.
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "tf32": (8, 10), "f32": (8, 23), "f64": (11, 52)}
INTEGERS = ("u16", "s16", "u32", "s32", "u64", "s64")
ROUNDINGS: dict[str, Callable[[Fraction], int]] = {
    "rn": round,
    "rz": math.trunc,
    "rm": math.floor,
    "rp": math.ceil,
    "rna": lambda x: math.trunc(x + (Fraction(1, 2) if x > 0 else Fraction(-1, 2))),
}
DIRECTIONS = ("rn", "rz", "rm", "rp")
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
RANDOM_ROWS = 192


def width(kind: str) -> int:
    """A `count` is a u32 of at most 70, and a `flag` is a predicate."""
    return 32 if kind in ("count", "flag") else int(kind.lstrip("bfstu"))


def rounded(value: Fraction | float, kind: str, rounding: str = "rn") -> float:
    if isinstance(value, float) and (value == 0 or not math.isfinite(value)):
        return value
    exponent_bits, fraction_bits = FORMATS[kind]
    value, bias = Fraction(value), 2 ** (exponent_bits - 1) - 1
    exponent = abs(value.numerator).bit_length() - value.denominator.bit_length()
    exponent -= abs(value) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, 1 - bias) - fraction_bits)
    size, sign = abs(ROUNDINGS[rounding](value / step) * step), -1.0 if value < 0 else 1.0
    largest = 2 ** (bias + 1) - Fraction(2) ** (bias - fraction_bits)
    if size <= largest:
        return sign * float(size)
    inwards = rounding in ("rz", "rp" if value < 0 else "rm")
    return sign * (float(largest) if inwards else math.inf)


def encode(value: Any, kind: str) -> int:
    if kind not in FORMATS:
        return int(value) % 2 ** width(kind)
    if kind == "bf16":
        return 0x7FFF if math.isnan(value) else encode(value, "f32") >> 16
    size = width(kind) // 8
    return int(np.array(value, f"f{size}").view(f"u{size}"))


def samples(kind: str, random: np.random.Generator) -> tuple[list[Any], list[Any]]:
    """Edge values and ordinary ones."""
    if kind in FORMATS:
        exponent_bits, fraction_bits = FORMATS[kind]
        bias = 2 ** (exponent_bits - 1) - 1
        sizes = [0.0, 1.0, 0.5, 2.5, 1 + 2**-8, 1 + 2**-11, 65520.0, 2.0**-25, 2.0**31, 2.0**63]
        sizes += [2.0 ** (1 - bias - fraction_bits), 2.0**-bias, 1.99 * 2.0**bias, math.inf]
        edges = [*sizes, *(-size for size in sizes), math.nan]
        others = random.standard_normal(RANDOM_ROWS) * 2.0 ** random.integers(-18, 18, RANDOM_ROWS)
        return [rounded(x, kind) for x in edges], [rounded(x, kind) for x in others.tolist()]
    if kind in ("count", "flag"):
        edges = [0, 1] if kind == "flag" else [0, 1, 15, 16, 31, 32, 33, 63, 64, 70]
        return edges, random.integers(0, edges[-1] + 1, RANDOM_ROWS).tolist()
    half = 2 ** (width(kind) - 1)
    others = [int.from_bytes(random.bytes(8), "little") >> (i % 8 * 8) for i in range(RANDOM_ROWS)]
    random.shuffle(others)
    offset = half if kind[0] == "s" else 0
    edges = [0, 1, 2, -1, -2, half - 1, half, half + 1, 255, 2**24 + 1]
    return tuple([(x + offset) % (2 * half) - offset for x in xs] for xs in (edges, others))


def register(kind: str, index: int) -> str:
    return (
        f"p{index}"
        if kind == "flag"
        else {8: "h", 16: "h", 32: "r", 64: "d"}[width(kind)] + str(index)
    )


def scalar(
    instruction: str,
    signature: str,
    reference: Callable[..., Any],
    where: Callable[..., bool] = lambda *_: True,
    **tolerances: float,
) -> Probe:
    """`signature` names the result's type and then the operands'. A bare opcode gets operands."""
    result, *kinds = signature.split()
    names = [register(kind, index) for index, kind in enumerate([result, *kinds])]
    lines = []
    for index, (kind, name) in enumerate(zip(kinds, names[1:], strict=True)):
        loaded = "r15" if kind == "flag" else name
        lines.append(f"ld.global.b{width(kind)} {loaded}, [in+{8 * index}];")
        if kind == "flag":
            lines.append(f"setp.ne.u32 {name}, r15, 0;")
    lines.append(instruction if ";" in instruction else f"{instruction} {', '.join(names)};")
    if result == "flag":
        lines.append("selp.u32 r0, 1, 0, p0;")
    lines.append(f"st.global.b{width(result)} [out], {'r0' if result == 'flag' else names[0]};")

    def case(random: np.random.Generator) -> Case:
        edges, others = zip(*(samples(kind, random) for kind in kinds), strict=True)
        rows = [
            (*first, *(values[random.integers(len(values))] for values in edges[2:]))
            for first in itertools.product(*edges[:2])
        ]
        rows = [row for row in (*rows, *zip(*others, strict=True)) if where(*row)]
        inputs = np.array([list(map(encode, row, kinds)) for row in rows], np.uint64)
        size = width(result) // 8
        outputs = np.array([encode(reference(*row), result) for row in rows], f"u{size}")
        is_ieee = result in FORMATS and result != "bf16"
        return Case(inputs, outputs.view(f"f{size}") if is_ieee else outputs, **tolerances)

    return Probe(re.sub(r"[^\w.]+", "-", instruction).strip("-"), "\n".join(lines), case)


def quotient(a: int, b: int) -> int:
    return math.trunc(Fraction(a, b))


def extract(a: int, start: int, length: int, bits: int, signed: bool) -> int:
    fill = signed and length and a >> min(start + length - 1, bits - 1) & 1
    return sum(
        (a >> (start + i) & 1 if i < length and start + i < bits else fill) << i
        for i in range(bits)
    )


def insert(field: int, into: int, start: int, length: int) -> int:
    mask = (2**length - 1) << start
    return into & ~mask | field << start & mask


def permute(a: int, b: int, selectors: int) -> int:
    source = (b << 32 | a).to_bytes(8, "little")
    picks = [selectors >> 4 * i & 15 for i in range(4)]
    return int.from_bytes(
        bytes(source[p] if p < 8 else 255 * (source[p - 8] > 127) for p in picks), "little"
    )


def integer_probes(kind: str) -> Iterator[Probe]:
    bits, signed = width(kind), kind[0] == "s"
    two, three, untyped = f"{kind} " * 3, f"{kind} " * 4, f"b{bits}"

    def is_defined(a: int, b: int) -> bool:
        return b != 0 and (a, b) != (-(2 ** (bits - 1)), -1)

    for name, function in (
        ("add", operator.add),
        ("sub", operator.sub),
        ("min", min),
        ("max", max),
    ):
        yield scalar(f"{name}.{kind}", two, function)
    yield scalar(f"mul.lo.{kind}", two, operator.mul)
    yield scalar(f"mul.hi.{kind}", two, lambda a, b: a * b >> bits)
    yield scalar(f"mad.lo.{kind}", three, lambda a, b, c: a * b + c)
    yield scalar(f"div.{kind}", two, quotient, is_defined)
    yield scalar(f"rem.{kind}", two, lambda a, b: a - b * quotient(a, b), is_defined)
    yield scalar(f"shr.{kind}", f"{kind} {kind} count", operator.rshift)
    for name, function in COMPARISONS.items():
        yield scalar(f"setp.{name}.{kind}", f"flag {kind} {kind}", function)
    if bits < 64:
        wide = f"{kind[0]}{2 * bits}"
        yield scalar(f"mul.wide.{kind}", f"{wide} {kind} {kind}", operator.mul)
        yield scalar(f"mad.wide.{kind}", f"{wide} {kind} {kind} {wide}", lambda a, b, c: a * b + c)
    if bits > 16:
        yield scalar(
            f"bfe.{kind}", f"{kind} {kind} count count", lambda *x: extract(*x, bits, signed)
        )
    if signed:
        yield scalar(f"abs.{kind}", f"{kind} {kind}", abs)
        yield scalar(f"neg.{kind}", f"{kind} {kind}", operator.neg)
        return
    for name in ("and", "or", "xor"):
        yield scalar(f"{name}.{untyped}", two, getattr(operator, f"__{name}__"))
    yield scalar(f"not.{untyped}", f"{kind} {kind}", operator.invert)
    yield scalar(f"shl.{untyped}", f"{kind} {kind} count", operator.lshift)
    yield scalar(f"selp.{untyped}", two + "flag", lambda a, b, p: a if p else b)
    if bits > 16:
        yield scalar(f"popc.{untyped}", f"u32 {kind}", int.bit_count)
        yield scalar(f"clz.{untyped}", f"u32 {kind}", lambda a: bits - a.bit_length())
        yield scalar(f"brev.{untyped}", f"{kind} {kind}", lambda a: int(f"{a:0{bits}b}"[::-1], 2))
        yield scalar(f"bfi.{untyped}", two + "count count", insert)


def bit_probes() -> Iterator[Probe]:
    words, shift = "u32 u32 u32 u32", "u32 u32 u32 count"
    yield scalar("prmt.b32", words, permute)
    yield scalar("lop3.b32 r0, r1, r2, r3, 0x1a;", words, lambda a, b, c: (a & b | c) ^ a)
    yield scalar("shf.l.wrap.b32", shift, lambda a, b, n: (b << 32 | a) << n % 32 >> 32)
    yield scalar("shf.r.wrap.b32", shift, lambda a, b, n: (b << 32 | a) >> n % 32)
    yield scalar("shf.l.clamp.b32", shift, lambda a, b, n: (b << 32 | a) << min(n, 32) >> 32)
    yield scalar("shf.r.clamp.b32", shift, lambda a, b, n: (b << 32 | a) >> min(n, 32))
    for name, function in (("add", operator.add), ("sub", operator.sub)):
        yield scalar(
            f"mov.b64 {{r4, r5}}, d1; mov.b64 {{r6, r7}}, d2; {name}.cc.u32 r4, r4, r6;"
            f" {name}c.cc.u32 r5, r5, r7; {name}c.u32 r6, 0, 0; mov.b64 d0, {{r5, r6}};",
            "u64 u64 u64",
            lambda a, b, f=function: f(a, b) >> 32,
        )
    yield scalar("xor.pred", "flag flag flag", operator.xor)
    yield scalar("not.pred", "flag flag", operator.not_)
    yield scalar(
        "setp.lt.and.s32 p1|p0, r1, r2, !p3;", "flag s32 s32 flag", lambda a, b, p: a >= b and not p
    )
    yield scalar("mov.b32 r0, {h1, h2};", "u32 u16 u16", lambda a, b: b << 16 | a)
    yield scalar("mov.b64 d0, {r1, r2};", "u64 u32 u32", lambda a, b: b << 32 | a)
    yield scalar("mov.b32 {h5, h0}, r1;", "u16 u32", lambda a: a >> 16)
    yield scalar("mov.b64 {h4, h5, h0, h6}, d1;", "u16 u64", lambda a: a >> 32)
    yield scalar("ld.global.s8 d0, [in];", "s64 s8", int)
    yield scalar("ld.global.nc.u16 r0, [in];", "u32 u16", int)
    yield scalar("cvt.s32.s8 r0, r1;", "s32 u32", lambda a: (a + 128) % 256 - 128)


def ieee(function: Callable[..., Any], kind: str, rounding: str = "rn") -> Callable[..., float]:
    """Rounds the exact result once. Zeros, infinities and NaNs follow NumPy's float64."""

    def reference(*values: float) -> float:
        with np.errstate(all="ignore"):
            plain = float(function(*map(np.float64, values)))
        if not all(map(math.isfinite, values)):
            finite = [x if not math.isfinite(x) or x == 0 else math.copysign(1, x) for x in values]
            with np.errstate(all="ignore"):
                return float(function(*map(np.float64, finite)))
        try:
            exact = function(*map(Fraction, values))
        except ZeroDivisionError:
            return plain
        return rounded(exact, kind, rounding) if exact else math.copysign(0, plain)

    return reference


def extreme(choose: Callable[..., float]) -> Callable[[float, float], float]:
    def reference(*values: float) -> float:
        numbers = [x for x in values if not math.isnan(x)] or [math.nan]
        return choose(numbers, key=lambda x: (x, math.copysign(1, x)))

    return reference


def float_probes(kind: str) -> Iterator[Probe]:
    one, two, three = f"{kind} " * 2, f"{kind} " * 3, f"{kind} " * 4
    functions = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
    for name, function in functions.items() if kind != "bf16" else ():
        yield scalar(f"{name}.rn.{kind}", two, ieee(function, kind))
    yield scalar(f"fma.rn.{kind}", three, ieee(lambda a, b, c: a * b + c, kind))
    yield scalar(f"min.{kind}", two, extreme(min))
    yield scalar(f"max.{kind}", two, extreme(max))
    yield scalar(f"abs.{kind}", one, abs, lambda a: not math.isnan(a))
    yield scalar(f"neg.{kind}", one, operator.neg, lambda a: not math.isnan(a))
    if kind == "bf16":
        return
    test = f"flag {kind} {kind}"

    def unordered(a: float, b: float) -> bool:
        return math.isnan(a) or math.isnan(b)

    for name, holds in COMPARISONS.items():
        yield scalar(f"setp.{name}.{kind}", test, lambda *x, f=holds: f(*x) and not unordered(*x))
        yield scalar(f"setp.{name}u.{kind}", test, lambda *x, f=holds: f(*x) or unordered(*x))
    yield scalar(f"setp.nan.{kind}", test, unordered)
    yield scalar(f"setp.num.{kind}", test, lambda *x: not unordered(*x))
    if kind == "f16":
        return
    for rounding in DIRECTIONS:
        yield scalar(f"div.{rounding}.{kind}", two, ieee(operator.truediv, kind, rounding))
    yield scalar(f"mul.rm.{kind}", two, ieee(operator.mul, kind, "rm"))
    yield scalar(f"add.rz.{kind}", two, ieee(operator.add, kind, "rz"))
    yield scalar(f"rcp.rn.{kind}", one, ieee(lambda a: 1 / a, kind))
    yield scalar(
        f"sqrt.rn.{kind}", one, lambda a: math.nan if a < 0 else rounded(math.sqrt(a), kind)
    )
    yield scalar(f"copysign.{kind}", two, lambda a, b: math.copysign(b, a), lambda a, _: a == a)
    for name, holds in (
        ("finite", math.isfinite),
        ("infinite", math.isinf),
        ("notanumber", math.isnan),
    ):
        yield scalar(f"testp.{name}.{kind}", f"flag {kind}", holds)


def single_precision_probes() -> Iterator[Probe]:
    def flushed(a: float) -> float:
        return math.copysign(0, a) if abs(a) < 2.0**-126 else a

    def moderate(*values: float) -> bool:
        return all(2.0**-30 < abs(x) < 100 for x in values)

    def positive(a: float) -> bool:
        return a > 0 and moderate(a)

    one, two, add = "f32 f32", "f32 f32 f32", ieee(operator.add, "f32")
    yield scalar("add.ftz.f32", two, lambda a, b: flushed(add(flushed(a), flushed(b))))
    yield scalar(
        "max.NaN.f32", two, lambda a, b: extreme(max)(a, b) if a == a and b == b else math.nan
    )
    yield scalar("cvt.sat.f32.f32", one, lambda a: min(a, 1.0) if a > 0 else 0.0, lambda a: a != 0)
    # The bits of the NaN that arithmetic makes.
    yield scalar(
        "mul.f32 r0, r1, 0f00000000;",
        "u32 f32",
        lambda _: 2**31 - 1,
        lambda a: not math.isfinite(a),
    )
    yield scalar("ex2.approx.ftz.f32", one, lambda a: 2**a, moderate, relative=2**-20)
    yield scalar("lg2.approx.f32", one, math.log2, positive, relative=2**-21, absolute=2**-21)
    yield scalar("rcp.approx.ftz.f32", one, lambda a: 1 / a, moderate, relative=2**-22)
    yield scalar("rsqrt.approx.f32", one, lambda a: a**-0.5, positive, relative=2**-21)
    yield scalar("tanh.approx.f32", one, math.tanh, moderate, relative=2**-10)
    yield scalar("sin.approx.f32", one, math.sin, lambda a: abs(a) < 3, absolute=2**-19)
    yield scalar("cos.approx.f32", one, math.cos, lambda a: abs(a) < 3, absolute=2**-19)
    yield scalar("div.approx.f32", two, operator.truediv, moderate, relative=2**-21)
    yield scalar("div.full.f32", two, operator.truediv, moderate, relative=2**-21)


def limits(kind: str) -> tuple[int, int]:
    least = -(2 ** (width(kind) - 1)) if kind[0] == "s" else 0
    return least, least + 2 ** width(kind) - 1


def to_integer(kind: str, source: str, rounding: str) -> Callable[[float], int]:
    def reference(a: float) -> int:
        if math.isnan(a):
            return 2 ** (width(kind) - 1) if 64 in (width(kind), width(source)) else 0
        whole = a if math.isinf(a) else ROUNDINGS[rounding](Fraction(a))
        return sorted([whole, *limits(kind)])[1]

    return reference


def to_whole(rounding: str) -> Callable[[float], float]:
    return lambda a: math.copysign(ROUNDINGS[rounding](Fraction(a)), a) if math.isfinite(a) else a


def conversion_probes() -> Iterator[Probe]:
    def conversion(mode: str, to: str, source: str, *rest: Any) -> Probe:
        opcode = ".".join(filter(None, ("cvt", mode, to, source)))
        return scalar(opcode, f"{to} {source}", *rest)

    def rounder(kind: str, rounding: str) -> Callable[[float], float]:
        return lambda a: rounded(a, kind, rounding)

    for to, source in itertools.permutations(INTEGERS, 2):
        yield conversion("", to, source, int)
    yield conversion("sat", "s16", "s32", lambda a: sorted([a, *limits("s16")])[1])
    yield conversion("sat", "u32", "s64", lambda a: sorted([a, *limits("u32")])[1])
    for kind in ("f16", "f32", "f64"):
        for integer in INTEGERS:
            for rounding in DIRECTIONS if integer == "s32" else ("rn", "rz"):
                yield conversion(rounding, kind, integer, rounder(kind, rounding))
                yield conversion(rounding + "i", integer, kind, to_integer(integer, kind, rounding))
        for rounding in DIRECTIONS:
            yield conversion(rounding + "i", kind, kind, to_whole(rounding))
    for narrow, wide in (("f16", "f32"), ("f16", "f64"), ("f32", "f64")):
        yield conversion("", wide, narrow, float)
        for rounding in DIRECTIONS:
            yield conversion(rounding, narrow, wide, rounder(narrow, rounding))
    for rounding in ("rn", "rz"):
        yield conversion(rounding, "bf16", "f32", rounder("bf16", rounding))
    yield conversion("rna", "tf32", "f32", rounder("tf32", "rna"), math.isfinite)
    for kind in ("f16", "bf16"):
        yield scalar(
            f"cvt.rn.{kind}x2.f32",
            "u32 f32 f32",
            lambda a, b, k=kind: encode(rounded(a, k), k) << 16 | encode(rounded(b, k), k),
            lambda a, b: a == a and b == b,
        )
    yield scalar(
        "{ .reg .b32 a, b; mov.b32 a, {h1, h2}; mov.b32 b, {h2, h3}; sub.f16x2 a, a, b;"
        " mov.b32 {h4, h0}, a; }",
        "f16 f16 f16 f16",
        lambda _, b, c: ieee(operator.sub, "f16")(b, c),
    )


def probes() -> Iterator[Probe]:
    for kind in INTEGERS:
        yield from integer_probes(kind)
    for kind in ("f16", "bf16", "f32", "f64"):
        yield from float_probes(kind)
    yield from bit_probes()
    yield from single_precision_probes()
    yield from conversion_probes()
