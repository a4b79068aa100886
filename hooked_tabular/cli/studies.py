"""The commands that run studies."""

import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hooked_tabular.cli.options import Cluster, Device, Model, Out, Reading, Seed, TaskOption
from hooked_tabular.errors import ColumnsWarning

if TYPE_CHECKING:
    from hooked_tabular.studies.subjects import Subject
    from hooked_tabular.studies.tables import NamedTables

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        help="CSV, ARFF, Parquet or Excel files, or folders of them.",
        show_default="scikit-learn's tables",
    ),
]
OpenML = Annotated[
    list[int] | None, typer.Option(help="An OpenML task id. Repeatable.", rich_help_panel="Tables")
]


def self_repair(
    files: Files = None,
    *,
    out: Out,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A name or path. Repeat it to compare.", show_default="a bundled one"),
    ] = None,
    task: TaskOption = None,
    openml: OpenML = None,
    tabarena: Annotated[
        bool, typer.Option("--tabarena", help="The paper's 15 tasks.", rich_help_panel="Tables")
    ] = False,
    reading: Reading,
    unit: Annotated[str, typer.Option(help="What to ablate: layer, sublayer or head.")] = "layer",
    donors: Annotated[int, typer.Option(min=1, help="Most donor tables for each table.")] = 8,
    threshold: Annotated[float, typer.Option(help="The smallest effect that counts.")] = 0.1,
    seed: Seed = 0,
    device: Device = None,
    cluster: Cluster,
) -> None:
    """Measure whether later layers make up for an ablated one, and write a report."""
    from hooked_tabular.studies import self_repair as study
    from hooked_tabular.studies.cluster import connect

    settings = study.Settings(donors, seed, threshold, unit=unit)  # type: ignore[arg-type]
    task_ids = [*(openml or ()), *(study.TABARENA_TASKS if tabarena else ())]
    subjects, tables = set_up(files, task_ids, reading, model or [], task, seed, device)
    result: study.Study | study.Comparison
    with connect(cluster.workers, cluster.scheduler) as client:
        if len(subjects) == 1:
            result = study.run(subjects[0], tables, out, settings, client=client)
            print(result.verdict.headline, result.verdict.explanation)
        else:
            result = study.compare(subjects, tables, out, settings, client=client)
            for name, one in result.studies.items():
                print(f"{name}: {one.verdict.headline} {one.verdict.explanation}")
    _finish(result.report, result.left_out)


def layer_dynamics(
    files: Files = None,
    *,
    out: Out,
    model: Model = None,
    task: TaskOption = None,
    openml: OpenML = None,
    reading: Reading,
    lens_tables: Annotated[
        int, typer.Option(min=1, help="Synthetic tables to tune the lens on.")
    ] = 200,
    seed: Seed = 0,
    device: Device = None,
    cluster: Cluster,
) -> None:
    """Skip, repeat and swap each layer, follow it with a tuned lens, and write a report."""
    from hooked_tabular.studies import layer_dynamics as study
    from hooked_tabular.studies.cluster import connect

    models = [model] if model else []
    [subject], tables = set_up(files, openml or [], reading, models, task, seed, device)
    with connect(cluster.workers, cluster.scheduler) as client:
        result = study.run(subject, tables, out, study.Settings(seed, lens_tables), client=client)
    print(*result.answer, sep="\n")
    _finish(result.report, result.left_out)


def looking_glass(
    *,
    out: Out,
    model: Annotated[str, typer.Option(help="A regressor's name or path.")] = "mini-regressor",
    seeds: Annotated[int, typer.Option(min=1, help="How many seeds to run.")] = 3,
    n_context: Annotated[int, typer.Option(min=100, help="Context rows.")] = 1000,
    n_test: Annotated[int, typer.Option(min=100, help="Test rows.")] = 1000,
    seed: Seed = 0,
    device: Device = None,
    cluster: Cluster,
) -> None:
    """Probe a regressor for coefficients, intermediates and its answer, and write a report."""
    from hooked_tabular.studies import looking_glass as study
    from hooked_tabular.studies.cluster import connect
    from hooked_tabular.studies.subjects import Subject

    settings = study.Settings(seeds, seed, n_context, n_test)
    subject = Subject.of(model, task="regression", device=device)
    with connect(cluster.workers, cluster.scheduler) as client:
        result = study.run(subject, out, settings, client=client)
    print(*result.answer, sep="\n")
    _finish(result.report, {})


def set_up(
    files: Sequence[Path] | None,
    task_ids: Sequence[int],
    reading: Reading,
    models: Sequence[str],
    task: str | None,
    seed: int,
    device: str | None,
) -> tuple[list["Subject"], "NamedTables"]:
    """A study's models and its tables, of which it says what it chose."""
    from hooked_tabular.studies import tables as sources
    from hooked_tabular.studies.subjects import Subject

    sampling = reading.n_context, reading.n_test, seed
    if not files and (about_files := reading.given().keys() - {"n_context", "n_test"}):
        flag = min(about_files).replace("_", "-")
        raise typer.BadParameter(f"--{flag} describes files, and none was given.")
    tables: NamedTables = sources.from_files(files or [], seed=seed, task=task, **reading.given())  # type: ignore[arg-type]
    tables = {**tables, **sources.from_openml(task_ids, *sampling)}
    guessed = not models and task is None
    if not models:
        if guessed:
            task, tables = sources.one_task(tables)
        models = ["mini-regressor" if task == "regression" else "mini-classifier"]
    subjects = [Subject.of(model, None, task, device) for model in models]  # type: ignore[arg-type]
    tables = tables or sources.sample_tables(subjects[0].cfg.task, *sampling)
    for name, table in tables.items():
        if not isinstance(table, Exception):
            print(f"{name}: {sources.describe(table, subjects[0].cfg.task, guessed)}")
            for message in sources.doubts(subjects[-1].load(), table):
                print(f"{name}: {message}", file=sys.stderr)
    warnings.simplefilter("ignore", ColumnsWarning)  # each has been said, with its table's name
    return subjects, tables


def _finish(report: Path, left_out: Mapping[str, str]) -> None:
    print(f"Report: {report.resolve()}")
    if left_out:
        sys.exit(f"Error: The report is without {', '.join(left_out)}. It says why.")


COMMANDS = (self_repair, layer_dynamics, looking_glass)
