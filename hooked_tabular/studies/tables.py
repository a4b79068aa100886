"""The tables that a study runs on: the user's files, or the real ones that scikit-learn ships."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from sklearn import datasets

from hooked_tabular.config import Task
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError

MOST_CLASSES = 10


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
