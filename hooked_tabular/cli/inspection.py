"""The command that writes the interactive page."""

from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.cli.options import Device, Model, Reading, Seed, TaskOption
from hooked_tabular.cli.studies import set_up


def inspect(
    file: Annotated[
        Path, typer.Argument(help="A CSV, ARFF, Parquet or Excel file.", dir_okay=False)
    ],
    *,
    out: Annotated[
        Path | None,
        typer.Option(help="An .html file, or a folder for report.html.", show_default="FILE.html"),
    ] = None,
    model: Model = None,
    task: TaskOption = None,
    reading: Reading,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Write a page that shows what each layer and head does with a table's test rows."""
    from hooked_tabular import inspection
    from hooked_tabular.errors import naming

    [subject], tables = set_up([file], [], reading, [model] if model else [], task, seed, device)
    [(name, table)] = tables.items()
    with naming(file):
        if isinstance(table, Exception):
            raise table
        page = inspection.inspect(subject.load(), table, title=f"{name} in {subject.name}")
    out = out or Path(f"{name}.html")
    path = page.save(out if out.suffix.lower() in (".html", ".htm") else out / "report.html")
    print(f"Page: {path.resolve()}")
