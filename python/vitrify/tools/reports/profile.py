"""Times an object, in eager and compiled, and shares the time out."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from vitrify import _core, records
from vitrify.errors import OptionError
from vitrify.execution import comparison
from vitrify.frontend.dynamo import watching
from vitrify.tools.reports import roofline, timeline
from vitrify.tools.reports.display import percent
from vitrify.tools.reports.names import Names, ancestry
from vitrify.tools.reports.roofline import Roofline
from vitrify.tools.reports.runs import Catalogue, Kernel, Recorder, Visit
from vitrify.tools.reports.sampler import Sampler
from vitrify.tools.reports.study import Study, now, setting, study
from vitrify.tools.reports.timings import Activity, KernelTiming, ModuleTiming, PartTiming, Profile

_T = TypeVar("_T")

_TIMED_SECONDS = 1.0
_MOST_CALLS = 200
"""Unless told how often, calls are repeated for that long, or that many times."""

_PROBED_SECONDS = 0.25
"""For the calls that hooks or the sampler disturb: some hundreds of samples."""

_LAUNCHING = "starting kernels (allocating outputs, checking weights)"


@dataclass(frozen=True)
class _Call:
    start: float
    seconds: float
    visits: Sequence[Visit]

    @property
    def segment_seconds(self) -> float:
        return sum(visit.seconds for visit in self.visits)

    @property
    def kernel_seconds(self) -> float:
        return sum(visit.kernel_seconds for visit in self.visits)


@dataclass
class _Work:
    """Sums over launches."""

    launches: int = 0
    seconds: float = 0
    flops: int = 0
    bytes: int = 0
    least_seconds: float = 0
    compute_bound_seconds: float = 0

    def add(self, other: "_Work") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)

    def slowed(self, factor: float) -> "_Work":
        bound = self.compute_bound_seconds * factor
        return replace(self, seconds=self.seconds * factor, compute_bound_seconds=bound)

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
        # Half of eager's calls come after the compiled ones, so that a change of load shows.
        before, after = (None, None) if calls is None else (calls - calls // 2, calls // 2)
        eager = _time_eager(subject, before)
        hooked = _repeat(lambda: _time_modules(subject, names), _PROBED_SECONDS)

        with setting(watching.watcher, recorder := Recorder(names)):
            subject.compile()
            actual = list(comparison.leaves(subject.call_compiled().result))
        devices = {visit.site.record.device for visit in recorder.visits}
        compiled = _repeat(lambda: _record(subject, names), _TIMED_SECONDS, calls)
        shares = _sample(subject)
        subject.restore()
        eager += [] if after == 0 else _time_eager(subject, after)
    # The first is the one that the report shows: a GPU's, if any took part.
    machines = {device: _roofline(device) for device in sorted(devices or {"cpu"}, key=_is_host)}
    catalogue = Catalogue(names)

    typical = _median(compiled, lambda call: call.seconds)
    work = _work_of_kernels(compiled, catalogue, machines)
    in_python = median_low(call.seconds - call.segment_seconds for call in compiled)
    launching = median_low(call.segment_seconds - call.kernel_seconds for call in compiled)
    # Medians do not add up, least of all on a busy machine. So they only share the call out.
    factor = typical.seconds / (sum(w.seconds for w in work.values()) + in_python + launching)
    work = {kernel: done.slowed(factor) for kernel, done in work.items()}
    outside = [Activity(*what, factor * in_python * share) for what, share in shares.items()]
    outside += [Activity(_LAUNCHING, "", factor * launching)] if launching else []

    kernels = [KernelTiming(**w.timing(), kernel=k, launches=w.launches) for k, w in work.items()]
    in_eager = {path: median_low(each.get(path, 0) for each in hooked) for path in hooked[0]}
    modules, parts = list(_modules(work, names, in_eager)), _parts(work)
    for table in (parts, kernels, modules, outside):
        table.sort(key=lambda row: -row.seconds)
    return Profile(
        name=subject.name,
        seconds=typical.seconds,
        spread=_spread([call.seconds for call in compiled]),
        eager_seconds=median_low(eager),
        eager_spread=_spread(eager),
        error=comparison.worst_error(actual, expected),
        kernel_seconds=sum(kernel.seconds for kernel in kernels),
        outside_seconds=sum(activity.seconds for activity in outside),
        bottleneck=_bottleneck(typical.seconds, parts, outside),
        parts=parts,
        kernels=kernels,
        modules=modules,
        outside=outside,
        roofline=next(iter(machines.values())),
        _timeline=list(timeline.spans(typical.visits, catalogue, typical.start, typical.seconds)),
    )


def _is_host(device: str) -> bool:
    return device == "cpu"


def _roofline(device: str) -> Roofline:
    if _is_host(device):
        return roofline.measure(_core.threads_beside_pytorch(torch.get_num_threads()))
    return roofline.of_card(torch.device(device).index)


def _repeat(call: Callable[[], _T], seconds: float, count: int | None = None) -> list[_T]:
    """`count` times, or else as often as fits in `seconds`, and at least once."""
    start, made = time.monotonic(), [call()]
    while len(made) < (count or _MOST_CALLS):
        if count is None and (time.monotonic() - start) * (1 + 1 / len(made)) > seconds:
            break
        made.append(call())
    return made


def _time_eager(subject: Study, count: int | None) -> list[float]:
    return _repeat(lambda: subject.call_eagerly().seconds, _TIMED_SECONDS / 2, count)


def _median(items: Sequence[_T], seconds: Callable[[_T], float]) -> _T:
    return sorted(items, key=seconds)[(len(items) - 1) // 2]


def _spread(times: Sequence[float]) -> tuple[float, float] | None:
    """The ends of the middle half."""
    ordered, outer = sorted(times), len(times) // 4
    return (ordered[outer], ordered[-1 - outer]) if len(times) > 1 else None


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
    sampler, deadline = Sampler(), time.monotonic() + _PROBED_SECONDS
    with setting(watching.watcher, sampler), sampler.sampling():
        subject.call_compiled()
        while time.monotonic() < deadline:
            subject.call_compiled()
    return sampler.shares() or {("Python", ""): 1.0}


def _time_modules(subject: Study, names: Names) -> dict[str, float]:
    """Eager's time in each module. One that is not called itself has that of its children."""
    events: list[tuple[nn.Module, bool, float]] = []
    with (
        register_module_forward_pre_hook(lambda m, _: events.append((m, True, now()))),
        register_module_forward_hook(
            lambda m, *_: events.append((m, False, now())), always_call=True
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
    calls: Sequence[_Call], catalogue: Catalogue, machines: Mapping[str, Roofline]
) -> dict[Kernel, _Work]:
    """Each kernel's median over the calls, so that one interruption does not make it the worst."""
    weights: dict[str, int] = defaultdict(int)
    for visit in {(v.site, v.part, v.module): v for call in calls for v in call.visits}.values():
        weights[visit.part] += sum(step.weight_bytes for step in catalogue.steps(visit))
    by_call: dict[Kernel, list[_Work]] = defaultdict(lambda: [_Work() for _ in calls])
    for position, call in enumerate(calls):
        for visit in call.visits:
            kernels, steps = catalogue.kernels(visit), catalogue.steps(visit)
            machine = machines[visit.site.record.device]
            for number, _, seconds in visit.launches:
                launch = _launch(steps[number], seconds, weights[visit.part], machine)
                by_call[kernels[number]][position].add(launch)
    work = {kernel: _median(each, lambda done: done.seconds) for kernel, each in by_call.items()}
    return {kernel: done for kernel, done in work.items() if done.launches}


def _launch(step: _core.StepDescription, seconds: float, weights: int, machine: Roofline) -> _Work:
    compute = machine.compute_seconds(step)
    memory = machine.memory_seconds(step.bytes, step.weight_bytes, weights)
    bound = seconds if compute > memory else 0
    return _Work(1, seconds, step.flops, step.bytes, max(compute, memory), bound)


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


def _parts(work: Mapping[Kernel, _Work]) -> list[PartTiming]:
    totals: dict[str, _Work] = defaultdict(_Work)
    for kernel, done in work.items():
        totals[kernel.part].add(done)
    return [PartTiming(**total.timing(), name=name) for name, total in totals.items()]


def _bottleneck(seconds: float, parts: Sequence[PartTiming], outside: Sequence[Activity]) -> str:
    """The greatest activity outside, if most time is spent there, and else the greatest part."""
    if 2 * sum(part.seconds for part in parts) < seconds:
        worst = outside[0]
        place = f" at {worst.location}" if worst.location else ""
        share = percent(sum(activity.seconds for activity in outside) / seconds)
        return (
            f"time outside the kernels ({share} of the call), above all in {worst.name}{place} "
            f"({percent(worst.seconds / seconds)})"
        )
    part = parts[0]
    return (
        f"the kernels of {part.name} ({percent(part.seconds / seconds)} of the call), mostly bound "
        f"by {part.bound}, at {percent(part.roofline_share)} of the roofline"
    )
