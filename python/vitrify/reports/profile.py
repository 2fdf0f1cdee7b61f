"""Times an object, in eager and compiled, and shares the time out."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vitrify import records, watching
from vitrify.errors import OptionError
from vitrify.reports import comparison, roofline, timeline
from vitrify.reports.display import percent
from vitrify.reports.names import Names, ancestry
from vitrify.reports.roofline import Roofline
from vitrify.reports.runs import Catalogue, Kernel, Recorder, Visit
from vitrify.reports.sampler import Sampler
from vitrify.reports.study import Study, setting, study
from vitrify.reports.timings import Activity, KernelTiming, ModuleTiming, Profile

_TIMED_SECONDS = 1.0
_MOST_CALLS = 200
"""Unless told how often, calls are repeated for that long, or that many times."""

_SAMPLED_SECONDS = 0.25
"""Some hundreds of samples, which find whatever takes a few percent of a call."""

_LAUNCHING = "starting kernels (allocating outputs, checking weights)"


@dataclass(frozen=True)
class _Call:
    start: float
    seconds: float
    visits: Sequence[Visit] = ()


@dataclass
class _Work:
    """Sums over launches."""

    launches: float = 0
    seconds: float = 0
    flops: float = 0
    bytes: float = 0
    least_seconds: float = 0
    compute_bound_seconds: float = 0

    def add(self, other: "_Work", weight: float = 1) -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + weight * value)

    def timing(self) -> dict[str, Any]:
        seconds = max(self.seconds, 1e-9)
        return {
            "seconds": self.seconds,
            "flops": self.flops,
            "bytes": self.bytes,
            "gflops": self.flops / seconds / 1e9,
            "gb_per_second": self.bytes / seconds / 1e9,
            "roofline_share": self.least_seconds / seconds,
            "bound": "compute" if 2 * self.compute_bound_seconds > self.seconds else "memory",
        }


def profile(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    calls: int | None,
    options: Mapping[str, Any],
) -> Profile:
    if calls is not None and (type(calls) is not int or calls < 1):
        raise OptionError(f"calls must be an integer of at least 1, or None, not {calls!r}")
    with study(model, args, kwargs, options) as subject:
        names = Names(subject.name, subject.modules)
        expected = list(comparison.leaves(subject.call_eagerly().result))
        eager_modules = _time_modules(subject, names)
        eager = _repeat(lambda: _Call(0, subject.call_eagerly().seconds), calls)

        with setting(watching.watcher, Recorder(names)):
            subject.compile()
            actual = list(comparison.leaves(subject.call_compiled().result))
        compiled = _repeat(lambda: _record(subject, names), calls)
        shares = _sample(subject)
    machine, catalogue = roofline.measure(torch.get_num_threads()), Catalogue(names)

    work = _work_of_kernels(compiled, catalogue, machine)
    kernels = [KernelTiming(**w.timing(), kernel=k, launches=w.launches) for k, w in work.items()]
    modules = list(_modules(work, names, eager_modules))
    seconds = fmean(call.seconds for call in compiled)
    in_kernels = sum(kernel.seconds for kernel in kernels)
    in_segments = fmean(sum(visit.seconds for visit in call.visits) for call in compiled)
    outside = [Activity(*what, (seconds - in_segments) * share) for what, share in shares.items()]
    if kernels:
        outside.append(Activity(_LAUNCHING, "", in_segments - in_kernels))
    for table in (kernels, modules, outside):
        table.sort(key=lambda row: -row.seconds)
    typical = compiled[-1]
    return Profile(
        name=subject.name,
        seconds=seconds,
        eager_seconds=fmean(call.seconds for call in eager),
        error=comparison.worst_error(actual, expected),
        kernel_seconds=in_kernels,
        outside_seconds=seconds - in_kernels,
        bottleneck=_bottleneck(seconds, work, outside),
        kernels=kernels,
        modules=modules,
        outside=outside,
        roofline=machine,
        _timeline=list(timeline.spans(typical.visits, catalogue, typical.start, typical.seconds)),
    )


def _repeat(call: Callable[[], _Call], count: int | None) -> list[_Call]:
    """The faster half of the calls, ending with the median: other work only ever adds time."""
    made, deadline = [call()], time.monotonic() + _TIMED_SECONDS
    while len(made) < (count or _MOST_CALLS):
        if count is None and time.monotonic() + made[-1].seconds > deadline:
            break
        made.append(call())
    return sorted(made, key=lambda each: each.seconds)[: (len(made) + 1) // 2]


def _record(subject: Study, names: Names) -> _Call:
    """A call that still had to compile gets one more chance."""
    for _ in range(2):
        recorder, graphs = Recorder(names), records.statistics().graphs
        with setting(watching.watcher, recorder):
            outcome = subject.call_compiled()
        if records.statistics().graphs == graphs:
            break
    return _Call(outcome.start, outcome.seconds - recorder.own_seconds, recorder.visits)


def _sample(subject: Study) -> dict[tuple[str, str], float]:
    """In calls of its own, since the sampler would disturb the kernels."""
    sampler, deadline = Sampler(), time.monotonic() + _SAMPLED_SECONDS
    with setting(watching.watcher, sampler), sampler.sampling():
        subject.call_compiled()
        while time.monotonic() < deadline:
            subject.call_compiled()
    return sampler.shares() or {("Python", ""): 1.0}


def _time_modules(subject: Study, names: Names) -> dict[str, float]:
    """Eager's time in each module. One that is not called itself has that of its children."""
    events: list[tuple[nn.Module, bool, float]] = []
    with (
        register_module_forward_pre_hook(lambda m, _: events.append((m, True, time.monotonic()))),
        register_module_forward_hook(
            lambda m, *_: events.append((m, False, time.monotonic())), always_call=True
        ),
    ):
        subject.call_eagerly()
    seconds: dict[str, float] = defaultdict(float)
    running: dict[str, int] = defaultdict(int)
    for module, is_start, moment in events:
        path = names.path_of(module)
        for outer in () if path is None else ancestry(path):
            running[outer] += 1 if is_start else -1
            if running[outer] == int(is_start):
                seconds[outer] += -moment if is_start else moment
    return dict(seconds)


def _work_of_kernels(
    calls: Sequence[_Call], catalogue: Catalogue, machine: Roofline
) -> dict[Kernel, _Work]:
    """For one call, on average."""
    visits = [visit for call in calls for visit in call.visits]
    weights: dict[str, int] = defaultdict(int)
    for visit in {(v.site, v.part, v.module): v for v in visits}.values():
        weights[visit.part] += sum(step.weight_bytes for step in catalogue.steps(visit))
    work: dict[Kernel, _Work] = defaultdict(_Work)
    for visit in visits:
        kernels, steps = catalogue.kernels(visit), catalogue.steps(visit)
        for number, _, seconds in visit.launches:
            step = steps[number]
            compute = machine.compute_seconds(step.flops)
            memory = machine.memory_seconds(step.bytes, step.weight_bytes, weights[visit.part])
            bound = seconds if compute > memory else 0
            launch = _Work(1, seconds, step.flops, step.bytes, max(compute, memory), bound)
            work[kernels[number]].add(launch, 1 / len(calls))
    return work


def _modules(
    work: Mapping[Kernel, _Work], names: Names, eager: Mapping[str, float]
) -> Iterator[ModuleTiming]:
    totals: dict[str, _Work] = defaultdict(_Work)
    for kernel, done in work.items():
        for path in ancestry(kernel.module):
            totals[path].add(done)
    for path, total in totals.items():
        if (module := names.modules.get(path)) is not None:
            kind = type(module).__name__
            yield ModuleTiming(
                **total.timing(), name=path, type=kind, eager_seconds=eager.get(path)
            )


def _bottleneck(seconds: float, work: Mapping[Kernel, _Work], outside: Sequence[Activity]) -> str:
    """The greatest activity outside, if most time is spent there, and else the greatest part."""
    parts: dict[str, _Work] = defaultdict(_Work)
    for kernel, done in work.items():
        parts[kernel.part].add(done)
    if 2 * sum(part.seconds for part in parts.values()) < seconds:
        worst = outside[0]
        place = f" at {worst.location}" if worst.location else ""
        share = percent(worst.seconds / seconds)
        return f"{worst.name}{place}, outside compiled code ({share} of the call)"
    name, part = max(parts.items(), key=lambda item: item[1].seconds)
    timing = part.timing()
    return (
        f"the kernels of {name} ({percent(part.seconds / seconds)} of the call), mostly bound by "
        f"{timing['bound']}, at {percent(timing['roofline_share'])} of the roofline"
    )
