"""Columns that may give the target away. Only the user knows, so they get a warning."""

import re
from collections.abc import Hashable, Sequence
from itertools import compress

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from hooked_tabular.errors import some

Matrix = Float[np.ndarray, "row column"]

FEWEST_ROWS = 20
"""With fewer, chance alone would raise these suspicions."""
ADVICE = "Leave them out with drop= (--drop)."
ID_NAME = r"(?i:(^|[^a-z])(id|index|key|no|nr|number|row|unnamed)($|[^a-z]))|[a-z]I[Dd]$"


def suspicions(
    names: Sequence[Hashable], x: Matrix, numeric: Sequence[bool], y: pd.Series
) -> list[str]:
    """Messages about the context's coded columns, of which those that are `numeric` may be ids."""
    if len(x) < FEWEST_ROWS:
        return []
    copies = _copy_the_target(x, y)
    ids = _look_like_ids(names, x, y.index) & np.array(numeric) & ~copies
    found = {
        "Kept, but they look like row ids, which give the target away if the rows were sorted": ids,
        "Kept, but they look like copies of the target": copies,
    }
    return [
        f"{what}: {some(compress(names, chosen))}. {ADVICE}"
        for what, chosen in found.items()
        if chosen.any()
    ]


def _look_like_ids(
    names: Sequence[Hashable], x: Matrix, index: pd.Index
) -> Bool[np.ndarray, " column"]:
    """Whole numbers that never repeat, and count the rows or have an id's name."""
    found = (x == x.round()).all(axis=0) & np.isfinite(x).all(axis=0)
    order = index.argsort() if index.dtype.kind in "iu" else slice(None)
    for j in np.flatnonzero(found).tolist():
        column = x[order, j]
        counts = (np.diff(column) > 0).all() or np.ptp(column) < 2 * len(column)
        named = bool(re.search(ID_NAME, str(names[j])))
        found[j] = (counts or named) and len(np.unique(column)) == len(column)
    return found


def _copy_the_target(x: Matrix, y: pd.Series) -> Bool[np.ndarray, " column"]:
    """Columns that change exactly where the target does: in its order, if it has many values."""
    ranks, values = pd.factorize(y, sort=True)
    order = ranks.argsort()
    with np.errstate(invalid="ignore"):
        steps, changes = np.diff(x[order], axis=0), np.diff(ranks[order]) > 0
    found = (steps[~changes] == 0).all(axis=0) & (abs(steps[changes]) > 0).all(axis=0)
    if len(values) > len(y) / 2:
        found &= (steps >= 0).all(axis=0) | (steps <= 0).all(axis=0)
    return found
