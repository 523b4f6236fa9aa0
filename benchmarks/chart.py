"""Draws docs/speed.svg from the table of operators in docs/performance.md: chart.py [SWEEP.jsonl]

Given what `sweep.py --json` wrote, it draws docs/sweep.svg too.
"""

import json
import math
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from sweep import speed

DOCS = Path(__file__).parents[1] / "docs"
LEFT, TOP, ROW, UNIT, WIDTH = 170, 44, 20, 220, 720


def ratios():
    section = (DOCS / "performance.md").read_text().split("## Operators")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \|.* ([\d.]+)x \|$", section, re.MULTILINE)
    return sorted(((name, float(ratio)) for name, ratio in rows), key=lambda row: -row[1])


def heading(title, bottom):
    yield f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 28}" font-family="sans-serif">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="12" y="24" font-size="15">{title}</text>'


def colour_of(ratio):
    return "#2a6f97" if ratio >= 1 else "#c8553d"


def draws(path):
    """A dot for each draw, on a logarithmic scale, and a bar for each family's geometric mean."""
    families = defaultdict(list)
    for row in map(json.loads, path.open()):
        families[row["family"]].append(speed(row["results"]))
    bottom = TOP + 32 * len(families)

    def place(ratio):
        return round(LEFT + 130 + 120 * math.log2(min(max(ratio, 0.5), 8)), 1)

    yield from heading("Speed of random operators over the faster of PyTorch and Inductor, on an H200", bottom)
    for ratio in (0.5, 1, 2, 4, 8):
        yield f'<path d="M{place(ratio)} {TOP - 4}V{bottom}" stroke="{"#555" if ratio == 1 else "#ddd"}"/>'
        yield f'<text x="{place(ratio)}" y="{bottom + 18}" font-size="12" text-anchor="middle">{ratio}x</text>'
    means = {name: statistics.geometric_mean(filter(None, each)) for name, each in families.items()}
    for number, name in enumerate(sorted(means, key=means.get, reverse=True)):
        y = TOP + 32 * number + 14
        yield f'<text x="{LEFT - 8}" y="{y + 4}" font-size="12" text-anchor="end">{name}, {means[name]:.2f}x</text>'
        for k, ratio in enumerate(families[name]):
            yield f'<circle cx="{place(ratio)}" cy="{y + k % 5 * 4 - 8}" r="3" fill="{colour_of(ratio)}" opacity=".6"/>'
        yield f'<path d="M{place(means[name])} {y - 13}v26" stroke="black" stroke-width="2"/>'
    yield "</svg>\n"


def shapes(rows):
    bottom = TOP + ROW * len(rows)
    yield from heading("Speed of compiled operators over the fastest peer, on an H100", bottom)
    yield f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom + 2}" stroke="#555" stroke-dasharray="3"/>'
    yield f'<text x="{LEFT + UNIT}" y="{bottom + 18}" font-size="12" text-anchor="middle">equal</text>'
    for number, (name, ratio) in enumerate(rows):
        y, length, colour = TOP + ROW * number, round(UNIT * ratio), colour_of(ratio)
        yield f'<text x="{LEFT - 8}" y="{y + 12}" font-size="12" text-anchor="end">{name}</text>'
        yield f'<rect x="{LEFT}" y="{y}" width="{length}" height="{ROW - 5}" fill="{colour}"/>'
        yield f'<text x="{LEFT + max(length, UNIT) + 6}" y="{y + 12}" font-size="12">{ratio:.2f}x</text>'
    yield "</svg>\n"


if __name__ == "__main__":
    (DOCS / "speed.svg").write_text("\n".join(shapes(ratios())))
    for name in sys.argv[1:]:
        (DOCS / "sweep.svg").write_text("\n".join(draws(Path(name))))
