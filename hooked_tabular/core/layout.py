"""What each row and token of a residual stream stands for."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.core.indices import Ids, Rows, Span, Tokens, positions, row_positions
from hooked_tabular.errors import InputError, nearest, some

Resid = Float[Tensor, "batch row token d_model"]

ALL = slice(None)


class Crop(NamedTuple):
    """The part of a stream that is still needed.

    Each slice counts from the end that it touches, so cropping twice equals cropping once.
    """

    rows: slice = ALL
    tokens: slice = ALL

    def __call__(self, x: Resid) -> Resid:
        return x[:, self.rows, self.tokens]


WHOLE = Crop()


@dataclass(frozen=True, eq=False)
class Layout:
    """The roles of the rows and tokens in one stage of one run.

    Rows are thinking, context, test. Tokens are CLS, features, label. The selectors index an
    axis directly: `x[:, layout.test_rows, layout.label_token]`.
    """

    n_batch: int
    """The number of tables in the batch."""
    n_context: int
    """The number of context rows."""
    n_test: int
    """The number of test rows."""
    columns: tuple[Hashable, ...]
    """Every column of the user's table, dropped ones included."""
    token_columns: tuple[tuple[Hashable, ...], ...]
    """The columns that each feature token was embedded from."""
    row_ids: np.ndarray
    """The table's own id of each context row, then of each test row."""
    n_classes: tuple[int, ...] | None = None
    """The number of context classes in each table of the batch; None for regression."""
    classes: np.ndarray | None = None
    """The table's own label for each logit, where the inputs record it."""
    context_classes: Int[Tensor, "batch context_row"] | None = None
    """The logit that each context row's label belongs to; None for regression."""
    context_targets: Float[Tensor, "batch context_row"] | None = None
    """Each context row's target as the network is given it; None for classification."""
    member: int | None = None
    """Inside an attached estimator, the number of the ensemble member that is running."""
    stage: str = "blocks"
    """The stack of blocks that this describes."""
    dropped_columns: tuple[Hashable, ...] = ()
    """The columns that the network does not see."""
    n_thinking: int = 0
    """The number of thinking rows."""
    n_inducing: int = 0
    """In a column stage, the number of learned points that gather from the context."""
    n_cls: int = 0
    """The number of CLS tokens."""
    has_label: bool = True
    """Whether this stage has a label token."""

    def __repr__(self) -> str:
        member = "" if self.member is None else f", ensemble member {self.member}"
        rows = (
            f"{role} {span.start}:{span.stop}" if isinstance(span, slice) else f"{role} {span}"
            for role, span in self.row_roles.items()
        )
        lines = [
            f"Layout of {self.stage}, batch of {self.n_batch}{member}",
            f"  {self.n_rows} rows: {', '.join(rows)}",
            f"  {self.n_tokens} tokens: {some(self.token_labels, 12)}",
        ]
        if self.classes is not None:
            lines.append(f"  logits: {some(self.classes, 12)}")
        if self.dropped_columns:
            lines.append(f"  dropped columns: {some(self.dropped_columns)}")
        return "\n".join(lines)

    @property
    def whole(self) -> Layout:
        """The layout of the whole run. It differs only in a cache that selects rows or tokens."""
        return self

    @property
    def context_labels(self) -> Tensor:
        """`context_classes` or `context_targets`, whichever the task has."""
        labels = self.context_targets if self.context_classes is None else self.context_classes
        if labels is None:
            raise InputError("This model reads its labels from the layout, and this one has none.")
        return labels

    @property
    def n_keys(self) -> int:
        """The number of rows that sample attention reads: thinking, then context."""
        return self.n_thinking + self.n_context

    @property
    def n_rows(self) -> int:
        """The length of the row axis: thinking, context and test rows."""
        return self.n_keys + self.n_test

    @property
    def n_tokens(self) -> int:
        """The length of the token axis: CLS, feature and label tokens."""
        return self.n_cls + len(self.token_columns) + self.has_label

    @property
    def thinking_rows(self) -> slice:
        """The learned rows that some models put before the context."""
        return slice(0, self.n_thinking)

    @property
    def context_rows(self) -> slice:
        """The labelled rows."""
        return slice(self.n_thinking, self.n_keys)

    @property
    def test_rows(self) -> slice:
        """The rows to predict."""
        return slice(self.n_keys, self.n_rows)

    @property
    def cls_tokens(self) -> slice:
        """The learned tokens that gather a row's cells, in a row stage."""
        return slice(0, self.n_cls)

    @property
    def feature_tokens(self) -> slice:
        """The tokens that were embedded from columns."""
        return slice(self.n_cls, self.n_cls + len(self.token_columns))

    @property
    def label_token(self) -> int:
        """The token that holds a context row's label, and a test row's prediction."""
        if not self.has_label:
            raise InputError("This stage has no label token.")
        return self.n_tokens - 1

    @property
    def token_labels(self) -> list[str]:
        """A name for each token, such as "age + income" or "<label>"."""
        labels = [f"<cls {i}>" for i in range(self.n_cls)]
        labels += [" + ".join(map(str, group)) for group in self.token_columns]
        return [*labels, "<label>"] if self.has_label else labels

    @property
    def row_labels(self) -> np.ndarray:
        """`row_ids`, after a name for each thinking row."""
        thinking = np.array([f"<thinking {i}>" for i in range(self.n_thinking)], dtype=object)
        return (
            np.concatenate([thinking, _objects(self.row_ids)]) if self.n_thinking else self.row_ids
        )

    @property
    def row_coords(self) -> np.ndarray:
        """`row_labels` in one type, as results have them.

        Beside whole numbers, thinking rows get negative ids. Beside other ids, all are text.
        """
        if not self.n_thinking:
            return self.row_ids
        if self.row_ids.dtype.kind in "iu":
            first = min(-self.n_rows, int(self.row_ids.min()) - self.n_thinking)
            return np.r_[first + np.arange(self.n_thinking), self.row_ids.astype(np.int64)]
        return np.array([str(label) for label in self.row_labels], dtype=object)

    def tokens_of(self, column: Hashable) -> list[int]:
        """The tokens that were embedded from a column.

        There are none if it was dropped, or in a stage where each row is one vector.
        """
        if column not in self.columns:
            raise InputError(f"No column {column!r}. Nearest: {nearest(column, self.columns)}.")
        places = np.arange(self.n_tokens)[self.feature_tokens].tolist()
        return [i for i, group in zip(places, self.token_columns, strict=True) if column in group]

    @property
    def row_roles(self) -> dict[str, Any]:
        """The rows of each role that this stage has."""
        roles = {
            "thinking": self.thinking_rows,
            "context": self.context_rows,
            "test": self.test_rows,
        }
        return _present(roles)

    @property
    def token_roles(self) -> dict[str, Any]:
        """The tokens of each role that this stage has."""
        label = slice(self.label_token, self.label_token + 1) if self.has_label else slice(0, 0)
        roles = {"cls": self.cls_tokens, "features": self.feature_tokens, "label": label}
        return _present(roles)

    @cached_property
    def axis_sizes(self) -> dict[str, int]:
        """The length of each hook axis that depends on the table."""
        return {
            "batch": self.n_batch,
            "row": self.n_rows,
            "key_row": self.n_keys,
            "context_row": self.n_context,
            "test_row": self.n_test,
            "inducing": self.n_inducing,
            "token": self.n_tokens,
            "key_token": self.n_tokens,
            "feature_token": len(self.token_columns),
            "class": max(self.n_classes or [0]),
        }

    def repeated(self, n: int) -> Layout:
        """For a batch of `n` variants of this one table."""
        classes, targets = self.context_classes, self.context_targets
        return replace(
            self,
            n_batch=n,
            n_classes=self.n_classes and self.n_classes * n,
            context_classes=None if classes is None else classes.expand(n, -1),
            context_targets=None if targets is None else targets.expand(n, -1),
        )

    def row_indices(self, rows: Rows) -> Int[Tensor, " selected"]:
        """The positions that a role, `Ids`, `Positions` or an index picks on the row axis."""
        ids = self.row_coords if self.row_ids.dtype.kind in "iu" else self.row_labels
        if isinstance(rows, Ids) and self.n_thinking and ids.dtype == object:
            rows, ids = Ids([str(one) for one in _objects(rows.ids)]), self.row_coords
        return row_positions(rows, self.row_roles, ids)

    def token_indices(self, tokens: Tokens) -> Int[Tensor, " selected"]:
        """The positions that a role or an index picks on the token axis."""
        return positions("tokens", tokens, self.token_roles, self.n_tokens)


def _objects(ids: Any) -> np.ndarray:
    """NumPy's own cast would turn some dates into whole numbers."""
    return pd.Index(ids, tupleize_cols=False).to_numpy(object)


def _present(roles: dict[str, Any]) -> dict[str, Span]:
    return {
        r: span for r, span in roles.items() if isinstance(span, list) or span.stop > span.start
    }
