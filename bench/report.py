"""Turns results into Markdown, and writes them into the manual."""

import os
import platform
import re
import subprocess
from html import escape
from pathlib import Path
from typing import Sequence

from harness import ROOT

from .method import Table

PAGE = ROOT / "docs/benchmark.md"
CHART = ROOT / "docs/slowdown.svg"

# A hypervisor often hides a CPU's name, but not its family and model.
GENERATIONS = {
    ("23", "49"): "Zen 2",
    ("25", "1"): "Zen 3",
    ("25", "17"): "Zen 4",
    ("26", "2"): "Zen 5",
    ("6", "106"): "Ice Lake",
    ("6", "143"): "Sapphire Rapids",
    ("6", "207"): "Emerald Rapids",
}


def describe_machine() -> str:
    """The CPU and the server's version."""
    cpu = dict(re.findall(r"^(.+?)\t*: (.*)$", Path("/proc/cpuinfo").read_text(), re.M))
    name = cpu.get("model name", platform.machine())
    if "cpu family" in cpu:
        model = (cpu["cpu family"], cpu["model"])
        name += f" ({GENERATIONS.get(model, 'family {}, model {}'.format(*model))})"
    cores = f"{os.cpu_count()} {'virtual ' if 'hypervisor' in cpu.get('flags', '') else ''}CPUs"
    configs = [os.environ[variable] for variable in ("OLDER_PG_CONFIG", "PG_CONFIG") if variable in os.environ]
    versions = (subprocess.check_output([config, "--version"], text=True).split()[1] for config in configs)
    return f"{name}, {cores}, PostgreSQL {' and '.join(versions)}"


def caption(rounds: Sequence[int]) -> str:
    if not rounds:
        return f"{describe_machine()}."
    counts = " to ".join(str(count) for count in sorted({min(rounds), max(rounds)}))
    return f"{describe_machine()}; {counts} round{'' if counts == '1' else 's'}."


def markdown(table: Table) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*table)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)


def chart(overhead: Table) -> str:
    """Draws the slowdown column of the overhead suite."""
    slowdown = {row[0]: [float(cell.split()[0]) for cell in row[1::2]] for row in overhead[1:]}
    versions = [title.split()[1] for title in overhead[0][1::2]]
    bars = {f"stock {version}": value for version, value in zip(versions, slowdown["stock"])} | {
        "tsc (exact)": slowdown["tsc"][0],
        "auto (the default)": slowdown["auto"][0],
        "plain query": 1.0,
    }
    unit, bottom = 430 / max(bars.values()), 36 + 26 * len(bars)
    size = f'width="640" height="{bottom + 28}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">',
        f'<rect {size} fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Runtime under EXPLAIN ANALYZE, as a multiple of the plain query</text>',
    ]
    for index, (name, value) in enumerate(bars.items()):
        y, width = 38 + 26 * index, unit * value
        colour = "#9aa0a6" if name.startswith(("stock", "plain")) else "#336791"
        lines += [
            f'<text x="142" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="150" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{156 + width:.0f}" y="{y + 15}">{value:.2f}</text>',
        ]
    lines += [
        f'<path d="M{150 + unit:.0f} 34V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="150" y="{bottom + 18}" font-size="11" fill="#5f6368">{escape(describe_machine())}</text>',
    ]
    return "\n".join([*lines, "</svg>\n"])


def section(table: Table, rounds: Sequence[int]) -> str:
    return f"{markdown(table)}\n*{caption(rounds)}*\n"


def write(suite: str, table: Table, rounds: Sequence[int]) -> None:
    """Replaces the table and the caption that follow the suite's marker in the manual."""
    marker = f"<!-- bench: {suite} -->\n"
    old = re.escape(marker) + r"(\|.*\n)*(\n\*.*\*\n)?"
    page, found = re.subn(old, lambda _: marker + section(table, rounds), PAGE.read_text())
    if not found:
        raise RuntimeError(f"{PAGE} has no line {marker}")
    PAGE.write_text(page)
    if suite == "overhead":
        CHART.write_text(chart(table))
