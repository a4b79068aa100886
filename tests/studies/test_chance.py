"""Telling a table's clean score from chance."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import make_table
from scipy.stats import mannwhitneyu, pearsonr

from hooked_tabular.studies import chance

N = 200


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def reasons(tiny):
    """Why a table with these labels and log-odds is not pooled, for each reducer."""
    model = tiny()
    inputs = model.encode(make_table(n_test=N, n_classes=2))

    def reasons(labels, log_odds):
        output = torch.tensor(np.stack([np.zeros(N), log_odds], axis=1))[None].float()
        labelled = replace(inputs, y_test=torch.tensor(labels)[None].to(inputs.y_test))
        found = {"t": chance.assess(model, labelled, output, seed=0)}
        return [chance.not_pooled(found, "classification", r).get("t") for r in chance.PREFIXES]

    return reasons


def test_a_good_model_is_pooled_and_a_guess_is_not(reasons, rng):
    labels = np.arange(N) % 2
    assert reasons(labels, 2 * labels - 1 + rng.normal(size=N)) == [None, None]
    assert "cannot be told from guesses" in reasons(labels, rng.normal(size=N))[0]
    assert "cannot be told from guesses" in reasons(labels, np.zeros(N))[0]
    assert "too alike" in reasons(0 * labels, rng.normal(size=N))[0]


def test_a_large_margin_from_a_rare_class_is_no_skill(reasons, rng):
    rare = (np.arange(N) < 20).astype(int)
    assert "cannot be told from guesses" in reasons(rare, rng.normal(-2, 0.3, N))[0]


def test_a_score_near_zero_is_not_divided_by(reasons, rng):
    """The ranking is good, and every row is still given to the same class."""
    labels = np.arange(N) % 2
    median, balanced = reasons(labels, rng.normal(-4 + 2 * labels, 0.3))
    assert "cannot be told from zero" in median
    assert balanced is None


def test_p_values_are_those_of_the_textbook_tests(rng):
    labels, x = np.arange(N) % 2, rng.normal(size=N)
    scores = x + 0.15 * labels
    expected = mannwhitneyu(scores[labels == 1], scores[labels == 0], alternative="greater").pvalue
    found = chance._p_value(labels, np.stack([-scores, scores], axis=1), rng)
    assert found == pytest.approx(expected, abs=0.03)
    y = 1e6 + 0.1 * x + rng.normal(size=N)
    expected = pearsonr(y, x, alternative="greater").pvalue
    assert chance._p_value(y, x, rng) == pytest.approx(expected, abs=0.03)
