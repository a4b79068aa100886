"""What a target holds: classes or a quantity, and labels that may not be what they seem."""

import numpy as np
import pandas as pd

from hooked_tabular.core.config import Task
from hooked_tabular.data import words
from hooked_tabular.data.options import option
from hooked_tabular.errors import InputError, some

FEW_VALUES = 10
"""Whole numbers with no more values than this are classes, unless they lie far apart."""
MOST_CLASS_CODES = 160
"""The most classes that any model has."""


def likely_task(y: pd.Series) -> Task:
    if y.dtype.kind not in "iuf":
        return "classification"
    values = np.unique(y.to_numpy(float))
    if len(values) <= 2:
        return "classification"
    # Prices, doses and the like come in few values too, but not as 1, 2, 3.
    far_apart = len(values) > FEW_VALUES / 2 and np.diff(values).min() > 2
    whole = (values == values.round()).all()
    return (
        "classification" if whole and len(values) <= FEW_VALUES and not far_apart else "regression"
    )


def may_be_classes(y: pd.Series) -> bool:
    """Also true of what is likelier a quantity: a few numbers, or 0, 1, 2 and so on."""
    if y.dtype.kind not in "iuf":
        return True
    values = np.unique(y.to_numpy(float))
    counts_up = values[0] in (0, 1) and (np.diff(values) == 1).all()
    return len(values) <= (MOST_CLASS_CODES if counts_up else FEW_VALUES)


def check_labels(y: pd.Series) -> None:
    """Otherwise "Yes" and "yes" would count as two classes, and "NA" as a third."""
    if y.dtype.kind in "biufmM":
        return
    labels = pd.Series(y.unique(), dtype=object)
    spellings, keep = labels.map(words.folded), option("categorical", y.name)
    if len(clashing := labels[spellings.duplicated(keep=False)]):
        raise InputError(
            f"The target {y.name!r} has the labels {some(clashing)}, which differ only in case or "
            f"spaces. Correct them, or keep them apart with {keep}."
        )
    if len(gaps := labels[spellings.isin([*words.NOT_AVAILABLE, *words.ALWAYS_GAPS])]):
        raise InputError(
            f"The target {y.name!r} has the label {gaps.iloc[0]!r}. If that is a class, pass "
            f"{keep}. If it is a gap, mark it as one, in a file with "
            f"{option('missing', gaps.iloc[0])}, and pass {option('drop_missing_target', True)}."
        )
