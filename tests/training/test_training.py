"""The prior, the training loop, and what the bundled models have learnt."""

import numpy as np
import pytest
import torch
from helpers import bundled
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import r2_score, roc_auc_score

from hooked_tabular import HookedTabularTransformer, Table, training
from hooked_tabular.core.config import TASKS
from hooked_tabular.data import prior
from hooked_tabular.errors import InputError
from hooked_tabular.model.loading.registry import BUNDLED
from hooked_tabular.studies.tables import sample_tables
from hooked_tabular.training import batches, loop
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


@pytest.mark.parametrize("task", TASKS)
def test_training_learns_and_resumes_exactly(task, tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "CELLS_PER_STEP", 500)
    monkeypatch.setattr(loop, "WARM_UP_STEPS", 2)
    monkeypatch.setattr(loop, "CHECKPOINT_EVERY", 10)
    cfg = training.mini_config(task, n_layers=2, d_model=16, n_heads=2)
    unbroken = training.train(cfg, 25, progress=False)
    loss = getattr(batches, f"{task}_loss")

    def one_batch(model, rng=None, progress=None):
        return loss(model, np.random.default_rng(0), 0.1)

    with monkeypatch.context() as patch:
        patch.setattr(batches, f"{task}_loss", one_batch)
        fitted = training.train(cfg, 40, progress=False)
    assert one_batch(fitted) < 0.9 * one_batch(loop.initial_model(cfg, 0))

    def stop_midway(model, rng, progress):
        return loss(model, rng, progress) if progress < 0.6 else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(batches, f"{task}_loss", stop_midway)
        with pytest.raises(ZeroDivisionError):
            training.train(cfg, 25, out=tmp_path, progress=False)
    with pytest.raises(InputError, match="other settings"):
        training.train(cfg, 25, seed=1, out=tmp_path, progress=False)
    training.train(cfg, 25, out=tmp_path, progress=False)
    resumed = HookedTabularTransformer.from_pretrained(tmp_path)
    assert resumed.weights_hash() == unbroken.weights_hash()


@pytest.mark.parametrize(
    ("name", "task"), [("mini-classifier", "classification"), ("mini-regressor", "regression")]
)
def test_bundled_models_are_small_and_have_the_trained_architecture(name, task):
    assert bundled(name).cfg == training.mini_config(task)
    assert sum(file.stat().st_size for file in (BUNDLED / name).iterdir()) < 3e6


def test_the_bundled_classifier_works_on_real_tables():
    model, tables = bundled("mini-classifier"), sample_tables("classification")
    cancer, iris = tables["breast_cancer"], tables["iris"]
    assert roc_auc_score(cancer.y_test, model.predict_proba(cancer)[:, 1]) > 0.97
    assert (model.predict(iris) == iris.y_test).mean() > 0.85


def test_the_bundled_regressor_finds_sums_and_products():
    model, x = bundled("mini-regressor"), np.random.default_rng(1).normal(size=(700, 3))
    a, b, c = x.T
    for columns, z, least in ((x[:, :2], 3 * a + 7 * b, 0.99), (x, a * b + c, 0.95)):
        prediction = model.predict(Table(columns[:500], z[:500], columns[500:]))
        assert r2_score(z[500:], prediction) > least
