"""`predict` and `predict_proba` against the publishers' estimators with one member."""

import sys
from unittest.mock import MagicMock

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same, table_for
from standins import FAMILIES_AND_TASKS

from hooked_tabular import Table
from hooked_tabular.upstream.reference import import_alone
from hooked_tabular.upstream.tabicl import V1_SWITCHES


def fit_tabicl(path, task, x, y, monkeypatch):
    from tabicl import TabICLClassifier, TabICLRegressor

    if "v1" in path.parent.name:  # the estimator needs the switches that v1 files predate
        content = torch.load(path)
        path = path.parent.parent / "tabicl-with-switches.ckpt"
        torch.save(content | {"config": V1_SWITCHES | content["config"]}, path)
    kind = TabICLClassifier if task == "classification" else TabICLRegressor
    return kind(n_estimators=1, model_path=path, allow_auto_download=False, device="cpu").fit(x, y)


def fit_tabfm(path, task, x, y, monkeypatch):
    import tabfm

    module = tabfm.tabfm_v1_0_0_pytorch.load(task, str(path.parent), dtype=None, use_cache=False)
    kind = tabfm.TabFMClassifier if task == "classification" else tabfm.TabFMRegressor
    return kind(module, n_estimators=1, use_amp=False).fit(
        pd.DataFrame(x), y
    )  # imputes frames only


def fit_mitra(path, task, x, y, monkeypatch):
    for name in ("transformers", "transformers.optimization"):  # schedulers, for fine-tuning only
        monkeypatch.setitem(sys.modules, name, MagicMock())
    interface = import_alone("autogluon.tabular.models.mitra.sklearn_interface")
    kind = interface.MitraClassifier if task == "classification" else interface.MitraRegressor
    plain = dict.fromkeys(
        ("fine_tune", "random_mirror_x", "random_mirror_regression", "verbose"), False
    )
    estimator = kind(hf_model=str(path.parent), device="cpu", **plain)
    estimator.fit(x, y, x[:20].copy(), y[:20])
    estimator.trainers[0].cfg.hyperparams["precision"] = "float32"
    return estimator


FITTERS = {"tabicl-v1": fit_tabicl, "tabicl-v2": fit_tabicl, "tabfm": fit_tabfm, "mitra": fit_mitra}


@pytest.mark.filterwarnings("ignore:In CPU autocast", "ignore:'pin_memory'")
@pytest.mark.parametrize(("family", "task"), [c for c in FAMILIES_AND_TASKS if c[0] in FITTERS])
def test_predictions_match_on_a_numeric_table(tiny, tiny_path, family, task, monkeypatch):
    table = table_for(task, n_context=150, n_test=30, n_columns=8)
    x = np.concatenate([table.X_context, table.X_test])
    x[:, 1] = np.exp(3 * x[:, 1])  # outliers, for the clipping
    x[:, 2] = x[:, 2].round()
    x[:, 3] = 4.0
    x[:, 4] *= 1e-4
    x[:, 5] = 7.0
    x[::9, 5:7] = np.nan
    x[-1, 0] = -1e4
    y = table.y_context.to_numpy().astype(int if task == "classification" else float)
    estimator = FITTERS[family](tiny_path(family, task), task, x[:150].copy(), y, monkeypatch)

    model, ours = tiny(family, task), Table(x[:150], y, x[150:])
    prediction = np.asarray(estimator.predict(x[150:].copy()), dtype=float)
    assert_same(model.predict(ours), prediction)
    if task == "classification":
        prediction = estimator.predict_proba(x[150:].copy())
        assert_same(model.predict_proba(ours), prediction)
    assert np.ptp(prediction, axis=0).max() > 0.01
