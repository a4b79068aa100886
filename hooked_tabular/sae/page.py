"""The page that browses a `Description`. Its script only draws what is worked out here."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
import pandas as pd

from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.system.pages import Page

if TYPE_CHECKING:
    from hooked_tabular.sae.description import Description

MOST_UNITS, MOST_CONCEPTS, MOST_ROWS, MOST_COLUMNS, MOST_LETTERS = 1000, 8, 20, 16, 100
MARK = '<!doctype html>\n<meta name="generator" content="hooked_tabular latents">'
TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)


def render(found: Description, units: Sequence[int] | None, title: str | None) -> Page:
    summary = found.summary()
    firing = summary[summary["frequency"] > 0]
    if units is None:
        strongest = firing.sort_values("correlation", key=abs, ascending=False, kind="stable")
        units = strongest.index[:MOST_UNITS].tolist()
    if not units:
        raise InputError(f"There is no {found.unit} to show: none was chosen, or none fires.")
    if len(units) > MOST_UNITS:
        raise TooLargeError(f"A page shows up to {MOST_UNITS:,} units, not {len(units):,}.")
    top = found.top[found.top[found.unit].isin(units)].groupby(found.unit).head(MOST_ROWS)
    concepts = {
        unit: found.concepts_of(unit).head(MOST_CONCEPTS).dropna(subset="correlation")
        for unit in units
    }
    about = {
        unit: [found.concept_columns[c] for c in frame.index if c in found.concept_columns]
        for unit, frame in concepts.items()
    }
    rows = _rows(found, top, about)
    by_unit = top.groupby(found.unit).groups
    data = [
        {
            "number": unit,
            "frequency": _number(summary["frequency"][unit]),
            "concepts": [
                {"name": name, **{key: _number(x) for key, x in line.items()}}
                for name, line in concepts[unit].to_dict("index").items()
            ],
            "rows": [rows[line] for line in by_unit.get(unit, ())],
        }
        for unit in units
    ]
    roles = found.site.region.roles
    html = TEMPLATES.get_template("page.html").render(
        mark=MARK,
        title=title or f"{found.unit.capitalize()}s at {found.site.name}",
        unit=found.unit,
        n_units=len(summary),
        n_firing=len(firing),
        n_tables=len(found.tables),
        n_vectors=found.n_vectors,
        rows=roles.get("row", "all"),
        tokens=roles.get("token", "all"),
        units=data,
        most_columns=MOST_COLUMNS,
    )
    return Page(html, MARK)


def _rows(
    found: Description, top: pd.DataFrame, about: dict[int, list[Hashable]]
) -> dict[Hashable, dict[str, Any]]:
    """Each line of `top` as text. The columns that a unit's tokens and concepts name come first."""
    rows = {}
    for table, lines in top.groupby("table", sort=False, dropna=False):
        cells = found.cells(table)
        places = {column: i for i, column in enumerate(cells.columns)}
        values = cells.astype(object).to_numpy()
        for unit, own in lines.groupby(found.unit):
            first = [*(c for group in own["columns"] for c in group), *about[unit]]
            columns = [c for c in dict.fromkeys([*first, *places]) if c in places][:MOST_COLUMNS]
            for number, line in own.to_dict("index").items():
                place = line["place"]
                rows[number] = {
                    "activation": _number(line["activation"]),
                    "table": str(table),
                    "row": str(line["row"]),
                    **{key: _text(line[key]) for key in ("role", "token", "label", "prediction")},
                    "columns": [_text(str(column)) for column in columns],
                    "cells": [
                        _text(values[place, places[c]] if place >= 0 else None) for c in columns
                    ],
                    "own": [i for i, column in enumerate(columns) if column in line["columns"]],
                }
    return rows


def _number(value: float) -> float | None:
    return float(f"{value:.4g}") if np.isfinite(value) else None


def _text(value: Any) -> str | None:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    text = str(value)
    if isinstance(value, float | np.floating):
        text = f"{value:.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.5g}"
    return text if len(text) <= MOST_LETTERS else f"{text[: MOST_LETTERS - 1]}…"
