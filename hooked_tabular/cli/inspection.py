"""The command that writes the interactive page."""

from pathlib import Path
from typing import Annotated

import typer

from hooked_tabular.cli.one_file import File, OneFile
from hooked_tabular.cli.options import Device, Model, Reading, Seed, TaskOption
from hooked_tabular.errors import naming


def inspect(
    file: File,
    *,
    out: Annotated[
        Path | None,
        typer.Option(help="An .html file, or a folder for report.html.", show_default="FILE.html"),
    ] = None,
    rows: Annotated[
        list[str] | None,
        typer.Option(
            help="Rows to explain, such as 3,687. Rows count from 0 unless the file names them.",
            show_default="the 12 most confidently wrong",
        ),
    ] = None,
    model: Model = None,
    task: TaskOption = None,
    reading: Reading,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Write a page that shows why the model predicts what it does for some rows of a table."""
    from hooked_tabular.inspection import page

    source = OneFile(file, reading, model, task, seed, device)
    out = out or Path(f"{source.name}.html")
    out = out if out.suffix.lower() in (".html", ".htm") else out / "report.html"
    page.check_replaceable(out.expanduser())  # before the work
    with naming(file):
        ids, title = (
            source.hold_out(rows) if rows else None,
            f"{source.name} in {source.subject.name}",
        )
        made = page.page_of(source.subject.load(), source.table, ids, title, True, source.written)
    print(f"Page: {made.save(out).resolve()}")
