"""The one set of options, and its validation."""

import dataclasses
import difflib
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from vitrify import _core, schemes
from vitrify.calibration import Calibration
from vitrify.errors import OptionError

MODES = ("default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
"""The modes of `torch.compile`. The last two set `max_autotune`, and Inductor gets any."""

GPU_COMPILERS = ("inductor", "vitrify")

GPU_KERNELS = ("fastest", "vitrify", "pytorch")

_SYNONYMS = {"truncate_long_and_double": "truncate_double"}


def _unknown(kind: str, name: object, known: Iterable[str]) -> OptionError:
    nearest = difflib.get_close_matches(str(name), sorted(known), n=1, cutoff=0)
    advice = f"; the nearest is {nearest[0]!r}" if nearest else ""
    return OptionError(f"unknown {kind} {name!r}{advice}")


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return value


def _one_of(kind: str, known: Collection[str]) -> Callable[[str, object], object]:
    def read(_name: str, value: object) -> object:
        if not isinstance(value, str) or value not in known:
            raise _unknown(kind, value, known)
        return value

    return read


def _gpu(name: str, value: object) -> object:
    return None if value is None else _one_of("compiler for GPUs", GPU_COMPILERS)(name, value)


def _count(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise OptionError(f"{name} must be an integer of at least 1, not {value!r}")
    return value


def _bytes(name: str, value: object) -> int | None:
    if value is None or (type(value) is int and 0 <= value < 2**63):
        return value
    raise OptionError(f"{name} must be a number of bytes, such as 2**30, or None, not {value!r}")


def _items(name: str, value: object) -> Collection[object]:
    if not isinstance(value, list | tuple | set | frozenset):
        raise OptionError(f"{name} must be a list or a set, such as [{value!r}]")
    return value


def _passes(name: str, value: object) -> tuple[str, ...]:
    known = _core.optional_passes()
    for item in _items(name, value):
        if item not in known:
            raise _unknown("pass", item, known)
    return tuple(sorted(set(map(str, _items(name, value)))))


def _operation(item: object) -> str:
    """Spells an entry of `torch.ops` as "aten.add" or "aten.add.Tensor"."""
    from vitrify import _torch

    text = item if isinstance(item, str) else _torch.operation_name(item)
    text = text.removeprefix("torch.ops.").replace("::", ".")
    if not _torch.operation_exists(text):
        raise _unknown("operation", item, _torch.operation_names())
    return text


def _operations(name: str, value: object) -> frozenset[str]:
    return frozenset(map(_operation, _items(name, value)))


def _scheme(value: object) -> str | None:
    if value is None:
        return None
    known = [*schemes.SCHEMES, *schemes.SYNONYMS, schemes.AUTOMATIC]
    if not isinstance(value, str) or value not in known:
        raise _unknown("quantization scheme", value, known)
    return schemes.SYNONYMS.get(value, value)


def _rules(name: str, value: object) -> schemes.Rules | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        return (("*", _scheme(value)),)
    for pattern in value:
        if not isinstance(pattern, str):
            raise OptionError(f"a key of {name} must be a pattern such as '*.mlp', not {pattern!r}")
    return tuple((pattern, _scheme(scheme)) for pattern, scheme in value.items())


def _calibration(name: str, value: object) -> Calibration | None:
    return value if value is None or isinstance(value, Calibration) else Calibration(value)


def _decibels(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise OptionError(f"{name} must be a number of decibels, such as 30, not {value!r}")
    return float(value)


def _precisions(name: str, value: object) -> frozenset[str]:
    names = frozenset(str(item).removeprefix("torch.") for item in _items(name, value))
    if others := names - {"float64", "float32", "float16", "bfloat16"}:
        raise OptionError(
            f"{name} takes float dtypes of 16 bits or more, not {min(others)}; for fewer bits, "
            "use quantization"
        )
    return names


def _flag_or_folder(name: str, value: object) -> bool | Path:
    if isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike) and value:
        return Path(value)
    raise OptionError(f"{name} must be True, False or a folder, not {value!r}")


def _debug_from_environment() -> bool | Path:
    value = os.environ.get("VITRIFY_DEBUG", "")
    if value.lower() in ("", "0", "false"):
        return False
    return value.lower() in ("1", "true") or Path(value)


@dataclasses.dataclass(frozen=True)
class Options:
    gpu: str | None = None
    """Vitrify on a card that it can use, and Inductor on any other."""
    gpu_kernels: str = "fastest"
    mode: str | None = None
    freeze: bool = True
    offload_weights: bool | Path = False
    extra_weight_memory: int | None = None
    max_autotune: bool = False
    quantization: schemes.Rules | None = None
    sparsify: bool = False
    quantize_attention: bool = False
    quantize_depthwise: bool = False
    calibration: Calibration | None = None
    min_sqnr: float = 30.0
    """An error of 3 %, which int8 keeps to on most models, and int4 on few."""
    enabled_precisions: frozenset[str] = frozenset()
    truncate_double: bool = False
    min_block_size: int = 1
    torch_executed_ops: frozenset[str] = frozenset()
    require_full_compilation: bool = False
    disabled_passes: tuple[str, ...] = ()
    debug: bool | Path = dataclasses.field(default_factory=_debug_from_environment)

    @property
    def is_automatic(self) -> bool:
        """Whether `autoquant` chooses for some layers."""
        return any(scheme == schemes.AUTOMATIC for _, scheme in self.quantization or ())

    @property
    def adjusts_codes(self) -> bool:
        """Whether calibration chooses the codes of some layers."""
        names = (scheme for _, scheme in self.quantization or ())
        return self.calibration is not None and any(map(schemes.has_groups, names))

    def changed(self) -> set[str]:
        """The names of those that differ from their defaults."""
        return {name for name, value in vars(Options()).items() if getattr(self, name) != value}

    def leaves_to_torch(self, operation: str) -> bool:
        """Whether `torch_executed_ops` lists an operation, with or without its overload."""
        return not self.torch_executed_ops.isdisjoint((operation, operation.rpartition(".")[0]))


_READERS: dict[str, Callable[[str, object], object]] = {
    "gpu": _gpu,
    "gpu_kernels": _one_of("choice of kernels", GPU_KERNELS),
    "mode": _one_of("mode", MODES),
    "freeze": _flag,
    "offload_weights": _flag_or_folder,
    "extra_weight_memory": _bytes,
    "max_autotune": _flag,
    "quantization": _rules,
    "sparsify": _flag,
    "quantize_attention": _flag,
    "quantize_depthwise": _flag,
    "calibration": _calibration,
    "min_sqnr": _decibels,
    "enabled_precisions": _precisions,
    "truncate_double": _flag,
    "min_block_size": _count,
    "torch_executed_ops": _operations,
    "require_full_compilation": _flag,
    "disabled_passes": _passes,
    "debug": _flag_or_folder,
}


def _check_quantization(options: Options) -> None:
    if (options.quantization or options.sparsify) and not options.freeze:
        raise OptionError(
            "quantization and sparsify need freeze, or each call would encode weights"
        )
    for _, name in options.quantization or ():
        if (scheme := schemes.SCHEMES.get(name or "")) is None:
            continue
        if scheme.is_static and options.calibration is None:
            raise OptionError(
                f"{name} needs sample inputs, as in calibration=[(x1,), (x2,)]; "
                f"{schemes.dynamic_counterpart(scheme.name)} needs none"
            )
        if options.sparsify and not scheme.allows_sparsity:
            raise OptionError(f"sparsify goes alone or with int8wo, int8dq or int8sq, not {name}")


def parse(
    options: Mapping[str, object] | None = None, mode: str | None = None, others: Iterable[str] = ()
) -> Options:
    """Raises `OptionError` for a name or a value that is not valid. It may suggest `others` too."""
    options = {**(options or {}), **({} if mode is None else {"mode": mode})}
    is_tuned = "autotune" in str(options.get("mode"))
    values: dict[str, Any] = {"max_autotune": True} if is_tuned else {}
    for given, value in options.items():
        name = _SYNONYMS.get(given, given)
        if name not in _READERS:
            raise _unknown("option", given, [*_READERS, *_SYNONYMS, *others])
        read = _READERS[name](given, value)
        if values.setdefault(name, read) != read:
            raise OptionError(f"{given} contradicts another name for the same option")
    parsed = Options(**values)
    _check_quantization(parsed)
    return parsed
