"""An OpenML task's rows and its own split."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hooked_tabular.core.config import Task
from hooked_tabular.data.files import arff
from hooked_tabular.errors import InputError, MissingPackageError


class SplitData(NamedTuple):
    name: str
    x: pd.DataFrame
    y: pd.Series
    train: np.ndarray
    test: np.ndarray
    task: Task


def fetch(task_id: int, fold: int, repeat: int) -> SplitData:
    """Through the `openml` package, with its server, cache and settings."""
    try:
        import openml
    except ImportError:
        raise MissingPackageError.for_extra("OpenML tasks", "openml") from None
    try:
        task = openml.tasks.get_task(int(task_id))
        if not isinstance(task, openml.tasks.OpenMLSupervisedTask):
            raise ValueError(f"it is a {task.task_type} task, without a target")
        dataset = task.get_dataset(download_data=True)
        x, y = _rows(dataset, task.target_name)
        train, test = task.get_train_test_split_indices(fold=fold, repeat=repeat)
    except Exception as error:  # its own errors, its HTTP client's, its parsers' and the OS's
        reason = " ".join(str(error).split()) or repr(error)
        raise InputError(f"Cannot get the OpenML task {task_id!r}: {reason}") from None
    classify = isinstance(task, openml.tasks.OpenMLClassificationTask)
    return SplitData(
        dataset.name, x, y, train, test, "classification" if classify else "regression"
    )


def _rows(dataset: Any, target: str) -> tuple[pd.DataFrame, pd.Series]:
    """We read sparse ARFF ourselves: the package fails on its categories, or gives only codes."""
    if dataset.format.lower() != "sparse_arff" or not dataset.data_file:
        return dataset.get_data(target=target)[:2]
    frame = arff.read(Path(dataset.data_file).read_text(encoding="utf-8"))
    unused = [dataset.row_id_attribute, *(dataset.ignore_attribute or ())]
    return frame.drop(columns=[target, *filter(None, unused)]), frame[target]
