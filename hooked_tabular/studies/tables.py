"""The tables that a study runs on: the user's files, or the real ones that scikit-learn ships."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from tqdm.auto import tqdm

from hooked_tabular.config import Task
from hooked_tabular.data.inputs import Inputs
from hooked_tabular.data.table import Table
from hooked_tabular.errors import DroppedColumnsWarning, InputError
from hooked_tabular.model import HookedTabularTransformer

MOST_CLASSES = 10
SCORE_FLOOR = 1e-6
"""The least that a clean score counts for, when effects are divided by it."""


def sample_tables(
    task: Task, n_context: int | None = None, n_test: int | None = None, seed: int = 0
) -> dict[str, Table]:
    """Five real tables for classification, or four for regression. They need no network."""
    frames = {
        name: getattr(datasets, f"load_{name}")(as_frame=True).frame
        for name in ("breast_cancer", "diabetes", "digits", "iris", "wine")
    }
    targets = dict.fromkeys(frames, "target")
    if task == "classification":
        progression = frames["diabetes"]["target"]
        frames["diabetes"]["target"] = progression > progression.median()
    else:
        targets = {
            "breast_cancer": "worst concave points",
            "diabetes": "target",
            "iris": "petal width (cm)",
            "wine": "alcohol",
        }
    return {
        name: Table.from_frame(frames[name], target, n_context, n_test, seed)
        for name, target in targets.items()
    }


def name_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Each file under its stem, or under its whole path where stems clash."""
    resolved = [path.resolve() for path in paths]
    for path, real in zip(paths, resolved, strict=True):
        if resolved.count(real) > 1:
            raise InputError(f"{path} is given twice.")
    stems = [path.stem for path in paths]
    return {path.stem if stems.count(path.stem) == 1 else str(path): path for path in paths}


def infer_task(tables: dict[str, Table]) -> Task:
    """Regression if the targets are numbers with more than ten values, else classification."""
    quantities = [
        name
        for name, table in tables.items()
        if table.y_context.dtype.kind in "iuf" and table.y_context.nunique() > MOST_CLASSES
    ]
    if quantities and len(quantities) < len(tables):
        raise InputError(
            f"The targets of {quantities} are quantities and the others are classes. "
            "Run them as two studies, or choose the task with --model."
        )
    return "regression" if quantities else "classification"


def table_hash(table: Table) -> str:
    """SHA-256 of the rows that were drawn, with their column names and types."""
    digest = hashlib.sha256(repr((table.columns, table.categorical)).encode())
    for part in (table.X_context, table.y_context, table.X_test, table.y_test):
        if part is not None:
            digest.update(pd.util.hash_pandas_object(part).to_numpy().tobytes())
    return digest.hexdigest()


def choose_donors(name: str, pool: Sequence[str], n_donors: int, seed: int) -> list[str]:
    """Up to `n_donors` of the other tables, whatever order they were given in."""
    others = sorted(other for other in pool if other != name)
    order = np.random.RandomState(seed).permutation(len(others))
    return [others[i] for i in sorted(order[:n_donors])]


class Pool:
    """A study's tables, all checked and encoded before any is measured, each with its donors.

    A lone table gets its donors from the tables that scikit-learn ships.
    """

    def __init__(
        self, model: HookedTabularTransformer, tables: Mapping[str, Table], n_donors: int, seed: int
    ) -> None:
        if not tables:
            raise InputError("The study needs at least one table.")
        pool = dict(tables)
        if len(tables) == 1:
            samples = sample_tables(model.cfg.task, seed=seed)
            pool = {f"scikit-learn/{name}": table for name, table in samples.items()} | pool
        self.inputs = {name: _encode(model, name, table) for name, table in pool.items()}
        self.hashes = {name: table_hash(table) for name, table in pool.items()}
        self.donors = {name: choose_donors(name, list(pool), n_donors, seed) for name in tables}

    def each(self, progress: bool) -> Iterator[tuple[str, Inputs, dict[str, Inputs]]]:
        """Each table with its donors, under a progress bar that counts cells."""
        cost = {name: self.inputs[name].x.numel() for name in self.donors}
        bar_format = "{desc}{percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
        with tqdm(total=sum(cost.values()), bar_format=bar_format, disable=not progress) as bar:
            for number, (name, donors) in enumerate(self.donors.items(), start=1):
                bar.set_description(f"{name} ({number} of {len(cost)})")
                yield name, self.inputs[name], {donor: self.inputs[donor] for donor in donors}
                bar.update(cost[name])


def _encode(model: HookedTabularTransformer, name: str, table: Table) -> Inputs:
    """The report lists dropped columns, so they need no warning."""
    try:
        if table.y_test is None:
            raise InputError("The study needs the test rows' labels: give the table a y_test.")
        with warnings.catch_warnings(action="ignore", category=DroppedColumnsWarning):
            return model.encode(table)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
