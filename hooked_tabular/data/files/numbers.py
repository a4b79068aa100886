"""Numbers as people write them: with either decimal mark, thousands marks, or a unit."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

OTHER_MARK = {".": ",", ",": "."}
SPACES = "'’ \u00a0\u202f"
"""These mark thousands whatever the decimal mark is."""
UNIT = "[%$€£¥]"
DRESSED_NUMBER = (
    rf"['(+\-−$€£¥\s]*[.,]?[0-9][0-9.,{SPACES}]*([eE][+-]?[0-9]+)?([%$€£¥)\-][%$€£¥)\-\s]*)?"
)
"""Whatever a reader would take for a number, whether or not we can read it."""
N_GLANCED = 8
"""Most columns show what they are not in their first few cells, which is cheap to look at."""


def _pattern(decimal: str) -> str:
    point, thousands = re.escape(decimal), f"[{OTHER_MARK[decimal]}{SPACES}]"
    whole = f"([0-9]+|[1-9][0-9]{{0,2}}({thousands}[0-9]{{3}})+)"
    return f"[+-]?(({whole}({point}[0-9]*)?|{point}[0-9]+)(e[+-]?[0-9]+)?|inf(inity)?)"


NUMBER = {mark: re.compile(_pattern(mark), re.IGNORECASE) for mark in OTHER_MARK}


def glance(cells: pa.Array) -> list[str]:
    return [cell for cell in cells.slice(0, N_GLANCED).to_pylist() if cell]


def matches(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"(?i)^(?:{pattern})$")


def plain(cells: pa.Array) -> np.ndarray | None:
    """The numbers, if they need no pattern to be read. Whole ones without a gap stay whole."""
    if not all(map(NUMBER["."].fullmatch, first := glance(cells))):
        return None
    with suppress(pa.ArrowInvalid):
        floats = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        if not cells.null_count and "." not in "".join(first) and (floats == floats.round()).all():
            with suppress(pa.ArrowInvalid):
                return cells.cast(pa.int64()).to_numpy()
        return floats
    return None


def all_fit(cells: pa.Array, decimal: str) -> bool:
    """Whether every cell is a number with this decimal mark."""
    number = NUMBER[decimal]
    return all(map(number.fullmatch, glance(cells))) and _all(matches(cells, number.pattern))


def undressed(cells: pa.Array) -> pa.Array:
    """With plain minus signs, and without a per cent or currency sign that every cell has."""
    cells = pc.replace_substring(cells, "−", "-")
    if unit := re.search(UNIT, "".join(glance(cells.drop_null())[:1])):
        bare = pc.utf8_trim_whitespace(pc.replace_substring(cells, unit[0], "", max_replacements=1))
        if _all(pc.match_substring(cells, unit[0])) and _all(matches(bare, DRESSED_NUMBER)):
            return bare
    return cells


def read(cells: pa.Array, decimal: str) -> np.ndarray | None:
    """For cells that all fit this decimal mark."""
    bare = pc.replace_substring_regex(cells, f"^\\+|[{OTHER_MARK[decimal]}{SPACES}]", "")
    return plain(pc.replace_substring(bare, ",", "."))


def _all(flags: pa.Array) -> bool:
    return bool(pc.all(flags).as_py())
