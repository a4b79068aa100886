"""The study from end to end, through Python and the command line."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import assert_same, make_table

from hooked_tabular import ablations
from hooked_tabular.effects import causal_effects
from hooked_tabular.errors import InputError
from hooked_tabular.studies import self_repair

QUICK = self_repair.Settings(n_donors=2, n_resamples=50)
SMALL = ["--n-context", "60", "--n-test", "10"]


@pytest.fixture
def tables():
    return {f"t{i}": make_table(n_test=8, n_columns=2 + i, n_classes=2, seed=i) for i in range(4)}


def write_csv(path, n_classes):
    table = make_table(80, n_classes=n_classes)
    table.X_context.assign(y=table.y_context).to_csv(path, index=False)
    return path


def test_the_results_are_normalised_causal_effects(model, tables, tmp_path, all_pooled):
    study = self_repair.run(model, tables, tmp_path, QUICK, progress=False)
    record = json.loads((tmp_path / "run.json").read_text())
    written = pd.read_csv(tmp_path / "effects.csv")
    assert list(written) == ["table", "layer", "te", "de", "ce", "region", "pooled"]
    assert len(written) == 4 * model.cfg.n_layers
    assert record["model"]["weights_sha256"] == model.weights_hash()

    donors = [tables[name] for name in record["donors"]["t2"]]
    direct = causal_effects(model, tables["t2"], ablations.Resample(donors, seed=0))
    for kind in ("te", "de", "ce"):
        expected = direct[kind].mean("donor") / abs(direct["clean"])
        assert_same(written.query("table == 't2'")[kind], expected)

    page = study.report.read_text(encoding="utf-8")
    assert study.verdict.headline in page
    assert "Self-test failed" not in page
    assert ("Whole writes frozen" in page) == (model.blocks[0].mlp.post_norm is not None)
    assert page.count('src="data:image/png') == page.count("src=") == 3


def test_the_users_text_stays_text(tiny, tables, tmp_path):
    hostile = {"=1+1": tables["t0"], "<script>$x^": tables["t1"]}
    study = self_repair.run(tiny(), hostile, tmp_path, QUICK, "<script>", progress=False)
    assert "<script>" not in study.report.read_text(encoding="utf-8")
    for file in ("effects.csv", "effects_by_donor.csv"):
        assert "'=1+1" in (tmp_path / file).read_text()
    assert study.verdict.headline == "Too few tables for a verdict."


def test_another_run_is_never_overwritten(tiny, tables, tmp_path):
    model, two = tiny(), {name: tables[name] for name in ("t0", "t1")}
    self_repair.run(model, two, tmp_path / "a", QUICK, progress=False)
    first = (tmp_path / "a/effects.csv").read_bytes()
    self_repair.run(model, dict(reversed(two.items())), tmp_path / "a", QUICK, progress=False)
    with pytest.raises(InputError, match="differs in its tables"):
        self_repair.run(model, two | {"t1": tables["t2"]}, tmp_path / "a", QUICK)
    model.blocks[0].mlp.W_in.data *= 2
    with pytest.raises(InputError, match="differs in its model, settings"):
        self_repair.run(model, two, tmp_path / "a")
    with pytest.raises(InputError, match="holds other files"):
        self_repair.run(model, two, tmp_path, QUICK)
    assert (tmp_path / "a/effects.csv").read_bytes() == first


def test_without_files_it_runs_on_scikit_learns_tables(command, tmp_path, capsys):
    assert command("self-repair", "--out", tmp_path, *SMALL) == 0
    effects = pd.read_csv(tmp_path / "effects.csv")
    assert set(effects["table"]) == {"breast_cancer", "diabetes", "digits", "iris", "wine"}
    assert np.allclose(effects.query("layer == 5")["ce"], 0)
    assert "report.html" in capsys.readouterr().out


def test_a_lone_file_borrows_donors_and_picks_its_model(command, tmp_path):
    file = write_csv(tmp_path / "prices.csv", n_classes=0)
    assert command("self-repair", file, "--donors", 2, "--out", tmp_path / "out") == 0
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["model_name"] == "mini-regressor"
    assert [name.split("/")[0] for name in record["donors"]["prices"]] == ["scikit-learn"] * 2


def test_bad_input_is_one_line_and_writes_nothing(command, tmp_path):
    good, bad = write_csv(tmp_path / "good.csv", 2), write_csv(tmp_path / "bad.csv", 1)
    out = ["--out", tmp_path / "out"]
    assert "bad: The context has only one class" in command("self-repair", bad, *out)
    assert "no column 'z'" in command("self-repair", good, "--target", "z", *out)
    assert "given twice" in command("self-repair", good, good, *out)
    assert "neither a model name" in command("self-repair", "--model", "nope", *out)
    assert not (tmp_path / "out").exists()


def test_the_train_command_makes_a_model_that_loads(command, tmp_path):
    sizes = ["--layers", 1, "--width", 8, "--heads", 2]
    assert command("train", "regression", "--steps", 2, *sizes, "--out", tmp_path / "m") == 0
    assert command("self-repair", "--model", tmp_path / "m", *SMALL, "--out", tmp_path / "o") == 0
    assert "task must be" in command("train", "clustering", "--out", tmp_path / "n")


def test_help_does_not_import_torch():
    script = "import sys, hooked_tabular.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("unit", "family", "n_classes"),
    [("sublayer", "mitra", 3), ("head", "limix-2m", 0), ("head", "tabicl-v2", 2)],
)
def test_smaller_units(tiny, tmp_path, all_pooled, no_drawing, unit, family, n_classes):
    model = tiny(family, "classification" if n_classes else "regression")
    tables = {f"t{i}": make_table(n_classes=n_classes, seed=i) for i in range(4)}
    study = self_repair.run(model, tables, tmp_path, replace(QUICK, unit=unit), progress=False)
    donors = json.loads((tmp_path / "run.json").read_text())["donors"]["t1"]
    direct = causal_effects(
        model, tables["t1"], ablations.Resample([tables[d] for d in donors]), unit
    )
    expected = (direct["ce"].mean("donor") / abs(direct["clean"])).to_series()
    written = (
        pd.read_csv(tmp_path / "effects.csv").query("table == 't1'").set_index(expected.index.names)
    )
    assert list(written.index) == list(expected.index)
    assert_same(written["ce"], expected)
    # Only what no sublayer follows is left out of the fits.
    n_last = {"mitra": 1, "limix-2m": model.cfg.n_heads, "tabicl-v2": 0}[family]
    assert pd.read_csv(tmp_path / "fits.csv")["unit"].nunique() == len(expected) - n_last
    assert "Self-test failed" not in study.report.read_text(encoding="utf-8")


def test_the_command_takes_a_unit(command, tmp_path):
    file = write_csv(tmp_path / "grades.csv", n_classes=3)
    options = [file, "--donors", 1, *SMALL, "--out", tmp_path / "out", "--unit"]
    assert "unit must be" in command("self-repair", *options, "neuron")
    assert command("self-repair", *options, "sublayer") == 0
    assert len(pd.read_csv(tmp_path / "out/effects.csv")) == 18
