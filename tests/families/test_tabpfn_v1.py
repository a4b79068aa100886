"""What is particular to TabPFN v1: its file, its estimator, and a package name that it shares."""

import sys
from fractions import Fraction

import numpy as np
import pytest
import tabpfn
import torch
from helpers import assert_same, make_table
from standins import tabpfn_v1

from hooked_tabular import HookedTabularTransformer, Table
from hooked_tabular.errors import CheckpointError, InputError
from hooked_tabular.upstream.tabpfn_v1 import import_v1
from hooked_tabular.upstream.verify import reference_for, verify


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
def test_predictions_are_those_of_the_estimators_first_member(tiny):
    model, table = tiny("tabpfn-v1"), make_table(150, 30, n_columns=8)
    x, y = np.concatenate([table.X_context, table.X_test]), table.y_context.to_numpy()
    x[:, 1] = np.exp(3 * x[:, 1])
    x[:, 2] = x[:, 2].round()
    x[:, 3], x[:, 5] = 4.0, 7.0
    x[:, 4] *= 1e-4
    x[::9, 5:7] = np.nan
    x[-1, 0] = -1e4
    interface = import_v1("tabpfn.scripts.transformer_prediction_interface")
    theirs = interface.transformer_predict(
        reference_for(model).module,
        torch.tensor(x).float()[:, None],
        torch.tensor(y).float()[:, None],
        150,
        inference_mode=True,
        N_ensemble_configurations=1,
        preprocess_transform="mix",
        feature_shift_decoder=False,
        multiclass_decoder="none",
        **interface.get_params_from_config(tabpfn_v1.TINY),
    )[0]
    assert_same(model.predict_proba(Table(x[:150], y, x[150:])), theirs)
    assert np.ptp(theirs.numpy(), axis=0).max() > 0.01


@pytest.mark.parametrize(
    ("switch", "value", "message"),
    [
        ("efficient_eval_masking", False, "attend to themselves"),
        ("nan_prob_a_reason", 0.1, "nan_prob_a_reason"),
        ("canonical_y_encoder", True, "canonical_y_encoder"),
        ("normalize_with_sqrt", True, "normalize_with_sqrt"),
        ("lr", Fraction(1, 1000), "could run code"),
    ],
)
def test_files_that_we_cannot_follow_are_refused(tmp_path, switch, value, message):
    path = tabpfn_v1.write(tmp_path, "classification", tabpfn_v1.TINY | {switch: value})
    with pytest.raises(CheckpointError, match=message):
        HookedTabularTransformer.from_pretrained(path)


def test_a_table_that_is_too_wide_is_refused(tiny):
    with pytest.raises(InputError, match="21 columns.*at most 20"):
        tiny("tabpfn-v1")(make_table(n_columns=21))


def test_its_release_is_used_beside_the_installed_one(tiny):
    before = {name for name in sys.modules if name.startswith("tabpfn")}
    assert verify(tiny("tabpfn-v1")).against == "tabpfn 0.1.11"
    assert sys.modules["tabpfn"] is tabpfn
    assert before == {name for name in sys.modules if name.startswith("tabpfn")}


def test_a_missing_release_comes_with_its_install_command(command, tiny_path, monkeypatch):
    path = tiny_path("tabpfn-v1")
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if "references" not in entry])
    assert 'tabpfn==0.1.11" tabpfn==0.1.11' in command("verify", path)
