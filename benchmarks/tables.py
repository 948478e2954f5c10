"""Markdown tables, a line at a time, so that a benchmark can print each row as soon as it has it."""

from statistics import median


def row(entries: list[str]) -> str:
    return f"| {' | '.join(entries)} |"


def header(columns: list[str]) -> str:
    return f"{row(columns)}\n{'|---' * len(columns)}|"


def summary(runs: list[float]) -> str:
    """The median and the range, or nothing if there are no runs."""
    if not runs:
        return ""
    digits = 1 if max(runs) < 100 else 0
    return f"{median(runs):.{digits}f} ({min(runs):.{digits}f}–{max(runs):.{digits}f})"
