"""Eager PyTorch on the stand-in: each CUDA operator runs its CPU kernel on the same memory.

An operator first runs the work queued on the current stream, and on no other. Under a capture it
becomes a node of the graph. Random numbers follow the CUDA generators' seeds and offsets, but are
not those of a card.
"""

from __future__ import annotations

import functools
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import host_kernels
import standin_control
import torch

# These launch no kernel, and must see the real tensor.
_NATIVE = {
    "_efficientzerotensor",
    "_fused_sdp_choice",
    "_local_scalar_dense",
    "_pin_memory",
    "_reshape_alias",
    "_resize_output_",
    "_use_cudnn_ctc_loss",
    "_use_miopen_ctc_loss",
    "as_strided",
    "empty",
    "empty_strided",
    "is_pinned",
    "is_set_to",
    "record_stream",
    "resize_",
    "set_",
    "unfold",
    "view",
    "view_as_complex",
    "view_as_real",
}
# These have one implementation for all devices, which reaches a kernel or cuDNN by itself.
_COMPOSITES = (
    "_convolution",
    "convolution",
    "convolution_backward",
    "copy_",
    *(f"{kind}.{form}" for kind in host_kernels.RECURRENT_KINDS for form in ("input", "data")),
)

_libraries: list[torch.library.Library] = []


def install() -> None:
    if _libraries:
        return
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")
    names = {name.removeprefix("aten::") for name in registered if name.startswith("aten::")}
    # PyTorch's warning about replaced kernels goes straight to the file descriptor.
    errors = os.dup(2)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    try:
        for name in sorted(names.union(_COMPOSITES)):
            if name.partition(".")[0] not in _NATIVE:
                library.m.impl(name, "CUDA", functools.partial(_dispatch, name), False)
    finally:
        os.dup2(errors, 2)
        os.close(errors)


def _dispatch(name: str, /, *positional: Any, **named: Any) -> Any:
    with torch._C.DisableTorchFunction(), standin_control.uncounted():
        if name == "_cudnn_rnn_flatten_weight":
            return host_kernels.flatten_weights(*positional, **named)
        return _operator(name)(positional, named)


# Operators also run inside compiled functions, whose callees Dynamo would try to compile.
torch._C._dynamo.eval_frame.set_code_exec_strategy(
    _dispatch.__code__,
    torch._C._dynamo.eval_frame._FrameExecStrategy(
        *[torch._C._dynamo.eval_frame._FrameAction.SKIP] * 2
    ),
)


def _map(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _store(target: torch.Tensor, source: torch.Tensor) -> None:
    """Copies between CPU tensors of one layout, which may repeat elements."""
    for axis, step in enumerate(target.stride()):
        if step == 0 and target.shape[axis] > 1:
            target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    target.copy_(source)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    _store(standin_control.borrowed_view(result, writes=True), tensor)
    return result


def _next_seed(generator: torch.Generator | None, device: torch.device) -> int:
    generator = generator or torch.cuda.default_generators[device.index]
    if generator.device.type != "cuda":
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    offset = generator.get_offset()
    generator.set_offset(offset + 4)
    return hash((generator.initial_seed(), offset)) % 2**63


class _Operator:
    def __init__(self, name: str) -> None:
        packet, _, overload = name.partition(".")
        operation = getattr(getattr(torch.ops.aten, packet), overload or "default")
        arguments = operation._schema.arguments
        self.name = name
        self.kernel = host_kernels.kernel_for(name, operation)
        self.names = [argument.name for argument in arguments]
        self.written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        # A card's kernels for lists write through pointers that they took for reading.
        self.is_silent = any(isinstance(a.type, torch.ListType) and a.is_write for a in arguments)
        self.outs = {a.name for a in arguments if a.is_out}
        self.wrapped = []
        if not torch._C._should_allow_numbers_as_tensors(packet):
            self.wrapped = [a.name for a in arguments if isinstance(a.type, torch.TensorType)]
        self.is_random = "generator" in self.names or packet == "native_dropout"
        self.is_pointwise = torch.Tag.pointwise in operation.tags
        self.waits = packet in ("nonzero", "masked_select", "equal") or "unique" in packet

    def __call__(self, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        arguments = dict(zip(self.names, positional, strict=False)) | named
        device, running = self._catch_up(arguments)
        originals: dict[int, torch.Tensor] = {}
        outs = []

        def on_host(name: str, tensor: torch.Tensor) -> torch.Tensor:
            view = tensor
            if tensor.is_cuda:
                view = standin_control.borrowed_view(tensor, name in self.written, self.is_silent)
            if name in self.written:
                originals[id(view)] = tensor
            if name in self.outs:
                outs.append(view)
            return view

        host = {name: _map(functools.partial(on_host, name), a) for name, a in arguments.items()}
        # A tensor that wraps a number arrives as the number, which few operators take back.
        for name in self.wrapped:
            if isinstance(number := host.get(name), int | float | complex):
                dtype = torch.result_type(next(_tensors(list(host.values()))), number)
                host[name] = torch.tensor(number, dtype=dtype, device="cpu")
        if "device" in host:
            host["device"] = torch.device("cpu")
        seed = _next_seed(arguments.get("generator"), device) if self.is_random else None

        def run(values: dict[str, Any]) -> Any:
            return self._run(values, len(positional), seed)

        if not running:
            return self._capture(run, host, originals, device)
        result = run(host)
        for view in outs:
            self._adopt(originals[id(view)], view)
        return _map(
            lambda t: originals[id(t)] if id(t) in originals else _upload(t, device), result
        )

    def _catch_up(self, arguments: dict[str, Any]) -> tuple[torch.device, bool]:
        """Returns the operator's device, and whether it runs now and is not being captured."""
        tensors = list(_tensors(list(arguments.values())))
        devices = list(dict.fromkeys(t.device for t in tensors if t.is_cuda))
        if not devices:
            devices = [torch.empty(0, device=arguments.get("device") or "cuda").device]
        on_cpu = [t for t in tensors if not t.is_cuda]
        mixed = len(devices) > 1 or (self.is_pointwise and any(t.dim() for t in on_cpu))
        if mixed and self.name != "copy_":
            found = " and ".join(sorted({str(t.device) for t in tensors}))
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {found}")
        running = [standin_control.catch_up(device.index) for device in devices]
        blocking_copy = self.name == "copy_" and on_cpu and not arguments.get("non_blocking")
        if not all(running) and (self.waits or blocking_copy):
            # Fails, and spoils the capture, as it would on a card.
            torch.cuda.current_stream(devices[running.index(False)]).synchronize()
        return devices[0], all(running)

    def _run(self, values: dict[str, Any], count: int, seed: int | None) -> Any:
        if "generator" in self.names:
            values = values | {"generator": torch.Generator().manual_seed(seed)}
        positional = [values[name] for name in self.names[:count]]
        named = {name: values[name] for name in self.names[count:] if name in values}
        if seed is None or "generator" in self.names:
            return self.kernel(*positional, **named)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return self.kernel(*positional, **named)

    @staticmethod
    def _adopt(out: torch.Tensor, view: torch.Tensor) -> torch.Tensor:
        """Follows a kernel that resized its `out`, and returns the view of the new memory."""
        if out.shape == view.shape:
            return view
        values = view.clone()
        out.resize_(values.shape).as_strided_(values.shape, values.stride())
        return standin_control.borrowed_view(out, writes=True).copy_(values)

    def _capture(
        self,
        run: Callable[[dict[str, Any]], Any],
        host: dict[str, Any],
        originals: dict[int, torch.Tensor],
        device: torch.device,
    ) -> Any:
        """Rehearses on copies to learn the results' layouts, and records the real run."""
        rehearsal = dict(host)
        copied: dict[int, torch.Tensor] = {}
        for name in self.written & host.keys():
            rehearsal[name] = _map(torch.clone, host[name])
            for view, copy in zip(_tensors(host[name]), _tensors(rehearsal[name]), strict=True):
                copied[id(copy)] = originals[id(view)]
        rehearsed = run(rehearsal)
        for name in self.outs:
            if isinstance(host[name], torch.Tensor) and host[name].shape != rehearsal[name].shape:
                host[name] = self._adopt(originals[id(host[name])], rehearsal[name])
        result = _map(lambda t: copied[id(t)] if id(t) in copied else _upload(t, device), rehearsed)
        targets = [
            None if id(made) in copied else standin_control.borrowed_view(tensor, writes=True)
            for made, tensor in zip(_tensors(rehearsed), _tensors(result), strict=True)
        ]

        def replay() -> bool:
            try:
                with torch.inference_mode():
                    for target, made in zip(targets, _tensors(run(host)), strict=True):
                        if target is not None:
                            _store(target, made)
            except Exception:
                traceback.print_exc()
                return False
            return True

        standin_control.enqueue(device.index, replay)
        return result


_operator = functools.cache(_Operator)
