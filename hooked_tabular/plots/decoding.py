"""Figures of what lenses and probes read at each depth."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError
from hooked_tabular.lens.logit import Outputs
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.plots.lines import curves
from hooked_tabular.plots.pooling import about, line

DEPTH = "depth (0 is the embedding)"
MOST_CLASSES = 10
PROBE_SERIES = {
    "score": "probe",
    "untrained": "untrained network",
    "shuffled": "shuffled targets",
    "inputs": "inputs alone",
    "answer": "answer alone",
    "both": "inputs and answer",
    "train": "probe, on its training rows",
}
"""What a figure calls each variable of a probe's result."""
LOWEST_R2 = -0.5


def lens(
    outputs: Outputs | xr.Dataset,
    model: HookedTabularTransformer | None = None,
    table: Table | Inputs | None = None,
    row: Hashable | None = None,
) -> Figure:
    """What the logit lens or a tuned lens gave for this model and table.

    It shows how well each depth predicts the test rows' labels or, given the id of a `row`, that
    row's prediction. Of more than ten classes, the commonest or the likeliest ten are drawn. The
    result for many tables needs no other argument, and gives the score by depth.
    """
    if isinstance(outputs, xr.Dataset):
        if "score" not in outputs or row is not None:
            raise InputError("Of many tables the score is drawn, which needs labels and no row=.")
        title = "What the lens reads at each depth" + about(outputs)
        return curves({title: line("lens", outputs["score"])}, DEPTH, "score")
    if model is None or table is None:
        raise InputError("A lens's outputs for one table need the model and that table too.")
    inputs = model.encode(table).single()
    classify = model.cfg.task == "classification"
    n_outputs = len(inputs.classes[0]) if classify else model.cfg.d_out
    if getattr(outputs, "shape", ())[1:] != (1, inputs.n_test, n_outputs):
        raise InputError("Expected a lens's [depth, 1, test_row, output] for this model and table.")
    decoded = model.decode(outputs, inputs)[:, 0].detach().cpu().numpy()
    names = inputs.original_labels(inputs.classes[0]) if classify else ()
    if row is not None:
        return _one_row(decoded, list(map(str, names)), inputs, row)
    if inputs.y_test is None:
        raise InputError("The table has no y_test to score against. Choose one test row with row=.")
    if not classify:
        errors = decoded - inputs.original_labels(inputs.y_test[0])
        frame = _lines({"lens": np.sqrt(np.square(errors).mean(axis=1))})
        return curves({"Error in the target's units": frame}, DEPTH, "root mean square")
    truth = inputs.class_index(inputs.y_test)[0].cpu().numpy()
    right = decoded.argmax(axis=-1) == truth
    chance = decoded[:, np.arange(len(truth)), truth]
    commonest = sorted(pd.Series(truth).value_counts().index[:MOST_CLASSES])
    groups = {"all rows": truth >= 0} | {f"class {names[c]}": truth == c for c in commonest}
    panels = {
        title: _lines({name: values[:, rows].mean(axis=1) for name, rows in groups.items()})
        for title, values in (("Predicted right", right), ("Probability of the label", chance))
    }
    return curves(panels, DEPTH, "mean over test rows", floor=-0.05)


def _one_row(decoded: np.ndarray, classes: list[str], inputs: Inputs, row: Hashable) -> Figure:
    [place] = inputs.test_places([row])
    title, values = f"Test row {row}", decoded[:, place]
    truth = None if inputs.y_test is None else inputs.original_labels(inputs.y_test[0])[place]
    if not classes:
        series = {"prediction": values} | ({} if truth is None else {"truth": 0 * values + truth})
        return curves({title: _lines(series)}, DEPTH, "target")
    likeliest = np.argsort(-values[-1])[:MOST_CLASSES]
    frame = _lines({f"class {classes[c]}": values[:, c] for c in likeliest})
    title += "" if truth is None else f", of class {truth}"
    return curves({title: frame}, DEPTH, "probability", floor=-0.05)


def probes(result: xr.Dataset) -> Figure:
    """The result of `probes.probe` beside its controls, with a panel for each target."""
    if not isinstance(result, xr.Dataset) or "site" not in result.dims or "score" not in result:
        raise InputError("Expected what probes.probe returns, with its site dimension.")
    targets = result["target"].to_numpy() if "target" in result.dims else ()
    parts = {str(name): result.isel(target=i) for i, name in enumerate(targets)} or {"": result}
    panels, any_r2 = {}, False
    for name, part in parts.items():
        is_r2 = bool(part["mse"].notnull().any())
        title = ": ".join(filter(None, [name, "R²" if is_r2 else "balanced accuracy"]))
        series = {
            shown: part[key].broadcast_like(part["site"]) for key, shown in PROBE_SERIES.items()
        }
        panels[title] = pd.concat(line(shown, values) for shown, values in series.items())
        any_r2 = any_r2 or is_r2
    sites = result["site"].to_numpy().tolist()
    by_depth = sites == [
        *(f"blocks.{i}.hook_resid_pre" for i in range(len(sites) - 1)),
        f"blocks.{len(sites) - 2}.hook_resid_post",
    ]
    figure = curves(
        panels, DEPTH if by_depth else "", about(result).strip(), LOWEST_R2 if any_r2 else -0.05
    )
    if not by_depth:
        figure.set_figheight(1.4 * figure.get_figheight())
        for ax in figure.axes:
            ax.set_xticks(range(len(sites)), sites, fontsize=8, rotation=90)
    return figure


def _lines(series: Mapping[str, np.ndarray | xr.DataArray]) -> pd.DataFrame:
    return pd.concat(
        pd.DataFrame({"series": name, "x": range(len(values)), "mean": np.asarray(values)})
        for name, values in series.items()
    )
