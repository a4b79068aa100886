"""The tables that a study runs on: files, OpenML tasks, or those that scikit-learn ships."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from sklearn import datasets

from hooked_tabular.core.config import Task
from hooked_tabular.data import files
from hooked_tabular.data.frames import listed, matching_columns
from hooked_tabular.data.table import Table
from hooked_tabular.errors import InputError, TooLargeError, some

NamedTables = Mapping[str, Table | Exception]
"""By name. An error stands for a table that could not be read, which the study will report."""

MOST_CLASSES = 10


def from_files(
    paths: Iterable[str | Path] | str | Path,
    target: Hashable | Sequence[Hashable] = (),
    n_context: int | None = None,
    n_test: int | None = None,
    seed: int = 0,
    *,
    categorical: Iterable[Hashable] = (),
    **options: Any,
) -> dict[str, Table | Exception]:
    """Files, and the tables in folders, each as `Table.from_file` reads it.

    Each file's target is the first of `target` that it has. `categorical` applies to the files
    that have those columns.
    """
    targets = list(target) if isinstance(target, list | tuple) else [target]
    unused = dict.fromkeys(categorical := listed(categorical))
    read_options = files.ReadOptions(**options)

    def read(path: Path) -> Table:
        frame = files.read(path, categorical, read_options)
        columns = tuple(frame.columns)
        present = [name for name in categorical if matching_columns(name, columns)]
        for name in present:
            unused.pop(name, None)
        chosen = next((t for t in targets if matching_columns(t, columns)), [*targets, None][0])
        return Table.from_frame(frame, chosen, n_context, n_test, seed, categorical=present)

    paths = [paths] if isinstance(paths, str | Path) else paths
    named = _name_files([file for path in paths for file in _files_at(Path(path).expanduser())])
    tables = {name: _attempt(partial(read, path)) for name, path in named.items()}
    if unused and all(isinstance(table, Table) for table in tables.values()):
        raise InputError(f"No file has the categorical columns {some(unused)}.")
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
    """The task that most of the tables have, and the tables with an error for each of the rest.

    A target is a quantity if it is a number with more than ten values.
    """
    quantities = {
        name: table.y_context.dtype.kind in "iuf" and table.y_context.nunique() > MOST_CLASSES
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
    stems = [path.stem for path in paths]
    names = (path.stem if stems.count(path.stem) == 1 else str(path) for path in paths)
    # A name that is not valid Unicode could not be written to a report.
    return {
        name.encode(errors="backslashreplace").decode(): path
        for name, path in zip(names, paths, strict=True)
    }
