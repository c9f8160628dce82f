"""Turns results into Markdown, and writes them into the manual."""

import re

from harness import ROOT

from .method import Table

PAGE = ROOT / "docs/benchmark.md"
CHART = ROOT / "docs/slowdown.svg"


def markdown(table: Table) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*table)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in rows)


def chart(overhead: Table) -> str:
    """Draws the slowdown column of the overhead suite."""
    slowdown = {"plain query": 1.0} | {row[0]: float(row[1]) for row in overhead[1:]}
    names = ["stock", "system", "tsc_ordered", "tsc", "stock, TIMING OFF", "sampled", "plain query"]
    unit = 430 / max(slowdown.values())
    lines = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="230" font-family="sans-serif" font-size="13">',
        '<rect width="640" height="230" fill="white"/>',
        '<text x="10" y="22" font-weight="bold">Runtime under EXPLAIN ANALYZE, as a multiple of the plain query</text>',
    ]
    for index, name in enumerate(names):
        y, width = 38 + 26 * index, unit * slowdown[name]
        colour = "#9aa0a6" if name.startswith(("stock", "plain")) else "#336791"
        lines += [
            f'<text x="142" y="{y + 15}" text-anchor="end">{name}</text>',
            f'<rect x="150" y="{y}" width="{width:.0f}" height="20" fill="{colour}"/>',
            f'<text x="{156 + width:.0f}" y="{y + 15}">{slowdown[name]:.2f}</text>',
        ]
    lines.append(f'<path d="M{150 + unit:.0f} 34V218" stroke="black" stroke-dasharray="3"/>')
    return "\n".join([*lines, "</svg>\n"])


def write(suite: str, table: Table) -> None:
    """Replaces the table that follows the suite's marker in the manual."""
    marker = f"<!-- bench: {suite} -->\n"
    page, found = re.subn(re.escape(marker) + r"(\|.*\n)*", lambda _: marker + markdown(table), PAGE.read_text())
    if not found:
        raise RuntimeError(f"{PAGE} has no line {marker}")
    PAGE.write_text(page)
    if suite == "overhead":
        CHART.write_text(chart(table))
