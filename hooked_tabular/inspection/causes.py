"""The page's first view: each test row's prediction, and the rows and columns behind it."""

from typing import Any

import numpy as np
import xarray as xr

from hooked_tabular.errors import InputError, TooLargeError
from hooked_tabular.influence.ensemble import Ensemble
from hooked_tabular.influence.of_columns import shapley_values
from hooked_tabular.influence.of_rows import row_influence
from hooked_tabular.influence.request import Request, Scorer

ROWS_EACH_WAY, TOP_COLUMNS, TOP_CLASSES = 6, 100, 10
CONFIRMED_EACH_WAY = 3
LARGE_CONTEXT = 1000
"""With more rows, only the strongest each way is confirmed: each removal is a long pass."""


def by_interest(ensemble: Ensemble) -> np.ndarray:
    """The test rows' places: the wrong ones from the surest down, then the least sure."""
    decoded, y = ensemble.decode(ensemble.outputs), ensemble.y_test
    if ensemble.classes is None:
        errors = np.zeros(len(decoded)) if y is None else decoded - ensemble.to_units(y).numpy()
        return np.argsort(-abs(errors), kind="stable")
    sure, wrong = decoded.max(axis=1), y is not None and decoded.argmax(axis=1) != y.numpy()
    return np.argsort(np.where(wrong, -sure, sure), kind="stable")


def causes(ensemble: Ensemble, progress: bool) -> tuple[list[dict[str, Any]], list[str]]:
    """Plain data for each test row, and the reason for any part that this model cannot give."""
    scorer, reasons = Scorer(ensemble, Request(of="prediction")), []
    rows: list[dict[str, Any]] = [{"pushes": None, "shares": None} for _ in ensemble.test_ids]
    parts = {
        "pushes": lambda: map(_pushes, row_influence("gradient", _extremes, scorer, progress)),
        "shares": lambda: map(_shares, shapley_values(None, None, 0, scorer, progress)),
    }
    for name, measure in parts.items():
        try:
            for row, part in zip(rows, measure(), strict=True):
                row[name] = part
        except (InputError, TooLargeError) as error:
            reasons.append(str(error))
    decoded = ensemble.decode(scorer.ensemble.outputs)
    return [row | _prediction(ensemble, decoded, i) for i, row in enumerate(rows)], reasons


def _extremes(values: np.ndarray) -> np.ndarray:
    k = CONFIRMED_EACH_WAY if values.shape[1] <= LARGE_CONTEXT else 1
    return np.delete(np.argsort(values, axis=1), slice(k, -k), axis=1)


def _prediction(ensemble: Ensemble, decoded: np.ndarray, place: int) -> dict[str, Any]:
    y = ensemble.y_test
    if ensemble.classes is None:
        truth = None if y is None else ensemble.to_units(y)[place].item()
        return {"prediction": float(decoded[place]), "truth": truth}
    truth = None if y is None else int(y[place])
    shown = np.argsort(-decoded[place], kind="stable")[:TOP_CLASSES].tolist()
    if truth is not None and truth not in shown:
        shown[-1] = truth
    chances = decoded[place, shown].tolist()
    return {"prediction": shown[0], "truth": truth, "classes": shown, "chances": chances}


def _pushes(influence: xr.DataArray) -> dict[str, Any]:
    """The strongest rows each way, and the confirmed ones even if they turned out weak."""
    values, exact = influence.to_numpy(), influence["exact"].to_numpy()
    order, shown = np.argsort(-values, kind="stable"), exact.copy()
    shown[order[:ROWS_EACH_WAY]] = shown[order[-ROWS_EACH_WAY:]] = True
    places = order[shown[order]]
    return {
        "index": places.tolist(),
        "value": _numbers(values[places]),
        "estimate": _numbers(influence["estimate"].to_numpy()[places]),
        "exact": exact[places].tolist(),
        "error": _numbers([influence["error"].item()])[0],
        "score": _numbers([influence["score"].item()])[0],
    }


def _shares(influence: xr.DataArray) -> dict[str, Any]:
    values = influence.to_numpy()
    places = np.argsort(-abs(values), kind="stable")[:TOP_COLUMNS]
    return {
        "index": places.tolist(),
        "value": _numbers(values[places]),
        "exact": bool(influence["exact"]),
        "from": influence["background_score"].item(),
        "to": influence["score"].item(),
    }


def _numbers(values: Any) -> list[float | str]:
    """JSON has no infinity, and JavaScript's `Number` reads these words."""
    words = {np.inf: "Infinity", -np.inf: "-Infinity"}
    return [float(x) if np.isfinite(x) else words.get(x, "NaN") for x in values]
