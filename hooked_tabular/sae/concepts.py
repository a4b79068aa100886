"""What is true of a table's rows and cells, as numbers that a unit can be compared with."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from hooked_tabular.core.layout import Layout
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, naming, some

Concept: TypeAlias = Callable[[pd.DataFrame], Any] | pd.Series
ByCell = Float[np.ndarray, "#row #token"]
"""Over context and then test rows, and over tokens. NaN where the concept does not apply."""

MOST_LEVELS = 10
"""Of a column's categories, the commonest are concepts."""


class Known(NamedTuple):
    """Concepts by name, and the columns that some of them are about."""

    values: dict[str, ByCell]
    columns: dict[str, Hashable]


def cells_of(table: Table | Inputs) -> pd.DataFrame:
    """Context rows and then test rows. Of `Inputs`, only the encoded cells are known."""
    if isinstance(table, Table):
        return pd.concat([table.X_context, table.X_test])
    columns = pd.Index(table.columns, tupleize_cols=False)
    return pd.DataFrame(table.x[0].cpu().float().numpy(), table.ids, columns)


def labels_of(table: Table | Inputs) -> list[Any]:
    """Those of the context rows and then, if it has them, of the test rows."""
    known = [y for y in (table.y_context, table.y_test) if y is not None]
    if isinstance(table, Inputs):
        known = [table.original_labels(y[0]) for y in known]
    return [label for y in known for label in y]


def given(concepts: Mapping[str, Concept], cells: pd.DataFrame) -> dict[str, ByCell]:
    """The user's concepts. One that is not a number gives a concept for each of its values."""
    values = {}
    for name, concept in concepts.items():
        with naming(f"The concept {name!r}"):
            column = _by_row(concept(cells.copy()) if callable(concept) else concept, cells.index)
        if pd.api.types.is_numeric_dtype(column):
            numbers = column.to_numpy(float, na_value=np.nan)
            values[str(name)] = np.where(np.isfinite(numbers), numbers, np.nan)[:, None]
        else:
            values |= _levels(str(name), column, 100)
    return values


def of_cells(cells: pd.DataFrame, inputs: Inputs) -> tuple[Known, np.ndarray, np.ndarray]:
    """The concepts of each column, and over (row, column) the ranks and the gaps.

    Ranks are of what the network sees, so that dates and times have them too.
    """
    encoded = pd.DataFrame(inputs.x[0].cpu().float().numpy())
    gaps, known = encoded.isna().to_numpy(copy=True), Known({}, {})
    places = {column: i for i, column in enumerate(cells.columns)}
    gaps |= cells.isna().to_numpy()[:, [places[column] for column in inputs.columns]]
    encoded = encoded.mask(gaps)
    ranks = ((encoded.rank() - 0.5) / encoded.count()).to_numpy(copy=True)
    ranks[:, list(inputs.categorical)] = np.nan
    for i, column in enumerate(inputs.columns):
        if i in inputs.categorical:
            own = _levels(str(column), cells.iloc[:, places[column]], MOST_LEVELS)
        else:
            own = {f"rank of {column}": ranks[:, i, None]}
        if gaps[:, i].any():
            own[f"gap in {column}"] = gaps[:, i, None].astype(float)
        known.values.update(own)
        known.columns.update(dict.fromkeys(own, column))
    known.values["<gaps in the row>"] = gaps.mean(axis=1, keepdims=True)
    return known, ranks, gaps


def of_tokens(
    inputs: Inputs, layout: Layout, ranks: np.ndarray, gaps: np.ndarray
) -> dict[str, ByCell]:
    """Which token it is, and what its own cells hold. A token may embed several columns."""
    places = {column: i for i, column in enumerate(inputs.columns)}
    groups = [[places[c] for c in group if c in places] for group in layout.token_columns]
    size = max(map(len, groups), default=0)
    own = np.full((size + 1, len(ranks), layout.n_tokens), np.nan)
    for token, group in enumerate(groups, layout.n_cls):
        own[: len(group), :, token] = ranks[:, group].T
        own[size, :, token] = gaps[:, group].any(axis=1)
    names = (
        ["<rank of the cell>"] if size == 1 else [f"<rank of cell {i + 1}>" for i in range(size)]
    )
    labels = np.array(layout.token_labels)
    return dict(zip([*names, "<gap in the cell>"], own, strict=True)) | {
        f"<token> = {label}": (labels == label)[None].astype(float) for label in labels
    }


def of_outcomes(
    inputs: Inputs, labels: list[Any], decoded: Tensor, classify: bool
) -> tuple[pd.DataFrame, dict[str, ByCell]]:
    """Each row's label and prediction as the table writes them, and the concepts of those."""
    n = inputs.n_context
    if classify:  # in the spelling that predictions have
        labels = labels_of(inputs)
    best = decoded.argmax(dim=-1).to(inputs.y_context.device) if classify else None
    said = (
        decoded.cpu().numpy() if best is None else inputs.original_labels(inputs.classes[0][best])
    )
    kind = object if classify else float
    rows = pd.DataFrame(
        {
            "label": pd.Series(labels, dtype=object).astype(kind),
            "prediction": pd.Series(list(said), range(n, n + len(said)), dtype=kind),
        },
        range(n + inputs.n_test),
    )
    label, prediction = rows["label"], rows["prediction"]
    if not classify:
        by_row = {
            "<rank of the target>": label.rank(pct=True),
            "<rank of the prediction>": prediction.rank(pct=True),
            "<rank of the error>": (label - prediction).abs().rank(pct=True),
        }
        return rows, {name: x.to_numpy(float)[:, None] for name, x in by_row.items()}
    wrong = (label != prediction).astype(float).where(label.notna() & prediction.notna())
    confidence = np.r_[np.full(n, np.nan), decoded.amax(dim=-1).cpu().numpy()]
    values = {"<wrong>": wrong.to_numpy()[:, None], "<confidence>": confidence[:, None]}
    return rows, _levels("<class>", label) | _levels("<predicted>", prediction) | values


def _levels(name: str, column: pd.Series, most: int | None = None) -> dict[str, ByCell]:
    text = column.astype(object).map(str, na_action="ignore")
    gap = text.isna().to_numpy()
    return {
        f"{name} = {level}": np.where(gap, np.nan, text == level)[:, None]
        for level in sorted(text.value_counts().index[:most])
    }


def _by_row(values: Any, ids: pd.Index) -> pd.Series:
    if not isinstance(values, pd.Series):
        if np.shape(values) != (len(ids),):
            raise InputError(
                f"Expected one value for each of the {len(ids)} context and test rows, "
                f"not {np.shape(values)}."
            )
        return pd.Series(np.asarray(values)).convert_dtypes()
    if values.index.equals(ids):
        return values.convert_dtypes()
    for index in (ids, values.index):
        if not index.is_unique:
            raise InputError(
                f"A Series is matched to rows by id, and {some(index[index.duplicated()])} stand "
                "twice. Give each row an id of its own, or use a function of the cells."
            )
    if not ids.isin(values.index).any():
        raise InputError(f"Its index has none of the rows' ids, which are {some(ids)}.")
    return values.convert_dtypes().reindex(ids)
