"""Numbers and lists as they stand in a report's sentences."""

from collections.abc import Iterable

import pandas as pd


def number(value: float, spec: str = ".2f") -> str:
    """With a true minus sign, and a dash for what is undefined.

    A value that rounds to zero keeps its sign only where `spec` asks for signs.
    """
    spec = spec if spec.startswith("+") else f"z{spec}"
    return "–" if pd.isna(value) else format(value, spec).replace("-", "−")


def counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}" if n == 1 else f"{n:,} {noun}s"


def listed(names: Iterable[object], last: str = "and") -> str:
    """As in "a, b and c"."""
    *first, final = map(str, names)
    return f"{', '.join(first)} {last} {final}" if first else final
