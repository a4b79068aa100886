"""Tasks whose rule is known. Each gives clean tables, and a corrupt table aligned with each.

Cells are standard normal. The rule reads the first columns, named "a" and "b", and the others are
noise. Every table draws the rule's settings anew, so a model must learn them from the context.

`corrupt` says what differs in the corrupt table, and so which question a circuit answers:

- "labels": the context's labels are shuffled. How do the labels reach the prediction?
- "cells": the rule's columns are drawn again in every row. How are those columns used?
- "both": both of these. What does the whole computation need?
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from hooked_tabular import corruptions
from hooked_tabular.circuits.sizes import check_count
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice

Corruption = Literal["labels", "cells", "both"]
Cells = Float[np.ndarray, "row column"]
Rule = Callable[[Cells, np.random.Generator], np.ndarray]


class Aligned(NamedTuple):
    """Clean tables, and at the same place in the second list each one's corrupt table.

    Attributes:
        tables: The clean tables.
        corrupt: The corrupt ones.
    """

    tables: list[Table]
    corrupt: list[Table]


def from_rule(
    rule: Rule,
    columns: tuple[str, ...] = ("a", "b"),
    n_tables: int = 8,
    seed: int = 0,
    corrupt: Corruption = "labels",
    n_context: int = 100,
    n_test: int = 50,
    n_columns: int = 6,
) -> Aligned:
    """Tables whose labels are `rule(cells, generator)`, given the cells of `columns`.

    Another `seed` gives other tables, so use one to find a circuit and another to test it.
    """
    check_choice("corrupt", corrupt, ("labels", "cells", "both"))
    for name, count in (("n_tables", n_tables), ("n_context", n_context), ("n_test", n_test)):
        check_count(name, count)
    check_count("n_columns", n_columns, least=len(columns))
    names = [*columns, *(f"noise {i}" for i in range(1, n_columns - len(columns) + 1))]
    n_rows, aligned = n_context + n_test, Aligned([], [])
    for rng in np.random.default_rng(seed).spawn(n_tables):
        x = pd.DataFrame(rng.normal(size=(n_rows, n_columns)), columns=names)
        y = np.asarray(rule(x[list(columns)].to_numpy(copy=True), rng))
        if y.shape != (n_rows,):
            raise InputError(f"A rule gives one label for each row, {(n_rows,)}, not {y.shape}.")
        table = other = Table(x[:n_context], y[:n_context], x[n_context:], y[n_context:])
        for column in columns if corrupt != "labels" else ():
            other = corruptions.replace_column(other, column, rng.normal(size=n_rows))
        if corrupt != "cells":
            other = corruptions.shuffle_labels(other, int(rng.integers(2**32)))
        aligned.tables.append(table)
        aligned.corrupt.append(other)
    return aligned


def threshold(n_tables: int = 8, seed: int = 0, **options: Any) -> Aligned:
    """Two classes, on the two sides of a value of "a". `options` are those of `from_rule`."""

    def rule(x: Cells, rng: np.random.Generator) -> np.ndarray:
        return (x[:, 0] > rng.uniform(-0.5, 0.5)) ^ rng.integers(2)

    return from_rule(rule, ("a",), n_tables, seed, **options)


def xor(n_tables: int = 8, seed: int = 0, **options: Any) -> Aligned:
    """Two classes: "a" and "b" have the same sign, or they do not."""

    def rule(x: Cells, rng: np.random.Generator) -> np.ndarray:
        return (x[:, 0] * x[:, 1] > 0) ^ rng.integers(2)

    return from_rule(rule, ("a", "b"), n_tables, seed, **options)


def nearest_cluster(n_tables: int = 8, seed: int = 0, **options: Any) -> Aligned:
    """Three classes: the nearest of three centres, evenly spaced on a circle in "a" and "b"."""

    def rule(x: Cells, rng: np.random.Generator) -> np.ndarray:
        angles = 2 * np.pi * (rng.uniform() + rng.permutation(3) / 3)
        centres = np.c_[np.cos(angles), np.sin(angles)]
        return np.linalg.norm(x[:, None] - centres, axis=-1).argmin(axis=1)

    return from_rule(rule, ("a", "b"), n_tables, seed, **options)


def product(n_tables: int = 8, seed: int = 0, **options: Any) -> Aligned:
    """A quantity, for a regressor: "a" times "b", or its negative."""

    def rule(x: Cells, rng: np.random.Generator) -> np.ndarray:
        return x[:, 0] * x[:, 1] * rng.choice([-1, 1])

    return from_rule(rule, ("a", "b"), n_tables, seed, **options)
