"""Runs any number of rows, or of requests, through a program whose first axis is a batch."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from vitrify.errors import InputError
from vitrify.runtime.arrays import NumPyArray
from vitrify.runtime.program import Program, keeps_rows_apart

Arrays: TypeAlias = list[NumPyArray]
"""One for each of a program's inputs, or of its outputs."""


class Batcher:
    """Joins, cuts and pads rows only if the program's graph proves that none affects another."""

    def __init__(self, program: Program) -> None:
        _require_batches(program)
        self.program = program
        self.keeps_rows_apart = keeps_rows_apart(program)
        self._fewest = max(1, *(port.min_shape[0] for port in program.inputs))
        limits = (port.max_shape[0] for port in program.inputs)
        self._most = min((limit for limit in limits if limit is not None), default=None)

    def run(self, inputs: Arrays) -> Arrays:
        """One request. More rows than the program takes are cut, and too few are padded."""
        rows = self.count_rows(inputs)
        if self.keeps_rows_apart:
            return self.run_records(inputs)
        try:
            return self._call(inputs)
        except InputError as error:
            if self._fewest <= rows <= (self._most or rows):
                raise
            reason = "The rows are not cut or padded to fit, as they may affect each other"
            raise InputError(f"{error}. {reason}") from None

    def run_records(self, inputs: Arrays) -> Arrays:
        """Rows that have nothing to do with each other, as those of a dataset."""
        rows = self.count_rows(inputs)
        step = (self._most or max(rows, 1)) if self.keeps_rows_apart else 1
        pieces = [
            self._run_batch([array[start : start + step] for array in inputs])
            for start in range(0, max(rows, 1), step)
        ]
        if len(pieces) == 1:
            return pieces[0]
        return [np.concatenate(parts) for parts in zip(*pieces, strict=True)]

    def run_together(self, requests: Sequence[Arrays]) -> list[Arrays | Exception]:
        """Joins the requests whose rows are alike. One that fails does not fail the others."""
        answers: dict[int, Arrays | Exception] = {}
        groups: dict[object, list[int]] = defaultdict(list)
        for position, inputs in enumerate(requests):
            try:
                self.count_rows(inputs)
            except InputError as error:
                answers[position] = error
            else:
                kind = tuple((array.dtype, array.shape[1:]) for array in inputs)
                groups[kind if self.keeps_rows_apart else position].append(position)
        for group in groups.values():
            found = self._run_group([requests[position] for position in group])
            answers.update(zip(group, found, strict=True))
        return [answers[position] for position in range(len(requests))]

    def count_rows(self, inputs: Arrays) -> int:
        first = self.program.inputs[0].name
        for port, array in zip(self.program.inputs, inputs, strict=True):
            if array.ndim != len(port.shape):
                raise InputError(
                    f"input '{port.name}' must have {len(port.shape)} axes, the first for the "
                    f"batch, but its shape is {list(array.shape)}"
                )
            if len(array) != len(inputs[0]):
                raise InputError(
                    f"input '{port.name}' has {len(array)} rows, but '{first}' has {len(inputs[0])}"
                )
        return len(inputs[0])

    def _run_group(self, requests: Sequence[Arrays]) -> list[Arrays | Exception]:
        try:
            if len(requests) == 1:
                return [self.run(requests[0])]
            outputs = self.run([np.concatenate(parts) for parts in zip(*requests, strict=True)])
        except Exception as error:
            if len(requests) == 1:
                return [error]
            return [self._run_group([request])[0] for request in requests]
        ends = np.cumsum([len(request[0]) for request in requests[:-1]])
        parts = (np.split(output, ends) for output in outputs)
        return [list(answer) for answer in zip(*parts, strict=True)]

    def _run_batch(self, inputs: Arrays) -> Arrays:
        rows = len(inputs[0])
        if rows < self._fewest:
            # Copies of real rows cannot raise where those do not, as zeros could.
            inputs = [np.resize(array, (self._fewest, *array.shape[1:])) for array in inputs]
        return [output[:rows] for output in self._call(inputs)]

    def _call(self, inputs: Arrays) -> Arrays:
        pairs = zip(self.program.inputs, inputs, strict=True)
        return self.program.run(*(x.copy() if port.is_written else x for port, x in pairs))


def read_json(program: Program, document: Any) -> Arrays:
    """The inputs in an object that holds nested lists by name, or else the program's texts."""
    names = [port.name for port in program.inputs]
    if isinstance(document, dict) and document and document.keys() <= set(program.texts):
        made = program.tokenize(**document)
        if made.keys() == set(names):
            return [made[name] for name in names]
    if not isinstance(document, dict) or document.keys() != set(names):
        texts = f", or else {list(program.texts)}" if program.texts else ""
        raise InputError(f"a request must be a JSON object with the keys {names}{texts}")
    return [_read_lists(document[port.name], port.name, port.dtype) for port in program.inputs]


def read_json_request(document: Any) -> tuple[Any, dict[str, Any]]:
    """What to generate from, and the options."""
    if not isinstance(document, dict) or ("prompt" in document) == ("samples" in document):
        raise InputError("a request must be a JSON object with either 'prompt' or 'samples'")
    options = dict(document)
    if "prompt" in options:
        return options.pop("prompt"), options
    return _read_lists(options.pop("samples"), "samples", "float32"), options


def _read_lists(lists: Any, name: str, dtype: str) -> NumPyArray:
    wanted = np.dtype("float32" if dtype == "bfloat16" else dtype)
    try:
        given = np.asarray(lists)
    except ValueError:
        raise InputError(f"the lists of input '{name}' differ in length") from None
    if given.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            array = given.astype(wanted)
        if wanted.kind == "f" or np.array_equal(array, given):
            return array
    raise InputError(f"input '{name}' holds something that is not {dtype}")


def _require_batches(program: Program) -> None:
    if state := program.state():
        raise ValueError(
            f"the program updates '{next(iter(state))}', so its answers would depend on which "
            "worker had seen which rows"
        )
    if not program.inputs or not program.outputs:
        raise ValueError("only a program with inputs and outputs can run in batches")
    batches = {port.shape[0] for port in program.inputs if port.shape}
    for port in (*program.inputs, *program.outputs):
        if not port.shape or port.shape[0] not in batches:
            raise ValueError(f"the first axis of every tensor must be the batch, unlike {port}")
