"""An exported model, which needs only NumPy to run."""

from __future__ import annotations

import difflib
import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vitrify import _core, cache_notice
from vitrify.errors import InputError, OptionError
from vitrify.runtime import arrays, dlpack, generation, structure_json
from vitrify.runtime.refusals import as_input_errors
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
    """The sizes for which the code is tuned."""
    max_shape: tuple[int | None, ...]
    """None is no bound."""
    is_written: bool
    """Whether it is an input that a call overwrites."""

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


class Program:
    """What `vitrify.export` and `vitrify.load` give. Call it as the model was called.

    Any number of threads may call it at once. A copy or a pickle has state and weights of its own,
    as they were at that moment. A program of several entries calls its first; see `entry`.
    """

    def __init__(
        self,
        archive: _core.Archive,
        threads: int | None = None,
        device: object = "cpu",
        is_lazy: bool = False,
    ) -> None:
        """If it `is_lazy`, nothing is compiled or read until it is needed."""
        self.threads = threads
        cache_notice.warn_if_unusable()
        model = _core.Model(archive, self._count_threads(), _device_name(device), is_lazy)
        self._application = functools.cache(functools.partial(_core.Application, model))
        if not is_lazy:
            self._application()
        self._select(model, 0)

    def _select(self, model: _core.Model, entry: int) -> None:
        self._model, self._entry, self._device = model, entry, model.device
        inputs, outputs = model.inputs(entry), model.outputs(entry)
        self._inputs = tuple(map(_describe, inputs))
        self._outputs = tuple(map(_describe, outputs))
        self._structure = _read_structure(model, entry)
        self._expected = [(port.dtype, f"input '{port.name}'", port.is_written) for port in inputs]
        self._written = [position for position, port in enumerate(inputs) if port.is_written]
        self._output_dtypes = [port.dtype for port in outputs]

    def _view(self, model: _core.Model, entry: int) -> Program:
        view = Program.__new__(Program)
        view.threads, view._application = self._threads, self._application
        view._select(model, entry)
        return view

    @property
    def device(self) -> str:
        """Where it runs: "cpu", or a GPU such as "cuda:0"."""
        return self._device

    def to(self, device: object) -> Program:
        """Itself if it runs there already, or else a copy that does."""
        return self if _device_name(device) == self._device else self._copy(device)

    def _copy(self, device: object) -> Program:
        copy = Program(self._model.archive(), self._threads, device)
        return copy.entry(self.entries[self._entry])

    @property
    def entries(self) -> tuple[str, ...]:
        """The names of the ways to call it."""
        return tuple(self._model.entries)

    def entry(self, name: str) -> Program:
        """A program that calls another entry, on the same weights and the same state."""
        with as_input_errors():
            return self._view(self._model, self._model.find_entry(name))

    def session(self) -> Program:
        """A program with the same code and weights, and with state and random numbers of its own.

        That state starts as `reset_state` leaves it.
        """
        return self._view(self._model.session(), self._entry)

    def seed(self, seed: int) -> Program:
        """Later calls draw what PyTorch would after `torch.manual_seed(seed)`. Returns itself."""
        self._model.seed(generation.as_seed(seed))
        return self

    @property
    def files(self) -> dict[str, bytes]:
        """What it carries beside its tensors, such as a tokenizer."""
        return {name: array.tobytes() for name, array in self._model.files.items()}

    @property
    def texts(self) -> tuple[str, ...]:
        """The names of the texts from which it can make its inputs."""
        return tuple(self._application().text_names)

    @property
    def generates(self) -> bool:
        """Whether it has `generate` and `stream`."""
        return self._application().generates

    @property
    def inputs(self) -> tuple[Port, ...]:
        """The tensors that a call takes, in the order of `run`. Weights are not among them."""
        return self._inputs

    @property
    def outputs(self) -> tuple[Port, ...]:
        """The tensors that a call gives, in the order of `run`."""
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
        """Gives the kind of tensor that it is given: PyTorch's, another library's, or NumPy's.

        The results are on the program's GPU if any input is, and otherwise on the host.

        One that has `texts` also takes those, as `tokenize` does, in place of their inputs.
        """
        return rebuild(self._structure.result, iter(self.run(*bind(self, args, kwargs))))

    def tokenize(
        self, /, *texts: str | Sequence[str], **named: str | Sequence[str]
    ) -> dict[str, arrays.NumPyArray]:
        """The inputs, by name, that its tokenizers make of `texts`. A list is a batch."""
        names = self.texts
        if len(texts) > len(names) > 0 or named.keys() & names[: len(texts)]:
            raise InputError(f"the program takes each of the texts ({', '.join(names)}) once")
        given = dict(zip(names, texts, strict=False)) | named
        with as_input_errors():
            made = self._application().tokenize(
                {k: generation.as_texts(x, k) for k, x in given.items()}
            )
        return {name: arrays.to_numpy(array) for name, array in made.items()}

    def stream(self, given: Any, /, **options: Any) -> Iterator[generation.Piece]:
        """Generates, and gives each token as it comes. It takes what `generate` does."""
        request = generation.read_request(given, options, self._count_threads())
        return generation.start(self._model, self._application(), request)

    def generate(self, given: Any, /, **options: Any) -> Any:
        """The text that follows a prompt, or a list for a list. A model of speech takes samples.

        The options are `max_tokens`, `temperature`, `top_k`, `top_p`, `repetition_penalty`, `seed`,
        `stop`, `chat` and `language`. What is left out is as the model's own settings say.
        """
        return generation.collect(self.stream(given, **options), generation.is_single(given))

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
        for operand in operands:
            operand.require_reach_of(self._device)
        for position in self._written:
            operands[position].require_apart_from(operands)
        with as_input_errors():
            shapes = self._model.output_shapes(self._entry, views)
        try:
            outputs = self._compute(inputs, operands, shapes)
        except _core.IndexOutOfRange as error:
            if not (messages := self._structure.assertions):
                raise
            listed = "".join(f"\n  {message}" for message in messages)
            raise type(error)(f"{error}, or the model raises one of these:{listed}") from None
        for position in self._written:
            operands[position].finish_writing()
        return outputs

    def _compute(
        self,
        inputs: Sequence[Any],
        operands: Sequence[arrays.Operand],
        shapes: list[list[int]] | None,
    ) -> list[Any]:
        """`shapes` is None if they depend on data."""
        model, entry, threads = self._model, self._entry, self._count_threads()
        views, dtypes = [operand.view for operand in operands], self._output_dtypes
        on_card = [operand for operand in operands if operand.device != "cpu"]
        device = self._device if on_card else "cpu"
        foreign = [x for x, operand in zip(inputs, operands, strict=True) if operand.is_foreign]
        gives_tensors = any(operand.is_tensor for operand in on_card or operands)
        stream = 0
        if on_card and gives_tensors:
            current = arrays.loaded_torch().cuda.current_stream(device)
            stream = current.cuda_stream
            if foreign:
                current.wait_stream(arrays.loaded_torch().cuda.default_stream(device))

        empty: Callable[..., tuple[Any, _core.View]] = arrays.empty_array
        if gives_tensors:
            empty = functools.partial(arrays.empty_tensor, device=device)
        if shapes is not None and (gives_tensors or not foreign):
            pairs = list(map(empty, dtypes, shapes))
            model.run(entry, views, [x for _, x in pairs], threads, stream, bool(foreign))
        elif shapes is not None:
            made = list(map(model.allocate if on_card else _core.allocate_on_host, dtypes, shapes))
            model.run(entry, views, [x.view() for x in made], threads, stream, True)
            return [dlpack.like(foreign[0], dlpack.Result(x, device)) for x in made]
        else:
            with as_input_errors():
                made = model.call(entry, views, threads, stream, bool(on_card))
            if on_card or (foreign and not gives_tensors):
                results = [dlpack.Result(x, device) for x in made]
                if gives_tensors:
                    return list(map(arrays.loaded_torch().from_dlpack, results))
                return [dlpack.like(foreign[0], result) for result in results]
            pairs = [empty(x.dtype, x.shape) for x in made]
            for x, (_, view) in zip(made, pairs, strict=True):
                x.copy_to(view)
        return [
            arrays.read_bfloat16(output, inputs)
            if dtype is _core.DType.bfloat16 and not gives_tensors
            else output
            for (output, _), dtype in zip(pairs, dtypes, strict=True)
        ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the weights and the state as they are now, atomically."""
        self._model.archive().save(path)

    def refit(self, state_dict: Mapping[str, Any]) -> None:
        """Copies new values for all or some of the weights and the state, and keeps the code.

        Each must have the dtype and shape that were exported. If it raises, nothing has changed.
        """
        types = self._model.refittable()
        structures = map(functools.partial(_read_structure, self._model), range(len(self.entries)))
        known = set(types).union(*(structure.weights for structure in structures))
        given = {}
        for name, value in state_dict.items():
            if name not in known:
                nearest = difflib.get_close_matches(str(name), known, n=1)
                advice = f"; did you mean '{nearest[0]}'?" if nearest else ""
                raise InputError(f"the program has no weight '{name}'{advice}")
            if name in types:
                own = value.cpu() if arrays.is_tensor(value) and value.is_cuda else value
                given[name] = arrays.Operand(own, types[name][0], f"weight '{name}'")
                given[name].require_reach_of("cpu")
        with as_input_errors():
            self._model.refit({name: x.view for name, x in given.items()}, self._count_threads())

    def state(self) -> dict[str, arrays.NumPyArray]:
        """A copy of the buffers that calls update. `refit` puts it back."""
        return {name: arrays.to_numpy(array) for name, array in self._model.state().items()}

    def reset_state(self) -> None:
        """Returns the state to what it was when exported, loaded, copied or last refitted."""
        self._model.reset_state()

    def __repr__(self) -> str:
        if len(self.entries) > 1:
            return f"<vitrify.Program of the entries {', '.join(self.entries)}>"
        inputs, outputs = (", ".join(map(str, ports)) for ports in (self._inputs, self._outputs))
        return f"<vitrify.Program ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> tuple[Any, ...]:
        return from_bytes, (to_bytes(self), self._threads, self._entry, self._device)

    def __copy__(self) -> Program:
        return self._copy(self._device)

    def __deepcopy__(self, memo: object) -> Program:
        return self.__copy__()

    def _count_threads(self) -> int:
        if self._threads is not None:
            return self._threads
        torch = arrays.loaded_torch()
        return _core.threads_beside_pytorch(torch.get_num_threads()) if torch else 0


def load(
    path: str | os.PathLike[str], *, threads: int | None = None, device: object = "cpu"
) -> Program:
    """Reads a saved program, and generates its code or takes it from the cache.

    Nothing in a file is executed, and the program does not depend on the file afterwards.

    Args:
        path: A file that `Program.save` or `vitrify export` wrote.
        threads: The program's `threads`.
        device: "cpu", "cuda" or a GPU such as "cuda:1", as text or as a `torch.device`.

    Raises:
        BadFile: The file is damaged, foreign or too new.
        DeviceError: The GPU cannot be used.
    """
    archive = _core.Archive.open(path)
    try:
        return Program(archive, threads, device)
    except _core.BadFile as error:
        raise _core.BadFile(f"{os.fspath(path)}: {error}") from None


def combine(
    entries: Mapping[str, Program],
    *,
    sizes: Mapping[str, Mapping[str, int]] | None = None,
    files: Mapping[str, bytes | str] | None = None,
) -> Program:
    """One program with an entry for each of these. They share the tensors that they have in common.

    Args:
        entries: Programs, by the names that they will have. The result calls the first.
        sizes: For some entries, fixed values for some of the sizes that vary, as in
            `{"step": {"batch": 1}}`. That gives code for that case.
        files: Texts or bytes to carry along, by name.
    """
    sizes = sizes or {}
    if unknown := sizes.keys() - entries.keys():
        raise InputError(f"sizes names {unknown.pop()!r}, which is not one of the entries")
    with as_input_errors():
        archive = _core.Archive.combine(
            [
                program._model.archive().only(program._entry, name, dict(sizes.get(name, {})))
                for name, program in entries.items()
            ]
        )
    for name, data in (files or {}).items():
        archive = archive.with_file(name, data.encode() if isinstance(data, str) else data)
    return Program(archive, device=next(iter(entries.values())).device, is_lazy=True)


def bind(program: Program, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """The inputs of a call."""
    if not (any(map(_is_text, (*args, *kwargs.values()))) and program.texts):
        return program._structure.bind(args, kwargs)
    texts = {name: value for name, value in kwargs.items() if name in program.texts}
    others = {name: value for name, value in kwargs.items() if name not in texts}
    given, names = program.tokenize(*args, **texts) | others, [x.name for x in program.inputs]
    if given.keys() != set(names):
        raise InputError(
            f"the program takes the texts ({', '.join(program.texts)}), for the inputs "
            f"({', '.join(names)}), but got {', '.join(given)}"
        )
    return [given[name] for name in names]


def structure_of(program: Program) -> Structure:
    return program._structure


def keeps_rows_apart(program: Program) -> bool:
    """Whether its graph proves that each row of the outputs depends on that row alone."""
    return program._model.keeps_rows_apart(program._entry)


def to_bytes(program: Program) -> bytes:
    return program._model.archive().to_bytes()


def from_bytes(
    data: bytes, threads: int | None = None, entry: int = 0, device: str = "cpu"
) -> Program:
    """Pickles name this function."""
    program = Program(_core.Archive.from_bytes(data), threads, device)
    return program.entry(program.entries[entry])


def _device_name(device: object) -> str:
    """Plain "cuda" is PyTorch's current GPU, if PyTorch has one."""
    name, torch = str(device), arrays.loaded_torch()
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise OptionError(f"there is no device {name!r}; choose cpu, cuda, or a GPU such as cuda:1")
    if name != "cuda":
        return name
    return f"cuda:{torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0}"


def _read_structure(model: _core.Model, entry: int) -> Structure:
    inputs, outputs = (
        [port.name for port in side(entry)] for side in (model.inputs, model.outputs)
    )
    return structure_json.from_json(model.structure(entry), inputs, outputs)


def _is_text(value: object) -> bool:
    is_batch = isinstance(value, list | tuple) and (not value or isinstance(value[0], str))
    return is_batch or isinstance(value, str)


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
