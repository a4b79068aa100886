"""The layout of what a selection of rows and tokens keeps."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from hooked_tabular.core.indices import Span
from hooked_tabular.core.layout import Layout
from hooked_tabular.errors import InputError


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SelectedLayout(Layout):
    """Positions count in what was kept. A role that is not in one piece is a list, not a slice."""

    source: Layout
    rows: np.ndarray
    tokens: np.ndarray

    @classmethod
    def of(cls, layout: Layout, rows: np.ndarray, tokens: np.ndarray) -> SelectedLayout:
        """Given the positions that are kept."""
        context, features = (
            _inside(rows, layout.context_rows),
            _inside(tokens, layout.feature_tokens),
        )
        classes, targets = layout.context_classes, layout.context_targets
        labelled = rows[context] - layout.n_thinking
        kept: dict[str, Any] = {
            "n_thinking": int(_inside(rows, layout.thinking_rows).sum()),
            "n_context": int(context.sum()),
            "n_test": int(_inside(rows, layout.test_rows).sum()),
            "row_ids": layout.row_ids[rows[rows >= layout.n_thinking] - layout.n_thinking],
            "context_classes": None if classes is None else classes[:, labelled],
            "context_targets": None if targets is None else targets[:, labelled],
            "n_cls": int(_inside(tokens, layout.cls_tokens).sum()),
            "token_columns": tuple(
                layout.token_columns[i] for i in tokens[features] - layout.n_cls
            ),
            "has_label": layout.has_label and layout.label_token in tokens,
        }
        same = {field.name: getattr(layout, field.name) for field in fields(Layout)}
        return cls(**same | kept, source=layout, rows=rows, tokens=tokens)

    @property
    def whole(self) -> Layout:
        return self.source

    @property
    def n_rows(self) -> int:
        return len(self.rows)

    @property
    def n_tokens(self) -> int:
        return len(self.tokens)

    @property
    def thinking_rows(self) -> Any:
        return _span(self.rows, self.source.thinking_rows)

    @property
    def context_rows(self) -> Any:
        return _span(self.rows, self.source.context_rows)

    @property
    def test_rows(self) -> Any:
        return _span(self.rows, self.source.test_rows)

    @property
    def cls_tokens(self) -> Any:
        return _span(self.tokens, self.source.cls_tokens)

    @property
    def feature_tokens(self) -> Any:
        return _span(self.tokens, self.source.feature_tokens)

    @property
    def label_token(self) -> int:
        if not self.has_label:
            raise InputError("This selection has no label token.")
        return self.tokens.tolist().index(self.source.label_token)

    @property
    def token_labels(self) -> list[str]:
        labels = self.source.token_labels
        return [labels[i] for i in self.tokens]

    @property
    def row_labels(self) -> np.ndarray:
        return self.source.row_labels[self.rows] if self.n_thinking else self.row_ids

    @property
    def row_coords(self) -> np.ndarray:
        return self.source.row_coords[self.rows] if self.n_thinking else self.row_ids

    @cached_property
    def axis_sizes(self) -> dict[str, int]:
        """Key axes are whole."""
        return super().axis_sizes | {
            "key_row": self.source.n_keys,
            "key_token": self.source.n_tokens,
        }


def _inside(kept: np.ndarray, role: slice) -> np.ndarray:
    return (kept >= role.start) & (kept < role.stop)


def _span(kept: np.ndarray, role: slice) -> Span:
    places = np.flatnonzero(_inside(kept, role)).tolist()
    if not places:
        return slice(0, 0)
    return slice(places[0], places[-1] + 1) if places[-1] - places[0] < len(places) else places
