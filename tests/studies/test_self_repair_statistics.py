"""The study's statistics, on simulated effects whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress

from hooked_tabular.studies.pool import choose_donors
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.statistics import regions, summarise
from hooked_tabular.studies.self_repair.verdict import judge

SETTINGS = Settings(n_resamples=500)
SHAPE = (15, 12, 8)  # table, layer, donor


def summary_of(te, de):
    te, de = (np.broadcast_to(x, SHAPE).copy() for x in (te, de))
    de[:, -1] = te[:, -1]
    index = pd.MultiIndex.from_product(map(range, SHAPE), names=["table", "layer", "donor"])
    return summarise(
        pd.DataFrame({"te": te.ravel(), "de": de.ravel()}, index).reset_index(), ["11"], SETTINGS
    )


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def damage(rng):
    return rng.uniform(0.2, 1.5, (15, 12, 1))


@pytest.mark.parametrize(
    ("te", "de", "region"),
    [
        (0.1, -0.1, "redundant"),
        (-0.5, 0.05, "indirectly important"),
        (0.95, 1.0, "load-bearing"),
        (-0.95, -1.0, "load-bearing"),
        (0.0, 1.0, "repaired"),
        (1.5, 1.0, "amplified"),
        (0.0, -1.0, "negative direct effect"),
    ],
)
def test_regions(te, de, region):
    assert regions(np.array(te), np.array(de), 0.1) == region


def test_real_repair_is_found(rng, damage):
    summary = summary_of(0.3 * damage + rng.normal(0, 0.03, SHAPE), damage)
    assert judge(summary).headline == "Evidence of self-repair."
    assert summary.compensation[0] == pytest.approx(0.7, abs=0.01)
    assert summary.fits["disjoint_slope"].mean() == pytest.approx(0.7, abs=0.02)
    assert summary.shares.loc["repaired", "share"] == pytest.approx(11 / 12)
    assert summary.shares["share"].sum() == pytest.approx(1)
    points = summary.points.query("layer == 3")
    line = linregress(points["de"], points["ce"])
    assert list(summary.fits.loc["3", ["slope", "r2"]]) == pytest.approx(
        [line.slope, line.rvalue**2]
    )
    assert "11" not in summary.fits.index


def test_noise_in_de_is_not_taken_for_repair(rng, damage):
    summary = summary_of(damage, damage + rng.normal(0, 1.1, SHAPE))
    assert summary.fits["slope"].mean() > 0.35  # the trap: it looks like repair
    assert summary.fits["r2"].max() > 0.5
    assert abs(summary.fits["disjoint_slope"].mean()) < 0.15
    assert judge(summary).headline != "Evidence of self-repair."


def test_a_fit_that_only_reflects_de_inside_ce_is_no_proof(rng, damage):
    summary = summary_of(rng.normal(0, 0.1, damage.shape), damage)
    assert summary.fits["r2"].min() > 0.8
    assert summary.null_coupled > summary.fits["r2"].max()
    assert not judge(summary).checks[2].passed


def test_the_null_allows_for_picking_the_best_layer(rng, damage):
    summary = summary_of(damage + rng.normal(0, 0.3, damage.shape), damage)
    # One layer of pure noise passes 0.26 one time in twenty; the best of eleven, 0.46.
    assert summary.null_unrelated == pytest.approx(0.46, abs=0.05)
    assert judge(summary).headline == "No evidence of self-repair."


def test_a_layer_with_little_spread_cannot_be_best(rng, damage):
    damage[:, 4] *= 0.05
    te = damage + rng.normal(0, 0.3, damage.shape)
    te[:, 4] = 0.5 * damage[:, 4]
    summary = summary_of(te, damage)
    assert summary.fits["r2"].idxmax() == "4" != summary.best


def test_intervals_are_over_tables():
    """Every layer of a table agrees, so there are 15 observations and not 180."""
    te = (np.arange(15) < 7)[:, None, None] * 1.0
    share, low, high = summary_of(te, te).shares.loc["load-bearing"]
    assert share == pytest.approx(7 / 15)
    assert high - low == pytest.approx(0.5, abs=0.1)


def test_donors_are_other_tables_whatever_their_order():
    pool = list("abcdefghijklmno")
    donors = choose_donors("c", pool, 8, 0)
    assert len(set(donors) - {"c"}) == 8
    assert donors == choose_donors("c", pool[::-1], 8, 0)
    assert donors != choose_donors("c", pool, 8, 1)


def test_one_repaired_table_is_no_mass_under_the_diagonal():
    summary = summary_of(0.0, (np.arange(15) == 0)[:, None, None] * 1.0)
    assert summary.compensation[0] == 1
    assert judge(summary).headline == "No evidence of self-repair."
