"""A study's pieces of work. Each is stored when it is done, and never done twice."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from hooked_tabular.errors import HookedTabularError
from hooked_tabular.studies import cluster, subjects
from hooked_tabular.studies.pool import report_left_out
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.system.storage import replacing

if TYPE_CHECKING:
    from distributed import Client

BAR = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    file: Path
    """Where its result is stored. The file's name follows from all that decides the result."""
    subject: Subject
    work: Callable[..., Any]
    """Takes the model, and returns what JSON can hold. It must survive pickling."""
    cost: float = 1

    def result(self) -> Any:
        """Always read back from the file, so that a resumed run has what an unbroken one has."""
        return json.loads(self.file.read_bytes())

    @property
    def done(self) -> bool:
        try:
            self.result()
        except (OSError, ValueError):
            return False
        return True


def run(jobs: Sequence[Job], client: Client | None, progress: bool) -> dict[Job, str]:
    """Do the jobs that are not done, here or on a Dask cluster. Returns why any failed."""
    waiting = [job for job in jobs if not job.done]
    total, failures = sum(job.cost for job in jobs), {}
    finished = total - sum(job.cost for job in waiting)
    outcomes = _here(waiting) if client is None else cluster.run(waiting, client)
    with tqdm(total=total, initial=finished, bar_format=BAR, disable=not progress) as bar:
        bar.set_description(f"{len(jobs) - len(waiting)} of {len(jobs)} done")
        for n_done, (job, outcome) in enumerate(outcomes, start=len(jobs) - len(waiting) + 1):
            if isinstance(outcome, BaseException):
                ours = isinstance(outcome, HookedTabularError)
                failures[job] = str(outcome) if ours else f"{type(outcome).__name__}: {outcome}"
            else:
                with replacing(job.file) as unfinished:
                    unfinished.write_text(json.dumps(outcome))
            bar.set_description(f"{n_done} of {len(jobs)} done", refresh=False)
            bar.update(job.cost)
    subjects.release()
    return failures


def by_table(
    jobs: Sequence[Job], failures: Mapping[Job, str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Each table's result, and why the others have none. It is an error if none has one."""
    failed = {job.name: failures[job] for job in jobs if job in failures}
    report_left_out(failed, len(failed) < len(jobs))
    return {job.name: job.result() for job in jobs if job not in failures}, failed


def _here(jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
    for job in jobs:
        try:
            outcome = job.work(job.subject.load())
        except Exception as error:  # whatever one table does, the others go on
            outcome = error.with_traceback(None)  # whose frames would keep its tensors
        yield job, outcome
