"""The Looking Glass and layer-dynamics studies, on tiny models."""

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, make_table
from sklearn.metrics import roc_auc_score

from hooked_tabular import plots
from hooked_tabular.effects import causal_effects
from hooked_tabular.lens import TunedLens
from hooked_tabular.studies import intervals, layer_dynamics, looking_glass
from hooked_tabular.studies.looking_glass.experiments import Experiments


def test_layer_dynamics(model, tmp_path, no_drawing):
    tables = {f"t{i}": make_table(n_test=12, n_classes=2, seed=i) for i in range(2)}
    settings = layer_dynamics.Settings(lens_tables=2, lens_steps=2)
    results = layer_dynamics.run(model, tables, tmp_path, settings, progress=False).results
    table, lines = tables["t1"], results.query("table == 't1'")

    def values(panel, series):
        return lines[(lines["panel"] == panel) & (lines["series"] == series)]["value"].to_numpy()

    effects = causal_effects(model, table)
    skipped = (effects["clean"] - effects["te"]) / abs(effects["clean"])
    assert_same(values("median margin over |clean|", "skipped"), skipped, 1e-3)
    assert_same(
        [values("median margin over |clean|, skipped", layer)[-1] for layer in range(3)],
        skipped,
        1e-3,
    )
    resid, layout = model.input_to_embed(table)
    for series, order in (("repeated", [0, 1, 1, 2]), ("swapped with the next", [0, 2, 1])):
        output = model.unembed(model.run_blocks(resid, layout, order), layout)[0]
        assert values("AUC", series)[1] == pytest.approx(
            roc_auc_score(table.y_test, output[:, 1] - output[:, 0])
        )
    norms = (
        model.run_with_cache(table, rows="test", tokens="label")[1].accumulated_resid().norm(dim=-1)
    )
    assert_same(
        values("norm of the stream, over clean", "skipped"),
        (norms[:-1] / norms[1:]).mean(dim=(1, 2, 3)),
    )
    assert TunedLens.load(tmp_path / "tuned_lens.safetensors", model)


# One of each layout: pairs of columns, thinking rows, single columns, and one vector for a row.
@pytest.mark.parametrize(
    "regressor", ["tabpfn-v2", "tabpfn-v2.5", "mitra", "tabpfn-v3"], indirect=True
)
def test_looking_glass(regressor, tmp_path, no_drawing):
    settings = looking_glass.Settings(n_seeds=1, n_context=100, n_test=100, max_probe_depth=1)
    study = looking_glass.run(regressor, tmp_path, settings, progress=False)
    assert np.isfinite(study.results["value"]).all()
    page = study.report.read_text(encoding="utf-8")
    assert (page.count("<img"), len(study.claims)) == (8, 11)
    control = study.results.query("experiment == 'intermediates' and series == 'inputs and answer'")
    assert (control["value"] > 0.95).all()  # z − c is the intermediate

    table, alpha, tokens = Experiments(regressor, settings, 0)._switch
    assert_same(table.y_test, alpha * (table.X_test["x"] + table.X_test["y"]))
    labels = regressor.layouts(table)["blocks"].token_labels
    kept = " + ".join(labels[token] for token in tokens).split(" + ")
    assert kept in (["x", "y", "<label>"], ["<label>"])
    assert ("x" in kept) == (len(labels) > 2)  # unless they share a token with the switch


def test_the_commands(command, tiny_path, tmp_path):
    small = ["--n-context", 100, "--n-test", 100]
    model = ["--model", tiny_path("limix-2m"), *small]
    assert command("looking-glass", *model, "--seeds", 2, "--out", tmp_path / "a") == 0
    assert (
        command(
            "layer-dynamics",
            *model,
            "--task",
            "regression",
            "--lens-tables",
            2,
            "--out",
            tmp_path / "b",
        )
        == 0
    )
    assert [len(list((tmp_path / name).glob("*.png"))) for name in "ab"] == [8, 5]
    assert pd.read_csv(tmp_path / "a/results.csv")["seed"].nunique() == 2
    assert "R²" in set(pd.read_csv(tmp_path / "b/results.csv")["panel"])
    assert "not for regression" in command(
        "looking-glass", "--model", "mini-classifier", "--out", tmp_path / "c"
    )
    assert "differs in its study" in command("layer-dynamics", *small, "--out", tmp_path / "a")


def test_intervals_are_students():
    lines = pd.DataFrame({"x": [0, 0, 0], "value": [1.0, 2.0, 3.0]})
    [(mean, low, high)] = intervals.over_repeats(lines, ["x"])[["mean", "low", "high"]].to_numpy()
    assert (mean, high - mean, mean - low) == pytest.approx((2, 2.484, 2.484), abs=1e-3)


def test_figures_keep_text_as_text():
    frame = pd.DataFrame({"series": ["$a^", "$b_$"], "x": 0, "mean": 1.0, "low": 0.0, "high": 2.0})
    figure = plots.curves({r"$\nonsense$": frame}, "depth", "R²")
    figure.draw_without_rendering()
    assert figure.axes[0].get_title() == r"$\nonsense$"
