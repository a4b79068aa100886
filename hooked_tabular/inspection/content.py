"""All that the page shows, as plain data."""

from collections import Counter
from typing import Any

import numpy as np

from hooked_tabular.data.files.written import Written
from hooked_tabular.influence.ensemble import Ensemble
from hooked_tabular.influence.of_columns import typical_places
from hooked_tabular.inspection.causes import causes
from hooked_tabular.inspection.cells import Cells, text
from hooked_tabular.inspection.inside import Inside


class Content:
    """It measures an ensemble's test rows once, and then gives any part of them."""

    def __init__(self, ensemble: Ensemble, written: Written | None, progress: bool) -> None:
        assert ensemble.table is not None
        self.ensemble, self.table = ensemble, ensemble.table
        self.context = Cells(self.table.X_context, self.table.y_context, written)
        self.tests = Cells(self.table.X_test, self.table.y_test, written)
        self.inside = Inside(ensemble)
        rows, self.reasons = causes(ensemble, progress)
        self.rows = [row | self.inside.row(i, row.get("classes")) for i, row in enumerate(rows)]

    def data(self, n_rows: int, n_columns: int) -> dict[str, Any]:
        """The first rows, with the first cells of each and of the context rows that they name."""
        table, rows, places = self.table, self.rows[:n_rows], range(n_rows)
        parts = [row[name] for row in rows for name in ("attends", "pushes") if row[name]]
        named = sorted({int(i) for part in parts for i in np.ravel(part["index"])})
        explained = sorted({j for row in rows if row["shares"] for j in row["shares"]["index"]})
        typical, unseen = typical_places(table), self.ensemble.unseen_columns
        return self.inside.shared() | {
            "rows": _keyed(rows, self.tests.records(places, n_columns)),
            "context": dict(zip(named, self.context.records(named, n_columns), strict=True)),
            "n_context": len(table.X_context),
            "n_shown": n_columns,
            "columns": list(map(text, table.columns)),
            "dropped": [j for j, name in enumerate(table.columns) if name in unseen],
            "explained": {
                j: {
                    "typical": self.context.of(table.columns[j], [typical[j]])[0],
                    "cells": self.tests.of(table.columns[j], places),
                }
                for j in explained
            },
            "target": "target" if table.y_context.name is None else text(table.y_context.name),
            "classes": self._class_names(),
            "reasons": self.reasons,
        }

    def _class_names(self) -> Any:
        """Each as the first context row of that class has it."""
        if self.ensemble.classes is None:
            return None
        first = np.unique(self.ensemble.y_context.numpy(), return_index=True)[1]
        return self.context.labels(first.tolist())


def _keyed(rows: list[dict], records: list[dict]) -> list[dict]:
    """With the `key` that names a row in the page's address: its id, made unique."""
    counts: Counter[str] = Counter()
    for record in records:
        counts[record["id"]] += 1
        record["key"] = record["id"] + (f"~{n}" if (n := counts[record["id"]]) > 1 else "")
    return [row | record for row, record in zip(rows, records, strict=True)]
