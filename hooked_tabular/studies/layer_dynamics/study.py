"""Running the study from tables to report."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd
import xarray as xr

from hooked_tabular import plots
from hooked_tabular.lens import TunedLens
from hooked_tabular.studies import intervals, jobs, output
from hooked_tabular.studies.layer_dynamics.measure import CLEAN, measure_table
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.subjects import ModelOrName, Subject
from hooked_tabular.studies.tables import NamedTables

if TYPE_CHECKING:
    from distributed import Client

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
    left_out: dict[str, str]
    """The tables that have no result, and why."""


def run(
    model: ModelOrName | Subject,
    tables: NamedTables,
    out: str | Path,
    settings: Settings | None = None,
    model_name: str | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> Study:
    """Tune a lens, measure each table with one of the others as its donor, and write to `out`.

    It resumes, leaves out tables and uses a Dask `client` as `self_repair.run` does.
    """
    settings, subject = settings or Settings(), Subject.of(model, model_name)
    pool = Pool([subject], tables, 1, settings.seed, client is None)
    folder = output.open_run(out, "layer-dynamics", subject, asdict(settings), pool)
    lens_file = folder.path / "tuned_lens.safetensors"
    if not lens_file.exists():
        sizes = settings.lens_tables, settings.lens_steps
        TunedLens.fit(subject.load(), *sizes, settings.seed, progress).save(lens_file)
    lens = TunedLens.load(lens_file, subject.load())
    lens.decoders.cpu()  # a worker may have no GPU
    work = folder.table_jobs(subject, pool, measure_table, lens=lens, seed=settings.seed)
    measures, failed = jobs.by_table(work, jobs.run(work, client, progress))
    left_out = pool.left_out | failed

    keys = ["experiment", "panel", "series", "x"]
    lines = [(name, *line) for name, measured in measures.items() for line in measured["lines"]]
    results = pd.DataFrame(lines, columns=["table", *keys, "value"])
    similarity = xr.concat(
        [xr.Dataset.from_dict(m["similarity"]) for m in measures.values()], "table"
    )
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
    figures["similarity"] = plots.heatmaps(
        {"cosine": mean["cosine"], "CKA": mean["cka"]},
        limits=(min(0, mean["cosine"].min().item()), 1),
    )
    page = folder.write_report(
        "layer_dynamics.html",
        cfg=subject.cfg,
        settings=settings,
        tables={name: measured["facts"] for name, measured in measures.items()},
        pool=pool,
        left_out=left_out,
        images={
            name: folder.write_figure(f"{name}.png", figure) for name, figure in figures.items()
        },
        **_findings(schedules, parts_of["distortion"]),
    )
    return Study(results, page, left_out)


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
