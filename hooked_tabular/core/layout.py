"""What each row and token of a residual stream stands for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_tabular.errors import InputError, check_choice, nearest, some

Resid = Float[Tensor, "batch row token d_model"]
Indices = int | slice | Sequence[int] | np.ndarray | Tensor
Rows = Literal["thinking", "context", "test"] | Indices | None
Tokens = Literal["features", "label", "cls"] | Indices | None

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
    n_context: int
    n_test: int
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
    member: int | None = None
    """Inside an attached estimator, the number of the ensemble member that is running."""
    stage: str = "blocks"
    dropped_columns: tuple[Hashable, ...] = ()
    """The columns that the network does not see."""
    n_thinking: int = 0
    n_inducing: int = 0
    n_cls: int = 0
    has_label: bool = True

    def __repr__(self) -> str:
        member = "" if self.member is None else f", ensemble member {self.member}"
        rows = (f"{role} {span.start}:{span.stop}" for role, span in self.row_roles.items())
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
    def n_keys(self) -> int:
        """The rows that sample attention reads: thinking, then context."""
        return self.n_thinking + self.n_context

    @property
    def n_rows(self) -> int:
        return self.n_keys + self.n_test

    @property
    def n_tokens(self) -> int:
        return self.n_cls + len(self.token_columns) + self.has_label

    @property
    def thinking_rows(self) -> slice:
        return slice(0, self.n_thinking)

    @property
    def context_rows(self) -> slice:
        return slice(self.n_thinking, self.n_keys)

    @property
    def test_rows(self) -> slice:
        return slice(self.n_keys, self.n_rows)

    @property
    def cls_tokens(self) -> slice:
        return slice(0, self.n_cls)

    @property
    def feature_tokens(self) -> slice:
        return slice(self.n_cls, self.n_cls + len(self.token_columns))

    @property
    def label_token(self) -> int:
        if not self.has_label:
            raise InputError("This stage has no label token.")
        return self.n_tokens - 1

    @property
    def token_labels(self) -> list[str]:
        features = [" + ".join(map(str, group)) for group in self.token_columns]
        return [f"<cls {i}>" for i in range(self.n_cls)] + features + ["<label>"] * self.has_label

    @property
    def row_labels(self) -> np.ndarray:
        """`row_ids`, after a name for each thinking row."""
        thinking = np.array([f"<thinking {i}>" for i in range(self.n_thinking)], dtype=object)
        return np.concatenate([thinking, self.row_ids]) if self.n_thinking else self.row_ids

    def tokens_of(self, column: Hashable) -> list[int]:
        """The tokens that were embedded from a column.

        There are none if it was dropped, or in a stage where each row is one vector.
        """
        if column not in self.columns:
            raise InputError(f"No column {column!r}. Nearest: {nearest(column, self.columns)}.")
        return [self.n_cls + i for i, group in enumerate(self.token_columns) if column in group]

    @property
    def row_roles(self) -> dict[str, slice]:
        """The rows of each role that this stage has."""
        roles = {
            "thinking": self.thinking_rows,
            "context": self.context_rows,
            "test": self.test_rows,
        }
        return {role: span for role, span in roles.items() if span.stop > span.start}

    @property
    def token_roles(self) -> dict[str, slice]:
        """The tokens of each role that this stage has."""
        label = slice(self.feature_tokens.stop, self.n_tokens)
        roles = {"cls": self.cls_tokens, "features": self.feature_tokens, "label": label}
        return {role: span for role, span in roles.items() if span.stop > span.start}

    @property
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
        classes = self.context_classes
        return replace(
            self,
            n_batch=n,
            n_classes=self.n_classes and self.n_classes * n,
            context_classes=None if classes is None else classes.expand(n, -1),
        )

    def row_indices(self, rows: Rows) -> Int[Tensor, " selected"]:
        """The positions that a role or an index picks on the row axis."""
        return positions("rows", rows, self.row_roles, self.n_rows)

    def token_indices(self, tokens: Tokens) -> Int[Tensor, " selected"]:
        """The positions that a role or an index picks on the token axis."""
        return positions("tokens", tokens, self.token_roles, self.n_tokens)


def positions(
    argument: str, choice: str | Indices | None, roles: dict[str, slice], size: int
) -> Int[Tensor, " selected"]:
    """The positions that a role or an index picks on an axis of this size; never none."""
    if isinstance(choice, str):
        check_choice(argument, choice, roles)
        choice = roles[choice]
    index = choice.cpu().numpy() if isinstance(choice, Tensor) else choice
    try:
        picked = np.arange(size)[ALL if index is None else index,]
    except IndexError as error:
        raise InputError(f"{argument}={choice!r} cannot index {size} {argument}: {error}") from None
    if picked.size == 0:
        raise InputError(f"{argument}={choice!r} selects nothing.")
    return torch.tensor(picked.reshape(-1).tolist())
