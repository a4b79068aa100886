"""Running the experiments, and their report."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hooked_tabular.errors import InputError
from hooked_tabular.studies import jobs, output
from hooked_tabular.studies.looking_glass import report
from hooked_tabular.studies.looking_glass.experiments import Settings, run_experiment
from hooked_tabular.studies.looking_glass.report import FIGURES, Study
from hooked_tabular.studies.subjects import ModelOrName, Subject

if TYPE_CHECKING:
    from distributed import Client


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
            folder.pieces,
            folder.deciding(name, seed),
            subject,
            partial(run_experiment, name=name, settings=settings, seed=seed),
        )
        for seed in range(settings.seed, settings.seed + settings.n_seeds)
        for name in FIGURES
    }
    own = list(work.values())
    pieces, failed = jobs.by_name(own, jobs.run(own, client, progress))
    if failed:
        reasons = "".join(f"\n{name}: {reason}" for name, reason in failed.items())
        raise InputError(f"These experiments failed. The others are kept for a rerun.{reasons}")
    lines = [(*key, *line) for key, job in work.items() for line in pieces[job.name].result]
    producers = {name: piece.producer for name, piece in pieces.items()}
    return report.write(folder, lines, producers, subject.cfg, settings)
