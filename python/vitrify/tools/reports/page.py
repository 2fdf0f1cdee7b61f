"""A profile as one HTML page. It holds no script, and may load nothing."""

import math
from collections.abc import Iterator, Sequence

from vitrify.tools.reports.display import STYLE, duration, escape, figure, percent, to_html
from vitrify.tools.reports.timeline import Span
from vitrify.tools.reports.timings import KernelTiming, Profile

_WIDTH = 1100
_LEFT, _RIGHT = 70, _WIDTH - 30
_PLOT_TOP, _PLOT_BOTTOM = 15, 385
_LANE = 22
_MODULE_LANES = 4
_LETTER = 6.8
"""A generous width for a letter of a label."""

_THINNEST = 0.5
"""Neighbours thinner than this many pixels are drawn as one."""

_PAGE_STYLE = """
:root { color-scheme: light dark }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h1, p { overflow-wrap: anywhere } p { margin: .3em 0 } h3 { margin: 1.4em 0 .4em }
svg { width: 100%; font-size: 11px } text { fill: currentColor; pointer-events: none }
.grid { stroke: #8884 } .roof { stroke: currentColor; stroke-width: 2; fill: none }
.cache { stroke-width: 1; stroke-dasharray: 4 4 } .note { opacity: .7; font-size: 13px }
circle { fill-opacity: .55; stroke: Canvas } circle:hover, rect:hover { stroke: currentColor }
.compute { fill: #3b82d6; color: #3b82d6 } .memory { fill: #e8872b; color: #e8872b }
.segment { fill: #4fae7c99 } .module { fill: #9a86d477 } .outside { fill: #8884 }
rect.module, rect.compute, rect.memory { stroke: Canvas; stroke-width: .3 }
rect.compute, rect.memory { fill-opacity: .7 }
"""

_KEY = '<span class="compute">■</span> bound by compute <span class="memory">■</span> by memory.'


def render(profile: Profile) -> str:
    title = escape(profile.name)
    return f"""<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: Vitrify profile</title><style>{_PAGE_STYLE}{STYLE}</style></head>
<body class="vitrify"><h1>{title}</h1>
{to_html(profile.summary())}
<h3>Roofline</h3>
<p class="note">{_KEY} A circle is a kernel that does arithmetic, and its area is its time.
Data that stays in a cache can pass the solid slope.</p>
{_svg("roofline", _PLOT_BOTTOM + 40, _roofline(profile))}
<h3>Timeline</h3>
<p class="note">One typical call. Grey is time outside compiled code.
Point at a span for its name.</p>
{_timeline(profile)}
{to_html(profile.tables())}
</body></html>
"""


def _svg(name: str, height: float, shapes: Iterator[str]) -> str:
    attributes = f'id="{name}" role="img" aria-label="{name}" viewBox="0 0 {_WIDTH} {height}"'
    return "\n".join([f"<svg {attributes}>", *shapes, "</svg>"])


def _text(x: float, y: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _line(kind: str, *points: tuple[float, float]) -> str:
    return f'<polyline class="{kind}" points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}"/>'


class _Axis:
    """Logarithmic, from `start` to `end` pixels, with a little room around the values."""

    def __init__(self, values: Sequence[float], start: float, end: float) -> None:
        self.low, self.high = min(values) / 1.6, max(values) * 1.6
        self._start, self._length = start, end - start

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return self._start + share * self._length

    def ticks(self) -> list[float]:
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        every = (digit * 10.0**power for power in powers for digit in (1, 2, 5))
        return [tick for tick in every if self.low <= tick <= self.high]


def _roofline(profile: Profile) -> Iterator[str]:
    machine = profile.roofline
    points = [kernel for kernel in profile.kernels if kernel.flops and kernel.bytes]
    ridge = machine.peak_gflops / machine.gb_per_second
    x = _Axis([*(k.flops / k.bytes for k in points), ridge / 10, ridge * 4], _LEFT, _RIGHT)
    heights = [*(kernel.gflops for kernel in points), machine.peak_gflops, machine.peak_gflops / 10]
    y = _Axis(heights, _PLOT_BOTTOM, _PLOT_TOP)
    for tick in x.ticks():
        yield _line("grid", (x(tick), _PLOT_TOP), (x(tick), _PLOT_BOTTOM))
        yield _text(x(tick), _PLOT_BOTTOM + 15, f"{tick:g}")
    for tick in y.ticks():
        yield _line("grid", (_LEFT, y(tick)), (_RIGHT, y(tick)))
        yield _text(_LEFT - 6, y(tick) + 4, f"{tick:g}", "end")
    yield _text((_LEFT + _RIGHT) / 2, _PLOT_BOTTOM + 34, "operations for each byte")
    yield f'<g transform="rotate(-90)">{_text(-(_PLOT_TOP + _PLOT_BOTTOM) / 2, 18, "GFLOPS")}</g>'

    top = y(machine.peak_gflops)
    roofs = ("cache", machine.bandwidth(0)), ("main", machine.gb_per_second)
    for kind, rate in roofs[-len(machine.bandwidths) :]:
        corner = max(machine.peak_gflops / rate, x.low)
        foot = min(max(x.low, y.low / rate), corner)
        slope = (x(foot), max(y(foot * rate), top)), (x(corner), top)
        yield _line(f"roof {kind}", *slope, (_RIGHT, top))
        source = "memory" if kind == "main" else "the nearest cache"
        yield _text(x(corner), top - 7, f"{figure(rate)} GB/s from {source}", "start")
    yield _text(_RIGHT - 4, top - 7, f"{figure(machine.peak_gflops)} GFLOPS", "end")
    for kernel in points:
        radius = max(2.5, 13 * math.sqrt(kernel.seconds / points[0].seconds))
        place = f'cx="{x(kernel.flops / kernel.bytes):.1f}" cy="{y(kernel.gflops):.1f}"'
        title = f"<title>{escape(_caption(kernel))}</title>"
        yield f'<circle class="{kernel.bound}" {place} r="{radius:.1f}">{title}</circle>'


def _caption(timing: KernelTiming) -> str:
    kernel = timing.kernel
    return (
        f"{kernel.module or kernel.part}: {kernel.summary} ({kernel.algorithm}, {kernel.shape}); "
        f"{duration(timing.seconds)}, {percent(timing.roofline_share)} of the roofline"
    )


def _timeline(profile: Profile) -> str:
    spans = profile.timeline
    total = spans[-1].end
    modules = [span for span in spans if span.kind == "module"]
    depths = sorted({span.depth for span in modules})[:_MODULE_LANES]
    lanes = [
        ("parts", [span for span in spans if span.kind in ("segment", "outside")]),
        *(("" if d else "modules", [span for span in modules if span.depth == d]) for d in depths),
        ("kernels", [span for span in spans if span.kind == "kernel"]),
    ]
    bounds = {timing.kernel: timing.bound for timing in profile.kernels}
    bottom = len(lanes) * _LANE

    def x(seconds: float) -> float:
        return _LEFT + seconds / total * (_RIGHT - _LEFT)

    def shapes() -> Iterator[str]:
        for fifth in range(6):
            moment = total * fifth / 5
            yield _line("grid", (x(moment), 0), (x(moment), bottom + 4))
            yield _text(x(moment), bottom + 16, duration(moment) if fifth else "0")
        for row, (label, lane) in enumerate(lanes):
            yield _text(_LEFT - 6, row * _LANE + 14, label, "end")
            for span, end, count in _merged(lane, _THINNEST * total / (_RIGHT - _LEFT)):
                left, width = x(span.start), x(end) - x(span.start)
                owner = f"{span.kernel.module or span.kernel.part}: " if span.kernel else ""
                others = f" and {count - 1} more" if count > 1 else ""
                title = escape(f"{owner}{span.name}{others}, {duration(end - span.start)}")
                box = f'x="{left:.2f}" y="{row * _LANE}" width="{width:.2f}" height="{_LANE - 2}"'
                kind = bounds[span.kernel] if span.kernel else span.kind
                yield f'<rect class="{kind}" {box}><title>{title}</title></rect>'
                if name := _ending_that_fits(span.name, width):
                    yield _text(left + width / 2, row * _LANE + 14, name)

    return _svg("timeline", bottom + 24, shapes())


def _ending_that_fits(path: str, width: float) -> str:
    """The most of a dotted path. A bare index would say nothing."""
    endings = (path.split(".", count)[-1] for count in range(path.count(".") + 1))
    return next((x for x in endings if len(x) * _LETTER + 4 < width and not x.isdecimal()), "")


def _merged(lane: Sequence[Span], shortest: float) -> Iterator[tuple[Span, float, int]]:
    """The first span of each group, the group's end, and how many it holds."""
    first = 0
    for last, span in enumerate(lane):
        if last + 1 == len(lane) or lane[last + 1].end - lane[first].start > shortest:
            yield lane[first], span.end, last + 1 - first
            first = last + 1
