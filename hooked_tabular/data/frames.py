"""The user's containers as pandas frames and labels, checked."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from torch import Tensor

from hooked_tabular.data.limits import check_size, require_memory
from hooked_tabular.errors import InputError, some


class Container:
    """Rows in any container. Only what is asked for is copied, or made dense."""

    def __init__(self, data: Any, name: str) -> None:
        check_size(name, *getattr(data, "shape", ())[:2])
        if sparse.issparse(data):
            data = sparse.csr_array(data)
        elif isinstance(data, Tensor):
            data = data.detach()
        elif isinstance(data, dict) or getattr(getattr(data, "dtype", None), "names", None):
            try:
                data = pd.DataFrame(data)
            except ValueError as error:
                raise InputError(f"{name} must be [row, column]: {error}.") from None
        elif not isinstance(data, pd.DataFrame | np.ndarray) and not _is_polars(data):
            data = np.array(data, dtype=object)
        shape: Any = tuple(data.shape)
        if len(shape) != 2 and shape != (0,):
            raise InputError(f"{name} must be [row, column], not of shape {shape}.")
        check_size(name, *shape)
        if 0 in shape:
            raise InputError(f"{name} has no {'columns' if shape[0] else 'rows'}.")
        self.data, self.name, self.n_rows = data, name, shape[0]
        self.columns: tuple[Hashable, ...] = tuple(getattr(data, "columns", range(shape[1])))
        if isinstance(data, pd.DataFrame) and data.columns.has_duplicates:
            repeated = data.columns[data.columns.duplicated()]
            raise InputError(f"{name} repeats the column names {some(repeated)}.")

    def frame(self, rows: np.ndarray | None = None) -> pd.DataFrame:
        """A copy of the rows at these positions; of all by default."""
        if isinstance(self.data, pd.DataFrame):
            frame = self.data.copy() if rows is None else self.data.take(rows)
        else:
            rows = np.arange(self.n_rows) if rows is None else rows
            if sparse.issparse(self.data):
                require_memory(16 * len(rows) * len(self.columns), f"{self.name}, made dense,")
            frame = pd.DataFrame(_plain(self.data[rows]), rows)
        frame.attrs = {}
        return frame.infer_objects()

    def column(self, name: Hashable) -> pd.Series:
        place = self.columns.index(name)
        if isinstance(self.data, pd.DataFrame):
            return self.data.iloc[:, place]
        return pd.DataFrame(_plain(self.data[:, [place]])).iloc[:, 0].rename(name)


def _is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars")


def _plain(data: Any) -> Any:
    """Torch, polars and sparse data in a form that pandas reads."""
    if isinstance(data, Tensor):
        data = data.detach().cpu()
        return (data.double() if data.is_floating_point() else data).numpy()
    if _is_polars(data):
        return data.to_dict(as_series=False) if hasattr(data, "columns") else data.to_list()
    return data.toarray() if sparse.issparse(data) else data


def check_order(x: Any, y: Any, role: str) -> None:
    """pandas would match these by index, and scikit-learn by position."""
    both_indexed = isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame)
    if both_indexed and not x.index.equals(y.index) and set(x.index) == set(y.index):
        raise InputError(
            f"X_{role} and y_{role} have the same row ids in different orders. Pass "
            "y.loc[X.index] to match them by id, or y.to_numpy() to match them by position."
        )


def as_labels(data: Any, index: pd.Index, name: str) -> pd.Series:
    data = _plain(data)
    values = np.array(data, dtype=object if isinstance(data, list | tuple) else None)
    if values.shape not in ((len(index),), (len(index), 1)):
        raise InputError(
            f"{name} must have one value for each of {len(index)} rows, not {values.shape}."
        )
    labels = pd.Series(values.ravel(), index, name=getattr(data, "name", None)).infer_objects()
    if labels.isna().any():
        raise InputError(f"{name} is missing in the rows {some(labels.index[labels.isna()])}.")
    return labels
