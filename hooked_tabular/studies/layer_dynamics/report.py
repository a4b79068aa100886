"""The study's result files, figures and page."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

from hooked_tabular import plots
from hooked_tabular.core.config import ModelConfig
from hooked_tabular.studies import chance, intervals
from hooked_tabular.studies.jobs import Piece
from hooked_tabular.studies.layer_dynamics import measure as m
from hooked_tabular.studies.layer_dynamics.findings import KEYS, Findings, changes, find, shocks
from hooked_tabular.studies.output import OutputFolder
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.results import Files

NO_FINDING = "No finding: on none of these tables can the model's score be told from chance."
AXES = {
    "schedules": "layer",
    "recovery": "depth",
    "distortion": "layer",
    "representations": "depth",
}
BOUNDS = {
    m.NORM: (0, np.inf),
    m.STREAM_COSINE: (-1, 1),
    m.WRITE_COSINE: (-1, 1),
    m.SEPARATION: (-2, 2),
    m.RANK: (0, np.inf),
}


@dataclass(frozen=True)
class Study:
    """What `run` returns. The files are in the folder that it was given."""

    results: pd.DataFrame
    """One line per table, experiment, panel, series and x, as in `results.csv`."""
    report: Path
    """The path of `report.html`."""
    left_out: dict[str, str]
    """The tables that have no result, and why."""
    at_chance: dict[str, str]
    """The tables that have a result but are not pooled, and why."""
    findings: Findings | None
    """The report's sentences on each experiment; None if every table is at chance."""

    @property
    def answer(self) -> list[str]:
        """The sentences that the report opens with."""
        if self.findings is None:
            return [NO_FINDING]
        apart = [f"Not counted: {name}. {reason}" for name, reason in self.at_chance.items()]
        return [self.findings.headline, *self.findings.schedules, *apart]


def write(
    folder: OutputFolder,
    pieces: Mapping[str, Piece],
    lens: Piece,
    pool: Pool,
    left_out: dict[str, str],
    cfg: ModelConfig,
    settings: m.Settings,
) -> Study:
    facts = {name: piece.result["facts"] for name, piece in pieces.items()}
    at_chance = chance.not_pooled(facts, cfg.task)
    lines = [(name, *line) for name, piece in pieces.items() for line in piece.result["lines"]]
    results = pd.DataFrame(lines, columns=["table", *KEYS, "value"])
    similarity = pd.concat(
        {
            name: xr.Dataset.from_dict(p.result["similarity"]).to_dataframe()
            for name, p in pieces.items()
        },
        names=["table"],
    ).reset_index()
    files = Files({"tuned_lens.safetensors": lens.result})
    for name, frame in (("results", results), ("similarity", similarity)):
        frame["pooled"] = ~frame["table"].isin(at_chance)
        files.add_csv(name, frame)
    files.add_csv("tables", chance.table_lines(facts, at_chance))

    # With nothing to pool there is no finding, and the figures show the tables that there are.
    any_pooled = len(at_chance) < len(pieces)
    drawn, alike = (x[x["pooled"]] if any_pooled else x for x in (results, similarity))
    findings = find(drawn, alike, cfg.task) if any_pooled else None
    skill_name = chance.skill_name(cfg.task)
    skills = changes(results[results["panel"] == skill_name])
    skipped = skills[skills["series"] == m.SKIPPED].dropna(subset="value")
    files.add_report(
        "layer_dynamics.html",
        _figures(drawn, alike, cfg),
        model_name=folder.model_name,
        cfg=cfg,
        settings=settings,
        tables=facts,
        pool=pool,
        left_out=left_out,
        at_chance=at_chance,
        findings=findings,
        no_finding=NO_FINDING,
        n_drawn=drawn["table"].nunique(),
        clean=drawn[(drawn["panel"] == skill_name) & (drawn["series"] == m.CLEAN)]["value"].mean(),
        shocks=shocks(drawn),
        worst=skipped.loc[skipped.groupby("table")["value"].idxmin()].set_index("table"),
    )
    producers = {"tuned lens": lens.producer} | {name: p.producer for name, p in pieces.items()}
    page = folder.publish(files, producers, left_out=left_out, at_chance=at_chance)
    return Study(results, page, left_out, at_chance, findings)


def _figures(
    results: pd.DataFrame, similarity: pd.DataFrame, cfg: ModelConfig
) -> dict[str, Figure]:
    parts = dict(iter(results.groupby("experiment")))
    skill_name, schedules = chance.skill_name(cfg.task), parts["schedules"]
    clean = schedules[(schedules["panel"] == skill_name) & (schedules["series"] == m.CLEAN)]
    least, mean = 0 if cfg.task == "classification" else -np.inf, clean["value"].mean()
    parts["schedules"] = changes(schedules)
    bounds = BOUNDS | {skill_name: (least - mean, 1 - mean)}
    figures = {}
    for name, axis in AXES.items():
        summary = intervals.supported(parts[name], KEYS, bounds)
        titles = summary["panel"].str.replace(m.score_name(cfg.task), "relative score")
        titles = "change in " + titles if name == "schedules" else titles
        panels = intervals.panels(summary.assign(panel=titles))
        figures[name] = plots.curves(panels, axis, "", share_y=False)
    means = similarity.groupby(["depth", "other_depth"])[["cosine", "cka"]].mean()
    pairs = means.rename_axis(["depth", "other depth"]).to_xarray()
    figures["similarity"] = plots.heatmaps(
        {"cosine": pairs["cosine"], "CKA": pairs["cka"]}, limits=(min(0, means["cosine"].min()), 1)
    )
    return figures
