"""Which rows become the context, and which the test rows."""

import numpy as np
import pandas as pd

from hooked_tabular.errors import InputError

DEFAULT_CONTEXT, DEFAULT_TEST = 1000, 500


def limits(n_context: int | None, n_test: int | None) -> tuple[int, int]:
    for name, size in (("n_context", n_context), ("n_test", n_test)):
        if size is not None and (not isinstance(size, int | np.integer) or size < 1):
            raise InputError(f"{name} must be a whole number of rows, at least 1, not {size!r}.")
    return n_context or DEFAULT_CONTEXT, n_test or DEFAULT_TEST


def sizes(n_rows: int, n_context: int | None, n_test: int | None) -> tuple[int, int]:
    context, test = limits(n_context, n_test)
    if n_rows < 2:
        raise InputError("The table has one row, which leaves no test rows.")
    if context + test <= n_rows:
        return context, test
    if n_context and not n_test and context < n_rows:
        return context, n_rows - context
    if n_test and not n_context and test < n_rows:
        return n_rows - test, test
    context = min(max(round(n_rows * context / (context + test)), 1), n_rows - 1)
    return context, n_rows - context


def with_every_class(order: np.ndarray, n_context: int, y: pd.Series) -> np.ndarray:
    """The positions in `order`, with as few swapped as gives the first `n_context` every class.

    The first row of each absent class replaces the last row of a class that can spare one.
    """
    if y.iloc[order[:n_context]].nunique() == y.nunique():
        return order
    first = ~y.iloc[order].duplicated().to_numpy()
    absent = n_context + np.flatnonzero(first[n_context:])
    spare = np.flatnonzero(~first[:n_context])[::-1][: len(absent)]
    if len(spare) < len(absent):  # more classes than context rows
        return order
    order = order.copy()
    order[spare], order[absent] = order[absent], order[spare]
    return order
