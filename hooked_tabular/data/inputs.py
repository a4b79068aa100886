"""`Inputs`: the tensors that a network sees."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.core.indices import places_of
from hooked_tabular.data.encoding import Encoding
from hooked_tabular.errors import InputError, some

Labels = Float[Tensor, "batch row"]


@dataclass(frozen=True, eq=False)
class Inputs:
    """A batch of encoded tables. `model.encode` makes one; built directly, it is used as it is."""

    x: Float[Tensor, "batch row column"]
    """Context rows first, then test rows."""
    y_context: Labels
    """The context's labels, as `[batch, context_row]`."""
    y_test: Labels | None = None
    """The test rows' labels, for scoring. The network never sees them."""
    categorical: Sequence[int] = ()
    """The columns of `x` that hold category codes."""
    encoding: Encoding | None = None
    """What `model.encode` fitted, which leads back to the table's columns, classes and units."""
    row_ids: np.ndarray | None = None
    """The table's own id of each row, if these came from a table."""

    def __post_init__(self) -> None:
        for name in ("x", "y_context", "y_test"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, torch.as_tensor(value))
        if self.x.ndim != 3 or 0 in self.x.shape:
            raise InputError(f"x must be [batch, row, column], not {tuple(self.x.shape)}.")
        n_batch, n_rows, n_columns = self.x.shape
        if self.y_context.ndim != 2 or len(self.y_context) != n_batch or self.n_context == 0:
            raise InputError(
                f"y_context must be [batch, context row] with a batch of {n_batch}, "
                f"not {tuple(self.y_context.shape)}."
            )
        if self.n_test < 1:
            raise InputError(f"No test rows: x has {n_rows} rows and y_context {self.n_context}.")
        if self.y_test is not None and self.y_test.shape != (n_batch, self.n_test):
            raise InputError(
                f"y_test must be [batch, test row], which is {(n_batch, self.n_test)}, "
                f"not {tuple(self.y_test.shape)}."
            )
        for name, labels in (("y_context", self.y_context), ("y_test", self.y_test)):
            if labels is not None and not labels.is_meta and not labels.isfinite().all():
                raise InputError(f"{name} has missing or infinite values.")
        if len(self.columns) != n_columns:
            raise InputError(f"x has {n_columns} columns, but its encoding {len(self.columns)}.")

    @property
    def n_context(self) -> int:
        """The number of context rows."""
        return self.y_context.shape[1]

    @property
    def n_test(self) -> int:
        """The number of test rows."""
        return self.x.shape[1] - self.n_context

    @property
    def columns(self) -> tuple[Hashable, ...]:
        """The name of each column of `x`; without an encoding, its position."""
        return self.encoding.kept if self.encoding else tuple(range(self.x.shape[2]))

    @property
    def ids(self) -> np.ndarray:
        """The table's own id of each row; without one, its position."""
        return np.arange(self.x.shape[1]) if self.row_ids is None else self.row_ids

    @property
    def test_ids(self) -> np.ndarray:
        """The `ids` of the test rows."""
        return self.ids[self.n_context :]

    def test_places(self, ids: Iterable[Hashable]) -> list[int]:
        """Where the test rows with these ids are, among the test rows."""
        return places_of(ids, self.test_ids, "test row")

    def with_test_rows(self, places: Sequence[int]) -> Inputs:
        """The same context, with only the test rows at these places."""
        rows = [*range(self.n_context), *(self.n_context + place for place in places)]
        y_test = None if self.y_test is None else self.y_test[:, list(places)]
        return replace(self, x=self.x[:, rows], y_test=y_test, row_ids=self.ids[rows])

    def __repr__(self) -> str:
        return (
            f"Inputs(x {list(self.x.shape)}: {self.n_context} context and {self.n_test} test rows "
            f"{'without' if self.y_test is None else 'with'} labels, columns {some(self.columns)})"
        )

    def single(self) -> Inputs:
        """These inputs, for an analysis that takes one table."""
        if len(self.x) != 1:
            raise InputError(f"This takes one table, not a batch of {len(self.x)}.")
        return self

    @property
    def classes(self) -> list[Float[Tensor, " class"]]:
        """The distinct context labels of each table, sorted."""
        return [labels.unique() for labels in self.y_context]

    def class_index(self, labels: Labels) -> Int[Tensor, "batch row"]:
        """The place of each label among its table's context classes, which is its logit."""
        places = []
        for row, classes in zip(labels, self.classes, strict=True):
            matches = row.to(classes.device)[:, None] == classes
            if not (known := matches.any(dim=-1)).all():
                raise InputError(
                    f"The test labels {row[~known].unique().tolist()} are not among the "
                    f"context's classes {classes.tolist()}."
                )
            places.append(matches.int().argmax(dim=-1))
        return torch.stack(places)

    def original_labels(self, labels: Tensor) -> np.ndarray:
        """Encoded classes or targets as the table writes them."""
        if self.encoding is None:
            return labels.cpu().numpy()
        if self.encoding.classes is None:
            return self.encoding.to_units(labels).cpu().numpy()
        return self.encoding.classes[labels.cpu().numpy().astype(int)]

    def with_test_labels(self, y_test: Any) -> Inputs:
        """The same inputs with these test labels, which are written as the table writes them."""
        if self.encoding is None:
            raise InputError("Inputs that were built directly take y_test as it is.")
        labels = self.encoding.labels(pd.Series(np.ravel(y_test)), "y_test")
        return replace(self, y_test=labels[None].to(self.x.device))

    def to(self, device: torch.device | str, copy: bool = False) -> Inputs:
        """The same inputs on another device."""
        parts = {"x": self.x, "y_context": self.y_context, "y_test": self.y_test}
        moved: dict[str, Any] = {
            name: x.to(device, copy=copy) for name, x in parts.items() if x is not None
        }
        return replace(self, **moved)
