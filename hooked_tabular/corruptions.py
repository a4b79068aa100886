"""Corrupted versions of a table that keep its rows, columns and test labels, for patching."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from hooked_tabular import interventions
from hooked_tabular.core import names
from hooked_tabular.core.hooks import HookFunction
from hooked_tabular.core.indices import places_of
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, check_choice

OneRole = Literal["context", "test"] | None


@dataclass(frozen=True)
class Hooked:
    """A table that is run with these hooks. Patching takes it wherever it takes a table.

    Args:
        table: The table to run.
        fwd_hooks: Pairs of a name and a hook, which apply to that run alone.
    """

    table: Table | Inputs
    fwd_hooks: Sequence[tuple[names.NamesFilter, HookFunction]]


def add_noise(
    table: Table | Inputs,
    name: names.NamesFilter = "embed.hook_features",
    std: float = 1.0,
    seed: int = 0,
    **where: Any,
) -> Hooked:
    """The same table with seeded Gaussian noise at a hook point; see `interventions.noise`."""
    return Hooked(table, [(name, interventions.noise(std, seed, **where))])


def shuffle_column(table: Table, column: Hashable, rows: OneRole = None, seed: int = 0) -> Table:
    """Permute a column among the context rows and among the test rows, or in one role only."""
    table.check_column(column)
    corrupt, rng = table.copy(), np.random.default_rng(seed)
    for frame in _frames(corrupt, rows):
        frame[column] = frame[column].array[rng.permutation(len(frame))]
    return corrupt


def replace_column(table: Table, column: Hashable, values: Any, rows: OneRole = None) -> Table:
    """Set a column to one value, or to one for each chosen row, context rows first."""
    table.check_column(column)
    corrupt = table.copy()
    frames = _frames(corrupt, rows)
    n_rows = sum(map(len, frames))
    cells = list(values) if pd.api.types.is_list_like(values) else [values] * n_rows
    if len(cells) != n_rows:
        raise InputError(f"{column!r} needs one value or {n_rows}, not {len(cells)}.")
    typed = _like(table.X_context[column], cells)
    for frame in frames:
        frame[column], typed = typed[: len(frame)], typed[len(frame) :]
    return corrupt


def edit_cells(table: Table, edits: Mapping[tuple[Hashable, Hashable], Any]) -> Table:
    """Set cells, given as `{(row id, column): value}`."""
    corrupt = table.copy()
    for (row, column), value in edits.items():
        table.check_column(column)
        [place] = places_of([row], table.row_ids)
        in_context = place < len(table.X_context)
        cells = list((corrupt.X_context if in_context else corrupt.X_test)[column])
        cells[place if in_context else place - len(table.X_context)] = value
        corrupt = replace_column(corrupt, column, cells, "context" if in_context else "test")
    return corrupt


def shuffle_labels(table: Table, seed: int = 0) -> Table:
    """Permute the context labels."""
    corrupt = table.copy()
    corrupt.y_context[:] = np.random.default_rng(seed).permutation(table.y_context.to_numpy())
    return corrupt


def flip_labels(table: Table, share: float = 1.0, seed: int = 0) -> Table:
    """Give a random share of the context rows the next class, the last class wrapping round."""
    if not 0 <= share <= 1:
        raise InputError(f"share must be between 0 and 1, not {share!r}.")
    codes, classes = pd.factorize(table.y_context, sort=True)
    if len(classes) > len(codes) / 2:
        raise InputError(
            "Flipping needs classes, and most labels are distinct. Use shuffle_labels."
        )
    chosen = np.random.default_rng(seed).permutation(len(codes)) < round(share * len(codes))
    corrupt = table.copy()
    corrupt.y_context[:] = np.asarray(classes)[(codes + chosen) % len(classes)]
    return corrupt


def _like(column: pd.Series, cells: list[Any]) -> Any:
    """The cells in the column's type, on which its encoding depends, if that type holds them."""
    given = pd.Series(cells)
    if isinstance(column.dtype, pd.CategoricalDtype):
        new = given.dropna().drop_duplicates()
        known = column.cat.add_categories(new[~new.isin(column.cat.categories)])
        return given.astype(known.dtype).array
    try:
        typed = pd.Series(cells, dtype=column.dtype)
        same = typed.isna().equals(given.isna()) and list(typed.dropna()) == list(given.dropna())
    except (OverflowError, TypeError, ValueError):
        same = False
    return (typed if same else given).array


def _frames(table: Table, rows: OneRole) -> list[pd.DataFrame]:
    frames = {"context": table.X_context, "test": table.X_test}
    check_choice("rows", rows, (*frames, None))
    return [frame for role, frame in frames.items() if rows in (role, None)]
