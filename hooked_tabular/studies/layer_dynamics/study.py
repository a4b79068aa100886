"""Running the study from tables to report."""

from __future__ import annotations

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from hooked_tabular.errors import CheckpointError
from hooked_tabular.lens import TunedLens
from hooked_tabular.studies import jobs, output, provenance
from hooked_tabular.studies.layer_dynamics import report
from hooked_tabular.studies.layer_dynamics.measure import Settings, measure_table
from hooked_tabular.studies.layer_dynamics.report import Study
from hooked_tabular.studies.pool import Pool
from hooked_tabular.studies.subjects import ModelOrName, Subject
from hooked_tabular.studies.tables import NamedTables
from hooked_tabular.system import checksums

if TYPE_CHECKING:
    from distributed import Client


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
    lens, lens_piece = _lens(folder, subject, settings, progress)
    work = partial(measure_table, lens=lens, seed=settings.seed)
    own = folder.table_jobs(subject, pool, work, checksums.sha256(lens.decoders))
    pieces, failed = jobs.by_table(own, jobs.run(own, client, progress))
    left_out = pool.left_out | failed
    return report.write(folder, pieces, lens_piece, pool, left_out, subject.cfg, settings)


def _lens(
    folder: output.OutputFolder, subject: Subject, settings: Settings, progress: bool
) -> tuple[TunedLens, jobs.Piece]:
    """The lens is stored like a piece, and fitted in this process. Its result is its file."""
    model = subject.load()
    environment = provenance.environment(model.device)
    key = jobs.key(folder.deciding("lens"), environment)
    path = folder.pieces / f"{key}.safetensors"
    try:
        lens = TunedLens.load(path, model)
    except CheckpointError:  # missing or damaged
        sizes = settings.lens_tables, settings.lens_steps
        TunedLens.fit(model, *sizes, settings.seed, progress).save(path)
        lens = TunedLens.load(path, model)
    lens.decoders.cpu()  # a worker may have no GPU
    return lens, jobs.Piece(path.read_bytes(), environment)
