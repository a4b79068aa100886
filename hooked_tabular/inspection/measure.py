"""What the page shows of each test row, as plain data."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from jaxtyping import Float

from hooked_tabular import attention, lens
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.plots.style import shortened

TOP_ROWS, TOP_TOKENS, TOP_CLASSES = 10, 25, 10
WEIGHTS_AT_ONCE = 2**26


class Measures:
    """Some test rows of a table. Every head axis ends with one more entry, the heads' mean."""

    def __init__(
        self, model: HookedTabularTransformer, table: Table, inputs: Inputs, places: Sequence[int]
    ) -> None:
        self.table, self.places, self.rows = table, places, []
        self.classify, self.layout = model.cfg.task == "classification", model.layouts(inputs)
        size = max(
            1, WEIGHTS_AT_ONCE // (model.cfg.n_layers * model.cfg.n_heads * inputs.n_context)
        )
        for start in range(0, len(places), size):
            part = inputs.with_test_rows(places[start : start + size])
            self.columns = attention.column_attention(model, part)
            self.rows += self._measure(model, part)

    def _measure(self, model: HookedTabularTransformer, part: Inputs) -> list[dict[str, Any]]:
        decoded = model.decode(lens.logit_lens(model, part), part)[:, 0].cpu().numpy()
        weights = _with_mean(attention.attended_rows(model, part))
        tokens = _with_mean(self.columns.stack(site=("layer", "sublayer")).transpose("site", ...))
        votes = _with_mean(attention.label_vote(model, part))
        rows = []
        for i, by_depth in enumerate(decoded.swapaxes(0, 1)):
            row = {"attends": _top(weights[i], TOP_ROWS), "reads": _top(tokens[i], TOP_TOKENS)}
            if self.classify:
                likeliest = np.argsort(-by_depth[-1], kind="stable")[:TOP_CLASSES]
                row["classes"] = likeliest.tolist()
                row["lens"] = _rounded(by_depth[:, likeliest].T)
                row["votes"] = _rounded(votes[i, ..., likeliest[0]])
            else:
                row["lens"], row["votes"] = [by_depth.tolist()], votes[i].tolist()
            rows.append(row)
        return rows

    def data(self, n_rows: int, n_columns: int) -> dict[str, Any]:
        """The first rows, with the first cells of each and of the context rows that they name."""
        table, rows, layout = self.table, self.rows[:n_rows], self.layout["blocks"]
        places = list(self.places[:n_rows])
        named = np.unique([row["attends"]["index"] for row in rows]).tolist()
        context = _records(table.X_context, table.y_context, named, n_columns)
        tests = _records(table.X_test, table.y_test, places, n_columns)
        stage = self.columns.attrs["stage"]
        return {
            "rows": [row | test for row, test in zip(rows, tests, strict=True)],
            "context": dict(zip(named, context, strict=True)),
            "n_test": len(table.X_test),
            "n_context": len(table.X_context),
            "n_columns": len(table.columns),
            "columns": list(map(shortened, table.columns[:n_columns])),
            "target": shortened("target" if table.y_context.name is None else table.y_context.name),
            "classes": None if layout.classes is None else list(map(_cell, layout.classes)),
            "tokens": list(map(shortened, self.layout[stage].token_labels)),
            "token_stage": stage,
            "token_sites": [
                {"layer": layer, "name": f"{stage}.{layer}.{sublayer}"}
                for layer in self.columns["layer"].to_numpy().tolist()
                for sublayer in self.columns["sublayer"].to_numpy()
            ],
            "has_thinking": layout.n_thinking > 0,
        }


def _with_mean(values: xr.DataArray) -> Float[np.ndarray, "row site head ..."]:
    array = values.transpose("row", ...).to_numpy()
    return np.concatenate([array, array.mean(axis=2, keepdims=True)], axis=2)


def _top(weights: Float[np.ndarray, "site head key"], k: int) -> Any:
    top = torch.from_numpy(weights).topk(min(k, weights.shape[-1]))
    return {"index": top.indices.tolist(), "weight": _rounded(top.values.numpy())}


def _rounded(shares: np.ndarray) -> Any:
    return shares.astype(float).round(4).tolist()


def _records(
    x: pd.DataFrame, y: pd.Series | None, places: list[int], n_columns: int
) -> list[dict[str, Any]]:
    cells = x.iloc[places, :n_columns].astype(object).to_numpy().tolist()
    labels = [None] * len(places) if y is None else y.iloc[places].tolist()
    return [
        {
            "id": shortened(row_id),
            "cells": list(map(_cell, row)),
            "label": None if label is None else _cell(label),
            "value": label if isinstance(label, int | float) else None,
        }
        for row_id, row, label in zip(x.index[places], cells, labels, strict=True)
    ]


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "" if np.isnan(value) else f"{value:.10g}" if abs(value) >= 1e4 else f"{value:.5g}"
    return "" if value is None or value is pd.NA or value is pd.NaT else shortened(value)
