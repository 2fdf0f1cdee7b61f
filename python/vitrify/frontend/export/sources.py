"""What is exported: how to trace it, and how to call it in PyTorch."""

import contextlib
import itertools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import sympy
import torch
from torch import Tensor, nn

from vitrify.frontend.export import exploring, paths, samples
from vitrify.frontend.export.declared import read_domain
from vitrify.frontend.export.exploring import Exploration
from vitrify.frontend.export.interface import Interface
from vitrify.frontend.export.obstacles import Obstacle, refusal
from vitrify.frontend.export.paths import Key, Path, Result
from vitrify.frontend.export.ranges import Domain, Point
from vitrify.frontend.export.snapshots import Snapshot
from vitrify.frontend.export.stored import Stored


@dataclass(frozen=True)
class Outcome:
    """What one call gave, and the new values of what it may write."""

    outputs: Sequence[Tensor]
    updates: Mapping[Key, Tensor]


class Source(ABC):
    interface: Interface
    domain: Domain
    stored: Stored
    model: nn.Module | None = None
    keys: Sequence[str]
    """Those of its `state_dict`."""

    @abstractmethod
    def explore(self, domain: Domain, point: Point, clamps: bool) -> Exploration:
        """`domain` is its own, or a wider one. `clamps` asks for slices that serve every size."""

    @abstractmethod
    def explore_at(self, shapes: Sequence[Sequence[int]], result: Result) -> Sequence[Path] | None:
        """The paths at fixed shapes, if there is code from which to trace them anew."""

    @abstractmethod
    def call(
        self, inputs: Sequence[Tensor], result: Result, updates: Collection[Key]
    ) -> list[Outcome]:
        """Calls it in PyTorch, and if that changed it, goes on with `samples.later_calls`.

        Then leaves it as it was.
        """

    def run_path(
        self,
        path: Path,
        inputs: Sequence[Tensor],
        updates: Collection[Key],
        sides: Sequence[bool] | None = None,
    ) -> Iterator[Outcome]:
        """A call on `inputs`, and then `samples.later_calls`. They write only to copies."""
        values: dict[Key, Tensor] = {
            name: tensor.detach().clone() if name in updates else tensor
            for name, tensor in self.stored.tensors.items()
        }
        values |= {name: view.of(values[view.base]) for name, view in self.stored.views.items()}
        for call in itertools.chain([inputs], samples.later_calls(inputs)):
            values |= {position: x.clone() for position, x in enumerate(call)}
            outputs, _, assigned = path.run(paths.Eager(path.module, sides), values)
            outputs = [x.clone() for x in outputs]
            values |= {key: x.clone() for key, x in assigned.items()}
            yield Outcome(outputs, {key: values[key].clone() for key in updates})


def while_it_takes_them(later: Iterable[Outcome]) -> list[Outcome]:
    """The model must take its first inputs again, but may refuse the others, or fill its cache."""
    calls = iter(later)
    outcomes = list(itertools.islice(calls, 1))
    with contextlib.suppress(Exception):
        outcomes += calls
    return outcomes


def store(named: Mapping[str, Tensor], keys: Collection[str]) -> Stored:
    for name, tensor in named.items():
        if not tensor.is_cpu or nn.parameter.is_lazy(tensor):
            raise refusal(
                Obstacle(
                    f"the tensor {name!r} has no values on the CPU or an NVIDIA GPU",
                    "Load the model's weights, call it once if it is lazy, and move it there.",
                )
            )
    return Stored(named.items(), keys)


class Code(Source):
    def __init__(
        self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], dynamic_shapes: Any
    ) -> None:
        owner = getattr(function, "__self__", function)
        self.model = owner if isinstance(owner, nn.Module) else None
        forward = function.forward if isinstance(function, nn.Module) else function
        self.interface = Interface.of(forward, args, kwargs)
        self.domain = read_domain(self.interface, forward, dynamic_shapes)
        self.keys = list(self.model.state_dict()) if self.model is not None else []
        self.stored = store(self._tensors(), self.keys)
        self._subject = exploring.Subject(function, self.model, self.interface, self.stored)

    def _tensors(self) -> dict[str, Tensor]:
        if self.model is None:
            return {}
        parameters = self.model.named_parameters(remove_duplicate=False)
        return dict([*parameters, *self.model.named_buffers(remove_duplicate=False)])

    def explore(self, domain: Domain, point: Point, clamps: bool) -> Exploration:
        return exploring.explore(replace(self._subject, clamps=clamps), domain, point)

    def explore_at(self, shapes: Sequence[Sequence[int]], result: Result) -> Sequence[Path]:
        domain = Domain({}, [tuple(map(sympy.Integer, shape)) for shape in shapes])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Pred is a Python constant")
            return exploring.explore(self._subject, domain, {}, result).paths

    def call(
        self, inputs: Sequence[Tensor], result: Result, updates: Collection[Key]
    ) -> list[Outcome]:
        tensors = self.stored.tensors
        writable = [
            x for n, x in tensors.items() if n in updates or not isinstance(x, nn.Parameter)
        ]
        snapshot = Snapshot(self._subject.function, writable)

        def once(call: Sequence[Tensor]) -> Outcome:
            copies = [x.clone() for x in call]
            args, kwargs = self.interface.call_with(copies)
            outputs = result.leaves(self._subject.function(*args, **kwargs))
            values: dict[Any, Tensor] = {**tensors, **self._tensors(), **dict(enumerate(copies))}
            return Outcome(
                [paths.as_tensor(x).clone() for x in outputs],
                {key: values[key].clone() for key in updates},
            )

        try:
            with torch.compiler.set_stance("force_eager"):
                first = once(inputs)
                later = map(once, samples.later_calls(inputs)) if snapshot.has_changed() else ()
                return [first, *while_it_takes_them(later)]
        finally:
            snapshot.restore()
