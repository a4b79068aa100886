"""`predict` is one member of the publisher's default ensemble, less added columns and shuffles."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, table_for
from safetensors.torch import save_file
from sklearn.preprocessing import QuantileTransformer
from tabpfn import TabPFNClassifier, TabPFNRegressor

from hooked_tabular import HookedTabularTransformer, Inputs, Table
from hooked_tabular.core.config import TASKS
from hooked_tabular.data import reshaping
from hooked_tabular.errors import InputError
from hooked_tabular.model.loading.registry import BUNDLED_NAMES
from hooked_tabular.upstream.verify import reference_for

# Of the ensemble's two recipes, these have the second: no transform. The rest have the first.
SECOND = [("tabpfn-v2", "classification"), ("tabpfn-v2.5", "classification")]


def skewed(task):
    table = table_for(task, n_context=200, n_columns=4)
    x = np.concatenate([table.X_context, table.X_test])
    x[:, 0], x[:, 2] = np.exp(x[:, 0]), (2 * x[:, 2]).round()
    x[3, 1] = 500.0  # beyond the classifier's soft clip
    x[::7, 3] = np.nan
    x[-1, 0] = 1e3
    return Table(x[:200], table.y_context.to_numpy(), x[200:])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("version", ["2", "2.5", "2.6", "3", "3.5"])
def test_tabpfn(version, task, tiny, tiny_path):
    family, table = f"tabpfn-v{version}", skewed(task)
    kind = TabPFNClassifier if task == "classification" else TabPFNRegressor
    exact = {"n_estimators": 1, "inference_precision": torch.float32, "device": "cpu"}
    estimator = kind(model_path=tiny_path(family, task), **exact)
    defaults = estimator.fit(table.X_context, table.y_context).inference_config_
    member = defaults.PREPROCESS_TRANSFORMS[1 if (family, task) in SECOND else 0]
    nothing_added = {
        "PREPROCESS_TRANSFORMS": [
            replace(member, append_original=False, global_transformer_name=None)
        ],
        "FINGERPRINT_FEATURE": False,
        "POLYNOMIAL_FEATURES": "no",
    }
    unshuffled = {"FEATURE_SHIFT_METHOD": None, "CLASS_SHIFT_METHOD": None}
    estimator.set_params(inference_config=nothing_added | unshuffled)
    estimator.fit(table.X_context, table.y_context)
    model, method = tiny(family, task), "predict" if task == "regression" else "predict_proba"
    ours = getattr(model, method)(table)
    assert_same(ours, getattr(estimator, method)(table.X_test))
    assert np.ptp(ours, axis=0).max() > 0.01
    model.cfg.column_transform = None
    assert (gap(getattr(model, method)(table), ours) > CLEARLY) == (member.name != "none")


@pytest.mark.parametrize("family", ["limix-2m", "limix-16m"])
def test_limixs_regressor_takes_uniform_quantiles_and_its_classifier_none(family, tiny):
    model, table = tiny(family, "regression"), skewed("regression")
    quantiles = QuantileTransformer(n_quantiles=40, subsample=200).fit(table.X_context.to_numpy())
    x = quantiles.transform(np.concatenate([table.X_context, table.X_test]))
    y = table.y_context.to_numpy()
    inputs = Inputs(torch.tensor(x).float()[None], torch.tensor((y - y.mean()) / y.std())[None])
    theirs = reference_for(model).run(inputs)[0].flatten().numpy() * y.std() + y.mean()
    assert_same(model.predict(table), theirs)
    assert tiny(family).cfg.column_transform is None


@pytest.mark.parametrize(
    "name", ["quantile_uni", "quantile_uni_coarse", "squashing_scaler_default"]
)
def test_a_transform_ignores_units_order_and_other_rows_and_tables(name):
    """At these sizes some quantiles fall on cells, which here may be at the edges of ties."""
    [fit], rng = reshaping.steps(name), np.random.default_rng(0)
    for n_rows in (28, 37, 55, 100):
        x = torch.tensor(rng.integers(0, 6, size=(2, n_rows + 4, 60)) + 0.3)
        x[:, -1], x[:, -2, ::2], x[:, -3, ::3] = 99, torch.nan, torch.inf
        expected = fit(x[:, :n_rows])(x)
        assert torch.equal(expected.isinf(), x.isinf())
        assert torch.equal(expected.isnan(), x.isnan())
        for unit, zero in [(1, 0), (0.37, 0), (1.8, 32), (1e3, 273.15)]:
            other = unit * x[1] + zero
            transform = fit(other[rng.permutation(n_rows)])
            torch.testing.assert_close(transform(other[:-1]), expected[1, :-1], equal_nan=True)


def test_a_transform_that_depends_on_the_unit_is_refused(tiny):
    model = tiny(task="regression")
    model.cfg.column_transform = "safepower"
    with pytest.raises(InputError, match="'safepower' is not implemented.*attach"):
        model.predict(table_for("regression"))


def test_only_a_publishers_file_brings_a_transform(tiny, tmp_path):
    assert not any(getattr(bundled(name).cfg, "column_transform", None) for name in BUNDLED_NAMES)
    model, table = tiny(task="regression"), skewed("regression")
    model.save_pretrained(tmp_path)
    load = HookedTabularTransformer.from_pretrained
    assert_same(load(tmp_path, device="cpu").predict(table), model.predict(table), 0)

    config = json.loads((tmp_path / "config.json").read_text()) | {"format_version": 1}
    del config["config"]["column_transform"]  # as release 0.1.0 wrote it
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(
        {k: x.contiguous() for k, x in model.state_dict().items()}, tmp_path / "model.safetensors"
    )
    model.cfg.column_transform = None
    assert_same(load(tmp_path, device="cpu").predict(table), model.predict(table), 0)
