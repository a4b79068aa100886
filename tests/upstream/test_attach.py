"""Hooks inside the publishers' own estimators."""

import pickle
from copy import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import CLEARLY, assert_same, bundled, gap, table_for
from scipy.stats import spearmanr
from standins import FAMILIES_AND_TASKS
from tabicl import TabICLClassifier, TabICLRegressor
from tabpfn import TabPFNClassifier, TabPFNRegressor

from hooked_tabular import (
    Table,
    attach,
    attention,
    effects,
    estimator_for,
    influence,
    interventions,
    metrics,
)
from hooked_tabular.errors import InputError
from hooked_tabular.upstream.estimators import adapter
from hooked_tabular.upstream.tabicl import V1_SWITCHES

CASES = [
    case for case in FAMILIES_AND_TASKS if case[0].startswith(("tabpfn-v2", "tabpfn-v3", "tabicl"))
]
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


def test_several_gpus_are_avoided_or_refused_with_advice(fit, monkeypatch):
    estimator = fit("tabpfn-v2", "classification", 1)
    estimator.devices_ = [torch.device("cuda", i) for i in range(2)]
    with pytest.raises(InputError, match=r'estimator.to\("cuda:0"\)'), attach(estimator):
        pass
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert estimator_for("mini-classifier").device == "cuda:0"
    assert estimator_for("mini-classifier", device="cpu").device == "cpu"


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


def test_members_with_a_mirrored_target_keep_the_users_sign(fit):
    _, y, X_test, y_test = data("regression")
    options = {"inference_config": {"REGRESSION_TARGET_SIGN_FLIP": True}}
    with attach(fit("tabpfn-v2", "regression", **options)) as model:
        members = model.members(X_test, y_test)
    signs = {round(spearmanr(inputs.y_context[0], y).statistic) for inputs in members}
    assert signs == {-1, 1}
    for inputs in members:
        assert_same(inputs.original_labels(inputs.y_context[0]), y)
        assert_same(inputs.original_labels(inputs.y_test[0]), y_test)


@pytest.mark.parametrize("family", ["tabpfn-v2", "tabicl-v2"])
def test_integer_column_names_are_kept(fit, family):
    X, X_test = (x[NUMBERS].set_axis([2, 0, 1990], axis=1) for x in data("regression")[::2])
    estimator = fit(family, "regression", 2, X)
    with attach(estimator) as model:
        inputs = model.members(X_test)[1]
        with model.caching(names_filter="blocks.0.hook_write") as caches:
            estimator.predict(X_test)
    assert caches[0].layout.columns == (2, 0, 1990)
    for name in (2, 0):
        assert spearmanr(inputs.x[0, :N, inputs.columns.index(name)], X[name]).statistic > 0.999
    assert "predict" not in vars(estimator)


def users_table(task, n_test=2):
    X, y, X_test, y_test = data(task)
    X, y, X_test, y_test = (x.rename(index="r{}".format) for x in (X, y, X_test, y_test))
    return Table(X, y, X_test[:n_test], y_test[:n_test])


def own_score(estimator, X, classes=None):
    """A regressor's prediction, or the margin of these classes."""
    if classes is None:
        return estimator.predict(X)
    logits = torch.tensor(estimator.predict_proba(X)).log()
    target = torch.tensor(np.searchsorted(estimator.classes_, classes))
    return metrics.logit_margin(logits, target).numpy()


@pytest.mark.parametrize(
    ("family", "task", "options"),
    [
        ("tabpfn-v3", "classification", {"balance_probabilities": True}),
        ("tabpfn-v2", "classification", {"inference_config": {"SUBSAMPLE_SAMPLES": 70}}),
        ("tabpfn-v2.5", "regression", {"inference_config": {"REGRESSION_TARGET_SIGN_FLIP": True}}),
        ("tabpfn-v3.5", "regression", {"average_before_softmax": True}),
        ("tabicl-v1", "classification", {"average_logits": False}),
        ("tabicl-v2", "classification", {}),
        ("tabicl-v2", "regression", {}),
    ],
)
def test_row_influence_is_that_on_the_estimator_s_own_prediction(fit, family, task, options):
    estimator, table = fit(family, task, 3, **options), users_table(task)
    classes = estimator.predict(table.X_test) if task == "classification" else None
    base = own_score(estimator, table.X_test, classes)
    with attach(estimator) as model:
        found = influence.rows(model, table, reduce=None, of="prediction", confirm=1)
        assert list(found["context_row"]) == list(table.X_context.index)
        assert list(found["row"]) == ["r120", "r121"]
        assert_same(found["score"], base)
        place = int(found["exact"][0].argmax("context_row"))

        def changed(run):
            with model.running(run):
                return own_score(estimator, table.X_test, classes)

        def dropping(inputs):
            kept = inputs.ids != place
            y = inputs.y_context[:, kept[: inputs.n_context]]
            return model(replace(inputs, x=inputs.x[:, kept], y_context=y, row_ids=None))

        def biased(size, inputs):
            bias = size * torch.tensor(inputs.ids[None, : inputs.n_context] == place)
            return model.complete(inputs, model.start(inputs)[1].with_row_bias(bias))

        assert_same(found[0, place], (base - changed(dropping))[0])
        slope = (changed(partial(biased, 0.05)) - changed(partial(biased, -0.05))) / 0.1
        assert found["estimate"][0, place].item() == pytest.approx(slope[0], rel=0.02)


@pytest.mark.parametrize(
    ("family", "task"), [("tabpfn-v2", "regression"), ("tabicl-v2", "classification")]
)
def test_column_influence_is_in_the_users_columns(fit, family, task):
    estimator, table = fit(family, task, 2), users_table(task)
    classes = estimator.predict(table.X_test) if task == "classification" else None
    base, other = own_score(estimator, table.X_test, classes), table.X_context[1:2]
    narrow = fit(family, task, 2, data(task)[0].drop(columns="job"))
    with attach(estimator) as model:
        options = {"reduce": None, "of": "prediction"}
        values = influence.columns(model, table, background=other, **options)
        dropped = influence.columns(model, table, "drop", **options)
        assert influence.columns(model, table, rows=["r121"])["exact"]
    assert list(values["column"]) == list(table.columns)
    assert list(values["dropped"]) == [name == "constant" for name in table.columns]
    assert_same(values.sum("column"), base - own_score(estimator, other.iloc[[0, 0]], classes))
    without = own_score(narrow, table.X_test.drop(columns="job"), classes)
    assert_same(dropped.sel(column="job"), base - without)


def test_influence_refuses_another_context_and_a_prediction_that_it_cannot_follow(fit, monkeypatch):
    estimator, table = fit("tabicl-v2", "classification", 1), users_table("classification")
    X, y = table.X_context, table.y_context
    with attach(estimator) as model:
        for part, message in (
            (slice(1, None), "119 context rows"),
            (slice(None, None, -1), "order"),
        ):
            with pytest.raises(InputError, match=f"fitted on.*{message}"):
                influence.rows(model, Table(X[part], y[part], table.X_test))
        monkeypatch.setattr(estimator, "softmax", lambda x, **_: np.ones_like(x))
        with pytest.raises(InputError, match="this way of combining its members"):
            influence.rows(model, table)
    with pytest.raises(InputError, match="no longer attached"):
        influence.rows(model, table)
