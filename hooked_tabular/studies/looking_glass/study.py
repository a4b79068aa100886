"""Running the experiments, and their report."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from hooked_tabular import plots
from hooked_tabular.errors import InputError
from hooked_tabular.studies import intervals, jobs, output
from hooked_tabular.studies.looking_glass.claims import Claim, judge
from hooked_tabular.studies.looking_glass.experiments import Settings, run_experiment
from hooked_tabular.studies.subjects import ModelOrName, Subject

if TYPE_CHECKING:
    from distributed import Client

BY_DEPTH, BY_PROBE = "depth (0 is the embedding)", "hidden layers in the probe"
# The paper's seven figures in its order, then the causal check.
FIGURES = {
    "coefficients": ("Figure 1. The coefficients of z = αx + βy", BY_DEPTH),
    "coefficient_depth": ("Figure 2. The coefficients, by the probe's depth", BY_PROBE),
    "intermediates": ("Figure 3. The intermediates of z = a·b + c and z = a/b + c", BY_DEPTH),
    "intermediate_depth": ("Figure 4. The intermediate, by the probe's depth", BY_PROBE),
    "answer": ("Figure 5. The answer, in the label token", BY_DEPTH),
    "lens": ("Figure 6. The logit lens", BY_DEPTH),
    "inputs": ("Figure 7. The inputs of z = a·b + c, in the label token", BY_DEPTH),
    "causal": ("Removing and steering the direction of a·b in the label token", BY_DEPTH),
}


@dataclass(frozen=True)
class Study:
    results: pd.DataFrame
    """One line per experiment, seed, panel, series and x, as in `results.csv`."""
    claims: list[Claim]
    report: Path


def run(
    model: ModelOrName | Subject,
    out: str | Path,
    settings: Settings | None = None,
    model_name: str | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> Study:
    """Run every experiment with each seed, and write the results to the folder `out`.

    It resumes and uses a Dask `client` as `self_repair.run` does.
    """
    settings, subject = settings or Settings(), Subject.of(model, model_name)
    if subject.cfg.task != "regression":
        raise InputError("This study fits formulas, so it needs a regressor.")
    folder = output.open_run(out, "looking-glass", subject, asdict(settings))
    work = {
        (name, seed): jobs.Job(
            f"{name}, seed {seed}",
            folder.piece(name, seed),
            subject,
            partial(run_experiment, name=name, settings=settings, seed=seed),
        )
        for seed in range(settings.seed, settings.seed + settings.n_seeds)
        for name in FIGURES
    }
    if failures := jobs.run(list(work.values()), client, progress):
        reasons = "".join(f"\n{job.name}: {reason}" for job, reason in failures.items())
        raise InputError(f"These experiments failed. The others are kept for a rerun.{reasons}")
    results = pd.DataFrame(
        [(*key, *line) for key, job in work.items() for line in job.result()],
        columns=["experiment", "seed", "panel", "series", "x", "value"],
    )
    folder.write_csv("results.csv", results)

    summary = intervals.over_repeats(results, ["experiment", "panel", "series", "x"])
    figures = {}
    for name, (title, xlabel) in FIGURES.items():
        panels = intervals.panels(
            summary[(summary["experiment"] == name) & (summary["series"] != "mse")]
        )
        if name == "causal":
            figure = plots.curves(panels, xlabel, "", share_y=False)
        else:
            figure = plots.curves(panels, xlabel, "R²", floor=-0.5)
        figures[title] = folder.write_figure(f"{name}.png", figure)
    claims = judge(summary, subject.cfg.n_layers)
    page = folder.write_report(
        "looking_glass.html", cfg=subject.cfg, settings=settings, claims=claims, figures=figures
    )
    return Study(results, claims, page)
