"""Formats tables, and writes them between their markers in Markdown pages."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.timing import Timing

# The first row is the header.
type Table = Iterable[list[str]]


def format_with_ratio(value: float, reference: float, digits: int = 0) -> str:
    return f"{value:.{digits}f} ({value / reference:.2f}x)"


def format_speedup(peer: Timing, segrun: Timing) -> str:
    """Format the ratio of the total times, and the interquartile range of the batches' ratios."""
    low, high = np.percentile(peer.batch_seconds / segrun.batch_seconds, (25, 75))
    return f"{peer.ms_per_image / segrun.ms_per_image:.2f}x ({low:.1f} to {high:.1f})"


def format_markdown(table: Table) -> str:
    header, *rows = table
    alignments = [
        "---:" if index and any(cell[:1].isdigit() for cell in column) else "---"
        for index, column in enumerate(zip(*rows, strict=True))
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, alignments, *rows))


def write_section(page: Path, name: str, table: Table) -> None:
    """Replace the text between `name`'s markers. Raises ValueError if `page` has none."""
    start_marker = f"<!-- {name} -->"
    end_marker = f"<!-- /{name} -->"
    section = f"{start_marker}\n{format_markdown(table)}\n{end_marker}"
    text, count = re.subn(f"(?s){start_marker}.*{end_marker}", lambda _: section, page.read_text())
    if not count:
        raise ValueError(f"{page} has no section {name}.")
    page.write_text(text)
