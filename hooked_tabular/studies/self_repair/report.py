"""The study's result files, figures and page."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from hooked_tabular import plots
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.self_repair import statistics
from hooked_tabular.studies.self_repair.measure import Settings
from hooked_tabular.studies.self_repair.published import PUBLISHED
from hooked_tabular.studies.self_repair.verdict import Verdict, judge

MAIN = "Sublayers frozen"
WRITES = "Whole writes frozen, as published"
BALANCED = "Sublayers frozen, classes balanced"
VARIANTS = {
    MAIN: ("median", "sublayers"),
    WRITES: ("median", "layers"),
    BALANCED: ("balanced", "sublayers"),
}
SELF_TEST_TOLERANCE = 1e-4
MOST_FITS = 23


@dataclass(frozen=True)
class Study:
    effects: pd.DataFrame
    """One line per table and unit, as in `effects.csv`."""
    verdict: Verdict
    report: Path
    left_out: dict[str, str]
    """The tables that have no result, and why."""
    summaries: dict[str, statistics.Summary] = field(repr=False)
    """The statistics, for each way of measuring."""


def write(
    folder: OutputFolder,
    results: Mapping[str, Any],
    pool: Pool,
    left_out: dict[str, str],
    model: HookedTabularTransformer,
    settings: Settings,
) -> Study:
    lines = {name: pd.DataFrame(result["lines"]) for name, result in results.items()}
    by_donor = pd.concat(lines, names=["table"]).reset_index("table").reset_index(drop=True)
    folder.write_csv("effects_by_donor.csv", by_donor)
    groups = dict(iter(by_donor.groupby(["reduce", "freeze"])))
    last = _last_units(by_donor, model, settings)
    summaries = {
        label: statistics.summarise(groups[key], last, settings)
        for label, key in VARIANTS.items()
        if key in groups
    }
    main, verdict = summaries[MAIN], judge(summaries[MAIN], settings.unit)
    effects = main.points[["table", *settings.unit_columns, "te", "de", "ce", "region"]]
    folder.write_csv("effects.csv", effects)
    for name in ("shares", "fits"):
        frames = {VARIANTS[label]: getattr(summary, name) for label, summary in summaries.items()}
        folder.write_csv(f"{name}.csv", pd.concat(frames, names=["reduce", "freeze"]).reset_index())

    post_norm = any(s.post_norm is not None for s in model.blocks[0].sublayers.values())
    shown = {label: s for label, s in summaries.items() if post_norm or label != WRITES}
    panels = {label: s.points for label, s in shown.items() if label != BALANCED}
    figures = {
        "scatter": plots.effects_scatter(panels, settings.threshold),
        "regions": plots.shares({label: s.shares for label, s in shown.items()}),
    }
    # Of many heads or sublayers, show those that could be best, and then those nearest to that.
    ranked = main.fits.sort_values(["eligible", "de_spread"], ascending=False).index
    fits = main.fits[main.fits.index.isin([*ranked[:MOST_FITS], main.best])]
    if len(fits):
        figures["fits"] = plots.compensation_fits(main.points, fits)

    last_ce = main.points.loc[main.points["unit"].isin(last), "ce"].abs().max()
    page = folder.write_report(
        "self_repair.html",
        cfg=model.cfg,
        settings=settings,
        verdict=verdict,
        main=main,
        summaries=shown,
        others={label: judge(s) for label, s in shown.items() if label != MAIN},
        post_norm=post_norm,
        images={name: folder.write_figure(f"{name}.png", fig) for name, fig in figures.items()},
        regions=statistics.REGIONS,
        published=PUBLISHED,
        tables={name: result["facts"] for name, result in results.items()},
        pool=pool,
        left_out=left_out,
        clean=groups[VARIANTS[MAIN]].groupby("table")["clean"].first(),
        fits=fits,
        last_ce=last_ce,
        self_test_failed=last_ce > SELF_TEST_TOLERANCE,
    )
    return Study(effects, verdict, page, left_out, summaries)


def _last_units(
    lines: pd.DataFrame, model: HookedTabularTransformer, settings: Settings
) -> set[str]:
    """The units after which no sublayer runs, so that their CE is 0 by construction."""
    last = lines["layer"] == model.cfg.n_layers - 1
    if settings.unit != "layer":
        last &= lines["sublayer"] == list(model.blocks[-1].sublayers)[-1]
    return set(statistics.unit_names(lines, settings.unit_columns)[last])
