"""The study's result files, figures and page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import nan
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from hooked_tabular import metrics, plots
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import chance
from hooked_tabular.studies.jobs import Piece
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.results import Files
from hooked_tabular.studies.self_repair import statistics
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.published import PUBLISHED
from hooked_tabular.studies.self_repair.verdict import MEANINGS, Verdict, judge

MAIN = "Sublayers frozen"
WRITES = "Whole writes frozen, as published"
BALANCED = "Sublayers frozen, classes balanced"
VARIANTS: dict[str, tuple[metrics.Reduce, str]] = {
    MAIN: ("median", "sublayers"),
    WRITES: ("median", "layers"),
    BALANCED: ("balanced", "sublayers"),
}
SELF_TEST_TOLERANCE = 1e-4
MOST_FITS = 12
GLOSSARY: dict[str, object] = {
    "regions": statistics.REGIONS,
    "meanings": MEANINGS,
    "published": PUBLISHED,
    "spoken": statistics.spoken,
}
"""What both kinds of page explain their numbers with."""


@dataclass(frozen=True)
class Study:
    """What `run` returns. The files are in the folder that it was given."""

    effects: pd.DataFrame
    """One line per table and unit, as in `effects.csv`."""
    verdict: Verdict
    """The conclusion that the report opens with."""
    report: Path
    """The path of `report.html`."""
    left_out: dict[str, str]
    """The tables that have no result, and why."""
    at_chance: dict[str, str]
    """The tables that have a result but are not pooled, and why."""
    summaries: dict[str, statistics.Summary] = field(repr=False)
    """The statistics, for each way of measuring."""
    producers: dict[str, dict] = field(repr=False)
    """The code, libraries, device and machine that measured each table."""


def write(
    folder: OutputFolder,
    pieces: Mapping[str, Piece],
    pool: Pool,
    left_out: dict[str, str],
    model: HookedTabularTransformer,
    settings: Settings,
) -> Study:
    lines = {name: pd.DataFrame(piece.result["lines"]) for name, piece in pieces.items()}
    facts = {name: piece.result["facts"] for name, piece in pieces.items()}
    by_donor = pd.concat(lines, names=["table"]).reset_index("table").reset_index(drop=True)
    groups = dict(iter(by_donor.groupby(["reduce", "freeze"])))
    last, task = _last_units(by_donor, model, settings), model.cfg.task
    summaries = {
        label: statistics.summarise(
            groups[key], last, settings, chance.not_pooled(facts, task, key[0])
        )
        for label, key in VARIANTS.items()
        if key in groups
    }
    main, at_chance = summaries[MAIN], chance.not_pooled(facts, task)
    verdict = judge(main, settings.unit)
    effects = main.points[["table", *settings.unit_columns, "te", "de", "ce", "region", "pooled"]]

    files = Files()
    files.add_csv("effects", effects)
    files.add_csv("effects_by_donor", by_donor)
    files.add_csv("tables", chance.table_lines(facts, at_chance))
    for name, part in (
        ("shares", lambda summary: summary.shares),
        ("fits", lambda summary: summary.fits),
        ("summary", _totals),
    ):
        frames = {VARIANTS[label]: part(summary) for label, summary in summaries.items()}
        files.add_csv(name, pd.concat(frames, names=["reduce", "freeze"]).reset_index())

    post_norm = any(s.post_norm is not None for s in model.blocks[0].sublayers.values())
    shown = {label: s for label, s in summaries.items() if post_norm or label != WRITES}
    fits = _shown_fits(main.fits)
    last_ce = main.points.loc[main.points["unit"].isin(last), "ce"].abs().max()
    files.add_report(
        "self_repair.html",
        _figures(shown, fits, settings),
        model_name=folder.model_name,
        cfg=model.cfg,
        settings=settings,
        verdict=verdict,
        main=main,
        summaries=shown,
        others={label: judge(s, settings.unit) for label, s in shown.items() if label != MAIN},
        post_norm=post_norm,
        **GLOSSARY,
        tables=facts,
        pool=pool,
        left_out=left_out,
        at_chance=at_chance,
        unbalanced=_only_balanced_at_chance(summaries),
        fits=fits,
        last_ce=last_ce,
        self_test_failed=last_ce > SELF_TEST_TOLERANCE,
    )
    producers = {name: piece.producer for name, piece in pieces.items()}
    page = folder.publish(files, producers, left_out=left_out, at_chance=at_chance)
    return Study(effects, verdict, page, left_out, at_chance, summaries, producers)


def _only_balanced_at_chance(summaries: Mapping[str, statistics.Summary]) -> list[str]:
    main, balanced = summaries[MAIN], summaries.get(BALANCED, summaries[MAIN])
    return sorted({*main.pooled["table"]} - {*balanced.pooled["table"]})


def _totals(summary: statistics.Summary) -> pd.DataFrame:
    totals = {
        "pooled_tables": (summary.n_tables, nan, nan),
        "mean_ce": summary.mean_ce,
        "compensation": summary.compensation,
        "chance_r2_ce_shuffled": (summary.null_unrelated, nan, nan),
        "chance_r2_te_shuffled": (summary.null_coupled, nan, nan),
    }
    frame = pd.DataFrame.from_dict(totals, "index", columns=["value", "low", "high"])
    return frame.rename_axis("statistic")


def _shown_fits(fits: pd.DataFrame) -> pd.DataFrame:
    """Of many units, the tested ones: first those that meet the rule, and then by R²."""
    if len(fits) > MOST_FITS:
        ranked = fits[fits["eligible"]].sort_values(["meets_rule", "r2"], ascending=False)
        fits = ranked[:MOST_FITS]
    return fits.assign(name=[statistics.spoken(unit) for unit in fits.index])


def _figures(
    shown: Mapping[str, statistics.Summary], fits: pd.DataFrame, settings: Settings
) -> dict[str, Figure]:
    panels = {label: s.points for label, s in shown.items() if label != BALANCED}
    figures = {"scatter": plots.effects_scatter(panels, settings.threshold)}
    if shown[MAIN].n_tables:
        figures["regions"] = plots.shares({k: s.shares for k, s in shown.items() if s.n_tables})
    if len(fits):
        figures["fits"] = plots.compensation_fits(shown[MAIN].points, fits)
    return figures


def _last_units(
    lines: pd.DataFrame, model: HookedTabularTransformer, settings: Settings
) -> set[str]:
    """The units after which no sublayer runs, so that their CE is 0 by construction."""
    last = lines["layer"] == model.cfg.n_layers - 1
    if settings.unit != "layer":
        last &= lines["sublayer"] == list(model.blocks[-1].sublayers)[-1]
    return set(statistics.unit_names(lines, settings.unit_columns)[last])
