"""A study's jobs. Each result is stored as a piece, and reused while nothing that decides it
has changed."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from hooked_tabular.errors import HookedTabularError, InputError
from hooked_tabular.model import HookedTabularTransformer
from hooked_tabular.studies import cluster, provenance, subjects
from hooked_tabular.studies.pool import report_left_out
from hooked_tabular.studies.provenance import Record
from hooked_tabular.studies.subjects import Subject
from hooked_tabular.system.formats import Format

if TYPE_CHECKING:
    from distributed import Client

FORMAT = Format("hooked_tabular.piece", 2, "a piece of a study")
BAR = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"


@dataclass(frozen=True)
class Piece:
    result: Any
    producer: Record
    """The environment and the machine of the process that computed it."""


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    folder: Path
    deciding: object
    """All that decides the result but the environment, as JSON can hold it."""
    subject: Subject
    work: Callable[..., Any]
    """Takes the model, and returns what JSON can hold. It must survive pickling."""
    cost: float = 1

    def stored(self, environments: Sequence[Record]) -> Piece | None:
        """The piece that one of these environments made, unless it is missing or damaged."""
        for path in map(self._file, environments):
            with suppress(InputError):
                fields = FORMAT.read_json(path)
                if fields.get("key") == path.stem:
                    return Piece(fields["result"], fields["environment"] | fields["machine"])
        return None

    def store(self, made: Mapping[str, Any]) -> Piece:
        """It is read back, so that a resumed run has what an unbroken one has."""
        path = self._file(made["environment"])
        FORMAT.write_json(path, {"key": path.stem, **made})
        if (piece := self.stored([made["environment"]])) is None:
            raise InputError(f"{path} does not hold what was just written to it.")
        return piece

    def _file(self, environment: Record) -> Path:
        return self.folder / f"{key(self.deciding, environment)}.json"


Outcomes = dict[Job, Piece | str]
"""Each job's piece, or why it failed."""


def key(*deciding: object) -> str:
    return hashlib.sha256(json.dumps(deciding, sort_keys=True).encode()).hexdigest()[:32]


def run(jobs: Sequence[Job], client: Client | None, progress: bool) -> Outcomes:
    """Do the jobs that have no piece, here or on a Dask cluster."""
    models = {job.subject.key: job.subject for job in jobs}
    at_hand = {name: _environments(subject, client) for name, subject in models.items()}
    outcomes: Outcomes = {
        job: piece for job in jobs if (piece := job.stored(at_hand[job.subject.key]))
    }
    code = provenance.software()["code"]
    waiting = {
        replace(job, work=partial(_make, job.work, code)): job
        for job in jobs
        if job not in outcomes
    }
    results = _here([*waiting]) if client is None else cluster.run([*waiting], client)
    total, finished = (sum(job.cost for job in some) for some in (jobs, outcomes))
    with tqdm(total=total, initial=finished, bar_format=BAR, disable=not progress) as bar:
        bar.set_description(f"{len(outcomes)} of {len(jobs)} done")
        for job, made in results:
            outcomes[waiting[job]] = (
                _reason(made) if isinstance(made, BaseException) else job.store(made)
            )
            bar.set_description(f"{len(outcomes)} of {len(jobs)} done", refresh=False)
            bar.update(job.cost)
    subjects.release()
    return outcomes


def by_name(jobs: Sequence[Job], outcomes: Outcomes) -> tuple[dict[str, Piece], dict[str, str]]:
    """The pieces of these jobs in their order, and why the others have none."""
    own = {job.name: outcomes[job] for job in jobs}
    return (
        {name: piece for name, piece in own.items() if isinstance(piece, Piece)},
        {name: reason for name, reason in own.items() if isinstance(reason, str)},
    )


def by_table(jobs: Sequence[Job], outcomes: Outcomes) -> tuple[dict[str, Piece], dict[str, str]]:
    """`by_name`, with a warning for each table that failed, and an error if all did."""
    pieces, failed = by_name(jobs, outcomes)
    report_left_out(failed, bool(pieces))
    return pieces, failed


def _environments(subject: Subject, client: Client | None) -> list[Record]:
    """Those that the model would run in now."""
    if client is None:
        return [provenance.environment(subject.where())]
    found = cluster.ask_each(client, partial(_on_worker, subject.device))
    for environment in found:
        _check_code(environment, provenance.software()["code"])
    return found


def _on_worker(device: str | None) -> Record:
    return provenance.environment(subjects.device_for(device))


def _make(work: Callable[..., Any], code: str, model: HookedTabularTransformer) -> Record:
    environment = provenance.environment(model.device)
    _check_code(environment, code)  # a worker may join later
    machine = provenance.machine(model.device)
    return {"environment": environment, "machine": machine, "result": work(model)}


def _check_code(environment: Record, code: str) -> None:
    if environment["code"] != code:
        raise InputError(
            "A worker runs other code of hooked_tabular than this process. Install the same on "
            "both, and restart them."
        )


def _reason(error: BaseException) -> str:
    ours = isinstance(error, HookedTabularError)
    return str(error) if ours else f"{type(error).__name__}: {error}"


def _here(jobs: Sequence[Job]) -> Iterator[tuple[Job, Any]]:
    for job in jobs:
        try:
            outcome = job.work(job.subject.load())
        except Exception as error:  # whatever one table does, the others go on
            outcome = error.with_traceback(None)  # whose frames would keep its tensors
        yield job, outcome
