"""Running the study from tables to report."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path

import pandas as pd
import xarray as xr

from hooked_tabular import plots, representations
from hooked_tabular.data.table import Table
from hooked_tabular.lens import TunedLens
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import intervals, output
from hooked_tabular.studies.layer_dynamics.measure import CLEAN, TableRuns, by_depth
from hooked_tabular.studies.tables import Pool

AXES = {
    "schedules": "layer",
    "recovery": "depth",
    "distortion": "layer",
    "representations": "depth",
}


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    lens_tables: int = 200
    lens_steps: int = 300


@dataclass(frozen=True)
class Study:
    results: pd.DataFrame
    """One line per table, experiment, panel, series and x, as in `results.csv`."""
    report: Path


def run(
    model: HookedTabularTransformer,
    tables: Mapping[str, Table],
    out: str | Path,
    settings: Settings | None = None,
    model_name: str | None = None,
    progress: bool = True,
) -> Study:
    """Tune a lens, measure each table with one of the others as its donor, and write to `out`."""
    settings = settings or Settings()
    pool = Pool(model, tables, n_donors=1, seed=settings.seed)
    folder = output.open_run(out, "layer-dynamics", model, model_name, asdict(settings), pool)
    lens = TunedLens.fit(model, settings.lens_tables, settings.lens_steps, settings.seed, progress)
    lens.save(folder.path / "tuned_lens.safetensors")

    lines, measures = [], {}
    for name, inputs, donors in pool.each(progress):
        runs, (_, donor) = (
            TableRuns(model, inputs),
            model.run_with_cache(next(iter(donors.values()))),
        )
        measures[name] = representations.measure(model, inputs)
        parts = (
            runs.schedules(),
            runs.recovery(lens, donor, settings.seed),
            runs.distortion(donor, settings.seed),
            by_depth(measures[name]),
        )
        lines += [(name, *line) for line in chain(*parts)]
    keys = ["experiment", "panel", "series", "x"]
    results = pd.DataFrame(lines, columns=["table", *keys, "value"])
    similarity = xr.concat([m[["cosine", "cka"]] for m in measures.values()], "table")
    folder.write_csv("results.csv", results)
    folder.write_csv(
        "similarity.csv",
        similarity.assign_coords(table=list(measures)).to_dataframe().reset_index(),
    )

    summary = intervals.over_repeats(results, keys)
    parts_of = dict(iter(summary.groupby("experiment")))
    schedules = results[results["experiment"] == "schedules"]
    parts_of["schedules"] = intervals.over_repeats(_changes(schedules), keys)
    figures = {
        name: plots.curves(intervals.panels(parts_of[name]), axis, "", share_y=False)
        for name, axis in AXES.items()
    }
    mean = similarity.mean("table")
    figures["similarity"] = plots.heatmaps({"cosine": mean["cosine"], "CKA": mean["cka"]})
    page = folder.write_report(
        "layer_dynamics.html",
        cfg=model.cfg,
        settings=settings,
        layouts={name: model.layouts(pool.inputs[name])["blocks"] for name in tables},
        donors=pool.donors,
        images={
            name: folder.write_figure(f"{name}.png", figure) for name, figure in figures.items()
        },
        **_findings(schedules, parts_of["distortion"]),
    )
    return Study(results, page)


def _changes(lines: pd.DataFrame) -> pd.DataFrame:
    """Each value less its table's clean one, so that intervals are not about the tables' ease."""
    is_clean = lines["series"] == CLEAN
    clean = (
        lines["value"].where(is_clean).groupby([lines["table"], lines["panel"]]).transform("max")
    )
    return lines.assign(value=lines["value"] - clean, panel="change in " + lines["panel"])[
        ~is_clean
    ]


def _findings(schedules: pd.DataFrame, distortion: pd.DataFrame) -> dict[str, object]:
    skill_name = schedules["panel"].iloc[0]
    skill = schedules[schedules["panel"] == skill_name].pivot_table(
        index="x", columns="series", values="value"
    )
    change = skill.drop(columns=CLEAN).sub(skill[CLEAN], axis=0).dropna(axis=1, how="all")
    return {
        "skill_name": skill_name,
        "clean": skill[CLEAN].iloc[0],
        "changes": {name: column.dropna() for name, column in change.items()},
        "distortion": distortion.groupby(["panel", "series"], sort=False)["mean"].agg(
            ["min", "mean"]
        ),
    }
