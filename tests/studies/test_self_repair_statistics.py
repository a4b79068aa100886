"""The study's statistics, on simulated effects whose truth is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress, t

from hooked_tabular.studies.pool import choose_donors
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.statistics import ratio, regions, summarise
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
    reach = line.stderr * t.ppf(0.975, 13)
    assert summary.fits.loc["3", "slope_high"] == pytest.approx(line.slope + reach)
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


def test_intervals_from_five_tables_hold_the_truth_as_often_as_they_say(rng):
    de = rng.uniform(0.5, 1.5, (1000, 5, 3))
    ce = de * rng.normal(0.4, 0.3, (1000, 5, 1))
    held = [low < 0.4 < high for _, low, high in map(ratio, ce, de)]
    assert np.mean(held) == pytest.approx(0.95, abs=0.02)


def test_no_interval_is_drawn_that_the_tables_cannot_support(damage):
    assert np.isnan(ratio(damage[:3, :, 0], damage[:3, :, 0] ** 2)[1:]).all()
    shares = summary_of(damage, damage).shares
    assert shares.loc["repaired", "share"] == 0
    assert shares.loc["repaired", ["low", "high"]].isna().all()


def test_every_unit_that_meets_the_rule_is_found(rng, damage):
    """The highest R² has a slope that is no repair, and must not hide the two that meet it."""
    te = damage + rng.normal(0, 0.01, damage.shape)
    te[:, 2] = 3 * damage[:, 2]
    te[:, [5, 7]] = 0.5 * damage[:, [5, 7]] + rng.normal(0, 0.02, (15, 2, 1))
    summary = summary_of(te, damage)
    verdict = judge(summary)
    assert summary.best == "2"
    assert [check.passed for check in verdict.checks[:2]] == [False, True]
    assert all(f"layer {n} (slope +0." in verdict.checks[1].evidence for n in (5, 7))
    assert "It is met by 2" in verdict.checks[1].evidence
    assert "grow with the loss" in verdict.explanation


def test_what_cannot_be_tested_is_not_called_absent(rng):
    alike = rng.normal(1, 0.01, SHAPE)
    verdict = judge(summary_of(0.3 * alike, alike))
    assert [check.answer for check in verdict.checks] == ["Yes.", "Not tested.", "Not tested."]
    assert "too alike to show" in verdict.explanation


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
