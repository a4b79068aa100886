"""Which rows a probe trains on, tunes on and is scored on."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import GroupKFold

from hooked_tabular.errors import InputError

LEAST_GROUPS = 5


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray
    tune: np.ndarray
    """A mask over `train`."""


def choose_groups(target: np.ndarray, tables: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The rows that must stay on one side of a split. By default each row is alone.

    Where the target varies mostly between tables, rows of one table on both sides would let the
    probe score by recognising the table.
    """
    values = pd.DataFrame(target) if target.dtype.kind in "iuf" else pd.get_dummies(target)
    by_table = values.astype(float).groupby(tables)
    per_table = by_table.nunique().max(axis=None) == 1
    if groups is None:
        between = by_table.transform("mean").var().sum() > values.var().sum() / 2
        groups = tables if per_table or between else np.arange(len(target))
    groups = pd.factorize(groups, use_na_sentinel=False)[0]
    if per_table and pd.Series(groups).groupby(tables).nunique().max() > 1:
        raise InputError(
            "This split would leak: the target is constant within each table, and these groups put "
            "rows of one table on both sides. Leave groups out to split by table."
        )
    if groups.max() + 1 < LEAST_GROUPS:
        raise InputError(
            f"A probe needs {LEAST_GROUPS} rows or groups to split, and has {groups.max() + 1}. "
            "Where the target varies mostly between tables, each table is one group."
        )
    return groups


def check_not_the_label(
    target: np.ndarray, labels: np.ndarray, tables: np.ndarray, has_classes: bool
) -> None:
    """Refuse a target that follows from the label, in every table in which it varies."""
    follows = []
    for _, rows in pd.DataFrame({"target": target, "label": labels}).groupby(tables):
        if rows["target"].nunique() == 1:
            continue
        if has_classes:
            follows.append(rows.groupby("label")["target"].nunique().max() == 1)
        else:  # in the order of the labels, it never goes back
            steps = pd.Series(pd.factorize(rows["target"], sort=True)[0])
            orders = (np.lexsort((sign * steps, rows["label"])) for sign in (1, -1))
            up, down = (steps[order] for order in orders)
            follows.append(up.is_monotonic_increasing or down.is_monotonic_decreasing)
    if follows and all(follows):
        raise InputError(
            "This probe would leak: its target follows from the label, which a context row is "
            'given as input. Probe rows="test" for it.'
        )


def make_folds(groups: np.ndarray, n_folds: int, seed: int) -> list[Fold]:
    """Cross-validation folds; a single one holds out a fifth of the groups."""
    if not 1 <= n_folds <= groups.max() + 1:
        raise InputError(
            f"n_folds must be between 1 and the {groups.max() + 1} groups, not {n_folds}."
        )
    splitter = GroupKFold(n_folds if n_folds > 1 else 5, shuffle=True, random_state=seed)
    folds = []
    for train, test in list(splitter.split(groups, groups=groups))[:n_folds]:
        members = np.random.default_rng(seed).permutation(np.unique(groups[train]))
        folds.append(
            Fold(train, test, np.isin(groups[train], members[: max(1, len(members) // 4)]))
        )
    return folds


def shuffled(target: np.ndarray, groups: np.ndarray, seed: int) -> np.ndarray:
    """The target permuted over rows, or over groups where it is constant within them."""
    rng, by_group = np.random.default_rng(seed), pd.Series(target).groupby(groups)
    if by_group.nunique().max() > 1:
        return rng.permutation(target)
    return rng.permutation(by_group.first().to_numpy())[groups]
