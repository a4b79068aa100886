"""What the reports say, against the numbers in their CSV files."""

import html
import re

import numpy as np
import pandas as pd
import pytest
from helpers import make_table
from scipy.stats import linregress, ttest_1samp

from hooked_tabular import Table, plots
from hooked_tabular.studies import intervals, layer_dynamics, looking_glass, self_repair
from hooked_tabular.studies.self_repair import statistics, verdict

pytestmark = pytest.mark.usefixtures("no_drawing")
LENS = layer_dynamics.Settings(lens_tables=2, lens_steps=2)
JARGON = r"\b(TE|DE|CE|τ|donor|diagonal|region|ablat\w+|margin|stream|lens|token|switch|depth)\b"


def tables(n):
    """`n` that the bundled classifier can learn, and one of noise."""
    real = {f"t{i}": make_table(24, 30, 2 + i % 2, n_classes=2, seed=i) for i in range(n)}
    x, y = np.random.default_rng(0).normal(size=(54, 2)), np.arange(54) % 2
    return real | {"noise": Table(x[:24], y[:24], x[24:], y[24:])}


def text_of(study):
    """The page as it is read. Every report must open in plain words, and caption its figures."""
    page = study.report.read_text(encoding="utf-8")
    assert page.count("<img") == len(re.findall(r"<figcaption><b>.+?</b>\s*\w", page)) > 0
    text = " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.partition("<body>")[2])).split())
    opening = text.partition(" Terms ")[0]
    assert re.search(r"The question\. .*\? .*What was done\. .*(The answer|No finding)", opening)
    assert not re.findall(JARGON, opening)
    assert not re.findall(r"\b(nan|inf|None)\b(?! (meets|does))", text)
    return text.replace("−", "-")


@pytest.mark.parametrize("unit", ["layer", "head"])
def test_self_repair_says_what_its_files_hold(tmp_path, unit, monkeypatch):
    for module in (statistics, verdict):  # these small tables are much alike
        monkeypatch.setattr(module, "MIN_DE_SPREAD", 0.01)
    settings = self_repair.Settings(n_donors=2, threshold=0.03, n_resamples=50, unit=unit)
    study = self_repair.run("mini-classifier", tables(4), tmp_path, settings, progress=False)
    text, every = text_of(study), pd.read_csv(tmp_path / "effects.csv")
    totals, fits = (
        pd.read_csv(tmp_path / f"{name}.csv", dtype={"unit": str}).query(
            "reduce == 'median' and freeze == 'sublayers'"
        )
        for name in ("summary", "fits")
    )
    totals, effects = totals.set_index("statistic"), every.query("pooled")

    assert set(every["table"]) - set(effects["table"]) == {"noise"} == set(study.at_chance)
    assert "Not counted, as the score is at chance there: noise." in text
    noise = pd.read_csv(tmp_path / "tables.csv", index_col="table").loc["noise"]
    assert f"(AUC {noise['skill']:.2f}) cannot be told from guesses: {noise['p_value']:.1%}" in text
    counts = effects["region"].value_counts()
    repaired = counts.get("repaired", "none")
    assert f"Of {len(effects)} cases, each one {unit} on one table, {repaired} showed" in text
    assert f"in {counts.max()}, the loss of the {unit} {verdict.MEANINGS[counts.idxmax()]}" in text
    sizeable = effects[effects["de"].abs() > 0.03]
    assert totals.loc["mean_ce", "value"] == pytest.approx(sizeable["ce"].mean())

    damaged = effects.query("de > 0.03" + (" and layer < 5" if unit == "layer" else ""))
    share = damaged["ce"].sum() / damaged["de"].sum()
    value, low, high = totals.loc["compensation", ["value", "low", "high"]]
    assert value == pytest.approx(share)
    assert f"In the {len(damaged)} cases with a DE above" in text
    interval = f"95% interval {low:z.0%} to {high:z.0%}"
    if damaged["table"].nunique() < 4:
        interval = "in fewer than 4 tables, too few for an interval"
    assert f"CE is {share:.0%} of DE ({interval})" in text

    names = effects[settings.unit_columns].astype(str).agg(".".join, axis=1)
    lines = {
        name: linregress(own["de"], own["ce"])
        for name, own in effects.groupby(names)
        if own["de"].std(ddof=0) >= 0.01 and name != "5"
    }
    meeting = {name for name, x in lines.items() if 0 < x.slope < 1 and x.rvalue**2 >= 0.5}
    assert meeting == set(fits.query("eligible and meets_rule")["unit"])
    assert f"for {len(lines)} of the {len(fits)} {unit}s" in text
    assert (f"It is met by {len(meeting)}:" if meeting else "None meets it.") in text
    first = max(meeting or lines, key=lambda name: lines[name].rvalue ** 2)
    slope, r2 = lines[first].slope, lines[first].rvalue ** 2
    assert f"{statistics.spoken(first)} (slope {slope:+.2f}, R² {r2:.2f})" in text

    null = totals.filter(like="chance_r2", axis=0)["value"].max()
    beating = fits[fits["unit"].isin(meeting)].query(f"r2 > {null + 1e-9} and disjoint_slope > 0")
    assert (f"reaches R² {null:.2f} one time in twenty" in text) == bool(meeting)
    passed = [share >= 0.25 and low > 0, bool(meeting), len(beating) > 0]
    assert [check.passed for check in study.verdict.checks] == passed
    assert study.verdict.headline.startswith("No evidence") == (not passed[0])


@pytest.mark.parametrize("n_tables", [0, 2])
def test_with_few_tables_self_repair_speaks_of_no_statistics(tmp_path, n_tables):
    settings = self_repair.Settings(n_donors=1)
    few = tables(n_tables) | {"more noise": tables(0)["noise"]}
    study = self_repair.run("mini-classifier", few, tmp_path, settings, progress=False)
    text = text_of(study)
    assert f"does better than chance, and this run has {n_tables}." in text
    assert not re.findall("95%|three checks|chance R²|standard errors", text)
    assert pd.read_csv(tmp_path / "shares.csv")["low"].isna().all()


def test_the_comparison_opens_like_the_others(tiny, tmp_path):
    models = {"trained": "mini-classifier", "random": tiny()}
    both = self_repair.compare(models, tables(1), tmp_path, progress=False)
    text = text_of(both)
    assert all(study.verdict.explanation in text for study in both.studies.values())
    assert "at chance on different tables" in text


@pytest.mark.parametrize("n_tables", [2, 4])
def test_layer_dynamics_says_what_its_files_hold(tmp_path, n_tables):
    study = layer_dynamics.run("mini-classifier", tables(n_tables), tmp_path, LENS, progress=False)
    text, every = text_of(study), pd.read_csv(tmp_path / "results.csv", dtype={"series": str})
    results = every.query("pooled")
    assert set(every["table"]) - set(results["table"]) == {"noise"} == set(study.at_chance)
    assert "at chance there: noise." in text

    def values(panel, series):
        lines = results[(results["panel"] == panel) & (results["series"] == series)]
        return lines.pivot(index="table", columns="x", values="value")

    clean = values("AUC", "clean")
    assert f"the mean AUC is {clean[0].mean():.3f}" in text
    verbs = {
        "skipped": "Skipping layer {}",
        "repeated": "Running layer {} twice",
        "swapped with the next": "Swapping layer {} with the next",
    }
    for (series, verb), sentence in zip(verbs.items(), study.findings.schedules, strict=True):
        assert sentence.replace("−", "-") in text
        change = (values("AUC", series) - clean).dropna(axis=1)
        worst, little = change.mean().idxmin(), change.columns[change.mean().abs() <= 0.01]
        low, high = change[worst].min(), change[worst].max()
        if n_tables == 4:
            low, high = ttest_1samp(change[worst], 0).confidence_interval()
        expected = (
            f"{verb.format(worst)} loses most: the mean AUC changes by {change[worst].mean():+.3f} "
            f"({'95% interval' if n_tables == 4 else 'from'} {low:+.3f} to {high:+.3f}"
        )
        assert (expected in text) == (worst not in little) == ("loses most" in sentence)
        assert ("gains most" in sentence) == (change.mean().max() > 0.01)
        named = re.findall(r"layer ([\d, or]+)[a-z ]*changes the mean AUC by 0.01 at", sentence)
        everyone = [] if len(little) == change.shape[1] else [*little]
        assert [int(n) for n in re.findall(r"\d", "".join(named))] == everyone
        if series == "skipped":
            assert f"The answer: Layer {worst} matters most" in text
            n_agreeing = (change[worst] == change.min(axis=1)).sum()
            count = "each of the" if n_agreeing == n_tables else f"{n_agreeing} of"
            assert f" {count} {n_tables} tables." in study.findings.headline
    assert ("95%" in text) == (n_tables == 4)

    lens = values("AUC, skipped", "clean").mean()
    gaps = [values("AUC, skipped", str(layer)).mean() - lens for layer in range(5)]
    layer = np.argmin([gap[layer + 1] for layer, gap in enumerate(gaps)])
    assert (
        f"skipping of layer {layer}: the lens's AUC is {gaps[layer][layer + 1]:+.3f} from the "
        f"clean run's at the next depth, and {gaps[layer][6]:+.3f} at the output"
    ) in text
    for series in ("skipped", "resampled from a donor"):
        size = values("norm of the stream, over clean", series).mean()
        cosine, at = (
            values("cosine with the clean stream", series).mean(),
            (size - 1).abs().idxmax(),
        )
        assert (
            f"{size[at]:.2f} times its clean size (layer {at}) and a cosine of {cosine.min():.2f} "
            f"with its clean direction (layer {cosine.idxmin()})"
        ) in text
    steps = pd.read_csv(tmp_path / "similarity.csv").query("pooled and other_depth == depth + 1")
    turn = steps.groupby("depth")["cosine"].mean()
    assert re.search(
        rf"Layer {turn.idxmin()} turns the stream most: .*? is {turn.min():.2f}\.", text
    )
    for panel, digits in (("class separation", 2), ("effective rank", 1)):
        means = values(panel, "clean").mean()
        assert f"{panel} peaks at depth {means.idxmax()}, at {means.max():.{digits}f}" in text


def test_layer_dynamics_finds_nothing_in_noise(tmp_path):
    noise = dict.fromkeys("ab", tables(0)["noise"])
    study = layer_dynamics.run("mini-classifier", noise, tmp_path, LENS, progress=False)
    assert study.findings is None
    assert "No finding" in text_of(study)


def test_looking_glass_says_what_its_files_hold(tmp_path):
    settings = looking_glass.Settings(n_seeds=1, n_context=100, n_test=100, max_probe_depth=1)
    study = looking_glass.run("mini-regressor", tmp_path, settings, progress=False)
    text, claims = text_of(study), pd.read_csv(tmp_path / "claims.csv")
    value = pd.read_csv(tmp_path / "results.csv").set_index(["experiment", "panel", "series", "x"])
    value = value["value"].sort_index()

    def peak(*key):
        return f"{value[key].max():z.2f} at depth {value[key].idxmax()}"

    def first_high(*key):
        high = value[key][value[key] > 0.9]
        return f"at depth {high.index[0]}" if len(high) else "at no depth"

    counts = claims["outcome"].value_counts()
    assert f"bears out {counts.get('agrees', 'none')} of the paper's 10 claims" in text
    assert f"For {counts['a control explains it']} it shows the paper's pattern" in text
    assert f"For {counts.get('differs', 0)} it does not" in text
    expected = [
        f"not seen, R² is at best {peak('coefficients', 'separate fits: α', 'probe')}",
        f"R² peaks at {peak('coefficients', 'one fit: held-out rows', 'probe')}",
        f"R² is at best {peak('coefficients', 'one fit: held-out groups', 'probe')}",
        f"costs an R² of at most {peak('causal', 'removed: R² lost', 'probed direction')}",
    ]
    for key in (("coefficient_depth", "one fit: held-out rows"), ("intermediate_depth", "a·b")):
        linear, deep = value[(*key, "probe")]
        expected.append(f"R² is {linear:z.2f} with no hidden layer and {deep:z.2f} with 1")
    for name in ("a·b", "a/b"):
        scores, untrained = (
            value["intermediates", name, s] for s in ("probe", "untrained network")
        )
        expected.append(f"{peak('intermediates', name, 'probe')}, and ends at {scores[6]:z.2f}")
        expected.append(f"scores {untrained.max():z.2f} on an untrained network")
    trained, untrained = (
        value["intermediates", "a·b", s].max() for s in ("probe", "untrained network")
    )
    expected.append(
        f"{trained:.0%} of the variance of the step a·b in this model, and {untrained:.0%}"
    )
    for formula in ("z = αx + βy", "z = a·b + c"):
        lens = first_high("lens", formula, "logit lens")
        expected.append(f"{first_high('answer', formula, 'probe')} by probe, and {lens} by lens")
        expected.append(f"{lens} for {formula}")
        expected.append(
            f"{value['lens', formula, 'logit lens', 6]:.1%} of the variance of {formula}"
        )
    for series in ("probe", "untrained network"):
        expected.append(", ".join(f"{value['inputs', n, series, 3]:z.2f} for {n}" for n in "abc"))
    assert not [sentence for sentence in expected if sentence not in text]
    assert study.claims[6].outcome == "a control explains it"  # the inputs give a linear answer


def test_an_interval_stays_within_what_is_possible():
    lines = pd.DataFrame({"panel": ["rank"] * 4 + ["few"] * 2, "value": [1.0, 1, 1, 30, 2, 8]})
    summary = intervals.supported(lines, ["panel"], {"rank": (0, np.inf)})
    assert list(summary["low"]) == [0, 2]
    assert list(summary["high"]) == pytest.approx([31.32, 8], abs=0.01)


def test_a_line_stays_within_its_axes():
    frame = pd.DataFrame({"series": "probe", "x": range(3), "mean": [0.5, -9.0, 0.2]})
    figure = plots.curves({"": frame}, "depth", "R²", floor=-0.5)
    [ax], [legend] = figure.axes, figure.legends
    assert ax.lines[0].get_ydata().min() > ax.get_ylim()[0]
    assert ax.collections[0].get_offsets().tolist() == [[1, -0.5]]
    assert "below −0.5" in [text.get_text() for text in legend.get_texts()]


def test_each_point_can_be_traced_to_its_table():
    names = [f"_{i} $x^" for i in range(17)]
    points = pd.DataFrame({"table": names, "layer": 0, "te": range(17), "de": 0.0})
    figure = plots.effects_scatter({"": points.assign(pooled=points["te"] > 0)})
    figure.draw_without_rendering()
    [legend] = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == names
    assert len({mark.get_marker() for mark in legend.legend_handles}) == 17
    hollow = [len(dots.get_facecolor()) == 0 for dots in figure.axes[0].collections[-17:]]
    assert hollow == [True] + [False] * 16
