"""An exported model, which needs only NumPy to run."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vitrify import _core, cache_notice
from vitrify.errors import InputError
from vitrify.runtime import arrays, structure_json
from vitrify.runtime.structure import Structure, rebuild

_UNBOUNDED = 2**63 - 1


@dataclass(frozen=True)
class Port:
    """One tensor that a program takes or gives."""

    name: str
    dtype: str
    """Such as "float32"."""
    shape: tuple[int | str, ...]
    """A size that varies is text, such as "batch" or "2*batch"."""
    min_shape: tuple[int, ...]
    opt_shape: tuple[int, ...]
    max_shape: tuple[int | None, ...]
    is_written: bool
    """Whether it is an input that a call overwrites."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Program:
    """What `vitrify.export` and `vitrify.load` give. Call it as the model was called.

    Any number of threads may call it at once. A copy or a pickle has state and weights of its own,
    as they were at that moment.
    """

    def __init__(self, archive: _core.Archive, threads: int | None = None) -> None:
        self.threads = threads
        cache_notice.warn_if_unusable()
        self._model = _core.Model(archive, self._count_threads())
        inputs, outputs = self._model.inputs, self._model.outputs
        self._inputs = tuple(map(_describe, inputs))
        self._outputs = tuple(map(_describe, outputs))
        self._structure = structure_json.from_json(
            archive.structure, [port.name for port in inputs], [port.name for port in outputs]
        )
        self._expected = [(port.dtype, f"input '{port.name}'", port.is_written) for port in inputs]
        self._written = [position for position, port in enumerate(inputs) if port.is_written]
        self._output_dtypes = [port.dtype for port in outputs]

    @property
    def inputs(self) -> tuple[Port, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        return self._outputs

    @property
    def threads(self) -> int | None:
        """How many a call uses. With None, as many as PyTorch if imported, or else all it may."""
        return self._threads

    @threads.setter
    def threads(self, count: int | None) -> None:
        if count is not None and (type(count) is not int or not 1 <= count < 2**31):
            raise ValueError(f"threads must be a positive integer or None, not {count!r}")
        self._threads = count

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Gives PyTorch's tensors if it is given any, and otherwise NumPy's arrays."""
        return rebuild(self._structure.result, iter(self.run(*self._structure.bind(args, kwargs))))

    def run(self, *inputs: Any) -> list[Any]:
        """A call without the nesting: takes one array for each of `inputs`, and gives `outputs`."""
        if len(inputs) != len(self._expected):
            names = ", ".join(port.name for port in self._inputs)
            raise InputError(f"the program takes the inputs ({names}), but got {len(inputs)}")
        operands = [
            arrays.Operand(value, *expected)
            for value, expected in zip(inputs, self._expected, strict=True)
        ]
        views = [operand.view for operand in operands]
        for position in self._written:
            operands[position].require_apart_from(operands)
        try:
            shapes = self._model.output_shapes(views)
        except _core.InternalError:
            raise
        except _core.Error as error:
            raise InputError(str(error)) from None
        gives_tensors = any(operand.is_tensor for operand in operands)
        empty = arrays.empty_tensor if gives_tensors else arrays.empty_array
        outputs = list(map(empty, self._output_dtypes, shapes))
        try:
            self._model.run(views, [view for _, view in outputs], self._count_threads())
        except _core.IndexOutOfRange as error:
            if not (messages := self._structure.assertions):
                raise
            listed = "".join(f"\n  {message}" for message in messages)
            raise type(error)(f"{error}, or the model raises one of these:{listed}") from None
        for position in self._written:
            operands[position].finish_writing()
        return [
            arrays.read_bfloat16(output, inputs)
            if dtype is _core.DType.bfloat16 and not gives_tensors
            else output
            for (output, _), dtype in zip(outputs, self._output_dtypes, strict=True)
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the state as they are now, atomically."""
        self._model.archive().save(path)

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        """Copies new values for all or some of the weights and the state, and keeps the code.

        Each must have the dtype and shape that were exported. If it raises, nothing has changed.
        """
        types = self._model.refittable()
        known = types.keys() | self._structure.weights
        views = {}
        for name, value in state_dict.items():
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, n=1)
                advice = f"; did you mean '{nearest[0]}'?" if nearest else ""
                raise InputError(f"the program has no weight '{name}'{advice}")
            if name in types:
                views[name] = arrays.Operand(value, types[name][0], f"weight '{name}'").view
        try:
            self._model.refit(views, self._count_threads())
        except _core.InternalError:
            raise
        except _core.Error as error:
            raise InputError(str(error)) from None

    def state(self) -> dict[str, arrays.NumPyArray]:
        """A copy of the buffers that calls update. `refit` puts it back."""
        return {name: arrays.to_numpy(array) for name, array in self._model.state().items()}

    def reset_state(self) -> None:
        """Returns the state to what it was when exported, loaded, copied or last refitted."""
        self._model.reset_state()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self._inputs, self._outputs))
        return f"<vitrify.Program ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (to_bytes(self), self._threads)

    def __copy__(self) -> Program:
        return Program(self._model.archive(), self._threads)

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def _count_threads(self) -> int:
        if self._threads is not None:
            return self._threads
        torch = arrays.loaded_torch()
        return _core.threads_beside_pytorch(torch.get_num_threads()) if torch else 0


def load(path: str | os.PathLike[str], *, threads: int | None = None) -> Program:
    """Reads a saved program, and generates its code for this processor or takes it from the cache.

    Raises `BadFile` if the file is damaged, foreign or too new. Nothing in a file is executed.
    """
    archive = _core.Archive.open(path)
    try:
        return Program(archive, threads)
    except _core.BadFile as error:
        raise _core.BadFile(f"{os.fspath(path)}: {error}") from None


def structure_of(program: Program) -> Structure:
    return program._structure


def keeps_rows_apart(program: Program) -> bool:
    """Whether its graph proves that each row of the outputs depends on that row alone."""
    return program._model.archive().keeps_rows_apart()


def to_bytes(program: Program) -> bytes:
    return program._model.archive().to_bytes()


def from_bytes(data: bytes, threads: int | None = None) -> Program:
    """Pickles name this function."""
    return Program(_core.Archive.from_bytes(data), threads)


def _describe(port: _core.Port) -> Port:
    return Port(
        port.name,
        port.dtype.name,
        tuple(int(size) if size.isdecimal() else size for size in port.dimensions),
        tuple(port.min_shape),
        tuple(port.opt_shape),
        tuple(None if size == _UNBOUNDED else size for size in port.max_shape),
        port.is_written,
    )
