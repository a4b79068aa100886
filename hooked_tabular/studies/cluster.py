"""Running a study's jobs on Dask. Only the process that started the study writes files."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from threading import Lock
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest.mock import patch
from uuid import uuid4

import torch

from hooked_tabular.errors import InputError, MissingPackageError
from hooked_tabular.studies.subjects import Subject, Weights

if TYPE_CHECKING:
    from distributed import Client

    from hooked_tabular.studies.jobs import Job

THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

_one_job_at_a_time = Lock()
"""A process holds one model, and a job's hooks are on it."""


@contextmanager
def connect(workers: int | None = None, scheduler: str | None = None) -> Iterator[Client | None]:
    """A client of new local workers or of a running scheduler; with neither, None."""
    if workers and scheduler:
        raise InputError("Give --workers or --scheduler, not both.")
    if not (workers or scheduler):
        yield None
        return
    distributed = _distributed()
    if workers:
        threads = str(max(1, torch.get_num_threads() // workers))
        with (
            # Workers inherit these. Dask's own `env` comes too late for a library's import.
            patch.dict(os.environ, dict.fromkeys(THREAD_COUNTS, threads)),
            distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                worker_dashboard_address="127.0.0.1:0",
                memory_limit=0,  # runs check their own size, and a pause would free nothing
                silence_logs=logging.ERROR,
            ) as local,
            distributed.Client(local, set_as_default=False) as client,
        ):
            yield client
        return
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        yield client


def ask_each(client: Client, question: Callable[[], Any]) -> list[Any]:
    """The answer of each present worker. With none, of the first to start."""
    ask = partial(client.submit, question, pure=False)
    asked = [ask(workers=[worker], allow_other_workers=True) for worker in client.nthreads()]
    return client.gather(asked or [ask()])


def run(jobs: Sequence[Job], client: Client) -> Iterator[tuple[Job, Any]]:
    """Each job with its result or its error, as they finish. Dask reruns a lost worker's jobs."""
    distributed, futures = _distributed(), {}
    sent: dict[str, tuple[Subject, Any]] = {}
    try:
        for job in jobs:
            if job.subject.key not in sent:
                subject, weights = job.subject.portable()
                # As a task, weights can be sent again. Scattered data is lost with its worker.
                sent[job.subject.key] = (
                    subject,
                    weights and client.submit(dict, weights, pure=False),
                )
            # One model after another, so that workers seldom change theirs.
            options = {
                "key": f"study-{uuid4().hex}",
                "priority": -list(sent).index(job.subject.key),
            }
            futures[client.submit(_work, job.work, *sent[job.subject.key], **options)] = job
        for future in distributed.as_completed(futures, loop=client.loop):
            try:
                outcome = future.result()
            except (Exception, distributed.CancelledError) as error:
                outcome = error
            yield futures[future], outcome
    finally:
        if client.status == "running":
            client.cancel([future for future in futures if not future.done()])


def _work(work: Callable[..., Any], subject: Subject, weights: Weights | None) -> Any:
    name = _distributed().get_worker().name  # local workers are numbered
    with _one_job_at_a_time:
        return work(subject.load(weights, gpu=name if isinstance(name, int) else 0))


def _distributed() -> ModuleType:
    try:
        import distributed
    except ImportError:
        raise MissingPackageError.for_extra("Workers", "dask[distributed]") from None
    return distributed
