"""The prior, the training loop, and what the bundled models have learnt."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import bundled, gap, make_table, table_for
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score, roc_auc_score
from standins import FAMILIES_AND_TASKS

from hooked_tabular import CustomConfig, HookedTabularTransformer, Table, metrics, training
from hooked_tabular.core.config import TASKS
from hooked_tabular.data import prior
from hooked_tabular.errors import InputError
from hooked_tabular.model.loading.registry import BUNDLED, BUNDLED_NAMES, task_of
from hooked_tabular.studies.tables import sample_tables
from hooked_tabular.training import batches, loop, losses
from hooked_tabular.training.initial import initial_model
from hooked_tabular.training.muon import orthogonalise


@given(seed=st.integers(0, 10**6), n_rows=st.integers(30, 200), n_columns=st.integers(1, 100))
def test_the_prior_gives_usable_tables(seed, n_rows, n_columns):
    rng = np.random.default_rng(seed)
    classes = prior.sample_classification(rng, n_rows, n_columns)
    quantity = prior.sample_regression(rng, n_rows, n_columns)
    assert classes.x.shape == quantity.x.shape == (n_rows, n_columns)
    assert not np.isinf([classes.x, quantity.x]).any()
    assert np.allclose(classes.probabilities.sum(axis=1), 1)
    assert (classes.probabilities[np.arange(n_rows), classes.y] > 0).all()
    assert np.std(quantity.y - quantity.signal) == pytest.approx(quantity.noise, rel=0.5)


def test_the_curriculum_reaches_wide_and_long_tables():
    rng = np.random.default_rng(0)
    _, rows, _, columns = np.array([batches.draw_shape(rng, 0.9, 0.45) for _ in range(3000)]).T
    assert (columns.min(), columns.max()) == (1, 100)
    assert 900 < rows.max() <= 1000


def test_orthogonalise_evens_out_singular_values():
    x = torch.randn(12, 30, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 31)
    values = torch.linalg.svdvals(orthogonalise(x.T))
    assert 0.6 < values.min() <= values.max() < 1.25


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(batches, "CELLS_PER_STEP", 300)
    monkeypatch.setattr(batches, "MAX_CELLS", 300)
    monkeypatch.setattr(loop, "WARM_UP_STEPS", 2)
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY", 4)


@pytest.mark.parametrize("task", TASKS)
def test_training_resumes_exactly(task, quick, tmp_path, monkeypatch):
    cfg, draw = training.mini_config(task, n_layers=2, d_model=16, n_heads=2), batches.from_prior
    unbroken = training.train(cfg, 10, progress=False)
    with monkeypatch.context() as patch:
        patch.setattr(
            batches, "from_prior", lambda *given: draw(*given) if given[2] < 0.6 else 1 / 0
        )
        with pytest.raises(ZeroDivisionError):
            training.train(cfg, 10, out=tmp_path, progress=False)
    with pytest.raises(InputError, match="other settings: {'seed': 0}"):
        training.train(cfg, 10, seed=1, out=tmp_path, progress=False)
    training.train(cfg, 10, out=tmp_path, progress=False)
    resumed = HookedTabularTransformer.from_pretrained(tmp_path)
    assert resumed.weights_hash() == unbroken.weights_hash()


def assert_learns(cfg, monkeypatch):
    start = initial_model(cfg, 0)
    batch = batches.from_prior(start, np.random.default_rng(0), 0.1)
    monkeypatch.setattr(batches, "from_prior", lambda *given: batch)
    fitted = training.train(cfg, 12, progress=False)
    assert losses.loss(fitted, batch) < 0.95 * losses.loss(start, batch)


@pytest.mark.parametrize(("family", "task"), FAMILIES_AND_TASKS)
def test_every_family_learns(tiny, family, task, quick, monkeypatch):
    assert_learns(tiny(family, task).cfg, monkeypatch)


def test_the_prior_keeps_within_what_a_model_takes(quick, monkeypatch):
    sizes = {"n_layers": 1, "d_model": 8, "n_heads": 2, "d_head": 4, "d_mlp": 8, "d_out": 2}
    rows = {"sublayers": ("sample_attn", "mlp"), "columns_per_token": None, "max_columns": 3}
    cfg = CustomConfig(task="classification", **sizes, **rows)
    model, rng = HookedTabularTransformer(cfg), np.random.default_rng(0)
    drawn = [batches.from_prior(model, rng, 0.9).inputs for _ in range(20)]
    assert max(inputs.x.shape[2] for inputs in drawn) == 3
    assert all(inputs.y_context.max() == 1 and inputs.x.isfinite().all() for inputs in drawn)
    assert_learns(cfg, monkeypatch)


def test_the_prior_gives_a_regressor_its_target_in_the_familys_scale(tiny):
    batch = batches.from_prior(tiny("mitra", "regression"), np.random.default_rng(0), 0.1)
    y = batch.inputs.y_context
    assert (y.amin(dim=1) == 0).all()
    assert (y.amax(dim=1) == 1).all()
    assert ((batch.inputs.y_test - batch.target) / batch.noise).std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("task", TASKS)
def test_fine_tuning_on_a_table(tiny, task, quick):
    model, table = tiny(task=task), table_for(task, n_context=40, n_test=30)
    model.embed.requires_grad_(False)
    before, options = model.weights_hash(), {"progress": False, "learning_rate": 0.005}
    tuned = training.train(model, 30, tables=table, **options)
    assert model.weights_hash() == before
    assert tuned.embed.label.weight.equal(model.embed.label.weight)
    assert tuned.checkpoint is None
    metric = metrics.log_probability if task == "classification" else None
    score = metrics.scorer(model, model.encode(table), metric)
    assert score(tuned(table)).mean() > 0.8 * score(model(table)).mean()


def test_fine_tuning_never_sees_test_rows(tiny, table, tmp_path):
    model = tiny()
    other = Table(table.X_context, table.y_context, table.X_test * 3, 2 - table.y_test)
    first, second = (training.train(model, 2, tables=[t], progress=False) for t in (table, other))
    assert first.weights_hash() == second.weights_hash() != model.weights_hash()
    training.train(model, 1, out=tmp_path, tables=table, progress=False)
    for start, tables in ((first, table), (model, make_table(seed=1))):
        with pytest.raises(InputError, match="other settings"):
            training.train(start, 1, out=tmp_path, tables=tables)


def test_what_cannot_be_trained_is_refused(tiny, tmp_path):
    model = tiny()
    for start, options, message in (
        ("mini-classifier", {}, "a config or a model"),
        (model, {"steps": 0}, "must be positive"),
        (model, {"tables": []}, "empty"),
        (model, {"tables": {"short": make_table(6)}}, "short: .*at least 8"),
        (model, {"tables": make_table(n_classes=0)}, "Table 0: .*classes"),
        (tiny().requires_grad_(False), {}, "frozen"),
    ):
        with pytest.raises(InputError, match=message):
            training.train(start, out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command(command, quick, tiny_path, tmp_path):
    def trained(name, *arguments):
        assert command("train", *arguments, "--steps", 1, "--out", tmp_path / name) == 0
        return HookedTabularTransformer.from_pretrained(tmp_path / name)

    first = trained("a", "regression", "--layers", 1, "--width", 8)
    assert first.cfg == training.mini_config("regression", 1, 8)
    assert trained("b", "--config", tmp_path / "a/config.json").cfg == first.cfg
    assert trained("c", "--config", tiny_path("tabicl-v2")).cfg.family == "tabicl"
    table = make_table(60, n_classes=0)
    table.X_context.assign(y=table.y_context).to_csv(tmp_path / "t.csv", index=False)
    tuned = trained("d", "--model", tmp_path / "a", "--table", tmp_path / "t.csv")
    assert 0 < gap(tuned.W_in["mlp"], first.W_in["mlp"]) < 1e-3

    (tmp_path / "bad.json").write_text('{"family": "custom", "config": {"layers": 2}}')
    assert "'layers'" in command(
        "train", "--config", tmp_path / "bad.json", "--out", tmp_path / "e"
    )
    for arguments in (
        [],
        ["--model", "mini-classifier", "--layers", 2],
        ["regression", "--target", "y"],
    ):
        assert command("train", *arguments, "--out", tmp_path / "e") == 2


@pytest.mark.parametrize("name", BUNDLED_NAMES)
def test_bundled_models_are_small(name):
    assert sum(file.stat().st_size for file in (BUNDLED / name).iterdir()) < 2e6


@pytest.mark.parametrize("name", ["mini-classifier", "mini-regressor"])
def test_the_default_architecture_is_the_bundled_one(name):
    assert bundled(name).cfg == training.mini_config(task_of(name))


def test_the_twin_differs_only_in_the_place_of_its_norms():
    model, twin = bundled("mini-classifier"), bundled("mini-prenorm-classifier")
    post_norm = HookedTabularTransformer(replace(twin.cfg, norm="post"))
    post_norm.load_state_dict(model.state_dict())
    assert twin.cfg.norm == "pre"
    assert post_norm(make_table()).equal(model(make_table()))


@pytest.mark.parametrize("name", [name for name in BUNDLED_NAMES if name.endswith("classifier")])
def test_the_bundled_classifiers_work_on_real_tables(name):
    model, tables = bundled(name), sample_tables("classification")
    cancer, iris = tables["breast_cancer"], tables["iris"]
    assert roc_auc_score(cancer.y_test, model.predict_proba(cancer)[:, 1]) > 0.97
    assert (model.predict(iris) == iris.y_test).mean() > 0.85


def test_the_bundled_regressor_finds_sums_and_products():
    model, x = bundled("mini-regressor"), np.random.default_rng(1).normal(size=(700, 3))
    a, b, c = x.T
    for columns, z, least in ((x[:, :2], 3 * a + 7 * b, 0.99), (x, a * b + c, 0.95)):
        prediction = model.predict(Table(columns[:500], z[:500], columns[500:]))
        assert r2_score(z[500:], prediction) > least
