"""Running the study from tables to report, for one model or for several."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hooked_tabular.core.config import Task
from hooked_tabular.errors import InputError, naming, some
from hooked_tabular.studies import jobs, output
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.self_repair import comparison, report
from hooked_tabular.studies.self_repair.measure import Settings, measure_table
from hooked_tabular.studies.self_repair.report import Study
from hooked_tabular.studies.subjects import ModelOrName, Subject
from hooked_tabular.studies.tables import NamedTables

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Comparison:
    """What `compare` returns."""

    studies: dict[str, Study]
    """Each model's own study, by its name."""
    report: Path
    """The path of the report that sets them side by side."""
    left_out: dict[str, str]
    """The tables that some model has no result for, and why."""


def run(
    model: ModelOrName | Subject,
    tables: NamedTables,
    out: str | Path,
    settings: Settings | None = None,
    model_name: str | None = None,
    progress: bool = True,
    client: Client | None = None,
) -> Study:
    """Measure each table with donors from the others, and write the results to the folder `out`.

    The same call resumes a stopped run. A table that cannot be used is left out, with a warning.
    One on which the model is at chance is shown, and not pooled. With a Dask `client`, its
    workers share the tables.
    """
    settings, subject = settings or Settings(), Subject.of(model, model_name)
    pool = Pool([subject], tables, settings.n_donors, settings.seed, client is None)
    return _run_all({Path(out): subject}, pool, settings, progress, client)[subject.name]


def compare(
    models: Sequence[ModelOrName | Subject] | Mapping[str, ModelOrName],
    tables: NamedTables,
    out: str | Path,
    settings: Settings | None = None,
    progress: bool = True,
    client: Client | None = None,
    task: Task | None = None,
) -> Comparison:
    """`run` for each model, on the same tables and donors, with a report that compares them.

    Each model gets a folder within `out`. Those given by name or path are loaded one at a time.
    """
    settings = settings or Settings()
    named = models.items() if isinstance(models, Mapping) else ((None, one) for one in models)
    subjects = [Subject.of(model, name, task) for name, model in named]
    folders = {Path(out) / re.sub(r"[^\w.-]", "_", f"model-{s.name}").lower(): s for s in subjects}
    if not subjects or len(folders) < len(subjects):
        raise InputError(f"Expected models with distinct names: {some(s.name for s in subjects)}.")
    if len({subject.cfg.task for subject in subjects}) > 1:
        raise InputError("Classifiers and regressors cannot be compared in one study.")
    pool = Pool(subjects, tables, settings.n_donors, settings.seed, client is None)
    records = {subject.name: subject.record for subject in subjects}
    identity = {"study": "self-repair", "models": records, "settings": asdict(settings)}
    folder = output.OutputFolder(Path(out), identity, {"model_name": ", ".join(records)}, pool)
    studies = _run_all(folders, pool, settings, progress, client)
    left_out = pool.left_out | {
        table: f"{name}: {reason}"
        for name, study in studies.items()
        for table, reason in study.left_out.items()
        if table not in pool.left_out
    }
    return Comparison(studies, comparison.write(folder, studies, left_out, settings), left_out)


def _run_all(
    subjects: Mapping[Path, Subject],
    pool: Pool,
    settings: Settings,
    progress: bool,
    client: Client | None,
) -> dict[str, Study]:
    runs = []
    for path, subject in subjects.items():
        folder = output.open_run(path, "self-repair", subject, asdict(settings), pool)
        work = partial(measure_table, settings=settings)
        runs.append((subject, folder, folder.table_jobs(subject, pool, work)))
    outcomes = jobs.run([job for *_, own in runs for job in own], client, progress)
    studies = {}
    for subject, folder, own in runs:
        with naming(subject.name):
            pieces, failed = jobs.by_table(own, outcomes)
        studies[subject.name] = report.write(
            folder, pieces, pool, pool.left_out | failed, subject.structure(), settings
        )
    return studies
