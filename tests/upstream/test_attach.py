"""Hooks inside the publishers' own estimators."""

import pickle
from copy import copy

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, table_for
from scipy.stats import spearmanr
from standins import FAMILIES_AND_TASKS
from tabicl import TabICLClassifier, TabICLRegressor
from tabpfn import TabPFNClassifier, TabPFNRegressor

from hooked_tabular import attach, attention, effects, estimator_for, interventions
from hooked_tabular.errors import InputError
from hooked_tabular.upstream.estimators import adapter
from hooked_tabular.upstream.tabicl import V1_SWITCHES

CASES = [case for case in FAMILIES_AND_TASKS if case[0].startswith(("tabpfn", "tabicl"))]
N = 120
NUMBERS = ["age", "income", "debt"]
ABLATION = [("blocks.1.sample_attn.hook_z", interventions.ablate())]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def data(task):
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(size=(N + 15, 3)), columns=NUMBERS)
    x.insert(1, "constant", 1.0)
    x["town"] = pd.Categorical(rng.choice(["north", "south", "west"], len(x)))
    x["job"] = rng.choice(["clerk", "cook"], len(x))
    y = x["age"] + (x["job"] == "cook") + 3
    x.loc[::11, "debt"], x.loc[::13, "town"] = np.nan, None
    y = pd.qcut(y, 3, ["low", "mid", "top"]).astype(str) if task == "classification" else y
    return x[:N], y[:N], x[N:], y[N:]


@pytest.fixture
def fit(tiny_path, tmp_path):
    def fitted(family, task, n_members=4, x=None, **options):
        path, classify = tiny_path(family, task), task == "classification"
        if family.startswith("tabpfn"):
            kind = TabPFNClassifier if classify else TabPFNRegressor
            options = {"inference_precision": torch.float32} | options
        else:
            kind = TabICLClassifier if classify else TabICLRegressor
            options = {"allow_auto_download": False, "use_amp": False} | options
            content = torch.load(path)  # the estimator needs the switches that v1 files predate
            torch.save(
                content | {"config": V1_SWITCHES | content["config"]}, path := tmp_path / "m"
            )
        X, y, *_ = data(task)
        estimator = kind(n_estimators=n_members, model_path=path, device="cpu", **options)
        return estimator.fit(X if x is None else x, y)

    return fitted


@pytest.mark.parametrize("n_members", [1, 4])
@pytest.mark.parametrize(("family", "task"), CASES)
def test_it_predicts_as_before_until_a_hook_acts(fit, family, task, n_members):
    estimator, X_test = fit(family, task, n_members), data(task)[2]
    numbers = estimator.predict_proba if task == "classification" else estimator.predict
    expected, labels = numbers(X_test), estimator.predict(X_test)
    with attach(estimator) as model:
        assert_same(numbers(X_test), expected)
        assert task == "regression" or list(estimator.predict(X_test)) == list(labels)
        with model.hooks(ABLATION):
            assert gap(numbers(X_test), expected) > CLEARLY
    assert np.array_equal(numbers(X_test), expected)


@pytest.mark.parametrize(("family", "task"), CASES)
def test_members_are_labelled_with_the_users_columns_and_labels(fit, family, task):
    X, y, X_test, y_test = data(task)
    with attach(fit(family, task)) as model:
        members = model.members(X_test, y_test)
    assert [inputs.encoding.member for inputs in members] == [0, 1, 2, 3]
    assert len({inputs.columns for inputs in members}) > 1
    for inputs in members:
        assert {c for c in inputs.columns if c[0] != "<"} == {*NUMBERS, "town", "job"}
        assert not any("unknown" in column for column in inputs.columns)
        assert model.layouts(inputs)["blocks"].dropped_columns == ("constant",)
        for name, seen in zip(inputs.columns, inputs.x[0, :N].T.numpy(), strict=True):
            known = X[name].notna() if name in X else None
            if name in NUMBERS:
                assert spearmanr(seen[known], X[name][known]).statistic > 0.999
            elif name in X:
                assert (pd.Series(seen)[known].groupby(X[name]).nunique() == 1).all()
        for codes, labels in ((inputs.y_context, y), (inputs.y_test, y_test)):
            expected = (
                list(labels) if task == "classification" else pytest.approx(list(labels), 1e-4)
            )
            assert list(inputs.original_labels(codes[0])) == expected


@pytest.mark.parametrize("family", ["tabpfn-v2.5", "tabpfn-v3", "tabicl-v2"])
def test_each_member_has_a_cache_whose_logits_lead_back_to_the_classes(fit, family):
    estimator = fit(family, "classification")
    X_test, fired = data("classification")[2], []
    watch = [("blocks.0.hook_write", lambda x, hook: fired.append(hook.layout.member))]
    with attach(estimator) as model, model.hooks(watch), model.caching() as caches:
        expected = estimator.predict_proba(X_test)
    assert fired == [cache.layout.member for cache in caches] == [0, 1, 2, 3]
    assert len({tuple(cache.layout.classes) for cache in caches}) > 1
    logits = torch.stack(
        [c["unembed.hook_out"][0, :, np.argsort(c.layout.classes)] / 0.9 for c in caches]
    )
    averaged = logits.mean(0).softmax(-1) if family == "tabicl-v2" else logits.softmax(-1).mean(0)
    assert_same(averaged, expected)
    assert gap(caches[0]["z", 1, "sample_attn"], caches[1]["z", 1, "sample_attn"][:, :, :1]) > 0.1


def test_analyses_run_on_a_member(fit):
    _, y, X_test, y_test = data("classification")
    with attach(fit("tabpfn-v3.5", "classification")) as model:
        inputs = model.members(X_test, y_test)[2]
    assert abs(effects.causal_effects(model, inputs)["te"]).max() > CLEARLY
    assert list(attention.attended_rows(model, inputs)["label"]) == list(y)


def test_expanded_dates_subsampled_rows_and_low_memory_are_followed(fit):
    X, y, X_test, _ = data("classification")
    X, X_test = (f.assign(day=pd.to_datetime(f["income"] * 400, unit="D")) for f in (X, X_test))
    options = {"fit_mode": "low_memory", "inference_config": {"SUBSAMPLE_SAMPLES": 70}}
    estimator = fit("tabpfn-v3.5", "classification", 2, X, **options)
    expected = estimator.predict_proba(X_test)
    with attach(estimator) as model:
        assert_same(estimator.predict_proba(X_test), expected)
        inputs = model.members(X_test)[1]
    assert inputs.columns.count("day") > 3
    assert list(inputs.original_labels(inputs.y_context[0])) == list(y[inputs.ids[:70]])
    age = inputs.x[0, :70, inputs.columns.index("age")]
    assert_same(age, X["age"][inputs.ids[:70]].to_numpy())


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabicl-v2"])
def test_arrays_are_labelled_by_position(fit, family):
    X, _, X_test, _ = data("regression")
    with attach(fit(family, "regression", 2, X[NUMBERS].to_numpy())) as model:
        inputs = model.members(X_test[NUMBERS].to_numpy())[1]
    assert spearmanr(inputs.x[0, :N, inputs.columns.index(1)], X["income"]).statistic > 0.999


@pytest.mark.parametrize("family", ["tabpfn-v2.6", "tabicl-v2"])
def test_the_estimator_is_unchanged_after_an_exception(fit, family):
    estimator, (X, y, X_test, _) = fit(family, "classification"), data("classification")
    before, expected = copy(vars(estimator)), estimator.predict_proba(X_test)

    def fail(x, hook):
        return 1 / (hook.layout.member - 2) and None

    def use():
        with attach(estimator) as model:
            with pytest.raises(ZeroDivisionError), model.hooks([("blocks.0.hook_write", fail)]):
                estimator.predict(X_test)
            assert_same(estimator.predict_proba(X_test), expected)
            with pytest.raises(InputError, match="attached already"), attach(estimator):
                pass
            estimator.fit(X, y)

    with pytest.raises(InputError, match=r"fit\(\) would not run through the hooks"):
        use()
    assert vars(estimator).keys() == before.keys()
    assert all(vars(estimator)[name] is value for name, value in before.items())
    assert_same(pickle.loads(pickle.dumps(estimator)).predict_proba(X_test), expected)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("tabpfn-v3", {"fit_mode": "fit_with_cache"}, "fit_mode='fit_with_cache'"),
        ("tabpfn-v2", {"inference_precision": torch.float64}, "inference_precision=torch.float64"),
        ("tabicl-v2", {"kv_cache": True}, "kv_cache"),
    ],
)
def test_other_modes_are_refused_by_name(fit, family, options, message):
    estimator = fit(family, "classification", 1, **options)
    with pytest.raises(InputError, match=message), attach(estimator):
        pass


def test_other_estimators_and_versions_are_refused_by_name(fit, monkeypatch):
    fitted = fit("tabpfn-v2", "classification", 1)
    with attach(fitted) as model:
        pass
    with pytest.raises(InputError, match="no longer attached"):
        model.members(data("classification")[2])
    monkeypatch.setattr(adapter, "version", lambda package: "10.6.0")
    for estimator, message in [
        (fitted, "tabpfn 10.6.0"),
        (TabPFNClassifier(), "not fitted"),
        (TabICLRegressor(), "not fitted"),
        (pd.DataFrame(), "not a pandas.*DataFrame"),
    ]:
        with pytest.raises(InputError, match=message), attach(estimator):
            pass


@pytest.mark.parametrize("name", ["mini-classifier", "mini-regressor"])
def test_a_bundled_model_runs_in_its_estimator(name):
    model = bundled(name)
    table = table_for(model.cfg.task, n_context=60)
    estimator = estimator_for(name, n_estimators=2, device="cpu", inference_precision=torch.float32)
    estimator.fit(table.X_context, table.y_context)
    predict = getattr(estimator, "predict_proba", estimator.predict)
    untouched = predict(table.X_test)
    with attach(estimator) as attached:
        assert attached.weights_hash() == model.weights_hash()
        assert_same(predict(table.X_test), untouched)


def test_names_without_an_estimator_are_refused():
    with pytest.raises(InputError, match="does not run in any of TabPFNClassifier"):
        estimator_for("mitra-classifier")
    with pytest.raises(InputError, match="Nearest: .*mini-classifier"):
        estimator_for("mini-clasifier")
