"""The sizes that a program serves."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy

from vitrify import _core, _torch
from vitrify._torch.askers import Asker
from vitrify.frontend.export.obstacles import Obstacle, refusal

_FARTHEST = 2**16
"""A greater bound that nobody stated only keeps an index within its type, and is not checked."""

_LONGEST_SEARCH = 256
"""How far from an open end to look for a size that the model takes, such as a multiple of 64."""

_CLEAR_OF_ONE = 4
"""What is added to a small size to trace it, so that it is not 1 once shortened or halved."""

Point: TypeAlias = dict[sympy.Symbol, int]
"""A value for each size that varies."""


@dataclass(frozen=True)
class Range:
    """An end that is not stated is *open*: it is whatever the model turns out to allow."""

    name: str
    low: int
    opt: int
    high: int | None
    states_low: bool = False
    states_high: bool = False
    may_be_fixed: bool = False
    is_named: bool = False
    may_be_zero: bool = False
    """Whether it goes down to 0 if the model allows. `low` is then 1 until that is tried."""

    def within(self, other: "Range") -> "Range":
        low = max(self.low, other.low)
        high = min((end for end in (self.high, other.high) if end is not None), default=None)
        if high is not None and low > high:
            raise refusal(
                Obstacle(
                    f"the sizes {self.name} and {other.name} are tied, and no size suits both",
                    "Give them the same range.",
                )
            )
        takes_name = other.is_named and not self.is_named
        return Range(
            other.name if takes_name else self.name,
            low,
            max(low, self.opt if high is None else min(self.opt, high)),
            high,
            self.states_low or other.states_low,
            self.states_high or other.states_high,
            self.may_be_fixed and other.may_be_fixed,
            self.is_named or other.is_named,
            self.may_be_zero and other.may_be_zero,
        )

    def of_root(self, factor: int, offset: int) -> "Range":
        """The range of `s`, if this is that of `factor * s + offset`."""
        return replace(
            self,
            low=-((offset - self.low) // factor),
            opt=(self.opt - offset) // factor,
            high=None if self.high is None else (self.high - offset) // factor,
            is_named=self.is_named and (factor, offset) == (1, 0),
        )

    def narrowed(self, found: "Range") -> "Range":
        """With each open end where tracing found it. That a size is at least 2 is only assumed."""
        low = self.low if self.states_low or found.low <= 2 else min(found.low, self.opt)
        return self.within(replace(self, low=low, high=None if self.states_high else found.high))

    @property
    def largest(self) -> int:
        """The greatest size that is checked."""
        if self.high is not None and (self.states_high or self.high <= max(_FARTHEST, self.opt)):
            return self.high
        return min(2 * self.opt + 1, self.high or 2 * self.opt + 1)


@dataclass(frozen=True)
class Requirement:
    """Something that held of the sizes when the model was traced, and that the trace relies on."""

    condition: sympy.Expr
    location: str = field(compare=False)
    asker: Asker

    @property
    def is_users(self) -> bool:
        return self.asker is Asker.MODEL

    def substituted(self, values: Mapping[Any, sympy.Expr]) -> "Requirement":
        return replace(self, condition=sympy.sympify(self.condition.xreplace(values)))

    def allowing_one(self) -> sympy.Expr:
        """PyTorch takes a size of 1 for one of 2. The check against eager finds if that matters."""
        doubled = {symbol: sympy.Max(symbol, 2) for symbol in self.condition.free_symbols}
        return sympy.Or(self.condition, self.condition.xreplace(doubled))


def requirement(expr: sympy.Expr, answer: Any, asker: Asker) -> Requirement | None:
    """What it means that a number had this value. A layout's equality may explain a fixed size."""
    if not expr.free_symbols:
        return None
    if expr.is_Relational or (expr.is_Boolean and not expr.is_Symbol):
        condition = expr if answer else sympy.Not(expr)
    else:
        # The trace may hold the value as a constant, whatever it was needed for.
        condition, asker = sympy.Eq(expr, answer), min(asker, Asker.OPERATION)
    is_kept = asker is not Asker.LAYOUT or isinstance(condition, sympy.Eq)
    return Requirement(condition, "", asker) if is_kept else None


def evaluate(expr: sympy.Expr, point: Point) -> sympy.Expr:
    return sympy.sympify(expr.xreplace({s: sympy.Integer(size) for s, size in point.items()}))


def holds(condition: sympy.Expr, point: Point) -> bool:
    try:
        return bool(evaluate(condition, point))
    except (ZeroDivisionError, AssertionError):  # PyTorch's Mod asserts that nothing is negative.
        return False


def affine(expr: sympy.Expr) -> tuple[sympy.Symbol, int, int] | None:
    """`s`, `a` and `b`, if an expression is `a * s + b` with a positive `a`."""
    offset, term = expr.as_coeff_Add()
    factor, symbol = term.as_coeff_Mul()
    if symbol.is_Symbol and factor.is_Integer and offset.is_Integer and factor > 0:
        return symbol, int(factor), int(offset)
    return None


@dataclass(frozen=True)
class Domain:
    ranges: Mapping[sympy.Symbol, Range]
    shapes: Sequence[tuple[sympy.Expr, ...]]
    """Of the inputs."""
    requirements: Sequence[Requirement] = ()

    @property
    def optimal(self) -> Point:
        return {symbol: sizes.opt for symbol, sizes in self.ranges.items()}

    def shapes_at(self, point: Point) -> list[tuple[int, ...]]:
        return [tuple(int(evaluate(size, point)) for size in shape) for shape in self.shapes]

    def point_of(self, shapes: Sequence[Sequence[int]]) -> Point | None:
        """The sizes that give these shapes, if the ranges hold them."""
        point = self.optimal
        for size, given in zip(*map(itertools.chain.from_iterable, (self.shapes, shapes))):  # noqa: B905
            if found := affine(size):
                point[found[0]] = (given - found[2]) // found[1]
        fits = all(r.low <= point[s] <= (r.high or point[s]) for s, r in self.ranges.items())
        return point if fits and self.shapes_at(point) == list(map(tuple, shapes)) else None

    def from_zero(self, symbols: Collection[sympy.Symbol]) -> "Domain":
        ranges = {s: replace(r, low=0) if s in symbols else r for s, r in self.ranges.items()}
        return replace(self, ranges=ranges)

    def describe(self, expr: sympy.Expr) -> str:
        names = {s: sympy.Symbol(r.name, integer=True) for s, r in self.ranges.items()}
        return _torch.python_source(expr.xreplace(names))

    def points_to_trace(self, moves_all: bool = False) -> list[Point]:
        """The second is for when the first fixes a size by its mere value.

        PyTorch fixes one that it sees at 1, even after a step such as `x[1:]`, and may fix one that
        is as long as a table of which it takes a part. `moves_all` moves the other sizes too.
        """
        first, second = self.optimal, self.optimal
        forms = list(filter(None, map(affine, itertools.chain(*self.shapes))))
        for symbol, sizes in self.ranges.items():
            least = min(sizes.opt, *(a * sizes.opt + b for s, a, b in forms if s == symbol))
            larger = max(2, min(sizes.opt + _CLEAR_OF_ONE, sizes.high or _FARTHEST))
            if least <= 2 or (moves_all and sizes.opt != sizes.high):
                second[symbol] = larger
            elif sizes.opt == sizes.high:
                second[symbol] = max(3, (sizes.low + sizes.opt) // 2)
            if least <= 1:
                first[symbol] = larger
        return [first] if first == second else [first, second]

    def solved(self, solution: Mapping[sympy.Symbol, sympy.Expr]) -> "Domain":
        """In new symbols, given what tracing found each of the old ones to be."""
        ranges: dict[sympy.Symbol, Range] = {}
        requirements = [each.substituted(solution) for each in self.requirements]
        # A size that keeps its own symbol comes first, to give the name and the optimum.
        for symbol in sorted(self.ranges, key=lambda old: not solution[old].is_Symbol):
            sizes, value = self.ranges[symbol], solution[symbol]
            if found := affine(value):
                root = sizes.of_root(*found[1:])
                ranges[found[0]] = ranges.get(found[0], root).within(root)
            elif sizes.states_high and value.free_symbols:
                where = f"the range of {sizes.name}"
                requirements.append(Requirement(value <= sizes.high, where, Asker.MODEL))
        shapes = [tuple(size.xreplace(solution) for size in shape) for shape in self.shapes]
        varying = [each for each in requirements if each.condition.free_symbols]
        return Domain(ranges, shapes, list(dict.fromkeys(varying)))

    def fixed_sizes(self, solution: Mapping[sympy.Symbol, sympy.Expr]) -> list[Obstacle]:
        """One for each size that should vary, and that tracing found to be a constant."""
        obstacles = []
        for symbol, sizes in self.ranges.items():
            if solution[symbol].free_symbols or sizes.may_be_fixed:
                continue
            traced = {s: int(value) for s, value in solution.items() if value.is_Integer}
            causes = (
                each.location
                for each in self.requirements
                if isinstance(each.condition, sympy.Eq) and len(each.condition.free_symbols) == 1
                if evaluate(each.condition, traced | {symbol: traced[symbol] + 1}) is sympy.false
            )
            obstacles.append(
                Obstacle(
                    f"the size {sizes.name} should vary, but the model needs it to be a constant",
                    "Give it a fixed size, or keep it out of Python's range, int, len and math: "
                    "write x.shape[0] for len(x), and n ** 0.5 for math.sqrt(n).",
                    next(causes, ""),
                )
            )
        return obstacles

    def corners(self) -> dict[str, Point]:
        """Where the program is checked, by name."""
        named = {
            "the optimal shape": self.optimal,
            "the smallest shape": self._farthest(is_low=True),
            "the largest shape": self._farthest(is_low=False),
        }
        return {
            name: point
            for number, (name, point) in enumerate(named.items())
            if point not in list(named.values())[:number]
        }

    def probes(self) -> dict[str, Point]:
        """Each size at 1 and at 0 beside the others' optima, which the smallest shape may hide."""
        corners = list(self.corners().values())
        needed = [each.allowing_one() for each in self.requirements if each.is_users]
        points = {
            f"a size of {size} for {sizes.name}": self.optimal | {symbol: size}
            for size in (1, 0)
            for symbol, sizes in self.ranges.items()
            if sizes.low <= size
        }
        return {
            name: point
            for name, point in points.items()
            if point not in corners and all(holds(each, point) for each in needed)
        }

    def _farthest(self, is_low: bool) -> Point:
        point = self.optimal
        for symbol, sizes in self.ranges.items():
            end, step = (sizes.low, 1) if is_low else (sizes.largest, -1)
            if not (sizes.states_low if is_low else sizes.states_high):
                conditions = [
                    each.condition if each.asker is Asker.LAYOUT else each.allowing_one()
                    for each in self.requirements
                    if symbol in each.condition.free_symbols
                ]
                # The probes try 0, at which most results are empty.
                allowed = (
                    size
                    for size in range(max(end, 1), sizes.opt, step)[:_LONGEST_SEARCH]
                    if all(holds(each, point | {symbol: size}) for each in conditions)
                )
                end = next(allowed, sizes.opt)
            point[symbol] = end
        return point

    def enforced(self) -> dict[sympy.Expr, Requirement]:
        """What each call must meet, unless the core proves it from the ranges.

        Where an operation's condition fails at a corner, the check against eager decides for that
        corner, and for no other size.
        """
        corners, found = self.corners().values(), {}
        for each in self.requirements:
            if each.asker is Asker.LAYOUT:
                continue
            condition = each.allowing_one()
            symbols = condition.free_symbols
            for point in () if each.is_users else corners:
                if not holds(condition, point):
                    condition |= sympy.And(*(sympy.Eq(s, point[s]) for s in symbols))
            if each.is_users or condition not in found:
                found[condition] = each
        return found

    def is_tied_to_the_example(self) -> bool:
        """Whether an operation met an equality by chance, such as `n // 2 == 1`."""
        corners = self.corners().values()
        return any(
            isinstance(each.condition, sympy.Eq) and not holds(each.allowing_one(), point)
            for each in self.requirements
            if not each.is_users
            for point in corners
        )

    def broken_requirements(self) -> list[Obstacle]:
        obstacles = []
        corners = self.corners()
        users = {each.allowing_one(): each for each in self.requirements if each.is_users}
        for condition, each in users.items():
            if broken := [name for name, at in corners.items() if not holds(condition, at)]:
                words = self._in_words(condition, corners[broken[0]])
                obstacles.append(
                    Obstacle(
                        f"the trace holds only if {self.describe(each.condition)}, which is false "
                        f"at {broken[0]}{words}",
                        "Narrow the range, or decide with torch.cond, which may test a size.",
                        each.location,
                    )
                )
        return obstacles

    def _in_words(self, condition: sympy.Expr, point: Point) -> str:
        """What one of the sizes would have to be there."""
        for symbol in sorted(condition.free_symbols & self.ranges.keys(), key=str):

            def suits(size: int, symbol: sympy.Symbol = symbol) -> bool:
                return holds(condition, point | {symbol: size})

            size = point[symbol]
            low, high = max(size - _LONGEST_SEARCH, 1), size + _LONGEST_SEARCH
            if words := _core.describe_suitable(size, low, high, suits):
                return f": {self.ranges[symbol].name} is {size}, and must be {words}"
        return ""
