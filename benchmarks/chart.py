"""Draws Vitrify's speed-up over the fastest correct peer on each workload, as SVG."""

import argparse
import json
from collections.abc import Mapping, Sequence
from html import escape
from pathlib import Path
from typing import Any

PEERS = {"inductor": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}

# In pixels.
WIDTH, TOP, ROW, BAR = 640, 56, 22, 14
LEFT, LONGEST_BAR = 110, 370

AHEAD, BEHIND, INK, FAINT_INK = "#2a6fb0", "#c8702a", "#1f2328", "#59636e"


def _text(x: float, y: float, words: str, style: str = "", colour: str = INK) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{colour}" {style}>{escape(words)}</text>'


def draw(report: Mapping[str, Any]) -> str:
    """`report` is the contents of a `results.json`."""
    rows = report["workloads"]
    scale = LONGEST_BAR / max([1.0, *(row["speedup"] or 0 for row in rows.values())])
    bottom, even = TOP + ROW * len(rows), LEFT + scale
    title = "Speed-up over the fastest correct peer"
    machine = f"float32, {report['threads']} threads, {report['processor']}"
    parts = [
        f'<rect width="{WIDTH}" height="{bottom + ROW}" rx="6" fill="white"/>',
        _text(LEFT, 24, title, 'font-size="14" font-weight="bold"'),
        _text(LEFT, 42, machine, colour=FAINT_INK),
    ]
    for position, (name, row) in enumerate(rows.items()):
        top, speedup, peer = TOP + ROW * position, row["speedup"], row["fastest_correct_peer"]
        line, length = top + BAR - 3, scale * (speedup or 0)
        parts.append(_text(LEFT - 8, line, name, 'text-anchor="end"'))
        if speedup:
            colour = AHEAD if speedup >= 1 else BEHIND
            parts.append(
                f'<rect x="{LEFT}" y="{top}" width="{length:.1f}" height="{BAR}" fill="{colour}"/>'
            )
        label = f"{speedup:.2f}x {PEERS.get(peer, peer)}" if speedup else "no result"
        parts.append(_text(max(LEFT + length, even) + 6, line, label))
    parts += [
        f'<path d="M{even:.1f} {TOP - 4}V{bottom - 2}" stroke="{INK}" stroke-dasharray="3 2"/>',
        _text(even, bottom + 11, "as fast as the peer", 'text-anchor="middle"', FAINT_INK),
    ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + ROW}" '
        f'font-family="sans-serif" font-size="12" role="img" aria-label="{title}">'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="a later file's workloads prevail")
    parser.add_argument("--output", type=Path, default="docs/speed.svg", help="%(default)s")
    options = parser.parse_args(arguments)
    try:
        reports = [json.loads(path.read_text()) for path in options.results]
    except (OSError, ValueError) as error:
        parser.error(f"cannot read the results: {error}")
    rows = {name: row for report in reports for name, row in report["workloads"].items()}
    options.output.write_text(draw(reports[-1] | {"workloads": rows}))


if __name__ == "__main__":
    main()
