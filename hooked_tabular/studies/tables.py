"""The tables that a study runs on: files, OpenML tasks, or those that scikit-learn ships."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, get_args

from sklearn import datasets

from hooked_tabular.core.config import Task
from hooked_tabular.data import files
from hooked_tabular.data.names import Names, listed, matching_columns
from hooked_tabular.data.table import Table
from hooked_tabular.data.targets import may_be_classes
from hooked_tabular.errors import ColumnsWarning, InputError, TooLargeError, check_choice, some
from hooked_tabular.model import HookedTabularTransformer

__all__ = ["from_files", "from_openml", "one_task", "sample_tables"]

NamedTables = Mapping[str, Table | Exception]
"""By name. An error stands for a table that could not be read, which the study will report."""


def from_files(
    paths: Iterable[str | Path] | str | Path,
    target: Hashable | Sequence[Hashable] = (),
    n_context: int | None = None,
    n_test: int | None = None,
    seed: int = 0,
    *,
    categorical: Names = (),
    drop: Names = (),
    drop_missing_target: bool = False,
    task: Task | None = None,
    **options: Any,
) -> dict[str, Table | Exception]:
    """Files, and the tables in folders, each as `Table.from_file` reads it.

    Each file's target is the first of `target` that it has. `categorical` and `drop` apply to the
    files that have those columns.
    """
    check_choice("task", task, (*get_args(Task), None))
    targets = list(target) if isinstance(target, list | tuple) else [target]
    categorical, drop = listed(categorical), listed(drop)
    unused = dict.fromkeys([*categorical, *drop])
    read_options = files.ReadOptions(**options)

    def read(path: Path) -> Table:
        frame = files.read(path, [*categorical, *drop], read_options)
        columns = tuple(frame.columns)

        def present(names: Iterable[Hashable]) -> list[Hashable]:
            return [name for name in names if matching_columns(name, columns)]

        for name in present(unused):
            del unused[name]
        return Table.from_frame(
            frame,
            [*present(targets), *targets, None][0],
            n_context,
            n_test,
            seed,
            categorical=present(categorical),
            drop=present(drop),
            drop_missing_target=drop_missing_target,
            task=task,
        )

    paths = [paths] if isinstance(paths, str | Path) else paths
    named = _name_files([file for path in paths for file in _files_at(Path(path).expanduser())])
    tables = {name: _attempt(partial(read, path)) for name, path in named.items()}
    if unused and all(isinstance(table, Table) for table in tables.values()):
        raise InputError(f"No file has the columns {some(unused)}.")
    return tables


def from_openml(
    task_ids: Iterable[int], n_context: int | None = None, n_test: int | None = None, seed: int = 0
) -> dict[str, Table | Exception]:
    """The first fold of each task, as `Table.from_openml` gives it."""
    load = partial(Table.from_openml, n_context=n_context, n_test=n_test, seed=seed)
    return {f"openml-{task}": _attempt(partial(load, task)) for task in task_ids}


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


def one_task(tables: NamedTables) -> tuple[Task, NamedTables]:
    """The task that most of the tables have, and the tables with an error for each of the rest."""
    quantities = {
        name: table.task == "regression"
        for name, table in tables.items()
        if isinstance(table, Table)
    }
    regress = 2 * sum(quantities.values()) > len(quantities)
    kinds = ("classes", "quantities") if regress else ("a quantity", "classes")
    error = InputError(
        "Its target holds {}, and the study's other targets are {}. Run it in a study of its own, "
        "or choose the task with --task.".format(*kinds)
    )
    odd = {name: error for name, quantity in quantities.items() if quantity != regress}
    return "regression" if regress else "classification", {**tables, **odd}


def describe(table: Table, task: Task, guessed: bool) -> str:
    """For the terminal: the target, and the task that it is used for."""
    y = table.y_context
    text = f"the target is {y.name!r}, with {y.nunique()} values in the context; the task is {task}"
    if guessed and y.dtype.kind in "iuf" and y.nunique() > 2 and may_be_classes(y):
        other = "regression" if task == "classification" else "classification"
        text += f", judging by those values (else pass --task {other})"
    read_as = ", ".join(filter(None, [table.source, table.assumed_encoding]))
    return f"{text}. Read as: {read_as}." if read_as else f"{text}."


def doubts(model: HookedTabularTransformer, table: Table) -> list[str]:
    """The warnings about a table's columns. An error is left for the study to report."""
    with warnings.catch_warnings(record=True) as caught, suppress(InputError, TooLargeError):
        warnings.simplefilter("always", ColumnsWarning)
        model.encode(table)
    return [str(one.message) for one in caught if issubclass(one.category, ColumnsWarning)]


def _attempt(load: Callable[[], Table]) -> Table | Exception:
    try:
        return load()
    except (InputError, TooLargeError) as error:
        return error.with_traceback(None)


def _files_at(path: Path) -> list[Path]:
    """Hidden files and Excel's lock files are not tables."""
    if not path.is_dir():
        return [path]
    visible = (file for file in sorted(path.iterdir()) if not file.name.startswith((".", "~$")))
    found = [file for file in visible if file.suffix.lower() in files.SUFFIXES]
    if not found:
        raise InputError(f"The folder {path} holds no {', '.join(files.SUFFIXES)} file.")
    return found


def _name_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Each file under its stem, or under its whole path where stems clash."""
    resolved = [path.resolve() for path in paths]
    for path, real in zip(paths, resolved, strict=True):
        if resolved.count(real) > 1:
            raise InputError(f"{path} is given twice.")
    stems = [files.stem(path) for path in paths]
    names = (s if stems.count(s) == 1 else str(path) for s, path in zip(stems, paths, strict=True))
    # A name that is not valid Unicode could not be written to a report.
    return {
        name.encode(errors="backslashreplace").decode(): path
        for name, path in zip(names, paths, strict=True)
    }
