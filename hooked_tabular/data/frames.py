"""The user's containers as pandas frames and labels, checked, and their columns by name."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from hooked_tabular.data.files.options import option
from hooked_tabular.data.limits import check_size
from hooked_tabular.errors import InputError, nearest, some


def match_columns(
    frame: pd.DataFrame, columns: tuple[Hashable, ...], name: str, other: str
) -> pd.DataFrame:
    """The frame with its columns in the given order."""
    wanted = set(columns)
    missing = [column for column in columns if column not in frame.columns]
    extra = [column for column in frame.columns if column not in wanted]
    if missing or extra:
        raise InputError(
            f"{name} must have the columns of {other}. "
            f"Missing: {some(missing)}. Unexpected: {some(extra)}."
        )
    return frame[list(columns)]


def listed(names: Iterable[Hashable]) -> list[Hashable]:
    return [names] if isinstance(names, str) else list(names)


def exact_column(name: Hashable, columns: tuple[Hashable, ...]) -> Hashable:
    if name not in columns:
        raise InputError(f"There is no column {name!r}. Nearest: {nearest(name, columns)}.")
    return name


def matching_columns(name: Hashable, columns: tuple[Hashable, ...]) -> list[Hashable]:
    """The column with this name, or else those that differ from it only in case or outer spaces."""
    if name in columns:
        return [name]
    return [column for column in columns if _folded(column) == _folded(name)]


def find_column(name: Hashable, columns: tuple[Hashable, ...]) -> Hashable:
    matches = matching_columns(name, columns)
    if len(matches) > 1:
        raise InputError(f"{name!r} could be any of the columns {some(matches)}.")
    return matches[0] if matches else exact_column(name, columns)


def _folded(text: Hashable) -> str:
    return str(text).strip().casefold()


def check_spelling(y: pd.Series, target: Hashable) -> None:
    """Otherwise "Yes" and "yes" would count as two classes."""
    if y.dtype.kind in "biuf":
        return
    labels = pd.Series(y.unique())
    if len(clashing := labels[labels.map(_folded).duplicated(keep=False)]):
        raise InputError(
            f"The target {target!r} has the labels {some(clashing)}, which differ only in case or "
            f"spaces. Correct them, or keep them apart with {option('categorical', target)}."
        )


def _plain(data: Any) -> Any:
    """Torch and polars data in a form that pandas reads."""
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        return (data.double() if data.is_floating_point() else data).numpy()
    if type(data).__module__.startswith("polars"):
        return data.to_dict(as_series=False) if hasattr(data, "columns") else data.to_list()
    return data


def as_frame(data: Any, name: str) -> pd.DataFrame:
    check_size(name, *getattr(data, "shape", ())[:2])
    data = _plain(data)
    if not isinstance(data, pd.DataFrame | dict):
        data = data if isinstance(data, np.ndarray) else np.array(data, dtype=object)
        if data.ndim != 2 and len(np.atleast_1d(data)):
            raise InputError(f"{name} must be [row, column], not of shape {data.shape}.")
    frame = pd.DataFrame(data).copy().infer_objects()
    check_size(name, *frame.shape)
    frame.attrs = {}
    if frame.empty:
        raise InputError(f"{name} has no {'columns' if len(frame) else 'rows'}.")
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()]
        raise InputError(f"{name} repeats the column names {some(repeated)}.")
    return frame


def check_order(x: Any, y: Any, role: str) -> None:
    """pandas would match these by index, and scikit-learn by position."""
    both_indexed = isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
    if both_indexed and not x.index.equals(y.index) and set(x.index) == set(y.index):
        raise InputError(
            f"X_{role} and y_{role} have the same row ids in different orders. Pass "
            "y.loc[X.index] to match them by id, or y.to_numpy() to match them by position."
        )


def as_labels(data: Any, rows: pd.DataFrame, name: str) -> pd.Series:
    data = _plain(data)
    values = np.array(data, dtype=object if isinstance(data, list | tuple) else None)
    if values.shape not in ((len(rows),), (len(rows), 1)):
        raise InputError(
            f"{name} must have one value for each of {len(rows)} rows, not {values.shape}."
        )
    labels = pd.Series(values.ravel(), rows.index, name=getattr(data, "name", None)).infer_objects()
    if labels.isna().any():
        raise InputError(f"{name} is missing in the rows {some(labels.index[labels.isna()])}.")
    return labels
