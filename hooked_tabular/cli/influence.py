"""The command that ranks a file's context rows by their influence."""

from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.cli.one_file import File, OneFile
from hooked_tabular.cli.options import Device, Model, Reading, Seed, TaskOption
from hooked_tabular.errors import naming


def influence(
    file: File,
    *,
    out: Annotated[
        Path | None,
        typer.Option(help="A .csv file, or a folder for one.", show_default="FILE.influence.csv"),
    ] = None,
    confirm: Annotated[
        int, typer.Option(min=0, help="Check this many of the largest by removing them.")
    ] = 10,
    model: Model = None,
    task: TaskOption = None,
    reading: Reading,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Write a CSV of the context rows, from most harmful to most helpful to the test score.

    Rows with wrong labels tend to come first.
    """
    from hooked_tabular.inspection import ranking

    source = OneFile(file, reading, model, task, seed, device)
    out = (out or Path()).expanduser()
    out = out if out.suffix.lower() == ".csv" else out / f"{source.name}.influence.csv"
    ranking.check_replaceable(out)  # before the work
    with naming(file):
        ranked = ranking.Ranking(source.subject.load(), source.table, source.written, confirm)
    ranked.save(out)
    print(ranked.summary(len(source.frame)))
    print(f"Rows: {out.resolve()}")
