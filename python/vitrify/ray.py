"""Runs a program on a Ray cluster, as a stage of Ray Data or a deployment of Ray Serve.

Each worker generates code for its own processor, and uses as many threads as Ray gave it cores.
One that Ray gave a GPU, or part of one, runs the program there.
"""

import asyncio
import json
import os
import warnings
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from vitrify import _core
from vitrify.errors import InputError
from vitrify.runtime import batching
from vitrify.runtime.arrays import NumPyArray
from vitrify.runtime.generation import Piece
from vitrify.runtime.program import Program, bind, from_bytes, load, structure_of, to_bytes
from vitrify.runtime.structure import rebuild

try:
    import ray
    from ray import serve
    from starlette.concurrency import iterate_in_threadpool
    from starlette.requests import Request
    from starlette.responses import Response, StreamingResponse
except ImportError as error:
    raise ImportError("vitrify.ray needs Ray: pip install 'ray[data,serve]'") from error

__all__ = ["deployment", "map_batches"]

_REQUESTS_FAULT = (InputError, _core.IndexOutOfRange, _core.DivisionByZero)


def map_batches(
    dataset: Any, program: Program | str | os.PathLike[str], *, batch_size: int = 64, **options: Any
) -> Any:
    """A dataset in which the columns named as the program's inputs give way to its outputs.

    A path must be one that every worker can read. `options`, such as `num_gpus` and `compute`, are
    those of `Dataset.map_batches`.
    """
    # The object store holds one copy for each node, where Ray's plan would hold one for each actor.
    source = _Source(
        ray.put(to_bytes(program)) if isinstance(program, Program) else os.path.abspath(program)
    )
    return dataset.map_batches(
        Stage, fn_constructor_args=(source,), batch_size=batch_size, batch_format="numpy", **options
    )


def deployment(
    program: Program | str | os.PathLike[str],
    *,
    max_batch_size: int = 32,
    batch_wait_timeout_s: float = 0.005,
    **options: Any,
) -> Any:
    """An application for `serve.run`, which joins up to `max_batch_size` requests in one call.

    A path must be one that every replica can read. `options`, such as `num_replicas` and
    `ray_actor_options`, are those of `serve.deployment`.
    """
    # Replicas outlive the driver, and so its objects.
    source = _Source(
        to_bytes(program) if isinstance(program, Program) else os.path.abspath(program)
    )
    # Room for the next batch to gather while one runs.
    options = {"name": "vitrify", "max_ongoing_requests": 2 * max_batch_size, **options}
    return serve.deployment(**options)(Replica).bind(source, max_batch_size, batch_wait_timeout_s)


@dataclass(frozen=True)
class _Source:
    """Travels instead of the program, which would compile wherever Ray unpickled it."""

    content: Any
    """A path, the file's bytes, or a reference to them."""

    def load(self) -> Program:
        resources = ray.get_runtime_context().get_assigned_resources()
        threads = max(1, int(resources.get("CPU", 1)))
        # Ray hides all GPUs but the worker's own.
        device = "cuda:0" if resources.get("GPU") else "cpu"
        if isinstance(self.content, str):
            return load(self.content, threads=threads, device=device)
        data = self.content if isinstance(self.content, bytes) else ray.get(self.content)
        return from_bytes(data, threads, device=device)


def _batcher_of(program: Program) -> batching.Batcher:
    batcher = batching.Batcher(program)
    if not batcher.keeps_rows_apart:
        warnings.warn(
            "The program's rows may affect each other, so each request, or each row of a "
            "dataset, gets a call of its own.",
            stacklevel=2,
        )
    return batcher


class Stage:
    """One actor of `map_batches`."""

    def __init__(self, source: _Source) -> None:
        self._batcher = _batcher_of(source.load())

    def __call__(self, batch: dict[str, NumPyArray]) -> dict[str, NumPyArray]:
        program, columns = self._batcher.program, dict(batch)
        inputs = [_take_column(columns, port.name) for port in program.inputs]
        for port, output in zip(program.outputs, self._batcher.run_records(inputs), strict=True):
            if port.name in columns:
                raise InputError(f"the column '{port.name}' has the name of an output; rename it")
            columns[port.name] = output
        return columns


def _take_column(columns: dict[str, NumPyArray], name: str) -> NumPyArray:
    if name not in columns:
        raise InputError(f"the dataset has no column for input '{name}', only {list(columns)}")
    column = columns.pop(name)
    if column.dtype != object:
        return column
    try:  # Ray gives a column of lists as an array of arrays.
        return np.array(column.tolist())
    except ValueError:
        raise InputError(f"the rows of input '{name}' differ in shape; pad them first") from None


class Replica:
    """One actor of `deployment`."""

    def __init__(self, source: _Source, max_batch_size: int, batch_wait_timeout_s: float) -> None:
        self._program = source.load()
        if not self._program.generates:
            self._batcher = _batcher_of(self._program)
        self._run_together.set_max_batch_size(max_batch_size)
        self._run_together.set_batch_wait_timeout_s(batch_wait_timeout_s)

    async def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Through a handle, it is called as the program is. Over HTTP, it takes and gives JSON."""
        if args and isinstance(args[0], Request):
            return await self._answer(args[0])
        if self._program.generates:
            return await asyncio.to_thread(self._program.generate, *args, **kwargs)
        outputs = await self._run(list(map(np.asarray, bind(self._program, args, kwargs))))
        return rebuild(structure_of(self._program).result, iter(outputs))

    async def stream(self, given: Any, /, **options: Any) -> AsyncIterator[Piece]:
        """As the program's, through `handle.options(stream=True)`."""
        pieces = await asyncio.to_thread(self._program.stream, given, **options)
        async for piece in iterate_in_threadpool(pieces):
            yield piece

    async def _answer(self, request: Request) -> Response:
        try:
            document = await request.json()
        except (ValueError, RecursionError) as error:
            return _respond({"error": f"the request is not JSON: {error}"}, 400)
        try:
            if self._program.generates:
                return await asyncio.to_thread(self._generate, document)
            outputs = await self._run(batching.read_json(self._program, document))
        except _REQUESTS_FAULT as error:
            return _respond({"error": str(error)}, 400)
        pairs = zip(self._program.outputs, outputs, strict=True)
        return _respond({port.name: output.tolist() for port, output in pairs}, 200)

    def _generate(self, document: Any) -> Response:
        given, options = batching.read_json_request(document)
        if not options.pop("stream", False):
            return _respond({"text": self._program.generate(given, **options)}, 200)
        lines = (json.dumps(vars(x)) + "\n" for x in self._program.stream(given, **options))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    async def _run(self, inputs: batching.Arrays) -> batching.Arrays:
        answer: batching.Arrays | Exception = await self._run_together(inputs)
        if isinstance(answer, Exception):
            raise answer
        return answer

    @serve.batch  # type: ignore[untyped-decorator]
    async def _run_together(self, requests: list[batching.Arrays]) -> list[Any]:
        return await asyncio.to_thread(self._batcher.run_together, requests)


def _respond(document: object, status: int) -> Response:
    return Response(json.dumps(document), status, media_type="application/json")
